package ledger

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/mod/sumdb/tlog"
	"pgregory.net/rapid"

	"github.com/talos/talos/envelope"
)

func TestFrontierAgreesWithTlogAtEverySize(t *testing.T) {
	for seed := range 4 {
		var f frontier
		var stored []tlog.Hash
		reader := tlog.HashReaderFunc(func(indexes []int64) (hashes []tlog.Hash, _ error) {
			for _, i := range indexes {
				hashes = append(hashes, stored[i])
			}
			return hashes, nil
		})
		if f.tree().Hash != must(tlog.TreeHash(0, reader)) {
			t.Fatal("the empty root differs")
		}
		for i, leaf := range rapid.SliceOfN(rapid.SliceOf(rapid.Byte()), 520, 520).Example(seed) {
			n := int64(i)
			stored = append(stored, must(tlog.StoredHashes(n, leaf, reader))...)
			proof := f.append(leaf)
			if !f.valid() || f.tree().Hash != must(tlog.TreeHash(n+1, reader)) || !slices.Equal(proof, must(tlog.ProveRecord(n+1, n, reader))) {
				t.Fatalf("seed %d: leaf %d differs", seed, n)
			}
		}
	}
}

func TestReplayCarriesTheFirstOutcome(t *testing.T) {
	l := open(t, newDir(t))
	first := func() *Entry {
		// Another payload with the same issuer and nonce, presented after it has expired.
		late := claimAt(l.Audience(), 1, epoch.Add(time.Second))
		late.Now = epoch.Add(time.Hour)
		_, err := l.Consume(late)
		wantReason(t, err, envelope.Replayed)
		replay, _ := errors.AsType[*ReplayError](err)
		if consumed, entry, err := l.Outcome("local", nonce(1)); !consumed || err != nil || (entry == nil) != (replay.First == nil) {
			t.Fatalf("Outcome: %v, %v, %v", consumed, entry, err)
		}
		return replay.First
	}
	c := must(l.Consume(claim(l.Audience(), 1)))
	if first() != nil {
		t.Fatal("an open run has a verdict")
	}
	in := must(finish(l, c))
	check(tlog.CheckRecord(in.Proof, in.Tree.N, in.Tree.Hash, in.Index, tlog.RecordHash(in.Leaf)))
	if entry := first(); entry.Index != in.Index || entry.Leaf.Verdict != envelope.Allow {
		t.Fatalf("got %+v", entry)
	}
	_, err := finish(l, c)
	wantReason(t, err, envelope.EvidenceFailed)
	if consumed, _, err := l.Outcome("other", nonce(1)); consumed || err != nil {
		t.Fatalf("another issuer's nonce: %v, %v", consumed, err)
	}
	if must(l.Verify()) != in.Tree {
		t.Fatal("the log moved")
	}
}

func TestEachRefusalHasItsReasonAndChangesNothing(t *testing.T) {
	l := open(t, newDir(t))
	audience := l.Audience()
	at := func(c Claim, now time.Time) Claim { c.Now = now; return c }
	setClock(l.dir, epoch.Add(-time.Hour))
	check(l.Revoke(Revocation{All: true}, epoch.Add(-time.Hour)))
	setClock(l.dir, epoch)
	runs(l, 0, 1)
	garbled := claim(audience, 1)
	garbled.Approvers[0].Name = "\xff"
	before := must(l.Head())
	for _, c := range []struct {
		claim  Claim
		reason envelope.Reason
	}{
		{claim(envelope.NewID(), 1), envelope.AudienceMismatch},
		{claimAt(audience, 1, epoch.Add(-time.Hour)), envelope.BelowFloor},
		{at(claim(audience, 1), epoch.Add(-30001*time.Millisecond)), envelope.ClockRolledBack},
		{at(claim(audience, 1), epoch.Add(5*time.Minute)), envelope.Expired},
		{at(claimAt(audience, 1, epoch.Add(-5*time.Minute)), epoch.Add(-time.Second)), envelope.Expired},
		{at(claim(audience, 1), time.Time{}), envelope.NoClock},
		{garbled, envelope.BadInput},
		{Claim{}, envelope.InternalError},
	} {
		wantReason(t, run(l, c.claim), c.reason)
	}
	if must(l.Verify()) != before.Tree {
		t.Fatal("a refusal changed the log")
	}
	ahead := refusalLeaf
	ahead.Time = epoch.Add(time.Hour).UnixMilli()
	must(l.Record(ahead, nil, nil))
	check(run(l, at(claim(audience, 1), epoch.Add(-30*time.Second))))
}

func TestRevocationRefusesNewRunsAndEndsOpenOnes(t *testing.T) {
	for name, c := range map[string]struct {
		revoke func(Claim) Revocation
		reason envelope.Reason
		narrow bool
	}{
		"issuer":   {func(Claim) Revocation { return Revocation{Key: issuerKey.Public().ID()} }, envelope.KeyRevoked, false},
		"approver": {func(Claim) Revocation { return Revocation{Key: approverKey} }, envelope.KeyRevoked, false},
		"envelope": {func(c Claim) Revocation { return Revocation{Envelope: c.Envelope.Digest()} }, envelope.EnvelopeRevoked, true},
		"decision": {func(c Claim) Revocation { return Revocation{Decision: c.Envelope.Payload().Decision} }, envelope.DecisionRevoked, true},
		"all":      {func(Claim) Revocation { return Revocation{All: true} }, envelope.BelowFloor, false},
	} {
		t.Run(name, func(t *testing.T) {
			dir := newDir(t)
			l, admin := open(t, dir), open(t, peer(t, dir))
			started, waiting := claim(l.Audience(), 1), claim(l.Audience(), 2)
			running, bystander := must(l.Consume(started)), must(l.Consume(claim(l.Audience(), 3)))
			if must(l.Revoked(running)) {
				t.Fatal("revoked too early")
			}
			check(admin.Revoke(c.revoke(started), epoch))
			check(admin.Revoke(c.revoke(waiting), epoch))
			if !must(l.Revoked(running)) || must(l.Revoked(bystander)) == c.narrow {
				t.Fatal("the wrong runs end")
			}
			wantReason(t, run(l, waiting), c.reason)
			must(finish(l, running))
			must(l.Verify())
		})
	}
}

func TestWorkGoesOnRightAfterRevokingAll(t *testing.T) {
	l := open(t, newDir(t))
	setClock(l.dir, time.Time{})
	for n := range 20 {
		check(l.Revoke(Revocation{All: true}, time.Now()))
		if c := must(l.Consume(claimAt(l.Audience(), n, time.Now()))); must(l.Revoked(c)) {
			t.Fatal("an earlier revocation ended the run")
		}
	}
}

func TestFloorReachesTheClockMark(t *testing.T) {
	l := open(t, newDir(t))
	runs(l, 0, 1)
	check(l.Revoke(Revocation{All: true}, epoch.Add(-5*time.Millisecond)))
	wantReason(t, run(l, claim(l.Audience(), 1)), envelope.BelowFloor)
}

func TestRevocationThatCouldMatchNothingIsRefused(t *testing.T) {
	l := open(t, newDir(t))
	for _, r := range []Revocation{{}, {Note: "x"}, {Key: "ada"}, {Key: approverKey + "\n"}, {Envelope: "x"}, {Decision: "a\nb"}, {All: true, Note: "\xff"}} {
		wantReason(t, l.Revoke(r, epoch), envelope.BadInput)
	}
}

func TestRecordRefusesALeafThatWouldNotVerify(t *testing.T) {
	l := open(t, newDir(t))
	c, other := must(l.Consume(claim(l.Audience(), 1))), must(l.Consume(claim(l.Audience(), 2)))
	leaf, dsse := verdict(c)
	refused := func(_ Inclusion, err error) { t.Helper(); wantReason(t, err, envelope.InternalError) }
	refused(l.Record(leaf, dsse, other))
	refused(l.Record(leaf, dsse, nil))
	refused(l.Record(leaf, dsse[1:], c))
	refused(l.Record(c.Leaf, nil, nil))
	refused(l.Record(refusalLeaf, nil, c))
}

func TestOrphanGoesToOneCaller(t *testing.T) {
	dir := newDir(t)
	l, other := open(t, dir), open(t, dir)
	for n, draft := range []string{"draft", ""} {
		claim := claim(l.Audience(), n)
		claim.Draft = []byte(draft)
		c := must(l.Consume(claim))
		if len(must(l.Orphans()))+len(must(other.Orphans())) != 0 {
			t.Fatal("a live run is an orphan")
		}
		c.Release()
		c.Release()
		orphans := must(other.Orphans())
		if len(orphans) != 1 || string(orphans[0].Draft) != draft || len(must(l.Orphans())) != 0 {
			t.Fatalf("got %v", orphans)
		}
		must(finish(other, orphans[0].Consumption))
	}
	must(l.Verify())
}

func TestGoroutinesShareCommitsAndNoLiveRunIsAnOrphan(t *testing.T) {
	dir := newDir(t)
	l, other := open(t, dir), open(t, dir)
	var group sync.WaitGroup
	for range 16 {
		group.Go(func() {
			for n := range 40 {
				if err := run(l, claim(l.Audience(), n)); err != nil && envelope.ReasonOf(err) != envelope.Replayed {
					t.Error(err)
				}
				if orphans := must(other.Orphans()); len(orphans) > 0 {
					t.Errorf("orphans: %v", orphans)
				}
			}
		})
	}
	group.Wait()
	if size := must(l.Verify()).N; size != 80 {
		t.Fatalf("%d leaves", size)
	}
}

func TestStreamsAreSnapshotsAndForgetDropsOnlyBundles(t *testing.T) {
	l := open(t, newDir(t))
	runs(l, 0, 5)
	head := must(l.Head())
	var f frontier
	for leaf, err := range l.Leaves() {
		f.append(must(leaf, err).Data)
		must(l.Record(refusalLeaf, nil, nil))
	}
	if f.tree() != head.Tree {
		t.Fatal("the leaves are not those of the snapshot")
	}
	for range l.Leaves() {
		break
	}
	for _, want := range []int{5, 0} {
		got := 0
		for s, err := range l.Bundles() {
			check(err)
			check(tlog.CheckRecord(s.Proof, s.Tree.N, s.Tree.Hash, s.Index, tlog.RecordHash(s.Leaf)))
			if must(envelope.ParseLeaf(s.Leaf)).Bundle == envelope.Sum(s.DSSE) {
				got++
			}
			check(l.Forget(s.Index))
		}
		if got != want {
			t.Fatalf("%d bundles, want %d", got, want)
		}
	}
	must(l.Verify())
	wantReason(t, run(l, claim(l.Audience(), 0)), envelope.Replayed)
}

func TestFilesArePrivateAndNeverOverwritten(t *testing.T) {
	dir := newDir(t)
	l := open(t, dir)
	check(l.Revoke(Revocation{Decision: "d"}, epoch))
	check(l.Backup(filepath.Join(dir, "backup")))
	wantReason(t, l.Backup(filepath.Join(dir, "backup")), envelope.BadInput)
	wantReason(t, Create(dir), envelope.BadState)
	entries := must(os.ReadDir(dir))
	for _, entry := range entries {
		if mode := must(entry.Info()).Mode(); mode != 0o600 || len(entries) != 7 {
			t.Errorf("%s has mode %s", entry.Name(), mode)
		}
	}
	check(l.Close())
	check(l.Close())
	wantReason(t, run(l, claim(l.Audience(), 1)), envelope.LedgerUnavailable)
	check(os.Remove(l.path(dbName)))
	wantReason(t, Create(dir), envelope.BadState)
}

func TestInterruptedCreateIsFinishedByTheNext(t *testing.T) {
	for _, staged := range [][]string{{markName}, {markName, dbName}} {
		dir := newDir(t)
		for _, name := range staged {
			check(os.Rename(filepath.Join(dir, name), filepath.Join(dir, name+newSuffix)))
		}
		if _, err := Open(dir); err == nil {
			t.Fatal("half a ledger opened")
		}
		check(Create(dir))
		runs(open(t, dir), 0, 1)
	}
}

func TestWaitForTheWriteLockIsBounded(t *testing.T) {
	dir := newDir(t)
	unlock := must(lockWriter(dir, lockWait))
	_, err := lockWriter(dir, time.Millisecond)
	wantReason(t, err, envelope.LedgerUnavailable)
	unlock()
	runs(open(t, dir), 0, 1)
}

func TestSerialWrapsAround(t *testing.T) {
	for _, start := range []serial{1<<31 - 10, 1<<32 - 10} {
		dir := t.TempDir()
		check(build(dir, func(t *tx) { t.serial = start }))
		runs(open(t, dir), 0, 30)
	}
}
