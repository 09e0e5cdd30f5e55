package ledger

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/mod/sumdb/tlog"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
)

// Verify recomputes the log from its leaves, in constant memory, and checks it against the head and
// the mark. Every other row must follow from a leaf, and every leaf must have its rows. A ledger that
// fails refuses every transaction until it is recovered. One that passes completes ledger.revoked.
func (l *Ledger) Verify() (tlog.Tree, error) {
	var tree tlog.Tree
	err := l.scanVerified(func(t *tx) error {
		tree = t.log.tree()
		return nil
	})
	if err != nil {
		return tlog.Tree{}, err
	}
	return tree, nil
}

// scanVerified is scan on a snapshot that verifies.
func (l *Ledger) scanVerified(query func(*tx) error) error {
	err := l.scan(func(t *tx) error {
		if (&audit{tx: t}).verify(); t.err == nil {
			t.fail(t.keepRevocations(l.dir))
		}
		if t.err != nil {
			return t.err
		}
		return query(t)
	})
	if err == nil || envelope.ReasonOf(err) != envelope.LedgerCorrupt {
		return err
	}
	if failure := cmp.Or(writeSynced(l.path(corruptName), 0, nil), disk.Sync(l.dir)); failure != nil {
		return errCorrupt("it fails verification, and runs may go on, since that cannot be recorded: " + failure.Error())
	}
	return err
}

// An audit replays the log. It counts the rows that the leaves account for.
type audit struct {
	*tx
	consumptions, unfinished, verdicts, revocations, bundles, mentions, stacked int64

	tips map[string]Tip

	recovery *recovery // if there is one, it is told of a fork, and damaged bundles are dropped
}

// verify fails the transaction at the first flaw.
func (a *audit) verify() {
	t := a.tx
	t.checkIntegrity()
	replayed := head{audience: t.audience}
	for entry, data := range t.allLeaves(a.ahead) {
		leaf := entry.Leaf
		inclusion := replayed.apply(leaf, data)
		if entry.Index != inclusion.Index || !a.rowsAgree(inclusion.Index, leaf) || !a.refsAgree(inclusion.Index, leaf) || !a.bundleAgrees(inclusion, leaf) {
			t.fail(errCorrupt(fmt.Sprintf("leaf %d is missing or disagrees with the tables", inclusion.Index)))
		}
		if inclusion.Tree.N == t.mark.tree.N && inclusion.Tree != t.mark.tree {
			if a.recovery == nil {
				t.fail(errCorrupt("its leaves do not give the root in its mark"))
			} else {
				a.recovery.Forked = true
			}
		}
	}
	if replayed.log.size != t.log.size || !slices.Equal(replayed.log.peaks, t.log.peaks) {
		t.fail(errCorrupt("its leaves do not give its root"))
	}
	if replayed.audience != t.audience || replayed.floor != t.floor || replayed.clock != t.clock || replayed.halt != t.halt {
		t.fail(errCorrupt("its audience, floor or clock mark does not follow from the log"))
	}
	count := func(table string) int64 { return t.row("SELECT count(*) FROM " + table).int(0) }
	if count("head") != 1 || count("consumptions") != a.consumptions || count("unfinished") != a.unfinished ||
		count("revocations") != a.revocations || count("bundles") != a.bundles || a.consumptions != a.unfinished+a.verdicts ||
		count("mentions") != a.mentions || count("stacks") != a.stacked {
		t.fail(errCorrupt("it holds rows that the log does not account for"))
	}
}

const (
	selectConsumption = "SELECT leaf, verdict FROM consumptions WHERE id = ?"
	selectBundle      = "SELECT proof, dsse FROM bundles WHERE leaf = ?"
)

// ahead names the queries that a run's leaves need.
func (a *audit) ahead(e Entry) {
	if a.pg == nil {
		return
	}
	if id := identity(e.Leaf.Issuer, e.Leaf.Nonce); e.Leaf.Type == envelope.LeafConsumed || e.Leaf.Consumed {
		a.expect(selectConsumption, id[:])
	}
	if e.Leaf.Bundle != "" {
		a.expect(selectBundle, e.Index)
	}
}

func (a *audit) rowsAgree(index int64, leaf envelope.Leaf) bool {
	id := identity(leaf.Issuer, leaf.Nonce)
	consumption := func() row { return a.row(selectConsumption, id[:]) }
	switch leaf.Type {
	case envelope.LeafConsumed:
		a.consumptions++
		r := consumption()
		if !r.found() || r.int(0) != index {
			return false
		}
		if r.int(1) != stillOpen {
			return r.int(1) > index
		}
		a.unfinished++
		return a.row("SELECT 1 FROM unfinished WHERE leaf = ? AND id = ?", index, id[:]).found()
	case envelope.LeafVerdict:
		if !leaf.Consumed {
			return true
		}
		a.verdicts++
		r := consumption()
		return r.found() && r.int(1) == index
	case envelope.LeafRevoked:
		for _, s := range subjects(leaf) {
			first, found := a.revocation(s)
			if !found || first > index || first < 0 && a.pg == nil {
				return false
			}
			if first == index {
				a.revocations++
			}
		}
		return true
	default:
		return leaf.Type == envelope.LeafRecovered || aboutLayer(leaf.Type)
	}
}

func (a *audit) refsAgree(index int64, leaf envelope.Leaf) bool {
	if leaf.Layer == "" {
		return true
	}
	a.mentions++
	if !a.row("SELECT 1 FROM mentions WHERE layer = ? AND leaf = ?", string(leaf.Layer), index).found() {
		return false
	}
	if leaf.Type != envelope.LeafMerged {
		return true
	}
	if a.stacked++; a.tips == nil {
		a.tips = map[string]Tip{}
	}
	tip := a.tips[leaf.Ref].with(leaf.Applied())
	a.tips[leaf.Ref] = tip
	return tip.Hash == leaf.Stack && a.row("SELECT 1 FROM stacks WHERE ref = ? AND height = ? AND layer = ? AND hash = ? AND leaf = ?",
		leaf.Ref, tip.Height, string(leaf.Applied()), string(tip.Hash), index).found()
}

func (a *audit) bundleAgrees(inclusion Inclusion, leaf envelope.Leaf) bool {
	if leaf.Bundle == "" {
		return true
	}
	r := a.row(selectBundle, inclusion.Index)
	if !r.found() {
		return true // archived
	}
	// The log does not hold the ledger's first audience, so only its form can be checked.
	_, audience := splitProof(r.blob(0), inclusion.Index)
	if inclusion.Audience = ""; len(audience) >= audienceSize && strings.Trim(audience[:audienceSize], "0123456789abcdef") == "" {
		inclusion.Audience = audience[:audienceSize]
	}
	agrees := bytes.Equal(r.blob(0), a.key.seal(inclusion.storedProof(), proofOf(inclusion.Leaf), inclusion.Index)) && envelope.Sum(r.blob(1)) == leaf.Bundle
	if a.bundles++; !agrees && a.recovery != nil {
		a.recovery.dropped = append(a.recovery.dropped, inclusion.Index)
		return true
	}
	return agrees
}
