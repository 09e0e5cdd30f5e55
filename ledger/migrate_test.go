package ledger

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
)

func claimNow(l *Ledger, n int) Claim { return claimAt(l.Audience(), n, time.Now()) }

// usedLedger returns an SQLite ledger with a row in each table.
func usedLedger(t *testing.T) *Ledger {
	dir := t.TempDir()
	check(Create(dir))
	l := open(t, dir)
	check(run(l, claimNow(l, 0)))
	check(l.Revoke(Revocation{Decision: "d1"}, time.Now()))
	must(l.Consume(claimNow(l, 2))).Release()
	must(l.Move(layerLeaf(envelope.LeafMerged, "a"), Tip{}, nil))
	return l
}

func testMigrationKeepsTheLogWhileRunsGoOn(t *testing.T) {
	l, url := usedLedger(t), newDatabase(t)
	before, running := must(l.Head()), must(l.Consume(claimNow(l, 3)))
	var stop atomic.Bool
	var load sync.WaitGroup
	last := 10
	load.Go(func() {
		for ; !stop.Load(); last++ {
			check(run(l, claimNow(l, last)))
		}
	})
	check(Migrate(l.dir, url, "first"))
	stop.Store(true)
	load.Wait()
	check(Migrate(l.dir, url, "first"))
	if must(l.Revoked(running)) || must(l.Tip("main")).Height != 1 {
		t.Fatal("the run was ended, or the ref is lost")
	}
	must(finish(l, running))
	must(finish(l, must(l.Orphans())[0].Consumption))
	must(l.Verify())
	var log frontier
	for leaf, err := range l.Leaves() {
		if log.append(must(leaf, err).Data); log.size == before.N && log.tree() != before.Tree {
			t.Fatal("the log does not carry on")
		}
	}
	other := open(t, joined(t, l.dir, "second"))
	wantReason(t, run(other, claimNow(l, 1)), envelope.DecisionRevoked)
	for n := 10; n < last; n++ {
		wantReason(t, run(other, claimNow(l, n)), envelope.Replayed)
	}
	// The old file refuses with the mark of today, and with its own.
	check(os.Remove(l.path(FleetFile)))
	_, err := Open(l.dir)
	wantText(t, err, envelope.BadState, "migrated")
	_, err = Recover(l.dir, time.Now())
	wantText(t, err, envelope.BadState, "migrated")
	wantReason(t, Migrate(l.dir, newDatabase(t), "first"), envelope.BadState)
}

func migrateForever(dir string, _ int) {
	fmt.Println("ready")
	check(Migrate(dir, string(must(os.ReadFile(filepath.Join(dir, "url")))), "first"))
	time.Sleep(time.Minute)
}

func testInterruptedMigrationCanBeRepeated(t *testing.T) {
	random, p := rand.New(rand.NewPCG(5, 6)), newProxy(t)
	took := 50 * time.Millisecond
	for round := range 8 {
		l, url := usedLedger(t), newDatabase(t)
		check(l.Close())
		if fates := []fate{cutBefore, cutAfter}; round < len(fates) {
			url = urlAt(p.port, sql(url, "SELECT current_database()"))
			p.once("COMMIT", fates[round])
			start := time.Now()
			wantReason(t, Migrate(l.dir, url, "first"), envelope.LedgerUnavailable)
			took = time.Since(start)
			_, err := Open(l.dir)
			wantText(t, err, envelope.BadState, "repeat")
			wantReason(t, Migrate(l.dir, newDatabase(t), "first"), envelope.BadState)
		} else {
			check(os.WriteFile(l.path("url"), []byte(url), 0o600))
			kill(t, child("migrate", l.dir, 0), random, took*3/2)
		}
		ran := false
		if between, err := Open(l.dir); err == nil {
			check(run(between, claimNow(l, 9)))
			ran = between.Close() == nil
		}
		check(Migrate(l.dir, url, "first"))
		l = open(t, l.dir)
		wantReason(t, run(l, claimNow(l, 0)), envelope.Replayed)
		if err := run(l, claimNow(l, 9)); ran != (answer(err) == envelope.Replayed) {
			t.Fatalf("ran before: %v, now: %v", ran, err)
		}
		must(l.Verify())
	}
}
