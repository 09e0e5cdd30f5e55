package fleet

import (
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/tests/rig"
)

func (f *fleet) runs() int {
	lines, _ := os.ReadFile(f.shared + "/ran")
	return len(lines)
}

const counted = "echo >> ran"

func TestDatabaseThatCannotCommitDurablyRefusesTheRun(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 1).serve()
	h := f.hosts[0]
	set := func(setting, value string) func() {
		return func() {
			f.db.SQL("postgres", "ALTER SYSTEM SET "+setting+" = "+value, "SELECT pg_reload_conf()")
			rig.Eventually(t, "the setting holds", func() bool { return f.db.SQL("postgres", "SHOW "+setting) == value })
		}
	}
	for i, fault := range []struct {
		name       string
		make, mend func()
	}{
		{"down", f.db.Stop, func() { f.db.Start() }},
		{"read-only", set("default_transaction_read_only", "on"), set("default_transaction_read_only", "off")},
		{"without fsync", set("fsync", "off"), set("fsync", "on")},
		{"without full page writes", set("full_page_writes", "off"), set("full_page_writes", "on")},
	} {
		c := f.issue(counted)
		fault.make()
		t.Log(fault.name, "->", h.want(envelope.LedgerUnavailable, c).Message)
		h.refused(envelope.LedgerUnavailable, "", "run", "--", "echo", "ran")
		if fault.name == "down" {
			for _, command := range []string{"ledger verify", "ledger checkpoint", "ledger recover", "audit", "revoke --all", "serve --socket s"} {
				h.refused(envelope.LedgerUnavailable, "", strings.Fields(command)...)
			}
			contains(t, h.talos(1, "doctor").Stdout, "Blocked: ledger_unavailable")
			contains(t, h.talos(0, "trust", "export").Stderr, "cannot tell whether this covers the fleet")
		}
		if fault.mend(); f.runs() != i {
			t.Fatal("it ran on a database that is", fault.name)
		}
		rig.Eventually(t, "the same envelope runs", func() bool { return h.try(c).Reason == envelope.Authorized })
	}
}

func TestSilentDatabaseRefusesInBoundedTime(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 1).serve()
	h, c := f.hosts[0], f.issue(counted)
	f.relay.silent.Store(true)
	started := time.Now()
	var calls sync.WaitGroup
	for i := 0; *long && i < 24; i++ { // which must not each wait in turn
		calls.Go(func() {
			if result := h.try(c); result.Reason != envelope.LedgerUnavailable {
				t.Errorf("%+v", result)
			}
		})
	}
	out := h.Talos("run", "--", "echo", "ran")
	t.Log("talos run refused after", time.Since(started))
	calls.Wait()
	t.Log("the last call was refused after", time.Since(started))
	if contains(t, out.Stderr, "ledger_unavailable"); out.Stdout != "" || f.runs() != 0 || time.Since(started) > patience {
		t.Fatalf("it ran, or took too long: %+v", out)
	}
	f.relay.silent.Store(false)
	rig.Eventually(t, "the envelope runs", func() bool { return h.try(c).Reason == envelope.Authorized })
}

func TestFailoverThatLostCommitsIsDetected(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 3).serve()
	a, b, c := f.hosts[0], f.hosts[1], f.hosts[2]
	stale, lost := f.db.Standby(), f.issue(counted)
	a.want(envelope.Authorized, lost)
	b.ok("revoke", "--decision", "lost-too")
	f.db.Stop()
	f.relay.port.Store(int64(stale.Port))
	rig.Eventually(t, "the standby refuses", func() bool { return c.try(lost).Reason == envelope.LedgerUnavailable })
	stale.SQL("postgres", "SELECT pg_promote()")

	rig.Eventually(t, "a host that lost something stops them all", func() bool { return stale.SQL("talos", "SELECT lost FROM talos.fleet") != "" })
	for _, h := range f.hosts {
		rig.Eventually(t, "each host refuses", func() bool { return h.try(lost).Reason == envelope.LedgerRolledBack })
	}
	contains(t, c.talos(1, "doctor").Stdout, "ledger_rolled_back")
	contains(t, a.ok("ledger", "recover"), "Recovered", "on any host")
	b.ok("ledger", "recover")
	f.learn()
	for _, h := range f.hosts {
		fresh := f.issue("true")
		rig.Eventually(t, "the host follows", func() bool { return h.try(fresh).Reason == envelope.Authorized })
		h.want(envelope.AudienceMismatch, lost)
		h.ok("ledger", "verify")
	}
	c.ok("authorize", "--decision", "lost-too", "-o", "e.json", "--", "true")
	c.refused(envelope.DecisionRevoked, "", "exec", "--envelope", "e.json", "--", "true")
	if f.runs() != 1 {
		t.Fatal("runs:", f.runs())
	}
}

func TestPromotedStandbyGivesNoSecondRunThoughTheHostThatRanIsGone(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 2)
	gone, h := f.hosts[0], f.hosts[1]
	h.serve()
	h.want(envelope.Authorized, f.issue("true"))
	stale, lost := f.db.Standby(), f.issue(counted)
	gone.ok("exec", "--envelope", rig.Write(t, f.shared+"/e.json", string(lost.envelope)), "--cwd", f.shared, "--", "sh", "-c", counted)
	f.db.Stop()
	stale.SQL("postgres", "SELECT pg_promote()")
	f.relay.port.Store(int64(stale.Port))
	rig.Eventually(t, "the host reaches it", func() bool { return h.try(lost).Reason != envelope.LedgerUnavailable })
	if contains(t, h.want(envelope.LedgerRolledBack, lost).Message, "promoted"); f.runs() != 1 {
		t.Fatal("runs:", f.runs())
	}

	// With synchronous replication nothing was lost, and nothing is refused.
	names := func(value string) {
		stale.SQL("postgres", "ALTER SYSTEM SET synchronous_standby_names = '"+value+"'", "SELECT pg_reload_conf()")
		rig.Eventually(t, "the setting holds", func() bool { return stale.SQL("postgres", "SHOW synchronous_standby_names") == value })
	}
	names("s1")
	h.ok("ledger", "checkpoint")
	names("")

	h.ok("ledger", "recover")
	h.want(envelope.AudienceMismatch, lost)
	h.ok("run", "--", "true")
}

func TestHostWithAWrongClockLocksNobodyOut(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 2).serve()
	// No namespace shifts the wall clock, so this asks of the ledger what a host a year ahead would.
	ahead := time.Now().AddDate(1, 0, 0)
	file, err := f.export.Issue(f.key, policy.Proposal{Request: envelope.Request{Argv: []string{"true"}}}, ahead)
	must(t, err)
	e, err := envelope.Open(file, f.export.Trust.Issuers())
	must(t, err)
	log, err := ledger.Open(f.hosts[1].State)
	must(t, err)
	defer log.Close()
	if _, err := log.Consume(ledger.Claim{Envelope: e, Now: ahead, Skew: time.Minute}); envelope.ReasonOf(err) != envelope.ClockRolledBack {
		t.Fatal(err)
	}
	t.Log("revoking everything:", log.Revoke(ledger.Revocation{All: true}, ahead))
	for _, h := range f.hosts {
		rig.Eventually(t, "a new envelope runs", func() bool { return h.try(f.issue("true")).Reason == envelope.Authorized })
	}
	// And the real binary, whose clock is an hour ahead of the database's.
	f.db.SQL("talos", "CREATE OR REPLACE FUNCTION talos.now() RETURNS bigint LANGUAGE sql AS 'SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint - 3600000'")
	f.hosts[1].refused(envelope.ClockRolledBack, "clock", "run", "--", "echo", "ran")
}

func TestDatabaseWriterBecomesNoIssuerAndAddsNoKeyToAnyTrust(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 2).serve()
	before := f.hosts[0].talos(0, "trust", "export", f.hosts[1].save("trust", "export"))
	// With the URL and the export, which is no secret, anybody can join, and rewrite every host's card.
	stranger := f.join()
	f.db.SQL("talos", "UPDATE talos.hosts SET note = (SELECT note FROM talos.hosts WHERE name = '"+stranger.name()+"')")
	request := envelope.Request{Argv: []string{"true"}}
	stranger.ok("authorize", "-o", "e.json", "--", "true")
	for _, h := range f.hosts[:2] {
		h.ok("doctor")
		h.want(envelope.UntrustedKey, call{[]byte(rig.Read(t, stranger.Work+"/e.json")), request})
	}
	after := f.hosts[0].talos(0, "trust", "export", f.hosts[1].save("trust", "export"))
	if before.Stderr != "" || after.Stdout != before.Stdout {
		t.Fatalf("before: %+v\nafter: %+v", before, after)
	}
	contains(t, after.Stderr, "lacks a key of", stranger.name())
	stranger.ok("run", "--", "true")
	f.hosts[0].talos(3, "verify-bundle", "--trust", rig.Write(t, f.shared+"/trust.json", after.Stdout), stranger.State+"/evidence")
}

func TestDatabaseWriterWhoUndoesAConsumptionLeavesContradictoryEvidence(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 2).serve()
	a, b, c := f.hosts[0], f.hosts[1], f.issue("true")
	first := a.want(envelope.Authorized, c)
	f.db.SQL("talos", "DELETE FROM talos.all_consumptions")
	second := b.want(envelope.Authorized, c)
	contains(t, b.talos(6, "verify-bundle", first.Evidence, second.Evidence).Stdout, "consumed this envelope too")
	a.refused(envelope.LedgerCorrupt, "", "ledger", "verify")
}
