package ledger

import (
	"fmt"

	"github.com/talos/talos/envelope"
)

func (l *Ledger) identify() [3]fileID {
	return [3]fileID{idOf(l.path(dbName)), idOf(l.path(walName)), idOf(l.path(shmName))}
}

// checkMain compares ledger.db itself with the mark, and returns the mark and the file's serial.
func (l *Ledger) checkMain() (mark, serial, error) {
	m, err := readMark(l.dir)
	if err != nil {
		return mark{}, 0, err
	}
	main, err := l.main.stamp()
	switch {
	case err != nil:
	case main.tag != m.tag:
		err = errForeign(dbName + " belongs to another ledger than " + markName)
	case main.serial.before(m.main):
		err = errRolledBack(dbName + " is behind its mark")
	case holds(l.dir, corruptName):
		err = errCorrupt("it failed a verification")
	}
	return m, main.serial, err
}

// begin starts a transaction on c, and fails it unless the ledger is the current one. The mark and
// the header are read before the snapshot is taken, so no commit can put them ahead of it.
func (l *Ledger) begin(c *conn, statement string) (*tx, serial) {
	if now := l.identify(); now[0] == (fileID{}) {
		c.fail(errMissing(l.dir))
	} else if now != l.opened {
		c.fail(envelope.Refuse(envelope.LedgerForeign, "a file of the ledger was replaced or removed while in use", "start talos again"))
	}
	m, main, err := l.checkMain()
	c.fail(err)
	t := c.begin(statement)
	t.mark = m
	if t.audience != m.audience {
		c.fail(errForeign("the ledger has another audience than its mark"))
	}
	if m.serial.before(main) {
		m.serial = main
	}
	if cause := t.behind(m); cause != "" {
		c.fail(errRolledBack(cause))
	}
	return t, main
}

// behind says how h is older than m, if it is.
func (h *head) behind(m mark) string {
	switch {
	case h.log.size < m.tree.N:
		return fmt.Sprintf("its log has %d leaves, and its mark has seen %d", h.log.size, m.tree.N)
	case h.log.size == m.tree.N && h.log.tree() != m.tree:
		return "its log has another root than its mark"
	case h.serial.before(m.serial):
		return "its last commits are gone"
	}
	return ""
}
