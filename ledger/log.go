package ledger

import (
	"math/bits"

	"golang.org/x/mod/sumdb/tlog"

	"github.com/talos/talos/envelope"
)

// An Inclusion proves that a leaf is the last of a tree.
type Inclusion struct {
	Index    int64
	Leaf     []byte
	Proof    []tlog.Hash
	Tree     tlog.Tree // of size Index+1
	Audience string    // the ledger's at that size, which names the log in a checkpoint
}

// storedProof is what the table of bundles holds of in. A stored row may end before the audience.
func (in Inclusion) storedProof() []byte { return append(packHashes(in.Proof), in.Audience...) }

// splitProof is the inverse. A proof has a hash for each set bit of its index.
func splitProof(stored []byte, index int64) (hashes []byte, audience string) {
	size := min(len(stored), bits.OnesCount64(uint64(index))*tlog.HashSize)
	return stored[:size], string(stored[size:])
}

// checkLeaf refuses a leaf before it can fail a commit that others share.
func checkLeaf(leaf envelope.Leaf) error {
	if leaf.Time <= 0 && leaf.Type != envelope.LeafVerdict { // a verdict may be about just that
		return envelope.Refuse(envelope.NoClock, "the clock is not set", "set it and try again")
	}
	if _, err := envelope.Canonical(leaf); err != nil {
		return envelope.Refuse(envelope.BadInput, "text for the log is not UTF-8", "correct it and try again")
	}
	return nil
}

// Record appends a verdict to the log durably, and stores the DSSE that leaf.Bundle is the digest
// of, if there is one. The verdict of a run closes its consumption, which can happen only once, and
// releases it. A refusal closes nil.
func (l *Ledger) Record(leaf envelope.Leaf, dsse []byte, closes *Consumption) (Inclusion, error) {
	if leaf.Version != envelope.LeafVersion || leaf.Type != envelope.LeafVerdict || leaf.Consumed != (closes != nil) ||
		closes != nil && closes.id != identity(leaf.Issuer, leaf.Nonce) || len(dsse) > 0 && leaf.Bundle != envelope.Sum(dsse) {
		return Inclusion{}, envelope.Refuse(envelope.InternalError, "the leaf is not the verdict of this bundle and consumption", reportBug)
	}
	if err := checkLeaf(leaf); err != nil {
		return Inclusion{}, err
	}
	var inclusion Inclusion
	err := l.write(func(t *tx) (err error) {
		inclusion, err = t.record(leaf, dsse, closes)
		return err
	})
	if err != nil {
		return Inclusion{}, err
	}
	closes.Release()
	return inclusion, nil
}

func (t *tx) record(leaf envelope.Leaf, dsse []byte, closes *Consumption) (Inclusion, error) {
	if closes != nil {
		if !t.closeConsumption(closes, Entry{Index: t.log.size, Leaf: leaf}) {
			return Inclusion{}, envelope.Refuse(envelope.EvidenceFailed, "the run has a verdict already, or a recovery lost its consumption",
				"look it up with `talos audit`")
		}
	}
	inclusion := t.append(leaf)
	if len(dsse) > 0 {
		t.exec("INSERT INTO bundles VALUES(?, ?, ?)", inclusion.Index, t.key.seal(inclusion.storedProof(), proofOf(inclusion.Leaf), inclusion.Index), dsse)
	}
	return inclusion, nil
}

// A Head is the size and the root of the log, and the ledger's audience at that size.
type Head struct {
	tlog.Tree
	Audience string
}

// Head returns where the log ends.
func (l *Ledger) Head() (head Head, err error) {
	err = l.read(func(t *tx) error {
		head = Head{t.log.tree(), t.audience}
		return nil
	})
	return head, err
}

// Forget drops the stored bundles of these leaves, once the caller has archived them. The leaves
// and the consumptions stay, and so does a bundle that attests a layer.
func (l *Ledger) Forget(indexes ...int64) error {
	return l.write(func(t *tx) error {
		for _, index := range indexes {
			t.expect(selectLeaf, index)
		}
		for _, index := range indexes {
			if t.leaf(index).Layer == "" {
				t.exec("DELETE FROM bundles WHERE leaf = ?", index)
			}
		}
		return nil
	})
}
