package ledger

import (
	"bytes"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/talos/talos/envelope"
)

const (
	fleetFormat = 1
	maxReaders  = 2 // connections that read at once; one more commits
)

// A fleet is one host's way to the database that it shares with others.
type fleet struct {
	member
	dir    string
	config *pgconn.Config
	key    *sealer
	follow func() error // commits nothing but what the host is behind on

	readers chan struct{}
	closed  chan struct{}
	mu      sync.Mutex // guards idle, last and closing
	idle    []*session
	last    *snapshot // the newest that this process has seen

	polls polls
}

// use lends a connection for a time, or for a scan if the deadline is zero.
func (f *fleet) use(deadline time.Time, work func(*conn) error) error {
	s := &session{config: f.config}
	f.mu.Lock()
	if n := len(f.idle) - 1; n >= 0 {
		s, f.idle = f.idle[n], f.idle[:n]
	}
	f.mu.Unlock()
	if f.isClosed() {
		return errClosed
	}
	s.deadline = deadline
	c := &conn{pg: s}
	err := c.finish(work(c))
	f.mu.Lock()
	defer f.mu.Unlock()
	if s.raw == nil || f.isClosed() || len(f.idle) > maxReaders {
		s.disconnect()
	} else {
		f.idle = append(f.idle, s)
	}
	return err
}

func (f *fleet) isClosed() bool {
	select {
	case <-f.closed:
		return true
	default:
		return false
	}
}

func (f *fleet) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.isClosed() {
		close(f.closed)
	}
	for _, s := range f.idle {
		s.disconnect()
	}
	f.idle = nil
}

// again reports whether an attempt that failed on c is worth another, and readies c for it. A
// connection may have gone stale while idle, so one that was open gets a successor.
func (c *conn) again(wasOpen bool) bool {
	s := c.pg
	code := s.code()
	if s.failure == nil || !s.deadline.IsZero() && time.Now().After(s.deadline) ||
		!slices.Contains([]string{duplicateKey, overtaken, deadlock, lockTimeout}, code) && (!wasOpen || s.raw != nil) {
		return false
	}
	_ = c.finish(nil)
	if code == lockTimeout {
		_, _ = s.exchange(statement{sql: "SELECT evict()"}) // a host that it misses is waited for
	}
	s.failure = nil
	return true
}

// look runs a query on a checked snapshot. Without a query it takes one round trip.
func (f *fleet) look(deadline time.Time, query func(*tx) error) (s snapshot, outdated bool, _ error) {
	err := f.use(deadline, func(c *conn) error {
		for {
			m, err := f.mark()
			if err != nil {
				return err
			}
			wasOpen := c.pg.raw != nil
			if c.pg.failure = nil; query != nil {
				c.expect(beginSnapshot)
			}
			s = f.load(c)
			once := deadline.IsZero() && c.pg.raw != nil // a scan cannot start again, unless it never began
			t, _ := f.begin(c, s, m)
			if outdated = t.outdated && !deadline.IsZero(); c.err == nil && !outdated && query != nil {
				err = query(t)
			}
			if c.err == nil || once || !c.again(wasOpen) {
				return err
			}
		}
	})
	return s, outdated, err
}

// current is look, once the host has followed the fleet.
func (f *fleet) current(query func(*tx) error) (snapshot, error) {
	for deadline := time.Now().Add(callWait); ; {
		select {
		case f.readers <- struct{}{}:
		case <-time.After(time.Until(deadline)):
			return snapshot{}, errDatabase("it did not answer in " + callWait.String())
		}
		s, outdated, err := func() (snapshot, bool, error) {
			defer func() { <-f.readers }()
			return f.look(deadline, query)
		}()
		if err != nil || !outdated {
			return s, err
		}
		if err := f.follow(); err != nil {
			return s, err
		}
	}
}

func (f *fleet) read(query func(*tx) error) error {
	_, err := f.current(query)
	return err
}

func (f *fleet) scan(query func(*tx) error) error {
	_, _, err := f.look(time.Time{}, query)
	return err
}

const onAnotherHost = "on another host of the fleet"

// catchUp logs what another host did to the whole fleet: a recovery, or the revocation of everything.
func (f *fleet) catchUp(t *tx, s *shared) {
	leaf := envelope.Leaf{Version: envelope.LeafVersion, Type: envelope.LeafRevoked, Time: s.present(), Floor: s.floor, Note: onAnotherHost}
	if s.audience != t.audience {
		revoked, _, err := readOutside(f.dir)
		t.fail(err)
		for _, leaf := range revoked {
			if t.lacks(leaf) {
				t.revoke(leaf)
			}
		}
		leaf.Type, leaf.Audience = envelope.LeafRecovered, s.audience
	}
	t.append(leaf)
}

// commit applies a batch. The first attempt goes by this process's last commit, and guesses that each
// envelope is new and nothing of it revoked. If that is so, it takes one round trip. Otherwise it reads
// what it guessed, and tries again. The caller holds the host's write lock.
func (f *fleet) commit(batch []*change) error {
	m, err := f.mark()
	if err != nil {
		return err
	}
	f.mu.Lock()
	last := f.last
	f.last = nil
	f.mu.Unlock()
	if last != nil && last.head.markAt(m.main) != m {
		last = nil
	}
	return f.use(time.Now().Add(callWait), func(c *conn) error {
		var asked []statement
		var unknown [][]byte // the heads of attempts that got no answer
		for ; ; last = nil {
			wasOpen := c.pg.raw != nil
			c.pg.failure = nil
			if !c.pg.vetted {
				last = nil
			}
			from, facts := last, map[string]table{}
			if last == nil {
				from = new(f.loadWith(c, asked, facts))
			}
			if slices.ContainsFunc(unknown, func(sealed []byte) bool { return bytes.Equal(sealed, from.sealed) }) {
				return errUnknown // it is there, but may not have reached a standby
			}
			t, s := f.begin(c, *from, m)
			if s.facts = facts; t.outdated && t.err == nil {
				f.catchUp(t, s)
			}
			changed, refused := t.applyAll(batch)
			asked = append(asked, s.guesses...)
			// Only what was read during this call can be the ground of a refusal or of a new leaf for a revocation.
			guessed := len(s.guesses) > 0 && (refused || t.outdated) || last != nil && (refused || t.err != nil)
			if guessed && c.pg.failure == nil && (last != nil || t.err == nil) {
				_ = c.finish(nil)
				continue
			}
			if t.err == nil && (changed || t.outdated) {
				if c.fail(s.commit()); c.pg.raw == nil {
					unknown = append(unknown, s.sealed)
				}
			}
			if t.advanceMark(f.dir, m.main); t.err == nil {
				f.remember(s.snapshot)
				return nil
			}
			if !c.again(wasOpen) {
				return nil
			}
		}
	})
}

func (f *fleet) remember(s snapshot) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.last = &s
}
