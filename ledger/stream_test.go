package ledger

import "testing"

func TestPagesAddUpToTheLogAndListEachRunOnce(t *testing.T) {
	l := open(t, newDir(t))
	live := must(l.Consume(claimAt(l.Audience(), 0, epoch)))
	const leaves = 2*pageRows + 2
	fill(l, leaves)
	var next int64
	for leaf, err := range l.Leaves() {
		if check(err); leaf.Index != next {
			t.Fatalf("leaf %d in the place of %d", leaf.Index, next)
		}
		next++
	}
	var events, drafts int
	for event, err := range l.Events(func([]byte) bool { return true }) {
		if check(err); event.Draft != nil {
			drafts++
			must(finish(l, live)) // past the stream's end
		}
		events++
	}
	if next != leaves+1 || events != leaves/2+1 || drafts != 1 {
		t.Fatalf("%d leaves, %d events, %d open", next, events, drafts)
	}
}
