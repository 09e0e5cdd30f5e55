package ledger

import (
	"encoding/binary"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/talos/talos/envelope"
)

// lockWait bounds the wait for another writer.
const lockWait = 10 * time.Second

// Both kinds of lock on ledger.lock belong to an open file description, so they exclude goroutines
// as well as processes, and end with their holder. Each is unlocked before it is closed, because a
// child that is being started may hold a copy of the descriptor.
func openLock(dir string) (int, error) {
	fd, err := openFile(filepath.Join(dir, lockName), unix.O_RDWR|unix.O_CREAT)
	return fd, refusal(err)
}

// lockWriter takes the write lock. Unlike SQLite's, it covers the mark too, and its waiters queue in
// the kernel rather than poll.
func lockWriter(dir string, wait time.Duration) (func(), error) {
	fd, err := openLock(dir)
	if err != nil {
		return nil, err
	}
	unlock := func() {
		_ = unix.Flock(fd, unix.LOCK_UN) // closing is the fallback
		_ = unix.Close(fd)
	}
	if unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) == nil {
		return unlock, nil
	}
	locked := make(chan error, 1)
	go func() { locked <- unix.Flock(fd, unix.LOCK_EX) }()
	select {
	case err := <-locked:
		if err != nil {
			unlock()
			return nil, refusal(err)
		}
		return unlock, nil
	case <-time.After(wait):
		go func() { <-locked; unlock() }()
		return nil, envelope.Refuse(envelope.LedgerUnavailable, fmt.Sprintf("another process has held the ledger for %s", wait),
			"try again, or end the process that holds "+lockName)
	}
}

// lockRun takes the lock that shows a consumption's supervisor to be alive, or returns nil if it is
// held. Its byte follows from the id: an index could be given out again after a recovery, while the
// first holder still runs.
func lockRun(dir string, id runID) (release func(), err error) {
	fd, err := openLock(dir)
	if err != nil {
		return nil, err
	}
	offset := int64(binary.BigEndian.Uint64(id[:]) >> 2)
	release = sync.OnceFunc(func() {
		_ = lockRange(fd, unix.F_UNLCK, offset, 1) // closing is the fallback
		_ = unix.Close(fd)
	})
	if err = lockRange(fd, unix.F_WRLCK, offset, 1); err == nil {
		return release, nil
	}
	release()
	if errors.Is(err, unix.EAGAIN) {
		return nil, nil
	}
	return nil, refusal(err)
}

// lockRange never waits. A length of 0 reaches to the end of the file and beyond.
func lockRange(fd int, kind int16, start, length int64) error {
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: kind, Start: start, Len: length})
}
