package layer

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"hash"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"golang.org/x/sys/unix"
)

// A Store is a folder of layers, each in one file that its id names. The file holds the content of
// the changes, the changes, the manifest, and big-endian the sizes of those two.
type Store string

const (
	trailerSize     = 16
	maxManifestSize = 1 << 20
)

func (s Store) path(id envelope.Digest) string { return filepath.Join(string(s), id.Hex()+".layer") }

// A Layer has been checked against its id.
type Layer struct {
	ID envelope.Digest
	Manifest
	Changes []Change // by path, so a folder comes before what is in it

	file string
}

// Open reads a layer, without its content.
func (s Store) Open(id envelope.Digest) (*Layer, error) {
	if !id.Valid() {
		return nil, errCorrupt(envelope.Digest(envelope.Quote(string(id))), "has no valid id")
	}
	file, err := os.Open(s.path(id))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errCorrupt(id, "is missing")
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	l := &Layer{ID: id, file: file.Name()}
	if err := l.read(file); err != nil {
		return nil, errCorrupt(id, "is not the one that its id names: "+err.Error())
	}
	return l, nil
}

func (l *Layer) read(file io.ReadSeeker) error {
	end, err := file.Seek(0, io.SeekEnd)
	// back reads the n bytes before those that it has read.
	back := func(n, most uint64) []byte {
		if err == nil && n > min(most, uint64(end)) {
			err = errors.New("its file is cut short")
		}
		if err != nil {
			return make([]byte, trailerSize)
		}
		data := make([]byte, n)
		if end, err = file.Seek(end-int64(n), io.SeekStart); err == nil {
			_, err = io.ReadFull(file, data)
		}
		return data
	}
	trailer := back(trailerSize, trailerSize)
	manifest := back(binary.BigEndian.Uint64(trailer[8:]), maxManifestSize)
	changes := back(binary.BigEndian.Uint64(trailer), MaxChanges*(recordSize+MaxPathSize+1))
	if err != nil {
		return err
	}
	if envelope.Sum(manifest) != l.ID {
		return errors.New("its manifest has another digest")
	}
	if l.Manifest, err = envelope.DecodeCanonical[Manifest](manifest); err != nil || l.Version != Version {
		return errors.New("its manifest is of an unknown version")
	}
	if envelope.Sum(changes) != l.Manifest.Changes {
		return errors.New("its changes have another digest")
	}
	l.Changes, err = decodeChanges(changes)
	return err
}

// A Node is an entry, and where its content is kept. The zero Node is absent.
type Node struct {
	Entry
	layer  *Layer
	offset int64
}

// Node returns what one of l's changes leaves.
func (l *Layer) Node(c Change) Node { return Node{c.After, l, c.offset} }

// CopyTo writes the content, and then fails if that was not what the entry says.
func (n Node) CopyTo(w io.Writer) error {
	if !n.HasContent() {
		return nil
	}
	file, err := n.layer.open()
	if err != nil {
		return err
	}
	defer file.Close()
	return n.copy(w, file)
}

func (l *Layer) open() (descriptor, error) {
	fd, err := unix.Open(l.file, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, &fs.PathError{Op: "open", Path: l.file, Err: err}
	}
	return descriptor(fd), nil
}

// copy is CopyTo with the layer's file open.
func (n Node) copy(w io.Writer, file descriptor) error {
	sum := sha256.New()
	size, err := copyBuffered(io.MultiWriter(w, sum), io.NewSectionReader(file, n.offset, n.Size))
	if err != nil {
		return err
	}
	if size != n.Size || sumOf(sum) != n.Sum {
		return errCorrupt(n.layer.ID, "holds content that is not what its id covers")
	}
	return nil
}

func sumOf(h hash.Hash) [sha256.Size]byte { return [sha256.Size]byte(h.Sum(nil)) }

// Verify checks all of the layer's content.
func (l *Layer) Verify() error {
	for _, c := range l.Changes {
		progress.Count(progress.PathsRead)
		if err := l.Node(c).CopyTo(io.Discard); err != nil {
			return err
		}
	}
	return nil
}
