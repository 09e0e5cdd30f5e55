package ledger

import (
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
)

// A snapshot is the fleet's row and this host's, at one moment.
type snapshot struct {
	seen     int64 // the fleet's version
	audience string
	salt     string // begins with the timeline on which the audience was chosen, and a space
	floor    int64
	lost     string // why the fleet refuses until a recovery, if it does
	now      int64  // the database's clock
	taken    time.Time
	timeline string // the server's, which changes when a standby is promoted

	sealed []byte // empty if the host has no row
	opened bool
	head   head
	sums   sums
}

const (
	selectTimeline = "CASE WHEN pg_is_in_recovery() THEN '' ELSE left(pg_walfile_name(pg_current_wal_lsn()), 8) END"
	beginSnapshot  = "BEGIN ISOLATION LEVEL REPEATABLE READ"
	selectSnapshot = `SELECT format, lineage, version, audience, salt, floor, lost, talos.now(), coalesce((SELECT head FROM head), ''),
		coalesce(nullif(fault(), ''), (SELECT min(relname) || ' is an unlogged table' FROM unlogged), ''),
		me(), current_setting('synchronous_standby_names'), ` + selectTimeline + " FROM fleet"
)

// load takes a snapshot, and fails c unless the database is this fleet's and makes durable commits.
func (f *fleet) load(c *conn) (s snapshot) {
	r := c.row(selectSnapshot)
	switch {
	case c.err != nil:
		return s
	case r.int(0) != fleetFormat:
		c.fail(envelope.Refuse(envelope.BadState, fmt.Sprintf("the fleet has schema version %d", r.int(0)), "upgrade talos"))
	case r.int(10) != f.ID:
		c.fail(errUnusable("the session is another host's", connectDirectly))
		c.pg.disconnect()
	case r.text(9) != "":
		c.fail(errDatabase(r.text(9)))
		c.pg.disconnect() // a new session may get other settings, or another server
		c.pg.failure = errors.New(r.text(9))
	case f.Lineage != "" && r.text(1) != string(f.Lineage):
		c.fail(envelope.Refuse(envelope.LedgerForeign, "the database holds another fleet", "correct the URL in "+FleetFile))
	}
	s = snapshot{seen: r.int(2), audience: r.text(3), salt: r.text(4), floor: r.int(5), lost: r.text(6), now: r.int(7), taken: time.Now(), sealed: r.blob(8)}
	// Only the host that made a commit can miss it, and that one may have died with the primary.
	s.timeline = r.text(12)
	if began, _, noted := strings.Cut(s.salt, " "); noted && began != s.timeline && r.text(11) == "" && s.lost == "" {
		s.lost = "that must be assumed, since it was promoted and its replication is not synchronous"
	}
	c.pg.vetted = c.err == nil && s.lost == ""
	s.head, s.sums, s.opened = f.key.openHead(c, s.sealed)
	s.head.tag = uint32(f.ID)
	return s
}

// mark reads the mark. That must come before the snapshot, so that no commit can put it ahead.
func (f *fleet) mark() (mark, error) {
	m, err := readMark(f.dir)
	switch {
	case err != nil:
	case m.tag != uint32(f.ID):
		err = errForeign(FleetFile + " belongs to another ledger than " + markName)
	case holds(f.dir, corruptName):
		err = errCorrupt("it failed a verification")
	}
	return m, err
}

// newer reports whether the fleet has recovered since it had this audience.
func (f *fleet) newer(s snapshot, audience string) bool {
	return f.Lineage.has(s.audience, s.salt) && f.Lineage.generation(s.audience) > f.Lineage.generation(audience)
}

// loss says what the database has lost of that which this host has seen, if anything.
func (f *fleet) loss(s snapshot, m mark) string {
	older := func(audience string) bool { return s.audience != audience && !f.newer(s, audience) }
	switch {
	case len(s.sealed) == 0 || s.head.audience[0] == 0:
		return "its row is gone"
	case older(m.audience) || older(s.head.audience):
		return "the audience is not the latest that it has seen"
	case s.audience == s.head.audience && s.floor < s.head.floor:
		return "the floor is lower than it has seen"
	}
	return s.head.behind(m)
}

// begin starts a transaction on a snapshot, and fails it unless the fleet is current.
func (f *fleet) begin(c *conn, from snapshot, m mark) (*tx, *shared) {
	t, s := f.newTx(c, from)
	t.mark, t.outdated = m, from.audience != t.audience || from.floor > t.floor
	if c.err != nil {
		return t, s
	}
	if len(from.sealed) > 0 && !from.opened {
		c.fail(errCorrupt("this host did not write its head"))
	} else if loss := f.loss(from, m); loss != "" {
		loss = fmt.Sprintf("host %s finds that %s", envelope.Quote(f.Name), loss)
		f.report(c.pg, from, loss, !f.newer(from, m.audience))
		c.fail(errLost(loss))
	} else if from.lost != "" {
		c.fail(errLost(envelope.Escape(from.lost)))
	}
	return t, s
}

func errLost(cause string) error {
	return envelope.Refuse(envelope.LedgerRolledBack, "the fleet's database has lost commits: "+cause, "run `talos ledger recover`")
}

// report puts back this host's revocations, and stops the fleet unless it has recovered since the
// loss. If that fails, the next call tries again.
func (f *fleet) report(s *session, from snapshot, loss string, stop bool) {
	s.reset()
	revoked, _, _ := readOutside(f.dir)
	var names []string
	for _, leaf := range revoked {
		for _, subject := range subjects(leaf) {
			names = append(names, subject.String())
		}
	}
	_, _ = s.exchange(statement{sql: "SELECT hold(true)"}, statement{`WITH added AS (
		INSERT INTO all_revocations(subject, leaf) SELECT unnest(?), -1 ON CONFLICT DO NOTHING RETURNING 1)
		UPDATE fleet SET version = ?, lost = CASE WHEN ? AND audience = ? AND lost = '' THEN ? ELSE lost END
		WHERE $3 AND lost = '' OR EXISTS (SELECT FROM added)`, []driver.Value{names, randomID(), stop, from.audience, loss}})
}

// loadWith is load, with the answers to some queries at the same moment.
func (f *fleet) loadWith(c *conn, asked []statement, facts map[string]table) snapshot {
	if len(asked) > 0 {
		tables, err := c.pg.exchange(slices.Concat([]statement{{sql: beginSnapshot}}, asked, []statement{{sql: selectSnapshot}, {sql: "COMMIT"}})...)
		if c.fail(err); err != nil {
			return snapshot{}
		}
		for i, q := range asked {
			facts[q.key()] = tables[i+1]
		}
		c.pg.answers = map[string]table{statement{sql: selectSnapshot}.key(): tables[len(asked)+1]}
	}
	return f.load(c)
}

// present estimates the database's clock.
func (s *snapshot) present() int64 { return s.now + time.Since(s.taken).Milliseconds() }
