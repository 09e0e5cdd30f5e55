package ledger

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
)

func TestFleet(t *testing.T) {
	usePostgres(t)
	// Those that restart the server come first: that takes longer with each database.
	runAll(t, testHistoriesUnderFaultsAreLinearizable, testUndurableDatabaseIsRefused)
	var waits sync.WaitGroup
	defer waits.Wait()
	waits.Go(func() { runAll(t, testBlackHoleRefusesAndStaleConnectionsDoNot) })
	runAll(t, testRacingHostsRunEachEnvelopeOnce, testLoserGetsTheOutcomeFromTheOtherHost, testRunTakesTwoRoundTripsAndWatchersShareTheirs,
		testWrongClockHarmsOnlyItsHost, testUnconfirmedCommitNeverRunsAndBecomesAnOrphan,
		testStalledHostHoldsUpNobody, testLostCommitsStopTheFleetUntilRecovery, testOldAudienceCannotBeSwappedIn,
		testDatabaseWriterGetsNothingSigned, testOtherHostsRefsAndLayersAreRefusedByName, testJoiningIsRepeatableAndChecked,
		testErrorsHoldNoPassword, testMigrationKeepsTheLogWhileRunsGoOn, testInterruptedMigrationCanBeRepeated,
		testRefusalThatRestsOnItsOwnCommitSeesAnEarlierRun, testAnotherHostsRevocationIsKeptOnlyInThisHostsWords,
		testRowsThatAreFiledUnderAnotherLeafAreRefused, testFailureToConnectSaysWhatToMend, testScanOutlivesAStaleConnection,
		testSessionOfAnotherHostIsRefused)
}

func twoHosts(t *testing.T) (a, b *Ledger) {
	dir := newDir(t)
	return open(t, dir), open(t, joined(t, dir, "second"))
}

func wantText(t *testing.T, err error, reason envelope.Reason, text string) {
	t.Helper()
	if wantReason(t, err, reason); !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), password) {
		t.Fatalf("got %q, want %q in it and no password", err, text)
	}
}

func testRacingHostsRunEachEnvelopeOnce(t *testing.T) {
	dir := newDir(t)
	var claims [120]Claim
	var ran [len(claims)]atomic.Int64
	for n := range claims {
		claims[n] = claim(must(Audience(dir)), n)
	}
	var group sync.WaitGroup
	var hosts []*Ledger
	for h := range 4 {
		hosts = append(hosts, open(t, joined(t, dir, fmt.Sprint("host", h))))
	}
	for client := range 32 { // each host has the eight envelopes of a round in another order
		group.Go(func() {
			for n := client / 4 * (2*(client%4) + 1) % 8; n < len(claims); n += 8 {
				if err := run(hosts[client%4], claims[n]); err == nil {
					ran[n].Add(1)
				} else if answer(err) != envelope.Replayed {
					t.Error(err)
				}
			}
		})
	}
	group.Wait()
	for n := range ran {
		if ran[n].Load() != 1 {
			t.Errorf("envelope %d ran %d times", n, ran[n].Load())
		}
	}
	for _, l := range hosts {
		must(l.Verify())
	}
}

func testLoserGetsTheOutcomeFromTheOtherHost(t *testing.T) {
	a, b := twoHosts(t)
	first := func() *Entry {
		replay, _ := errors.AsType[*ReplayError](run(b, claim(b.Audience(), 1)))
		return replay.First
	}
	c := must(a.Consume(claim(a.Audience(), 1)))
	if c.Release(); first() != nil || len(must(b.Orphans())) != 0 {
		t.Fatal("the other host's open run has a verdict, or is this one's orphan")
	}
	if in, entry := must(finish(a, c)), first(); entry.Host != "first" || entry.Index != in.Index || entry.Leaf.Verdict != envelope.Allow {
		t.Fatalf("got %+v", entry)
	}
	check(b.Announce([]byte("note")))
	if hosts := must(a.Hosts()); len(hosts) != 2 || !hosts[0].Self || hosts[0].Leaves != 2 || string(hosts[1].Note) != "note" {
		t.Fatalf("got %+v", hosts)
	}
}

func testRunTakesTwoRoundTripsAndWatchersShareTheirs(t *testing.T) {
	p := newProxy(t)
	l := open(t, p.front(newDir(t)))
	// The host's own watch asks each second, perhaps on a new connection.
	within := func(want int64, work func()) {
		before, start := p.trips.Load(), time.Now()
		work()
		if got := p.trips.Load() - before; got > want+3+int64(time.Since(start)/pollGap) {
			t.Fatalf("%d round trips, want %d", got, want)
		}
	}
	within(100, func() { runs(l, 0, 50) })
	c := must(l.Consume(claim(l.Audience(), 50)))
	within(0, func() {
		var group sync.WaitGroup
		for range 500 {
			group.Go(func() { must(l.Revoked(c)) })
		}
		group.Wait()
	})
	within(25, func() { must(l.Verify()) })
}

func testWrongClockHarmsOnlyItsHost(t *testing.T) {
	good, wrong := twoHosts(t)
	audience, future, past := good.Audience(), epoch.AddDate(1, 0, 0), epoch.Add(-time.Hour)
	wantReason(t, run(wrong, claimAt(audience, 1, future)), envelope.ClockRolledBack)
	wantReason(t, run(wrong, claimAt(audience, 1, past)), envelope.ClockRolledBack)
	check(wrong.Revoke(Revocation{All: true}, past))
	wantReason(t, run(good, claim(audience, 1)), envelope.BelowFloor)
	check(wrong.Revoke(Revocation{All: true}, future))
	check(run(good, claimAt(audience, 1, epoch.Add(10*time.Millisecond))))
	audience = must(Recover(wrong.dir, future)).Audience
	check(run(good, claimAt(audience, 2, epoch.Add(time.Second))))
	check(run(wrong, claimAt(audience, 3, epoch.Add(time.Second))))
	// The host's last reading of the database's clock is from before the envelope expired.
	late, expiry := claimAt(audience, 4, epoch.Add(time.Second)), epoch.Add(time.Second+5*time.Minute)
	setClock(good.dir, expiry.Add(-20*time.Second))
	check(run(good, claimAt(audience, 5, expiry.Add(-20*time.Second))))
	setClock(good.dir, expiry)
	late.Now = expiry.Add(-20 * time.Second)
	wantReason(t, run(good, late), envelope.Expired)
	must(good.Verify())
	must(wrong.Verify())
}

func testUndurableDatabaseIsRefused(t *testing.T) {
	l := open(t, newDir(t))
	url := urlOf(l.dir)
	database := sql(url, "SELECT current_database()")
	const reconnect = "SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity WHERE application_name = 'talos'"
	for n, c := range []struct{ spoil, mend, says string }{
		{"ALTER TABLE all_consumptions SET UNLOGGED", "ALTER TABLE all_consumptions SET LOGGED", "unlogged"},
		{"ALTER ROLE postgres SET synchronous_commit = off; " + reconnect, "ALTER ROLE postgres RESET ALL", "synchronous_commit"},
		{"ALTER DATABASE " + database + " SET default_transaction_read_only = on; " + reconnect, "BEGIN READ WRITE; ALTER DATABASE " + database + " RESET ALL; COMMIT", "read-only"},
	} {
		runs(l, 100+n, 101+n)
		for statement := range strings.SplitSeq(c.spoil, "; ") {
			sql(url, statement)
		}
		wantText(t, run(l, claim(l.Audience(), n)), envelope.LedgerUnavailable, c.says)
		sql(url, c.mend)
		runs(l, n, n+1)
	}
	wantText(t, JoinFleet(t.TempDir(), url+"&options=-c%20synchronous_commit%3Doff", "x", l.Audience()), envelope.LedgerUnavailable, "synchronous_commit")
	sql(url, "ALTER DATABASE "+database+" SET synchronous_commit = remote_apply")
	check(open(t, l.dir).read(func(tx *tx) error {
		if setting := tx.row("SELECT current_setting('synchronous_commit')").text(0); setting != "remote_apply" {
			t.Errorf("synchronous_commit was lowered to %s", setting)
		}
		return nil
	}))
	server.Stop()
	wantReason(t, run(l, claim(l.Audience(), 9)), envelope.LedgerUnavailable)
	server.Start("-F")
	wantText(t, run(l, claim(l.Audience(), 9)), envelope.LedgerUnavailable, "fsync")
	wantText(t, CreateFleet(t.TempDir(), newDatabase(t), "x"), envelope.LedgerUnavailable, "fsync")
	server.Stop()
	server.Start("--synchronous_standby_names=standby")
	wantText(t, JoinFleet(t.TempDir(), url+"&options=-c%20synchronous_commit%3Dlocal", "x", l.Audience()), envelope.LedgerUnavailable, "skips the synchronous standby")
	server.Stop()
	server.Start()
	runs(l, 9, 10)
}

// inDraft is in what a host sends only when it consumes.
const inDraft = "dddddddddddddddd"

func testUnconfirmedCommitNeverRunsAndBecomesAnOrphan(t *testing.T) {
	p := newProxy(t)
	l := open(t, p.front(newDir(t)))
	p.once(inDraft, cutBefore)
	runs(l, 0, 1)
	p.once(inDraft, cutAfter)
	wantReason(t, run(l, claim(l.Audience(), 1)), envelope.LedgerUnavailable)
	wantReason(t, run(l, claim(l.Audience(), 1)), envelope.Replayed)
	orphans := must(l.Orphans())
	if len(orphans) != 1 || orphans[0].Leaf.Nonce != nonce(1) {
		t.Fatalf("got %v", orphans)
	}
	must(finish(l, orphans[0].Consumption))
	must(l.Verify())
}

func testStalledHostHoldsUpNobody(t *testing.T) {
	dir, p := newDir(t), newProxy(t)
	l, stalled, url := open(t, dir), open(t, p.front(joined(t, dir, "stalled"))), urlOf(dir)
	for n, overtake := range []func(){func() { runs(l, 0, 1) }, func() { check(l.Revoke(Revocation{Decision: "d1"}, epoch)) }} {
		p.once(inDraft, stallAtEnd)
		result := make(chan error, 1)
		go func() { result <- run(stalled, claim(l.Audience(), n)) }()
		for sql(url, `SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
			WHERE locktype = 'advisory' AND wait_event = 'ClientRead' AND datname = current_database()`) == "0" {
			if len(result) > 0 {
				t.Fatalf("the host was not seen to stall: %v", <-result)
			}
			time.Sleep(time.Millisecond)
		}
		overtake()
		// Once its session is ended, the stalled host may well be the quicker of the two.
		if got := answer(<-result); n == 0 && got != envelope.Replayed || got.Verdict() == envelope.Error {
			t.Fatalf("got %s", got)
		}
	}
}

func testBlackHoleRefusesAndStaleConnectionsDoNot(t *testing.T) {
	var group sync.WaitGroup
	defer group.Wait()
	for _, forever := range []bool{false, true} {
		p := newProxy(t)
		l := open(t, p.front(newDir(t)))
		c, last := must(l.Consume(claim(l.Audience(), 0))), p.count.Load()
		p.set(func(connection int64, _ []byte) fate {
			if forever || connection <= last {
				return swallow
			}
			return deliver
		})
		for n := range 4 {
			group.Go(func() {
				var err error
				if n == 0 {
					err = run(l, claim(l.Audience(), 1))
				} else {
					_, err = l.Revoked(c)
				}
				if forever != (answer(err) == envelope.LedgerUnavailable) || !forever && err != nil {
					t.Errorf("forever %v: %v", forever, err)
				}
			})
		}
	}
}

// rewind returns a function that puts the database back as it is now.
func rewind(url string) func() {
	var save, restore string
	id := envelope.NewID()
	for name := range strings.FieldsSeq("fleet hosts all_leaves all_consumptions all_unfinished all_bundles all_revocations all_mentions all_stacks") {
		save += fmt.Sprintf("CREATE TABLE public.%s%s AS TABLE %[1]s;", name, id)
		restore += fmt.Sprintf("DELETE FROM %s; INSERT INTO %[1]s TABLE public.%[1]s%s;", name, id)
	}
	sql(url, save)
	return func() { sql(url, restore) }
}

func testLostCommitsStopTheFleetUntilRecovery(t *testing.T) {
	a, b := twoHosts(t)
	idle, old := open(t, joined(t, a.dir, "idle")), a.Audience()
	failOver := rewind(urlOf(a.dir))
	runs(a, 0, 1)
	check(a.Revoke(Revocation{Decision: "d7"}, epoch))
	check(b.Revoke(Revocation{Decision: "d8"}, epoch))
	check(b.Close())
	failOver()
	wantReason(t, run(a, claim(old, 0)), envelope.LedgerRolledBack)
	wantText(t, run(idle, claim(old, 0)), envelope.LedgerRolledBack, `"first"`)
	r := must(Recover(a.dir, epoch))
	if !r.Kept || r.MarkSize != 3 || r.LogSize != 0 || r.Reapplied != 1 {
		t.Fatalf("got %+v", r)
	}
	wantReason(t, run(idle, claim(old, 0)), envelope.AudienceMismatch)
	wantReason(t, run(idle, claim(idle.Audience(), 7)), envelope.DecisionRevoked)
	// A host that lost leaves too puts its revocations back, and stops only itself.
	_, err := Open(b.dir)
	wantReason(t, err, envelope.LedgerRolledBack)
	wantReason(t, run(idle, claim(r.Audience, 8)), envelope.DecisionRevoked)
	runs(idle, 1, 2)
	if again := must(Recover(b.dir, epoch)); again.Audience != r.Audience || again.Reapplied != 1 {
		t.Fatalf("got %+v", again)
	}
	for n, l := range []*Ledger{a, open(t, b.dir), idle} {
		runs(l, 20+n, 21+n)
		must(l.Verify())
	}
	if must(Recover(a.dir, epoch)).Audience == must(Recover(b.dir, epoch)).Audience {
		t.Fatal("a host that lost nothing kept the audience")
	}
	sql(urlOf(a.dir), "DROP SCHEMA talos CASCADE")
	wantReason(t, run(a, claim(r.Audience, 30)), envelope.LedgerMissing)
	r = must(Recover(a.dir, epoch))
	setClock(a.dir, time.Time{})
	wantReason(t, run(a, claimAt(r.Audience, 8, time.Now())), envelope.DecisionRevoked)
	check(run(a, claimAt(r.Audience, 30, time.Now())))
}

func testOldAudienceCannotBeSwappedIn(t *testing.T) {
	a, b := twoHosts(t)
	url, first := urlOf(a.dir), a.Audience()
	second, salt := must(Recover(a.dir, epoch)).Audience, sql(url, "SELECT salt FROM fleet")
	for _, audience := range []string{first, second, "f" + envelope.NewID()[1:]} {
		current := must(Recover(a.dir, epoch)).Audience
		must(b.Head())
		sql(url, fmt.Sprintf("UPDATE fleet SET audience = '%s', salt = '%s', version = 1", audience, salt))
		if wantReason(t, run(b, claim(audience, 0)), envelope.LedgerRolledBack); b.Audience() != current {
			t.Fatal("the host followed")
		}
	}
}

func testDatabaseWriterGetsNothingSigned(t *testing.T) {
	l := open(t, newDir(t))
	url := urlOf(l.dir)
	c := must(l.Consume(claim(l.Audience(), 0)))
	sql(url, "CREATE TABLE public.closed AS TABLE all_unfinished")
	must(finish(l, c))
	must(l.Consume(claim(l.Audience(), 1))).Release()
	must(l.Move(layerLeaf(envelope.LeafMerged, "b"), must(l.Move(layerLeaf(envelope.LeafMerged, "a"), Tip{}, nil)), nil))
	undo := rewind(url)
	orphans, tip := func() error { _, err := l.Orphans(); return err }, func() error { _, err := l.Tip("main"); return err }
	bundles := func() (err error) {
		for _, err = range l.Bundles() { //nolint:revive // only the last error counts
		}
		return err
	}
	for statement, use := range map[string]func() error{
		"UPDATE all_unfinished SET draft = 'forged'":                                orphans,
		"INSERT INTO all_unfinished TABLE public.closed":                            orphans,
		"DELETE FROM all_stacks WHERE height = 2":                                   tip,
		"UPDATE all_bundles SET proof = set_byte(proof, 0, get_byte(proof, 0) # 1)": bundles,
		"UPDATE all_leaves SET data = set_byte(data, 20, 48) WHERE leaf = 1":        bundles,
		"UPDATE hosts SET head = head || 'x'":                                       func() error { _, err := l.Head(); return err },
	} {
		sql(url, statement)
		if err := use(); answer(err) != envelope.LedgerCorrupt {
			t.Errorf("%s: %v", statement, err)
		}
		_, err := l.Verify()
		wantReason(t, err, envelope.LedgerCorrupt)
		undo()
		check(os.RemoveAll(l.path(corruptName)))
	}
	sql(url, "DELETE FROM all_consumptions WHERE leaf = 0")
	_, err := l.Verify()
	wantReason(t, err, envelope.LedgerCorrupt)
	if r := wantWorkAfterRecovery(t, l.dir, l.Audience()); r.Kept || r.Aside == "" || len(must(l.Hosts())) != 1 {
		t.Fatalf("got %+v", r)
	}
}

func testOtherHostsRefsAndLayersAreRefusedByName(t *testing.T) {
	a, b := twoHosts(t)
	merge := layerLeaf(envelope.LeafMerged, "a")
	must(a.Move(merge, Tip{}, nil))
	_, err := b.Tip("main")
	wantText(t, err, envelope.UnknownRef, `host "first"`)
	wantText(t, b.Elsewhere(string(merge.Layer[:12])), envelope.UnknownLayer, `host "first"`)
	check(a.Elsewhere(string(merge.Layer)))
	wantText(t, a.Backup(filepath.Join(t.TempDir(), "backup")), envelope.BadInput, "pg_dump")
	check(b.Revoke(Revocation{All: true}, epoch))
	wantReason(t, must(a.Mentions(merge.Layer))[0].Revoked, envelope.BelowFloor)
}

func testJoiningIsRepeatableAndChecked(t *testing.T) {
	dir, other := newDir(t), t.TempDir()
	url, audience := urlOf(dir), must(Audience(dir))
	wantReason(t, CreateFleet(other, url, "x"), envelope.BadState)
	wantReason(t, JoinFleet(other, url, "x", envelope.NewID()), envelope.AudienceMismatch)
	wantReason(t, JoinFleet(other, newDatabase(t), "x", audience), envelope.LedgerMissing)
	for range 2 {
		check(JoinFleet(other, url, "x", audience))
		check(CreateFleet(dir, url, "first"))
		for _, dir := range []string{dir, other} {
			check(os.Rename(filepath.Join(dir, FleetFile), filepath.Join(dir, FleetFile+newSuffix)))
		}
	}
	check(JoinFleet(other, url, "x", audience))
	wantReason(t, Create(other), envelope.BadState)
	if len(must(open(t, other).Hosts())) != 2 || must(os.Stat(filepath.Join(other, FleetFile))).Mode() != 0o600 {
		t.Fatal("a repeat added a host, or the file is not private")
	}
}

func testErrorsHoldNoPassword(t *testing.T) {
	address := fmt.Sprint("127.0.0.1:", server.port)
	for _, url := range []string{
		"postgres://nobody:PW@ADDRESS/postgres", "postgres://postgres:PW@ADDRESS/none", "postgres://postgres@ADDRESS/none?password=PW",
		"postgres://postgres:PW%zz@ADDRESS/x", "postgres://ADDRESS/PW@ADDRESS/x", "postgres://postgres:PW@ADDRESS/x?sslmode=wrong",
		"postgres://postgres:PW@ADDRESS/PW", "host=127.0.0.1 password=PW'",
	} {
		err := CreateFleet(t.TempDir(), strings.NewReplacer("PW", password, "ADDRESS", address).Replace(url), "x")
		if err == nil || strings.Contains(err.Error(), password) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%s: %v", url, err)
		}
	}
}
