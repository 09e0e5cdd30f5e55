package faults

import (
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/tests/rig"
)

// restore puts a backup in place, as docs/ledger.md says.
func (h host) restore(backup string) {
	h.remove("ledger.db*")
	h.copy(backup, h.State+"/ledger.db")
}

func TestBrokenLedgerRefusesUntilRecoveryVoidsAllThatCameBefore(t *testing.T) {
	for name, c := range map[string]struct {
		reason envelope.Reason
		damage func(h host)
	}{
		"missing": {envelope.LedgerMissing, func(h host) { h.remove("ledger.db*") }},
		"no mark": {envelope.LedgerForeign, func(h host) { h.remove("ledger.mark") }},
		"foreign": {envelope.LedgerForeign, func(h host) { h.restore(rig.NewHost(h.T).State + "/ledger.db") }},
		"corrupt": {envelope.LedgerCorrupt, func(h host) { h.restore(rig.Write(h.T, h.Dir+"/noise", strings.Repeat("noise", 4000))) }},
		"older":   {envelope.LedgerRolledBack, func(h host) { h.restore(h.Dir + "/backup") }},
		"no WAL":  {envelope.LedgerRolledBack, func(h host) { h.remove("ledger.db-*") }},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			h.work()
			h.Must("ledger", "backup", h.Dir+"/backup")
			used, unused := h.work(), h.authorize()
			h.Must("revoke", "--decision", "withdrawn")
			c.damage(h)
			used.want(c.reason, 1)
			unused.want(c.reason, 0)
			if out := h.Talos("run", "--", "echo", "ran"); out.Status != 125 || out.Stdout != "" {
				t.Fatalf("run made itself a new ledger: %+v", out)
			}
			if out := h.Talos("ledger", "verify"); out.Status != 1 || !strings.Contains(out.Stderr, string(c.reason)) {
				t.Fatalf("verify: %+v", out)
			}
			h.Must("ledger", "recover")
			used.want(envelope.AudienceMismatch, 1)
			unused.want(envelope.AudienceMismatch, 0)
			h.work()
			h.authorize("--decision", "withdrawn").want(envelope.DecisionRevoked, 0)
			h.Must("ledger", "verify")
			if log := h.Must("audit"); !strings.Contains(log, "RECOVERED") || !strings.Contains(log, "the gap is") {
				t.Fatalf("the gap is not logged:\n%s", log)
			}
		})
	}
}

func TestRecoveryMakesNoLedgerInAFolderThatIsNoState(t *testing.T) {
	h := newHost(t)
	if out := h.Talos("--state", h.Work, "ledger", "recover"); out.Status == 0 || len(h.glob(h.Work+"/*")) > 0 {
		t.Fatalf("%+v", out)
	}
}

func TestRecoveryIsTheWayBackFromAClockThatJumpedAhead(t *testing.T) {
	h := newHost(t)
	// No namespace shifts the wall clock, so this does to the ledger what a run a year from now would.
	key, err := state.Dir(h.State).Key(state.IssuerKey)
	h.check(err)
	open := func(file []byte) *envelope.Envelope {
		opened, err := envelope.Open(file, []envelope.Issuer{{Name: state.LocalName, Key: key.Public()}})
		h.check(err)
		return opened
	}
	dated := func(at time.Time) (*operation, []byte) {
		o := h.authorize()
		payload := open([]byte(rig.Read(t, o.file))).Payload()
		payload.IssuedAt, payload.ExpiresAt = at.UnixMilli(), at.Add(4*time.Minute).UnixMilli()
		file, err := envelope.Sign(key, payload)
		h.check(err)
		rig.Write(t, o.file, string(file))
		return o, file
	}
	future := time.Now().AddDate(1, 0, 0)
	_, file := dated(future)
	log, err := ledger.Open(h.State)
	h.check(err)
	consumption, err := log.Consume(ledger.Claim{Envelope: open(file), Now: future})
	h.check(err)
	consumption.Release()
	h.check(log.Close())

	h.authorize().want(envelope.ClockRolledBack, 0)
	ahead, _ := dated(time.Now().Add(25 * time.Second)) // within the skew, and above the new floor
	h.Must("ledger", "recover")
	ahead.want(envelope.AudienceMismatch, 0)
	h.work()
	h.Must("ledger", "verify")
}

func TestBackupsUnderLoadCanBeRestored(t *testing.T) {
	h := newHost(t)
	h.work()
	stop := h.load()
	var backups []string
	for range 5 {
		h.work()
		backups = append(backups, h.Dir+"/"+envelope.NewID())
		h.Must("ledger", "backup", backups[len(backups)-1])
	}
	stop()
	if out := h.Talos("ledger", "backup", backups[0]); out.Status == 0 {
		t.Fatal("a backup was overwritten")
	}
	for i, backup := range backups {
		h.restore(backup)
		if said := h.Must("ledger", "recover"); !strings.Contains(said, "kept the log") {
			t.Fatal(said)
		}
		h.remove("evidence/*")
		if h.Must("ledger", "rebuild"); len(h.audit("--verdict", "allow")) < i+2 {
			t.Fatal("the backup lacks runs that ended before it")
		}
		h.wantComplete()
	}
}

// load keeps two loops of runs going until it is stopped. Each run must succeed.
func (h host) load() (stop func()) {
	done := make(chan struct{})
	var loops sync.WaitGroup
	for range 2 {
		loops.Go(func() {
			for {
				if out, err := h.Command("run", "--", "true").CombinedOutput(); err != nil {
					h.T.Errorf("a run under load failed: %v: %s", err, out)
					return
				}
				select {
				case <-done:
					return
				case <-time.After(20 * time.Millisecond):
				}
			}
		})
	}
	stop = sync.OnceFunc(func() { close(done); loops.Wait() })
	h.T.Cleanup(stop)
	return stop
}

func TestAlteredLedgerIsNeverSignedFor(t *testing.T) {
	h := newHost(t)
	o := h.work()
	h.Must("ledger", "backup", h.Dir+"/backup")
	altered := strings.ReplaceAll(rig.Read(t, h.Dir+"/backup"), `"decision":"`+o.id, `"decision":"`+envelope.NewID())
	h.check(os.WriteFile(h.Dir+"/backup", []byte(altered), 0o600))
	h.restore(h.Dir + "/backup")
	for _, arguments := range [][]string{{"verify"}, {"export", h.Dir + "/log"}, {"rebuild"}, {"archive", "--before", "0s", h.Dir + "/old"}} {
		if out := h.Talos(append([]string{"ledger"}, arguments...)...); out.Status != 1 || !strings.Contains(out.Stderr, "ledger_corrupt") {
			t.Errorf("%s: %+v", arguments[0], out)
		}
	}
}

func TestRecoverySaysWhenRevocationsMayBeLost(t *testing.T) {
	h := newHost(t)
	h.Must("revoke", "--decision", "withdrawn")
	h.remove("ledger.*")
	if out := h.Talos("init"); !strings.Contains(out.Stderr, "talos ledger recover") || strings.Contains(out.Stderr, "talos init") {
		t.Fatalf("%+v", out)
	}
	for status := range 2 { // without the file, then with a damaged one
		if out := h.Talos("ledger", "recover"); out.Status != status || !strings.Contains(out.Stderr, "revocations may be lost; repeat them") {
			t.Fatalf("%+v", out)
		}
		rig.Write(t, h.State+"/ledger.revoked", "noise")
	}
	h.work()
	h.wantStatus(0, "the ledger was recovered", "--max-age", "30d")
}
