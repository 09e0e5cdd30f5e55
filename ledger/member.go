package ledger

import (
	"cmp"
	"crypto/rand"
	_ "embed" // for fleetSchema
	"encoding/binary"
	"os"
	"path/filepath"
	"time"

	"github.com/talos/talos/envelope"
)

// FleetFile is the file of a state folder that names its fleet's database. It holds secrets.
const FleetFile = "ledger.fleet"

//go:embed fleet.sql
var fleetSchema string

// A member is what FleetFile holds.
type member struct {
	URL     string  `json:"url"`
	Name    string  `json:"name"`
	ID      int64   `json:"id"` // its low 32 bits are the tag in the mark
	Lineage lineage `json:"lineage"`
	Secret  string  `json:"secret"`
}

// InFleet reports whether the ledger of dir is a fleet's.
func InFleet(dir string) bool { return holds(dir, FleetFile) }

// randomID is positive, and small enough for JSON.
func randomID() int64 {
	var id [8]byte
	_, _ = rand.Read(id[:]) // never fails
	return int64(binary.BigEndian.Uint64(id[:])>>12) | 1<<52
}

func readMember(dir, file string) (member, error) {
	data, err := os.ReadFile(filepath.Join(dir, file))
	if err != nil {
		return member{}, refusal(err)
	}
	m, err := envelope.Decode[member](data)
	if err != nil || m.Secret == "" { // whose text could quote the password
		return member{}, envelope.Refuse(envelope.BadState, FleetFile+" is damaged", "put a copy back, or join the fleet with a new state folder")
	}
	return m, nil
}

func openFleet(dir, file string) (*fleet, error) {
	m, err := readMember(dir, file)
	if err != nil {
		return nil, err
	}
	return m.fleet(dir)
}

func (m member) fleet(dir string) (*fleet, error) {
	config, err := parseURL(m.URL, m.ID)
	if err != nil {
		return nil, err
	}
	return &fleet{member: m, dir: dir, config: config, key: newSealer(m.Secret), readers: make(chan struct{}, maxReaders), closed: make(chan struct{})}, nil
}

// enrol readies dir to be a host, and calls work with the write lock and a connection. The folder's
// file is staged before the database is written, so that a repeat finds its own row there.
func enrol(dir, url, name string, work func(*fleet, *conn) error) error {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return refusal(err)
	}
	if name == "" || len(name) > 255 || envelope.Escape(name) != name {
		return envelope.Refuse(envelope.BadInput, "the host's name is empty, too long or not plain text", "choose another")
	}
	unlock, err := lockWriter(dir, lockWait)
	if err != nil {
		return err
	}
	defer unlock()
	m, err := readMember(dir, FleetFile+newSuffix)
	if InFleet(dir) {
		if m, err = readMember(dir, FleetFile); err != nil || m.URL != url {
			return cmp.Or(err, errOccupied(dir))
		}
		return nil
	} else if err != nil {
		m = member{ID: randomID(), Secret: rand.Text() + rand.Text()}
	}
	m.URL, m.Name = url, name
	f, err := m.fleet(dir)
	if err != nil {
		return err
	}
	defer f.close()
	return f.use(time.Now().Add(callWait), func(c *conn) error { return work(f, c) })
}

func (f *fleet) stage() error {
	data, err := envelope.Canonical(f.member)
	if err != nil {
		return envelope.Refuse(envelope.BadInput, "the database's URL is not UTF-8", "correct it")
	}
	// A repeat must not lose the secret of a row that is there, so the staged file is replaced whole.
	return cmp.Or(refusal(writeSynced(filepath.Join(f.dir, FleetFile+newSuffix+newSuffix), os.O_TRUNC, data)), install(f.dir, FleetFile+newSuffix))
}

// hasFleet reports whether the database has a fleet's tables.
func (c *conn) hasFleet() bool {
	return c.row("SELECT count(to_regclass('talos.fleet'))").int(0) == 1
}

// found begins the transaction that makes a fleet. Its rows wait for send.
func (f *fleet) found(c *conn, audience string, floor int64) {
	if c.err == nil {
		c.fail(c.pg.script("BEGIN; " + fleetSchema))
	}
	c.exec("INSERT INTO fleet VALUES(?, ?, ?, ?, "+selectTimeline+" || ' ', ?, '')", int64(fleetFormat), randomID(), string(f.Lineage), audience, floor)
}

func (f *fleet) addHost(c *conn, h head, sums sums) {
	c.exec("INSERT INTO hosts(host, name, size, clock, head) VALUES(me(), ?, ?, ?, ?)", f.Name, h.log.size, h.clock, f.key.sealHead(h, sums))
}

// send runs the writes that wait.
func (c *conn) send() {
	if c.err == nil && len(c.pg.writes) > 0 {
		_, err := c.pg.exchange(c.pg.writes...)
		c.fail(err)
	}
	c.pg.writes = nil
}

var errTaken = envelope.Refuse(envelope.BadState, "the database holds a fleet already", "join it from a new state folder with `talos init --join`, or name another database")

// CreateFleet makes a fleet in the database at url, with dir as its first host, called name. If it
// is interrupted, call it again.
func CreateFleet(dir, url, name string) error { return join(dir, url, name, "") }

// JoinFleet makes dir a host of the fleet at url, which must have this audience.
func JoinFleet(dir, url, name, audience string) error {
	if audience == "" {
		return envelope.Refuse(envelope.BadInput, "the export names no audience", "make one with `talos policy export` on a host of the fleet")
	}
	return join(dir, url, name, audience)
}

func join(dir, url, name, audience string) error {
	return enrol(dir, url, name, func(f *fleet, c *conn) error {
		if holds(f.dir, dbName, walName, revokedName, corruptName) || holds(f.dir, markName) && !holds(f.dir, FleetFile+newSuffix) {
			return errOccupied(f.dir)
		}
		switch {
		case c.hasFleet():
			f.Lineage = lineage(c.row("SELECT lineage FROM fleet").text(0))
		case audience != "":
			return envelope.Refuse(envelope.LedgerMissing, "the database holds no fleet", "check the URL, or make a fleet without --join")
		default:
			f.Lineage = lineage(envelope.NewID())
			f.found(c, string(f.Lineage), 0)
			c.send()
		}
		founds := c.err == nil && c.pg.raw.TxStatus() != 'I'
		s := f.load(c)
		switch {
		case c.err != nil:
			return c.err
		case audience == "" && !founds && !s.opened:
			return errTaken
		case audience != "" && s.audience != audience || !f.Lineage.has(s.audience, s.salt) || len(s.audience) != audienceSize:
			return envelope.Refuse(envelope.AudienceMismatch, "the export is not of this database's fleet, or is from before a recovery",
				"check the URL, and make a new one with `talos policy export`")
		case !s.opened:
			s.head.audience = s.audience
			f.addHost(c, s.head, sums{})
		}
		if founds {
			c.exec("COMMIT")
		}
		c.fail(f.stage())
		if c.send(); c.err != nil {
			return c.err
		}
		return installMark(f.dir, s.head.markAt(0), markName, FleetFile)
	})
}

// A Host is one state folder of a fleet, as the database tells it.
type Host struct {
	Name   string `json:"name"`
	Self   bool   `json:"self"`
	Leaves int64  `json:"leaves"`
	Open   int64  `json:"open"`  // runs without a verdict
	Clock  int64  `json:"clock"` // its clock mark, in Unix milliseconds
	Note   []byte `json:"-"`     // what it last announced
}

// Hosts lists the fleet's hosts by name, and none for SQLite.
func (l *Ledger) Hosts() (hosts []Host, err error) {
	f := l.fleet.Load()
	if f == nil {
		return nil, nil
	}
	err = f.read(func(t *tx) error {
		hosts = nil
		for r := range t.rows(`SELECT name, host, size, (SELECT count(*) FROM all_unfinished WHERE host = h.host), clock, note
			FROM hosts h WHERE host > 0 ORDER BY name, host`) {
			hosts = append(hosts, Host{r.text(0), r.int(1) == f.ID, r.int(2), r.int(3), r.int(4), r.blob(5)})
		}
		return nil
	})
	return hosts, err
}

// Announce leaves a note for Hosts. Whoever can write to the database can forge one.
func (l *Ledger) Announce(note []byte) error {
	if l.fleet.Load() == nil {
		return nil
	}
	return l.write(func(t *tx) error {
		t.exec("UPDATE hosts SET note = ? WHERE host = me()", note)
		return nil
	})
}
