package faults

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

const (
	stale         = 4
	incomplete    = 5
	contradictory = 6
)

func TestLostAndDamagedBundlesAreFoundAndWrittenAgain(t *testing.T) {
	h := newHost(t)
	for range 3 {
		h.work()
	}
	files := h.bundles()
	lost := rig.Read(t, files[0])
	h.check(os.Remove(files[0]))
	h.wantStatus(incomplete, "entry 1 of the log is a verdict whose bundle is missing")
	h.check(os.Truncate(files[1], 0)) // as a power cut leaves it
	if said := h.Must("ledger", "rebuild", "--json"); !strings.Contains(said, `"written":2`) || rig.Read(t, files[0]) != lost {
		t.Fatal(said)
	}
	h.wantComplete()
}

func TestForkOfTheWholeStateIsFoundByItsBundleOrACheckpoint(t *testing.T) {
	h := newHost(t)
	h.work()
	h.copy(h.State, h.Dir+"/snapshot")
	h.work()
	kept := rig.Write(t, h.Dir+"/checkpoint", h.Must("ledger", "checkpoint"))
	published := rig.Write(t, h.Dir+"/published.json", rig.Read(t, h.bundles()[1]))
	h.remove("")
	h.copy(h.Dir+"/snapshot", h.State)
	h.wantStatus(stale, "rolled back", "--checkpoint", kept)
	h.work()
	h.wantComplete() // by itself, each history is sound
	h.wantStatus(contradictory, "did not grow from the kept checkpoint", "--checkpoint", kept)
	h.wantStatus(contradictory, "forked", published)
}

// C2SP tlog-checkpoint: a log never signs two checkpoints that are inconsistent.
func TestLogThatForksAtARecoveryTakesAnotherOrigin(t *testing.T) {
	for name, rollBack := range map[string]func(h host){
		"the database":     func(h host) { h.restore(h.Dir + "/backup") },
		"nothing is left":  func(h host) { h.remove("ledger.*") },
		"the whole folder": func(h host) { h.remove("ledger.*"); h.copy(h.Dir+"/snapshot", h.State) },
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			h.work()
			trust := rig.Write(t, h.Dir+"/trust.json", h.Must("trust", "export"))
			h.Must("ledger", "backup", h.Dir+"/backup")
			h.copy(h.State, h.Dir+"/snapshot")
			h.work()
			kept := h.Must("ledger", "checkpoint")
			earlier := map[string]string{}
			for _, file := range h.bundles() {
				earlier[file] = rig.Read(t, file)
			}
			first := h.bundles()[0]
			rollBack(h)
			if name != "the whole folder" { // which nothing can notice before the recovery
				h.Talos("exec", "--envelope", trust, "--", "true") // a refusal that is logged only later
			}
			h.Must("ledger", "recover")
			if name != "nothing is left" {
				h.check(os.Remove(first))
			}
			h.Must("ledger", "rebuild")
			h.work()
			origin, _, _ := strings.Cut(kept, "\n")
			later := []string{h.Must("ledger", "checkpoint"), rig.Read(t, h.export()+"/checkpoint")}
			for _, file := range h.bundles() {
				if content := rig.Read(t, file); earlier[file] != "" && content != earlier[file] {
					t.Error("it was rebuilt with other bytes:", file)
				} else if earlier[file] == "" {
					later = append(later, content)
				}
			}
			for _, signed := range later {
				if strings.Contains(signed, origin+" ") || !strings.Contains(signed, "talos/") {
					t.Errorf("the other history is signed as %s too:\n%s", origin, signed)
				}
			}
			h.Must("verify-bundle", "--trust", trust, first, h.State+"/evidence")
			h.wantStatus(contradictory, "did not grow from the kept checkpoint", "--checkpoint", rig.Write(t, h.Dir+"/checkpoint", kept))
		})
	}
}

func TestRefusalWhileTheLedgerWasDownIsLoggedLater(t *testing.T) {
	h := newHost(t)
	h.work()
	o := h.authorize()
	h.check(os.Rename(h.State+"/ledger.db", h.Dir+"/away"))
	unlogged := o.want(envelope.LedgerMissing, 0).Evidence
	h.check(os.Rename(h.Dir+"/away", h.State+"/ledger.db"))
	h.wantStatus(incomplete, "no proof")
	if out := h.Talos("audit"); !strings.Contains(out.Stderr, "evidence/unlogged") {
		t.Fatalf("the audit is silent about it: %+v", out)
	}
	content := rig.Read(t, unlogged)
	for range 2 { // the second time as if the first had been interrupted
		rig.Write(t, unlogged, content)
		if h.Must("ledger", "rebuild"); len(h.audit("--reason", "ledger_missing")) != 1 {
			t.Fatal("it is not logged once")
		}
		h.wantComplete()
	}

	stranger := newHost(t)
	stranger.remove("ledger.db")
	foreign := stranger.Talos("run", "--result", stranger.Dir+"/result", "--", "true")
	for _, file := range stranger.glob(stranger.State + "/evidence/unlogged/*") {
		h.copy(file, filepath.Dir(unlogged)+"/"+filepath.Base(file))
	}
	if said := h.Must("ledger", "rebuild", "--json"); !strings.Contains(said, `"logged":0,"unlogged":1`) {
		t.Fatalf("another host's bundle: %s after %+v", said, foreign)
	}
}

func TestArchivedBundlesStillVerifyAndTheirEnvelopesStayUsed(t *testing.T) {
	h := newHost(t)
	old, archive := h.work(), h.Dir+"/archive"
	h.work()
	h.check(os.Remove(h.bundles()[0])) // the ledger's copy is the one that is archived
	cut := time.UnixMilli(h.audit()[1].Time + 1).Format(time.RFC3339Nano)
	h.work()
	for range 2 {
		h.Must("ledger", "archive", "--before", cut, archive)
		if h.Must("ledger", "rebuild"); len(h.bundles()) != 1 || len(h.glob(archive+"/*/*.json")) != 2 {
			t.Fatal("left:", h.bundles())
		}
	}
	old.want(envelope.Replayed, 1)
	h.wantStatus(incomplete, "bundle is missing")
	h.wantComplete(archive)
	if without, with := h.audit()[0], h.audit("--archive", archive)[0]; without.Request != nil || with.Request == nil || with.Decision != old.id {
		t.Fatalf("%+v\n%+v", without, with)
	}
}

func TestArchiveThatCannotBeWrittenLosesNothing(t *testing.T) {
	h := newHost(t)
	h.work()
	day := filepath.Dir(h.bundles()[0])
	h.check(os.Mkdir(h.Dir+"/linked", 0o700))
	h.check(os.Symlink(day, h.Dir+"/linked/"+filepath.Base(day)))
	rig.Write(t, h.Dir+"/blocked/"+filepath.Base(day), "a file in the way")
	for _, arguments := range [][]string{
		{h.Dir + "/undated"}, {"--before", "0s"}, {"--before", "0s", h.State + "/evidence"}, {"--before", "0s", h.Dir + "/linked"}, {"--before", "0s", h.Dir + "/blocked"},
	} {
		if out := h.Talos(append([]string{"ledger", "archive"}, arguments...)...); out.Status == 0 || h.audit()[0].Request == nil {
			t.Fatalf("%q: %+v", arguments, out)
		}
		h.wantComplete()
	}
}

func TestExportHoldsPastPoliciesAndOverwritesNothing(t *testing.T) {
	h := newHost(t)
	h.work()
	h.EditPolicy("version = 1", "version = 2")
	h.work()
	folder := h.export()
	if policies := h.glob(folder + "/policies/*.json"); len(policies) != 2 {
		t.Fatal(policies)
	}
	if out := h.Talos("ledger", "export", folder); out.Status != 2 {
		t.Fatalf("%+v", out)
	}
}

func TestVerifierNeverLetsAnEarlierRunOrAPartOfTheEvidencePassForMore(t *testing.T) {
	h := newHost(t)
	wantLast := func(bundle string) {
		t.Helper()
		if said := h.Talos("verify-bundle", "--last").Stdout; !strings.Contains(said, bundle) {
			t.Fatalf("the newest is %s, not:\n%s", bundle, said)
		}
	}
	h.Must("ledger", "backup", h.Dir+"/backup")
	for range 3 {
		h.work()
	}
	h.check(os.Remove(h.bundles()[0]))
	if said := h.Must("verify-bundle", h.State+"/evidence"); !strings.Contains(said, "missing bundles and later revocations were not looked for") {
		t.Error(said)
	}
	h.Must("ledger", "rebuild")
	wantLast(h.bundles()[2])
	o := h.authorize()
	h.restore(h.Dir + "/backup")
	wantLast(o.want(envelope.LedgerRolledBack, 0).Evidence)
	h.Must("ledger", "recover")
	wantLast(h.authorize().want(envelope.Authorized, 1).Evidence)
}

func TestNoEarlierRunIsTheLastBecauseALaterDayCannotBeRead(t *testing.T) {
	h := newHost(t)
	h.work()
	rig.Write(t, h.State+"/evidence/9999-01-01", "no folder")
	if out := h.Talos("verify-bundle", "--last"); out.Status == 0 {
		t.Fatalf("%+v", out)
	}
}
