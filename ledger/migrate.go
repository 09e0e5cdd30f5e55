package ledger

import (
	"cmp"
	"database/sql/driver"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
)

// Migrate moves the SQLite ledger of dir into a new fleet in the database at url, as its first host,
// called name. Commits on this host wait meanwhile. If it is interrupted, call it again.
//
// ledger.db is retired before the fleet is committed, so the two never consume at the same time.
func Migrate(dir, url, name string) error {
	before, _ := readMember(dir, FleetFile+newSuffix)
	return enrol(dir, url, name, func(f *fleet, c *conn) error {
		l := &Ledger{dir: f.dir}
		if err := l.connectFile(); err != nil {
			return err
		}
		defer l.main.disconnect(l.db)
		l.db.exec("BEGIN")
		retired := l.db.row("SELECT version FROM head").int(0) == movedVersion
		if err := l.db.finish(nil); err != nil {
			return err
		}
		// The first attempt may have made its fleet, and two fleets must not share an audience.
		if was, err := parseURL(before.URL, 0); retired && (err != nil || was.Host != f.config.Host || was.Port != f.config.Port || was.Database != f.config.Database) {
			return envelope.Refuse(envelope.BadState, dbName+" was migrated to another database, or from another folder", "repeat the migration as it was begun")
		}
		l.db.retiring = true
		old, main := l.begin(l.db, "BEGIN IMMEDIATE")
		if err := old.finish(f.migrate(c, old, main, retired)); err != nil || c.err != nil {
			return err
		}
		return install(f.dir, FleetFile)
	})
}

func (f *fleet) migrate(c *conn, old *tx, main serial, retired bool) error {
	f.Lineage, f.ID = lineage(old.audience), f.ID&^math.MaxUint32|int64(old.tag)
	var err error
	if c.pg.config, err = parseURL(f.URL, f.ID); err != nil || old.err != nil {
		return err
	}
	if c.hasFleet() {
		if retired && f.load(c).opened {
			return f.stage()
		}
		return errTaken
	}
	c.pg.deadline = time.Time{}
	if c.err == nil {
		(&audit{tx: old}).verify()
	}
	if err := cmp.Or(c.err, old.err); err != nil {
		return err
	}
	f.found(c, old.audience, old.floor)
	c.send()
	f.load(c) // refuses a database that is not durable
	h := old.head
	if !retired {
		h.serial++ // by the commit that retires the file
	}
	f.addHost(c, h, f.copyRows(c, old))
	if c.send(); c.err != nil || old.err != nil {
		return cmp.Or(c.err, old.err)
	}
	if err := f.stage(); err != nil {
		return err
	}
	if !retired {
		old.exec("UPDATE head SET version = ?", int64(movedVersion))
		old.commit()
		old.advanceMark(f.dir, main)
		old.exec("PRAGMA wal_checkpoint(PASSIVE)") // so that ledger.db says so without its WAL
	}
	if old.err == nil {
		c.exec("COMMIT")
		c.send()
	}
	return nil
}

// copyRows writes the rows of a verified ledger, with this host's seals.
func (f *fleet) copyRows(c *conn, old *tx) (sums sums) {
	copyTable := func(name, query string, convert func(row) []driver.Value) {
		for r := range old.rows(query) {
			progress.Count(progress.Rows)
			values := convert(r)
			c.exec("INSERT INTO "+name+" VALUES(?"+strings.Repeat(", ?", len(values)-1)+")", values...)
			if len(c.pg.writes) >= pageRows {
				if c.send(); c.err != nil {
					return
				}
			}
		}
	}
	copyTable("leaves", selectLeaves, func(r row) []driver.Value {
		return []driver.Value{r.int(0), f.key.seal(r.blob(1), sealedLeaf, r.int(0))}
	})
	copyTable("bundles", "SELECT leaf, proof, dsse, data FROM bundles JOIN leaves USING (leaf)", func(r row) []driver.Value {
		return []driver.Value{r.int(0), f.key.seal(r.blob(1), proofOf(r.blob(3)), r.int(0)), r.blob(2)}
	})
	copyTable("unfinished", "SELECT * FROM unfinished", func(r row) []driver.Value {
		sums.Runs.toggle(f.key.openRun(r.int(0), r.blob(1), r.blob(2)))
		return slices.Clone(r.values)
	})
	for _, name := range []string{"consumptions", "revocations", "mentions", "stacks"} {
		copyTable(name, "SELECT * FROM "+name, func(r row) []driver.Value { return slices.Clone(r.values) })
	}
	for r := range old.rows("SELECT ref FROM stacks WHERE height = 1") {
		sums.Refs.toggle(f.key.refAt(r.text(0), old.tip(r.text(0))))
	}
	return sums
}
