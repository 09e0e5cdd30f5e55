package ledger

import (
	"bytes"
	"crypto/hmac"
	"database/sql/driver"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
)

const (
	// clockSlack allows for the age of a reading of the database's clock, in milliseconds.
	clockSlack = 250
	// maxLead is how far ahead of the database a host's clock may raise the floor, in milliseconds.
	maxLead = 30_000
)

// shared is the storage of a fleet. No transaction that writes stays open across round trips: the
// rules run on a snapshot and on guesses, and the commit fails unless all those still hold.
type shared struct {
	t *tx
	snapshot

	// facts is nil in a transaction that only reads, which asks in place of guessing.
	facts   map[string]table
	guesses []statement

	// What the commit must check.
	unrevoked        []string
	unconsumed       [][]byte
	earliest, latest int64

	// What the transaction has written, which the database has not seen yet.
	consumed map[runID]int64
	closed   map[runID]*Entry
	revoked  map[subject]int64
	tips     map[string]Tip
	alone    bool // it changes what the fleet shares
}

func (f *fleet) newTx(c *conn, from snapshot) (*tx, *shared) {
	s := &shared{
		snapshot: from, earliest: math.MinInt64, latest: math.MaxInt64,
		consumed: map[runID]int64{}, closed: map[runID]*Entry{}, revoked: map[subject]int64{},
	}
	s.t = &tx{conn: c, head: from.head, storage: s, key: f.key}
	return s.t, s
}

// lookup reads a row that other hosts may write, unless it can only guess.
func (s *shared) lookup(query string, arg driver.Value) (r row, known bool) {
	if s.facts == nil {
		return s.t.row(query, arg), true
	}
	q := statement{query, []driver.Value{arg}}
	var found table
	if len(s.facts) > 0 {
		found, known = s.facts[q.key()]
	}
	if !known {
		s.guesses = append(s.guesses, q)
	}
	if len(found) == 0 {
		return row{conn: s.t.conn}, known
	}
	return row{s.t.conn, found[0]}, true
}

const selectOutcome = `SELECT c.leaf, c.verdict, CASE WHEN c.host = me() THEN '' ELSE coalesce(
	(SELECT nullif(name, '') FROM hosts WHERE host = c.host), 'unknown') END,
	(SELECT data FROM all_leaves WHERE host = c.host AND leaf = c.verdict),
	(SELECT count(*) FROM unfinished u WHERE u.leaf = c.leaf AND u.id = c.id) FROM all_consumptions c WHERE id = ?`

func (s *shared) outcome(id runID) (consumed bool, first *Entry) {
	if _, consumed := s.consumed[id]; consumed || s.closed[id] != nil {
		return true, s.closed[id]
	}
	r, _ := s.lookup(selectOutcome, id[:])
	if !r.found() {
		s.unconsumed = append(s.unconsumed, id[:])
	}
	if !r.found() || r.int(1) == stillOpen {
		return r.found(), nil
	}
	first = &Entry{Index: r.int(1), Host: r.text(2)}
	if first.Host == "" {
		first.Leaf = s.t.parse(first.Index, s.t.unseal(r.blob(3), sealedLeaf, first.Index))
		return true, first
	}
	// A flaw in another host's log is no reason to fail this one's commit.
	data, _ := r.values[3].([]byte)
	var err error
	if first.Leaf, err = envelope.ParseLeaf(withoutSeal(data)); err != nil || identity(first.Leaf.Issuer, first.Leaf.Nonce) != id {
		return true, nil
	}
	return true, first
}

func (s *shared) addConsumption(c *Consumption) {
	s.consumed[c.id] = c.Index
	s.sums.Runs.toggle(s.t.key.openRun(c.Index, c.id[:], c.draft))
}

func (s *shared) closeConsumption(c *Consumption, verdict Entry) bool {
	if r, known := s.lookup(selectOutcome, c.id[:]); s.closed[c.id] != nil || known && (!r.found() || r.int(0) != c.Index || r.int(4) != 1) {
		return false
	}
	s.closed[c.id] = &verdict
	s.sums.Runs.toggle(s.t.key.openRun(c.Index, c.id[:], c.draft))
	s.t.exec("SELECT finish(?, ?, ?)", c.id[:], c.Index, verdict.Index)
	return true
}

const (
	selectRevocation = "SELECT CASE WHEN host = me() OR leaf = -1 THEN leaf ELSE -2 END FROM all_revocations WHERE subject = ?"
	insertRevocation = `INSERT INTO all_revocations AS r(subject, leaf) VALUES(?, ?)
		ON CONFLICT (subject) DO UPDATE SET host = excluded.host, leaf = excluded.leaf WHERE r.leaf = -1`
)

func (s *shared) revocation(of subject) (int64, bool) {
	if index, found := s.revoked[of]; found {
		return index, true
	}
	r, known := s.lookup(selectRevocation, of.String())
	if !known {
		s.unrevoked = append(s.unrevoked, of.String())
	}
	if !r.found() {
		return 0, false
	}
	return r.int(0), true
}

func (s *shared) addRevocation(of subject, index int64) {
	s.revoked[of], s.alone = index, true
	s.t.exec(insertRevocation, of.String(), index)
}

// allRevocations includes those of other hosts, so that each host keeps a copy of all. Any writer may
// have made those, and a recovery logs the copy, so only what they void is taken over.
func (s *shared) allRevocations() (leaves []envelope.Leaf) {
	for r := range s.t.rows("SELECT leaf, data FROM all_leaves JOIN (SELECT DISTINCT host, leaf FROM all_revocations) r USING (host, leaf) ORDER BY host, leaf") {
		data := withoutSeal(r.blob(1))
		leaf, err := envelope.ParseLeaf(data)
		switch voids := (Revocation{Key: leaf.Key, Envelope: leaf.Envelope, Decision: leaf.Decision, Note: onAnotherHost}); {
		case err != nil || leaf.Type != envelope.LeafRevoked:
		case hmac.Equal(r.blob(1), s.t.key.seal(data, sealedLeaf, r.int(0))):
			leaves = append(leaves, leaf)
		case voids.check() == nil:
			leaves = append(leaves, voids.leaf(time.Now()))
		}
	}
	return leaves
}

func (s *shared) version() int64 { return s.seen }

func (s *shared) clockIn(earliest, latest int64) bool {
	if now := s.present(); now < earliest || now > latest {
		return false
	}
	s.earliest, s.latest = max(s.earliest, earliest), min(s.latest, latest)
	return true
}

// nextFloor goes by the database's clock, and by those of the hosts that are only a little ahead.
// Each floor is above the last, which is how the other hosts tell that everything was revoked again.
func (s *shared) nextFloor(h head, now int64) (floor, present int64) {
	r := s.t.row("SELECT talos.now(), coalesce((SELECT max(clock) FROM hosts WHERE clock <= talos.now() + ?), 0)", int64(maxLead))
	if present = r.int(0); now > present+maxLead {
		now = present
	}
	s.alone = true
	return max(present, now, r.int(1), h.floor+1), present
}

func (s *shared) tip(ref string) Tip {
	if s.tips == nil {
		s.loadTips()
	}
	return s.tips[ref]
}

func (s *shared) loadTips() {
	var found sum
	s.tips = map[string]Tip{}
	for r := range s.t.rows(`SELECT ref, top.height, top.hash FROM stacks base,
		LATERAL (SELECT height, hash FROM stacks WHERE ref = base.ref ORDER BY height DESC LIMIT 1) top WHERE base.height = 1`) {
		s.tips[r.text(0)] = Tip{r.int(1), envelope.Digest(r.text(2))}
	}
	for ref, tip := range s.tips {
		found.toggle(s.t.key.refAt(ref, tip))
	}
	if found != s.sums.Refs {
		s.t.fail(errCorrupt("a ref does not stand where this host left it"))
	}
}

func (s *shared) moved(ref string, from, to Tip) {
	s.tips[ref] = to
	s.sums.Refs.toggle(s.t.key.refAt(ref, from))
	s.sums.Refs.toggle(s.t.key.refAt(ref, to))
}

const (
	hostOfRef   = "SELECT name FROM hosts h WHERE host <> me() AND EXISTS (SELECT FROM all_stacks WHERE host = h.host AND height = 1 AND ref = ?) ORDER BY name LIMIT 1"
	hostOfLayer = "SELECT name FROM all_mentions JOIN hosts USING (host) WHERE host <> me() AND layer >= ? AND layer < $1 || '~' LIMIT 1"
)

func (s *shared) otherHost(query, name string) string {
	if r := s.t.row(query, strings.ToValidUTF8(name, "")); r.found() {
		return r.text(0)
	}
	return ""
}

func (s *shared) checkDrafts() {
	var found sum
	last := int64(-1)
	for r := range s.t.rows("SELECT leaf, id, draft FROM unfinished ORDER BY leaf") {
		if r.int(0) <= last { // two equal rows would cancel out
			s.t.fail(errCorrupt("a run is open twice"))
		}
		last = r.int(0)
		found.toggle(s.t.key.openRun(last, r.blob(1), r.blob(2)))
	}
	if found != s.sums.Runs {
		s.t.fail(errCorrupt("its open runs are not those that this host left"))
	}
}

func (s *shared) checkIntegrity() {
	s.checkDrafts()
	s.loadTips()
}

// commit sends all that the transaction wrote in one round trip, and leaves the snapshot as that
// makes it. The transaction must not have failed.
func (s *shared) commit() error {
	t := s.t
	t.serial++
	var ids [][]byte
	var indexes []int64
	for _, id := range slices.SortedFunc(maps.Keys(s.consumed), func(a, b runID) int { return bytes.Compare(a[:], b[:]) }) {
		ids, indexes = append(ids, id[:]), append(indexes, s.consumed[id])
	}
	old, seen := s.sealed, s.seen
	s.head, s.sealed = t.head, t.key.sealHead(t.head, s.sums)
	if s.alone {
		// A refusal may rest on this very revocation, and would be a replay if another host came before it.
		t.exec("SELECT unconsumed(?)", s.unconsumed)
		s.seen, s.audience, s.floor, s.lost = randomID(), t.audience, t.floor, ""
		t.exec("UPDATE fleet SET version = ?, audience = ?, salt = ?, floor = ?, lost = ''", s.seen, s.audience, s.salt, s.floor)
	}
	enter := statement{"SELECT enter(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
		[]driver.Value{s.alone, seen, s.earliest, s.latest, s.unrevoked, old, s.sealed, t.log.size, t.clock, ids, indexes}}
	if _, err := t.pg.exchange(append([]statement{enter}, t.pg.writes...)...); err != nil {
		return err
	}
	if t.pg.warned { // as when the wait for a standby was cancelled
		return errUnknown
	}
	return nil
}

var errUnknown = errDatabase("it did not confirm a commit, which may have taken hold")
