package ledger

import (
	"bytes"
	"fmt"
	"iter"
	"math"

	"golang.org/x/mod/sumdb/tlog"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
)

// A RawLeaf is a leaf as it is hashed, and its place in the log.
type RawLeaf struct {
	Index int64
	Data  []byte
}

const selectLeaves = "SELECT leaf, data FROM leaves"

// Leaves streams the log in order, up to its present end. An error ends the stream.
func (l *Ledger) Leaves() iter.Seq2[RawLeaf, error] {
	return stream(l, selectLeaves, nil, func(t *tx, r row) (RawLeaf, int) { return t.rawLeaf(r), len(r.blob(1)) })
}

// rawLeaf reads a row of selectLeaves.
func (t *tx) rawLeaf(r row) RawLeaf {
	progress.Count(progress.Entries)
	return RawLeaf{r.int(0), t.unseal(r.blob(1), sealedLeaf, r.int(0))}
}

// allLeaves yields the whole log in pages, and tells ahead of each leaf before it yields the page.
func (t *tx) allLeaves(ahead func(Entry)) iter.Seq2[Entry, []byte] {
	return func(yield func(Entry, []byte) bool) {
		for next := int64(math.MinInt64); ; {
			var entries []Entry
			var data [][]byte
			for r := range t.rows(selectLeaves+" WHERE leaf >= ? ORDER BY leaf"+pageLimit, next) {
				raw := t.rawLeaf(r)
				entry := Entry{Index: raw.Index, Leaf: t.parse(raw.Index, raw.Data)}
				entries, data, next = append(entries, entry), append(data, raw.Data), raw.Index+1
				ahead(entry)
			}
			for i := range entries {
				if !yield(entries[i], data[i]) {
					return
				}
			}
			if len(entries) < pageRows || t.err != nil {
				return
			}
		}
	}
}

// Stored is all that it takes to write a verdict's bundle again.
type Stored struct {
	Inclusion
	DSSE []byte
}

// Bundles streams the bundles that are not forgotten, as Leaves does.
func (l *Ledger) Bundles() iter.Seq2[Stored, error] {
	return stream(l, "SELECT leaf, data, proof, dsse FROM bundles LEFT JOIN leaves USING (leaf)", nil, func(t *tx, r row) (Stored, int) {
		index, leaf, sealed, dsse := r.int(0), t.rawLeaf(r).Data, r.blob(2), r.blob(3)
		if t.parse(index, leaf).Bundle != envelope.Sum(dsse) { // a writer may have come after the verification
			t.fail(errCorrupt(fmt.Sprintf("the stored bundle of leaf %d is not the one that it names", index)))
		}
		hashes, audience := splitProof(t.unseal(sealed, proofOf(leaf), index), index)
		proof := t.hashes(hashes)
		return Stored{Inclusion{index, leaf, proof, tlog.Tree{N: index + 1, Hash: climb(tlog.RecordHash(leaf), proof)}, audience}, dsse}, len(leaf) + len(dsse)
	})
}

// An Event is a leaf, with what else the ledger knows of it.
type Event struct {
	RawLeaf
	DSSE  []byte // a verdict's, unless it is forgotten
	Draft []byte // an open consumption's
}

// Events streams the leaves that are wanted, as Leaves does, and each run once: by its verdict, or by
// its consumption if that is open.
func (l *Ledger) Events(wanted func(leaf []byte) bool) iter.Seq2[Event, error] {
	drafts := map[int64][]byte{}
	start := func(t *tx) {
		clear(drafts)
		for r := range t.rows("SELECT leaf, draft FROM unfinished") {
			drafts[r.int(0)] = r.blob(1)
		}
	}
	return stream(l, selectLeaves, start, func(t *tx, r row) (Event, int) {
		event := Event{RawLeaf: t.rawLeaf(r)}
		draft, open := drafts[event.Index]
		// A string cannot hold this text: its quotes would be escaped.
		if !open && bytes.Contains(event.Data, []byte(`"type":"consumed"`)) || !wanted(event.Data) {
			return Event{}, 0
		}
		if stored := t.row(selectDSSE, event.Index); stored.found() {
			event.DSSE = stored.blob(0)
		}
		event.Draft = draft
		return event, len(event.Data) + len(event.DSSE)
	})
}

// A page of a stream ends at whichever comes first.
const (
	pageRows  = 256
	pageLimit = " LIMIT 256"
	pageBytes = 1 << 20
)

// stream reads a page at a time, and holds no snapshot in between: one that a slow reader held would
// keep the WAL from starting afresh. Leaves never change, so the pages add up to the log that start
// saw. decode returns a value and its size, or a size of 0 to leave the row out.
func stream[T RawLeaf | Stored | Event](l *Ledger, query string, start func(*tx), decode func(*tx, row) (T, int)) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		var next, end int64
		err := l.read(func(t *tx) error {
			if end = t.log.size; start != nil {
				start(t)
			}
			return nil
		})
		for err == nil && next < end {
			var page []T
			var after int64
			err = l.read(func(t *tx) error {
				rows, total := 0, 0
				page, after = nil, end
				for r := range t.rows(query+" WHERE leaf >= ? AND leaf < ? ORDER BY leaf"+pageLimit, next, end) {
					value, size := decode(t, r)
					if size > 0 {
						page = append(page, value)
					}
					if rows, total = rows+1, total+size; rows == pageRows || total >= pageBytes {
						after = r.int(0) + 1
						return nil
					}
				}
				return nil
			})
			next = after
			for i := 0; err == nil && i < len(page); i++ {
				if !yield(page[i], nil) {
					return
				}
			}
		}
		if err != nil {
			var none T
			yield(none, err)
		}
	}
}
