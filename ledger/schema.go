package ledger

import (
	"fmt"

	"github.com/talos/talos/envelope"
)

const (
	schemaVersion = 2
	movedVersion  = 1000 // of a file whose ledger is now a fleet's
)

// Everything but the leaves, the drafts and the DSSEs follows from the leaves; Verify checks that.
// A column named leaf or verdict holds an index into the log.
const schema = `
CREATE TABLE head(version INT, tag INT, serial INT, audience TEXT, size INT, peaks BLOB, floor INT, clock INT, halt INT);
CREATE TABLE leaves(leaf INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE consumptions(id BLOB PRIMARY KEY, leaf INT, verdict INT) WITHOUT ROWID;
CREATE TABLE unfinished(leaf INTEGER PRIMARY KEY, id BLOB, draft BLOB);
CREATE TABLE bundles(leaf INTEGER PRIMARY KEY, proof BLOB, dsse BLOB);
CREATE TABLE revocations(subject TEXT PRIMARY KEY, leaf INT) WITHOUT ROWID;` + refSchema

// refSchema is what version 2 has beyond version 1.
const refSchema = `
CREATE TABLE mentions(layer TEXT, leaf INT, PRIMARY KEY(layer, leaf)) WITHOUT ROWID;
CREATE TABLE stacks(ref TEXT, height INT, layer TEXT, hash TEXT, leaf INT, PRIMARY KEY(ref, height)) WITHOUT ROWID`

// A serial counts commits. It has the 32 bits of SQLite's user_version, and wraps around.
type serial uint32

func (s serial) before(other serial) bool { return int32(s-other) < 0 }

// A stamp says which ledger a file belongs to, and how new it is.
type stamp struct {
	tag    uint32 // random; unlike the audience, it outlives a recovery that keeps the log
	serial serial
}

// head is the one row that every commit rewrites. Times are Unix milliseconds.
type head struct {
	stamp
	audience string
	log      frontier
	floor    int64 // envelopes issued at or before it are void
	clock    int64 // the latest time at which one was consumed
	halt     int64 // runs consumed before this leaf must end
}

// apply moves h past one leaf, and returns the leaf's proof.
func (h *head) apply(leaf envelope.Leaf, data []byte) Inclusion {
	index := h.log.size
	switch {
	case leaf.Type == envelope.LeafConsumed:
		h.clock = max(h.clock, leaf.Time)
	case leaf.Type == envelope.LeafRevoked && leaf.Floor != 0:
		h.floor, h.halt = leaf.Floor, index
	case leaf.Type == envelope.LeafRecovered:
		h.audience, h.floor, h.clock, h.halt = leaf.Audience, leaf.Floor, leaf.Time, index
	}
	proof := h.log.append(data)
	return Inclusion{Index: index, Leaf: data, Proof: proof, Tree: h.log.tree(), Audience: h.audience}
}

// A tx is a transaction, and the head as it has left it so far.
type tx struct {
	*conn
	head
	storage
	mark mark    // as it was before the transaction began
	key  *sealer // nil for SQLite

	outdated bool // the schema was, or the host is behind its fleet, until a transaction that writes commits
}

// begin starts a transaction. It first drops SQLite's cached pages, which would hide that a file
// was overwritten in place.
func (c *conn) begin(statement string) *tx {
	c.exec("PRAGMA shrink_memory; " + statement)
	r := c.row("SELECT version, tag, serial, audience, size, peaks, floor, clock, halt FROM head")
	version := r.int(0)
	switch {
	case version == 1 && statement == "BEGIN IMMEDIATE":
		c.exec(refSchema + "; UPDATE head SET version = 2")
	case version == movedVersion:
		if !c.retiring {
			c.fail(errMoved)
		}
	case version < 1 || version > schemaVersion:
		c.fail(envelope.Refuse(envelope.BadState, fmt.Sprintf("the ledger has schema version %d", version), "upgrade talos"))
	}
	h := head{
		stamp: stamp{uint32(r.int(1)), serial(r.int(2))}, audience: r.text(3),
		log: frontier{r.int(4), c.hashes(r.blob(5))}, floor: r.int(6), clock: r.int(7), halt: r.int(8),
	}
	if !h.log.valid() {
		c.fail(errCorrupt("the log's size and its peaks disagree"))
		h.log = frontier{}
	}
	return &tx{conn: c, head: h, storage: local{c}, outdated: version < schemaVersion}
}

// append adds a leaf to the log.
func (t *tx) append(leaf envelope.Leaf) Inclusion {
	data, err := envelope.Canonical(leaf)
	t.fail(err)
	t.exec("INSERT INTO leaves VALUES(?, ?)", t.log.size, t.key.seal(data, sealedLeaf, t.log.size))
	if leaf.Layer != "" {
		t.exec("INSERT INTO mentions VALUES(?, ?)", string(leaf.Layer), t.log.size)
	}
	return t.apply(leaf, data)
}

// leaf returns a leaf that must exist.
func (t *tx) leaf(index int64) envelope.Leaf {
	return t.parse(index, t.unseal(t.row(selectLeaf, index).blob(0), sealedLeaf, index))
}

const (
	selectLeaf = "SELECT data FROM leaves WHERE leaf = ?"
	selectDSSE = "SELECT dsse FROM bundles WHERE leaf = ?"
)

func (c *conn) parse(index int64, data []byte) envelope.Leaf {
	leaf, err := envelope.ParseLeaf(data)
	if err != nil {
		c.fail(errCorrupt(fmt.Sprintf("leaf %d cannot be read", index)))
	}
	return leaf
}

// commit makes the transaction durable. The serial goes into the file's header too, where it can be
// read without the WAL.
func (t *tx) commit() {
	t.serial++
	t.exec("UPDATE head SET serial = ?, audience = ?, size = ?, peaks = ?, floor = ?, clock = ?, halt = ?",
		int64(t.serial), t.audience, t.log.size, packHashes(t.log.peaks), t.floor, t.clock, t.halt)
	t.exec(fmt.Sprintf("PRAGMA user_version=%d; COMMIT", int32(t.serial)))
}
