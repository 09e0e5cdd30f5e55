package ledger

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
)

// A Recovery says what Recover found and did.
type Recovery struct {
	Audience  string `json:"audience"`  // the new one
	Kept      bool   `json:"kept"`      // the log was continued; otherwise a new one began
	Aside     string `json:"aside"`     // the folder that holds the files which were not kept, if any
	MarkSize  int64  `json:"mark_size"` // leaves that the mark had seen; -1 without a readable mark
	LogSize   int64  `json:"log_size"`  // leaves that were kept
	Reapplied int    `json:"reapplied"` // revocations that the log had lost
	Damaged   int    `json:"damaged"`   // lines of ledger.revoked that could not be read
	Forked    bool   `json:"forked"`    // the kept log is another history than the mark had seen
	Dropped   int    `json:"dropped"`   // stored bundles that disagreed with their leaves
	InDoubt   bool   `json:"in_doubt"`  // revocations may be lost
	Note      string `json:"note"`      // all this in one line, as the log has it
}

// Recover is the way back from a ledger that is lost, damaged, foreign or rolled back, and from a
// clock that jumped ahead. The ledger takes a new audience, so nothing issued before can run. A log
// that verifies is continued; any other is moved aside. If it is interrupted, call it again.
func Recover(dir string, now time.Time) (Recovery, error) {
	r := recovery{leaf: envelope.Leaf{
		Version: envelope.LeafVersion, Type: envelope.LeafRecovered, Time: now.UnixMilli(),
		Audience: envelope.NewID(), Floor: now.UnixMilli() - 1, // what is issued this millisecond is new work
	}}
	if err := checkLeaf(r.leaf); err != nil {
		return Recovery{}, err
	}
	if err := r.run(dir); err != nil {
		return Recovery{}, refusal(err)
	}
	return r.Recovery, nil
}

type recovery struct {
	Recovery
	dir     string
	leaf    envelope.Leaf
	mark    *mark // nil if it is missing or damaged
	revoked []envelope.Leaf
	dropped []int64 // the leaves of damaged bundles
}

func (r *recovery) run(dir string) (err error) {
	if r.dir, err = filepath.Abs(dir); err != nil {
		return err
	}
	unlock, err := lockWriter(r.dir, lockWait)
	if err != nil {
		return err
	}
	defer unlock()
	if err := r.replace(); err != nil {
		return err
	}
	if err := os.Remove(filepath.Join(r.dir, corruptName)); !errors.Is(err, fs.ErrNotExist) {
		return cmp.Or(err, disk.Sync(r.dir))
	}
	return nil
}

// replace gives the ledger its new audience, with the old log or a new one.
func (r *recovery) replace() (err error) {
	r.Audience, r.MarkSize = r.leaf.Audience, -1
	if m, err := readMark(r.dir); err == nil {
		r.mark, r.MarkSize = &m, m.tree.N
	} else if envelope.ReasonOf(err) != envelope.LedgerForeign {
		return err
	}
	if r.revoked, r.Damaged, err = readOutside(r.dir); err != nil {
		return err
	}
	if InFleet(r.dir) {
		return r.rejoin()
	}
	// A full disk or a busy database is no reason to give up a log.
	err = r.continueLog()
	fault := envelope.ReasonOf(err)
	if r.Kept || !slices.Contains([]envelope.Reason{envelope.LedgerMissing, envelope.LedgerForeign, envelope.LedgerCorrupt}, fault) {
		return err
	}
	r.Forked, r.dropped = false, nil // they were about the log that goes
	if err := r.moveAside(); err != nil {
		return err
	}
	return build(r.dir, func(t *tx) { r.write(t, fmt.Sprintf("began a new log (%s)", fault)) })
}

// continueLog recovers in place, if the log is this ledger's and verifies. Between its commit and
// the new mark, the two audiences differ, so nothing runs.
func (r *recovery) continueLog() error {
	file, err := openMain(r.dir)
	if err != nil {
		return err
	}
	main, err := file.stamp()
	if err != nil {
		return err
	}
	if r.mark != nil && r.mark.tag != main.tag {
		return errForeign(dbName + " belongs to another ledger")
	}
	c, err := file.connect()
	if err != nil {
		return err
	}
	defer file.disconnect(c)
	t := c.begin("BEGIN IMMEDIATE")
	if t.tag != main.tag {
		t.fail(errForeign(walName + " belongs to another ledger"))
	}
	if r.mark != nil {
		t.mark = *r.mark
	}
	if (&audit{tx: t, recovery: r}).verify(); t.err != nil {
		return t.finish(nil)
	}
	r.Kept, r.LogSize = true, t.log.size
	// Step past every serial that a copy of the lost commits may carry.
	if t.serial.before(main.serial) {
		t.serial = main.serial
	}
	if r.mark != nil && t.serial.before(r.mark.serial) {
		t.serial = r.mark.serial
	}
	r.write(t, fmt.Sprintf("kept the log of %d leaves", r.LogSize))
	t.fail(t.keepRevocations(r.dir))
	t.commit()
	t.exec("PRAGMA wal_checkpoint(PASSIVE)")
	main, err = file.stamp()
	if err := t.finish(err); err != nil {
		return err
	}
	return installMark(r.dir, t.markAt(main.serial), markName)
}

// write logs the revocations that the log lacks, and then the recovery.
func (r *recovery) write(t *tx, action string) {
	r.Reapplied = 0
	for _, leaf := range r.revoked {
		if t.lacks(leaf) {
			t.revoke(leaf)
			r.Reapplied++
		}
	}
	gap := "there was no readable mark, so the gap is unknown"
	if r.Forked {
		gap = fmt.Sprintf("the mark had seen another history; up to %d leaves lost", r.MarkSize)
	} else if r.mark != nil {
		gap = fmt.Sprintf("the mark had seen %d leaves, so the gap is %d", r.MarkSize, max(r.MarkSize-r.LogSize, 0))
	}
	r.Note = fmt.Sprintf("%s; %s; revocations applied again: %d", action, gap, r.Reapplied)
	if r.Damaged > 0 {
		r.Note += fmt.Sprintf(", unreadable: %d", r.Damaged)
	}
	for _, index := range r.dropped {
		t.exec("DELETE FROM bundles WHERE leaf = ?", index)
	}
	if r.Dropped = len(r.dropped); r.Dropped > 0 {
		r.Note += fmt.Sprintf("; damaged copies of bundles dropped: %d", r.Dropped)
	}
	lost := r.mark == nil || r.Forked || r.MarkSize > r.LogSize
	if r.InDoubt = r.Damaged > 0 || lost && !holds(r.dir, revokedName); r.InDoubt {
		r.Note += "; revocations may be lost"
	}
	r.leaf.Note = r.Note
	t.append(r.leaf)
}

// moveAside takes the database away first, so that an interruption leaves a missing ledger. The
// mark stays until it is replaced, and a copy goes with the files.
func (r *recovery) moveAside() (err error) {
	names := slices.DeleteFunc([]string{dbName, walName, shmName}, func(name string) bool { return !holds(r.dir, name) })
	if len(names) == 0 {
		return nil
	}
	if r.Aside, err = os.MkdirTemp(r.dir, "ledger.aside-"); err != nil {
		return err
	}
	if r.mark != nil {
		if err := writeSynced(filepath.Join(r.Aside, markName), os.O_EXCL, r.mark.encode()); err != nil {
			return err
		}
	}
	for _, name := range names {
		if err := os.Rename(filepath.Join(r.dir, name), filepath.Join(r.Aside, name)); err != nil {
			return err
		}
	}
	return cmp.Or(disk.Sync(r.Aside), disk.Sync(r.dir))
}
