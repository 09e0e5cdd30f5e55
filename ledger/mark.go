package ledger

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io/fs"
	"path/filepath"
	"time"

	"golang.org/x/mod/sumdb/tlog"
	"golang.org/x/sys/unix"
)

// The mark's file holds markMagic, the audience, then big-endian the tag, the serial, the main file's
// serial and the log's size, then its root, and a SHA-256 of all that. It is overwritten by a single
// write, which no signal can split.
const (
	markMagic    = "talos-mark 1\n"
	audienceSize = 32
	markSize     = len(markMagic) + audienceSize + 3*4 + 8 + tlog.HashSize + sha256.Size
)

// A mark is how far the ledger is known to have come.
type mark struct {
	stamp
	audience string
	main     serial // the newest seen in the header of ledger.db itself
	tree     tlog.Tree
}

func (h *head) markAt(main serial) mark { return mark{h.stamp, h.audience, main, h.log.tree()} }

func (m mark) encode() []byte {
	data := []byte(markMagic + m.audience)
	for _, n := range []uint32{m.tag, uint32(m.serial), uint32(m.main)} {
		data = binary.BigEndian.AppendUint32(data, n)
	}
	data = append(binary.BigEndian.AppendUint64(data, uint64(m.tree.N)), m.tree.Hash[:]...)
	sum := sha256.Sum256(data)
	return append(data, sum[:]...)
}

func decodeMark(data []byte) (m mark, ok bool) {
	if len(data) != markSize {
		return mark{}, false
	}
	next, number := bytes.NewBuffer(data[len(markMagic):]).Next, binary.BigEndian
	m.audience = string(next(audienceSize))
	m.tag, m.serial, m.main = number.Uint32(next(4)), serial(number.Uint32(next(4))), serial(number.Uint32(next(4)))
	m.tree = tlog.Tree{N: int64(number.Uint64(next(8))), Hash: tlog.Hash(next(tlog.HashSize))}
	return m, bytes.Equal(m.encode(), data)
}

// Audience returns the audience of the ledger in dir, without opening ledger.db. A fleet's database is
// asked once in each process, since another host may have recovered.
func Audience(dir string) (string, error) {
	shared := InFleet(dir)
	if shared {
		catchUp(dir)
	}
	m, err := readMark(dir)
	if err != nil && !shared && !holds(dir, dbName) {
		return "", errMissing(dir)
	}
	return m.audience, err
}

func readMark(dir string) (mark, error) {
	data := make([]byte, markSize+1)
	for range 20 { // a read may overlap a write, and see half of it
		n, err := transfer(filepath.Join(dir, markName), unix.O_RDONLY, unix.Read, data)
		if errors.Is(err, fs.ErrNotExist) {
			return mark{}, errForeign(markName + " is missing, so the ledger cannot be told from an older copy")
		} else if err != nil {
			return mark{}, refusal(err)
		}
		if m, ok := decodeMark(data[:n]); ok {
			return m, nil
		}
		time.Sleep(time.Millisecond)
	}
	return mark{}, errForeign(markName + " is damaged or of an unknown version")
}

// advanceMark brings the mark up to t, whose head must be committed. The caller holds the write lock.
func (t *tx) advanceMark(dir string, main serial) {
	next := t.markAt(main)
	if t.err != nil || next == t.mark {
		return
	}
	data := next.encode()
	n, err := transfer(filepath.Join(dir, markName), unix.O_WRONLY, unix.Write, data)
	if err == nil && n != len(data) {
		err = unix.ENOSPC
	}
	t.fail(err)
	t.mark = next
}
