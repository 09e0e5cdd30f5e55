package faults

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/tests/rig"
)

func (h host) fingerprint(publicKeyFile string) string {
	key, err := envelope.ParsePublicKey([]byte(rig.Read(h.T, publicKeyFile)))
	h.check(err)
	return key.ID()
}

func (h host) ownKey(name string) string { return h.fingerprint(h.State + "/" + name + ".pub") }

func TestEachRevocationEndsItsRunsAndRefusesNewOnes(t *testing.T) {
	for name, c := range map[string]struct {
		flags     func(running, waiting *operation) []string
		reason    envelope.Reason
		bystander bool // a run of the same issuer, without the approver, goes on
	}{
		"issuer's name":   {func(_, _ *operation) []string { return []string{"--key", "local"} }, envelope.KeyRevoked, false},
		"issuer's key":    {func(o, _ *operation) []string { return []string{"--key", o.ownKey(state.IssuerKey)} }, envelope.KeyRevoked, false},
		"approver's name": {func(_, _ *operation) []string { return []string{"--key", "approver"} }, envelope.KeyRevoked, true},
		"envelope":        {func(a, b *operation) []string { return []string{"--envelope", a.file, "--envelope", b.file} }, envelope.EnvelopeRevoked, true},
		"decision":        {func(a, b *operation) []string { return []string{"--decision", a.id, "--decision", b.id} }, envelope.DecisionRevoked, true},
		"all":             {func(_, _ *operation) []string { return []string{"--all"} }, envelope.BelowFloor, false},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			key := h.Approver("approver")
			h.EditPolicy("[approvals]", "[approvals]\nallow_streams = true")
			running := h.authorize("--approvals", "1", "--timeout", "1m").approvedWith(key)
			waiting, other := h.authorize("--approvals", "1").approvedWith(key), h.authorize("--timeout", "1m")
			bystander, input := other.start()
			command, _ := running.start()
			began := time.Now()
			h.Must(append([]string{"revoke"}, c.flags(running, waiting)...)...)
			_ = command.Wait()
			t.Logf("the run was over %s after `talos revoke` started", time.Since(began).Round(time.Millisecond))
			if result := running.result(); result.EndedBy != "revoked" || command.ProcessState.ExitCode() != 124 {
				t.Fatalf("%+v", result)
			}
			waiting.want(c.reason, 0)
			if c.bystander {
				h.check(input.Close())
			}
			if _ = bystander.Wait(); (other.result().EndedBy == "exit") != c.bystander {
				t.Fatalf("the other run: %+v", other.result())
			}
			h.wantComplete()
		})
	}
}

func TestRevocationThatNamesNothingIsRefused(t *testing.T) {
	h := newHost(t)
	for _, flags := range [][]string{
		{}, {"--key", "nobody"}, {"--key", ""}, {"--key", "SHA256:short"}, {"--key", h.ownKey(state.EvidenceKey)},
		{"--decision", ""}, {"--envelope", h.State + "/trust.json"}, {"--envelope", "absent"}, {"--note", "why"},
	} {
		if out := h.Talos(append([]string{"revoke"}, flags...)...); out.Status != 2 || out.Stdout != "" {
			t.Errorf("%q: %+v", flags, out)
		}
	}
	if entries := h.audit(); len(entries) > 0 {
		t.Fatalf("%+v", entries)
	}
}

func TestEnvelopeOfAnIssuerThatIsNotTrustedYetCanBeRevoked(t *testing.T) {
	issuer := newHost(t)
	o := issuer.authorize()
	h := newHost(t)
	h.Must("revoke", "--envelope", o.file)
	o.want(envelope.Authorized, 1)
	if revoked, ran := h.audit(), issuer.audit(); revoked[0].Envelope != ran[0].Envelope {
		t.Fatalf("revoked %+v, but it runs as %+v", revoked, ran)
	}
}

func TestKeysRotateWithoutDowntimeAndOldEvidenceStillVerifies(t *testing.T) {
	h := newHost(t)
	h.work()
	kept := rig.Write(t, h.Dir+"/checkpoint", h.Must("ledger", "checkpoint"))
	oldIssuer, earlier, tooLate, spanning := h.ownKey(state.IssuerKey), h.authorize(), h.authorize(), h.authorize()
	command, input := spanning.start()
	stop := h.load()
	h.Must("rotate", "--role", "issuer")
	h.Must("rotate", "--role", "evidence")
	stop()
	h.check(input.Close())
	h.check(command.Wait())
	earlier.want(envelope.Authorized, 1)
	h.Must("revoke", "--key", oldIssuer)
	tooLate.want(envelope.KeyRevoked, 0)
	h.work()
	h.wantComplete("--checkpoint", kept)

	first := h.bundles()[0]
	before := rig.Read(t, first)
	h.remove("evidence/*")
	if h.Must("ledger", "rebuild"); rig.Read(t, first) != before {
		t.Fatal("the bundle of the old key came back changed")
	}
	h.wantComplete("--checkpoint", kept)

	// Without the old key its files can still be archived, and one that is lost stays in the ledger.
	h.remove("keys/retired", strings.TrimPrefix(first, h.State))
	if out := h.Talos("ledger", "archive", "--json", "--before", "0s", h.Dir+"/old"); out.Status != 1 || !strings.Contains(out.Stdout, `"keyless":1}`) {
		t.Fatalf("%+v", out)
	}
	if h.audit()[0].Request == nil {
		t.Fatal("the only copy of a bundle was dropped")
	}
	rig.Write(t, h.Dir+"/old"+strings.TrimPrefix(first, h.State+"/evidence"), before) // as an interrupted archive leaves it
	h.Must("ledger", "archive", "--before", "0s", h.Dir+"/old")
	h.wantComplete(h.Dir + "/old")
}

func TestOutputThatFailsStopsNoRevocation(t *testing.T) {
	h := newHost(t)
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	h.check(err)
	defer full.Close()
	command := h.Command("revoke", "--decision", "a", "--decision", "b")
	command.Stdout = full
	if err := command.Run(); err == nil || len(h.audit()) != 2 {
		t.Fatalf("%v: %+v", err, h.audit())
	}
}

func TestAuditListsWhatAStolenKeyAuthorised(t *testing.T) {
	h := newHost(t)
	stolen := h.Approver("approver")
	h.check(disk.Replace(h.Dir+"/stolen", []byte(rig.Read(t, stolen)), false))
	stolenID := h.fingerprint(stolen + ".pub")
	replacement := h.Approver("approver") // a second key of the same name
	h.Must("run", "--approvals", "1", "--approve-with", h.Dir+"/stolen", "--tenant", "acme", "--", "echo", "by the thief")
	h.Must("revoke", "--key", stolenID)
	h.Talos("run", "--approvals", "1", "--approve-with", h.Dir+"/stolen", "--", "echo", "too late")
	h.Must("run", "--approvals", "1", "--approve-with", replacement, "--agent", "bot", "--", "echo", "by the owner")
	h.Must("run", "--tenant", "approver", "--session", "bot", "--", "echo", "by neither")
	const thief, late, owner, neither = "by the thief,", "too late,", "by the owner,", "by neither,"
	for flags, want := range map[string]string{
		"":                        thief + "revoked," + late + owner + neither,
		"--principal " + stolenID: thief + "revoked," + late,
		"--principal " + stolenID + " --verdict ALLOW": thief,
		"--principal approver":                         thief + "revoked," + late + owner,
		"--principal bot":                              owner,
		"--principal local --since 1d":                 thief + late + owner + neither,
		"--principal " + h.ownKey(state.IssuerKey):     thief + late + owner + neither,
		"--tenant acme":                                thief,
		"--reason key_revoked":                         late,
		"--verdict error":                              "",
		"--since 2999-01-01":                           "",
		"--until 1h":                                   "",
	} {
		var got string
		for _, entry := range h.audit(strings.Fields(flags)...) {
			if entry.Request == nil {
				got += string(entry.Type) + ","
			} else {
				got += entry.Request.Argv[1] + ","
			}
		}
		if got != want {
			t.Errorf("%s: got %s, want %s", flags, got, want)
		}
	}
	for _, flags := range [][]string{{"--principal", ""}, {"--tenant", "a", "--tenant", "b"}, {"--since", "30"}, {"--verdict", "ok"}, {"--format", "xml"}} {
		if out := h.Talos(append([]string{"audit"}, flags...)...); out.Status != 2 || out.Stdout != "" {
			t.Errorf("%q: %+v", flags, out)
		}
	}
	h.wantStatus(0, "on which this run rests, was revoked")
}

func TestRunThatAFailedLedgerEndsIsNotCalledRevoked(t *testing.T) {
	h := newHost(t)
	o := h.authorize("--timeout", "1m")
	command, _ := o.start()
	h.check(os.Rename(h.State+"/ledger.mark", h.Dir+"/away"))
	if _ = command.Wait(); o.result().EndedBy != "ledger" {
		t.Fatalf("%+v", o.result())
	}
}
