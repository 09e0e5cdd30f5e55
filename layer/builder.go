package layer

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"golang.org/x/sys/unix"
)

// A Builder makes one layer. Its file has no name before Finish, so a kill leaves nothing behind.
type Builder struct {
	store   Store
	file    *os.File
	out     *bufio.Writer
	size    int64
	changes []Change
}

// New begins a layer. The caller must close the builder.
func (s Store) New() (*Builder, error) {
	if err := os.MkdirAll(string(s), 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(string(s), os.O_RDWR|unix.O_TMPFILE, 0o400)
	return &Builder{store: s, file: file, out: bufio.NewWriterSize(file, 64<<10)}, err
}

// Close drops the layer unless it was finished.
func (b *Builder) Close() { _ = b.file.Close() }

// Add says what is at a path now, once for each path and in any order. write gives the content of a
// file or a link. A path that is as it was before makes no change.
func (b *Builder) Add(name string, before Entry, now Type, perm fs.FileMode, write func(io.Writer) error) error {
	c := Change{Path: name, Before: before, After: Entry{Type: now}}
	if now == File || now == Folder {
		c.After.Perm = perm.Perm()
	}
	if c.After.HasContent() {
		sum, size := sha256.New(), counter(0)
		if err := write(io.MultiWriter(b.out, sum, &size)); err != nil {
			return err
		}
		c.offset, c.After.Size, c.After.Sum = b.size, int64(size), sumOf(sum)
		b.size += c.After.Size
	}
	switch {
	case c.After == before && before.HasContent():
		b.size = c.offset
		err := b.out.Flush()
		_, seekErr := b.file.Seek(b.size, io.SeekStart)
		return cmp.Or(err, seekErr, b.file.Truncate(b.size))
	case c.After == before:
		return nil
	case !ValidPath(name) || len(b.changes) == MaxChanges:
		return envelope.Refuse(envelope.LayerTooLarge, fmt.Sprintf("a layer holds up to %d changes, with paths of up to %d bytes", MaxChanges, MaxPathSize),
			"name build output as scratch in the ref's policy")
	}
	b.changes = append(b.changes, c)
	return nil
}

// Unsigned returns the changes so far, as a layer without an id or a manifest, for judging them.
func (b *Builder) Unsigned() (*Layer, error) {
	changes, err := decodeChanges(encodeChanges(b.changes))
	return &Layer{Changes: changes, file: b.name()}, cmp.Or(err, b.out.Flush())
}

func (b *Builder) name() string { return fmt.Sprint("/proc/self/fd/", b.file.Fd()) }

func (b *Builder) encode(m Manifest) (changes, manifest []byte, err error) {
	changes = encodeChanges(b.changes)
	m.Version, m.Changes = Version, envelope.Sum(changes)
	manifest, err = envelope.Canonical(m)
	return changes, manifest, err
}

// Preview is Unsigned with the id and the manifest that Finish would give. It stores nothing.
func (b *Builder) Preview(m Manifest) (*Layer, error) {
	_, manifest, encodeErr := b.encode(m)
	l, err := b.Unsigned()
	l.ID, l.Manifest = envelope.Sum(manifest), m
	return l, cmp.Or(encodeErr, err)
}

// Finish puts the layer in the store durably, under a manifest whose Version and Changes it sets.
func (b *Builder) Finish(m Manifest) (*Layer, error) {
	changes, manifest, err := b.encode(m)
	if err != nil {
		return nil, err
	}
	trailer := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, uint64(len(changes))), uint64(len(manifest)))
	for _, part := range [][]byte{changes, manifest, trailer} {
		_, _ = b.out.Write(part) // Flush reports the failure
	}
	id := envelope.Sum(manifest)
	if err := cmp.Or(b.out.Flush(), b.file.Sync()); err != nil {
		return nil, err
	}
	if err := unix.Linkat(unix.AT_FDCWD, b.name(), unix.AT_FDCWD, b.store.path(id), unix.AT_SYMLINK_FOLLOW); err != nil && !os.IsExist(err) {
		return nil, err
	}
	if err := disk.Sync(string(b.store)); err != nil {
		return nil, err
	}
	return b.store.Open(id)
}

type counter int64

func (c *counter) Write(data []byte) (int, error) {
	*c += counter(len(data))
	return len(data), nil
}

var buffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

// copyBuffered is io.Copy without an allocation for each of many small files.
func copyBuffered(w io.Writer, r io.Reader) (int64, error) {
	buffer := buffers.Get().(*[128 << 10]byte)
	defer buffers.Put(buffer)
	return io.CopyBuffer(w, struct{ io.Reader }{r}, buffer[:])
}
