package state

import (
	"io/fs"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
)

const instructionsFolder = "instructions"

// KeepInstructions stores a prompt's text under its digest, apart from all evidence.
func (d Dir) KeepInstructions(text []byte) error {
	digest := envelope.Sum(text)
	if _, err := d.Instructions(digest); err == nil {
		return nil
	}
	if err := disk.Replace(d.Path(instructionsFolder, digest.Hex()), text, true); err != nil {
		return envelope.Refuse(envelope.BadState, "cannot keep the instructions: "+err.Error(), "make the state folder writable")
	}
	return nil
}

// Instructions returns the text that has this digest, or fs.ErrNotExist if no call brought it.
func (d Dir) Instructions(digest envelope.Digest) ([]byte, error) {
	if !digest.Valid() {
		return nil, fs.ErrNotExist
	}
	text, err := ReadFile(d.Path(instructionsFolder, digest.Hex()), envelope.MaxInstructionsSize)
	if err == nil && envelope.Sum(text) != digest {
		return nil, envelope.Refuse(envelope.BadState, "the stored instructions are not those with the digest "+string(digest), "restore them from a backup")
	}
	return text, err
}
