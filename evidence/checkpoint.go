package evidence

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

// maxTreeSize keeps package tlog away from sizes near 2^63, on which it does not return.
const maxTreeSize = 1 << 53

const originPrefix = "talos/"

// A logKey is an evidence key as package note sees it. That package's own keys use the standard
// library's Ed25519, whose first use costs a process 2 ms.
type logKey struct {
	origin  string
	hash    uint32
	public  envelope.PublicKey
	private *envelope.PrivateKey // nil in a verifier
}

// newLogKey names a log after its key and its ledger's audience. A recovery may fork the log, and
// always changes the audience, so no two checkpoints of one origin are inconsistent, as C2SP demands.
// Stored bundles may have an origin without an audience.
func newLogKey(public envelope.PublicKey, audience string) logKey {
	const ed25519Type = "\x01"
	name := sha256.Sum256(public.Ed25519())
	origin := strings.TrimSuffix(originPrefix+hex.EncodeToString(name[:16])+"/"+audience, "/")
	id := sha256.Sum256(slices.Concat([]byte(origin+"\n"+ed25519Type), public.Ed25519()))
	return logKey{origin: origin, hash: binary.BigEndian.Uint32(id[:]), public: public}
}

func (k logKey) Name() string                       { return k.origin }
func (k logKey) KeyHash() uint32                    { return k.hash }
func (k logKey) Sign(text []byte) ([]byte, error)   { return k.private.Sign(text), nil }
func (k logKey) Verify(text, signature []byte) bool { return k.public.Verify(text, signature) }

// logKeys are the roots whose evidence keys may sign a checkpoint, under any audience.
type logKeys []policy.Root

// find returns the key that an origin names, and its host.
func (roots logKeys) find(origin string) (key logKey, host string) {
	_, audience, _ := strings.Cut(strings.TrimPrefix(origin, originPrefix), "/")
	for _, root := range roots {
		if root.Role != policy.RoleEvidence {
			continue
		}
		if key := newLogKey(root.Key, audience); key.origin == origin {
			return key, root.Name
		}
	}
	return logKey{}, ""
}

func (roots logKeys) Verifier(origin string, hash uint32) (note.Verifier, error) {
	if key, _ := roots.find(origin); key.origin == origin && key.hash == hash {
		return key, nil
	}
	return nil, &note.UnknownVerifierError{Name: origin, KeyHash: hash}
}

func checkpointText(origin string, tree tlog.Tree) string {
	return fmt.Sprintf("%s\n%d\n%s\n", origin, tree.N, tree.Hash)
}

// Checkpoint returns the C2SP checkpoint of a tree that a ledger had under an audience, as a signed note.
func Checkpoint(key *envelope.PrivateKey, audience string, tree tlog.Tree) ([]byte, error) {
	signer := newLogKey(key.Public(), audience)
	signer.private = key
	return note.Sign(&note.Note{Text: checkpointText(signer.origin, tree)}, signer)
}

// openCheckpoint returns the tree that one of keys signed. Signatures of other keys, such as a
// witness's, are ignored.
func openCheckpoint(signed []byte, keys logKeys) (tlog.Tree, *fault) {
	opened, err := note.Open(signed, keys)
	if _, ok := errors.AsType[*note.UnverifiedNoteError](err); ok {
		return tlog.Tree{}, fail(NotRun, "the checkpoint is signed by no trusted evidence key")
	}
	if _, ok := errors.AsType[*note.InvalidSignatureError](err); ok {
		return tlog.Tree{}, fail(Tampered, "the checkpoint's signature does not match its content")
	}
	if err != nil {
		return tlog.Tree{}, fail(Unreadable, "the checkpoint is not a signed note")
	}
	if _, err := base64.StdEncoding.Strict().DecodeString(opened.Sigs[0].Base64); err != nil {
		return tlog.Tree{}, fail(Tampered, "the checkpoint's signature was respelled")
	}
	// What does not parse does not come back in the comparison.
	var tree tlog.Tree
	if lines := strings.Split(opened.Text, "\n"); len(lines) > 2 {
		tree.N, _ = strconv.ParseInt(lines[1], 10, 64)
		tree.Hash, _ = tlog.ParseHash(lines[2])
	}
	if tree.N < 0 || tree.N > maxTreeSize || checkpointText(opened.Sigs[0].Name, tree) != opened.Text {
		return tlog.Tree{}, fail(Unreadable, "the signed note is not a checkpoint of its key's log")
	}
	return tree, nil
}

// openCheckpointFile is openCheckpoint for a file that a person saved. It also names the host.
func (a *audit) openCheckpointFile(file []byte) (tree tlog.Tree, host string, bad *fault) {
	text, err := envelope.Text(file)
	if err != nil {
		return tree, "", fail(Unreadable, "the checkpoint is not text")
	}
	signed := strings.ReplaceAll(strings.TrimSpace(string(text)), "\r\n", "\n") + "\n"
	keys := logKeys(a.Trust.Keys)
	if tree, bad = openCheckpoint([]byte(signed), keys); bad == nil {
		origin, _, _ := strings.Cut(signed, "\n")
		_, host = keys.find(origin)
	}
	return tree, host, bad
}
