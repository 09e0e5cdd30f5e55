package ledger

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"golang.org/x/mod/sumdb/tlog"
	"golang.org/x/sys/unix"
)

// The mark is one line of fixed length: format version, audience, tag, serial, the main file's
// serial, log size, root, checksum. It is overwritten by a single write, which no signal can split.
const markFormat = "talos-mark 1 %32s %08x %08x %08x %019d %44s "

// A mark is how far the ledger is known to have come.
type mark struct {
	stamp
	audience string
	main     serial // the newest seen in the header of ledger.db itself
	tree     tlog.Tree
}

func (h *head) markAt(main serial) mark { return mark{h.stamp, h.audience, main, h.log.tree()} }

func (m mark) encode() []byte {
	line := fmt.Appendf(nil, markFormat, m.audience, m.tag, m.serial, m.main, m.tree.N, m.tree.Hash)
	sum := sha256.Sum256(line)
	return fmt.Appendf(line, "%x\n", sum[:8])
}

func decodeMark(data []byte) (m mark, ok bool) {
	var root string
	if _, err := fmt.Sscanf(string(data), markFormat, &m.audience, &m.tag, &m.serial, &m.main, &m.tree.N, &root); err != nil {
		return mark{}, false
	}
	m.tree.Hash, _ = tlog.ParseHash(root) // a bad one encodes differently
	return m, bytes.Equal(m.encode(), data)
}

// Audience returns the audience of the ledger in dir, without opening its database.
func Audience(dir string) (string, error) {
	m, err := readMark(dir)
	if err != nil && !exists(filepath.Join(dir, dbName)) {
		return "", errMissing(dir)
	}
	return m.audience, err
}

func readMark(dir string) (mark, error) {
	data := make([]byte, 256)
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
func (l *Ledger) advanceMark(t *tx, main serial) {
	next := t.markAt(main)
	if t.err != nil || next == t.mark {
		return
	}
	data := next.encode()
	n, err := transfer(l.path(markName), unix.O_WRONLY, unix.Write, data)
	if err == nil && n != len(data) {
		err = unix.ENOSPC
	}
	t.fail(err)
	t.mark = next
}
