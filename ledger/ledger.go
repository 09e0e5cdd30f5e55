// Package ledger remembers which envelopes were consumed and what was revoked, and keeps the
// append-only Merkle log of both and of every verdict, on Linux: in SQLite for one host, or in
// PostgreSQL for a fleet. The rules are the same code for both; see storage for what differs.
//
// It trusts the state folder's permissions, the kernel's file locks and a disk that honours a sync.
// It does not trust ledger.db to be the newest copy: every transaction compares it with a mark kept
// outside it. Each error is an *envelope.Refusal. docs/ledger.md states the guarantees.
package ledger

import (
	"path/filepath"
	"sync"
	"sync/atomic"
)

// The files of a ledger.
const (
	dbName      = "ledger.db"
	walName     = dbName + "-wal"
	shmName     = dbName + "-shm"
	markName    = "ledger.mark"
	lockName    = "ledger.lock"
	revokedName = "ledger.revoked"
	corruptName = "ledger.corrupt" // exists from a failed verification until a recovery
	newSuffix   = ".new"           // a file that is not in place yet
)

// A Ledger is an open ledger. Many goroutines and processes may use one at once.
type Ledger struct {
	dir      string
	audience string // when it was opened
	main     mainFile
	opened   [3]fileID // the database, its WAL and the WAL's index

	mu sync.Mutex // guards db
	db *conn

	fleet atomic.Pointer[fleet] // in place of db, if set

	turn    chan struct{} // holds a token while a goroutine commits for all that wait
	queueMu sync.Mutex
	queue   []*change
}

// Open opens the ledger in dir, and refuses one that is missing, foreign or older than its mark.
func Open(dir string) (*Ledger, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, refusal(err)
	}
	l := &Ledger{dir: dir, turn: make(chan struct{}, 1)}
	if InFleet(dir) {
		if err := l.attach(); err != nil {
			return nil, err
		}
		l.audience = l.Audience()
		return l, nil
	}
	if err := l.connectFile(); err != nil {
		return nil, err
	}
	var outdated bool
	if err = l.read(func(t *tx) error { outdated = t.outdated; return nil }); err == nil && outdated {
		err = l.write(func(*tx) error { return nil })
	}
	if err != nil {
		if f := l.fleet.Load(); f != nil {
			f.close()
		}
		l.main.disconnect(l.db)
		return nil, err
	}
	return l, nil
}

// connectFile opens ledger.db. SQLite may write to what it opens, so it gets only a file that passed.
func (l *Ledger) connectFile() (err error) {
	if l.main, err = openMain(l.dir); err != nil {
		return err
	}
	m, _, err := l.checkMain()
	if err != nil {
		return err
	}
	l.db, err = l.main.connect()
	l.audience, l.opened = m.audience, l.identify()
	l.opened[0] = l.main.id
	return err
}

func (l *Ledger) path(name string) string { return filepath.Join(l.dir, name) }

// Audience returns the id that envelopes for this ledger must carry. A recovery changes it.
func (l *Ledger) Audience() string {
	if audience, err := Audience(l.dir); err == nil {
		return audience
	}
	return l.audience // the next transaction reports the fault
}

// Close folds the WAL into ledger.db if nobody else has it open. A process that serves one run
// should exit without it: every commit is durable already, and closing costs syncs.
func (l *Ledger) Close() error {
	if f := l.fleet.Load(); f != nil {
		f.close()
		return nil
	}
	err := l.check()
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.db == nil:
		return nil
	case err == nil:
		err = l.db.close()
	default:
		l.main.disconnect(l.db)
	}
	l.db = nil
	return err
}
