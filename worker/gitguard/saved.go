package gitguard

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

const (
	callsToRead = 5    // system calls for a folder or a program that has changed
	worthSaving = 1000 // those that a saved walk must spare the next process, to be worth its cost
)

// A saved walk lets a new process begin as a resident one would. Its file holds a heading, the nodes,
// and the digest of both. One that is torn, or of another root, device or boot, counts for nothing.
type saved struct {
	file, root string
	dev        uint64
}

func (s saved) heading() ([]byte, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return fmt.Appendf(nil, "walk 2 %q %d %d %s", s.root, s.dev, os.Geteuid(), boot), err
}

// write replaces the file in place: a reader that meets half of it, or two writers' halves, walks afresh.
func (s saved) write(top *node) {
	if data, err := s.heading(); err == nil {
		data = top.appendTo(data)
		sum := sha256.Sum256(data)
		_ = os.WriteFile(s.file, append(data, sum[:]...), 0o600)
	}
}

func (s saved) read(top *node) {
	file, err := os.Open(s.file)
	if err != nil {
		return
	}
	defer file.Close()
	heading, err := s.heading()
	info, statErr := file.Stat()
	if err != nil || statErr != nil || info.Size() < int64(len(heading)+sha256.Size) {
		return
	}
	first := make([]byte, len(heading))
	if _, err := file.ReadAt(first, 0); err != nil || !bytes.Equal(first, heading) {
		return
	}
	data := make([]byte, info.Size())
	_, err = io.ReadFull(file, data)
	if end := len(data) - sha256.Size; err == nil && bytes.HasPrefix(data, heading) && sha256.Sum256(data[:end]) == digest(data[end:]) {
		top.take(data[len(heading):end])
	}
}

func (f *node) appendTo(data []byte) []byte {
	var flags uint64
	for i, set := range [...]bool{f.marked, f.sifted, f.program} {
		if set {
			flags |= 1 << i
		}
	}
	for _, n := range [...]uint64{f.ino, uint64(f.ctime.Sec), uint64(f.ctime.Nsec), flags, uint64(len(f.children)), uint64(len(f.name))} {
		data = binary.AppendUvarint(data, n)
	}
	data = append(data, f.name...)
	for _, c := range f.children {
		data = c.appendTo(data)
	}
	return data
}

// take reads what appendTo wrote, and returns the rest.
func (f *node) take(data []byte) []byte {
	var n [6]uint64
	for i := range n {
		value, size := binary.Uvarint(data)
		n[i], data = value, data[size:]
	}
	*f = node{string(data[:n[5]]), n[0], unix.Timespec{Sec: int64(n[1]), Nsec: int64(n[2])}, n[3]&1 != 0, n[3]&2 != 0, n[3]&4 != 0, make([]*node, n[4])}
	data = data[n[5]:]
	children := make([]node, n[4])
	for i := range children {
		f.children[i], data = &children[i], children[i].take(data)
	}
	return data
}
