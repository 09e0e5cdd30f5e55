package faults

import (
	"flag"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
)

var kills = flag.Int("kills", 100, "how many supervisors TestNoKillAndRetryGivesASecondRun kills")

func TestNoKillAndRetryGivesASecondRun(t *testing.T) {
	h := newHost(t)
	operations, span := map[string]*operation{}, 20*time.Millisecond
	for killed := 0; killed < *kills; {
		o := h.authorize()
		operations[o.id] = o
		command := o.command()
		h.check(command.Start())
		time.Sleep(rand.N(span))
		_, _ = command.Process.Kill(), command.Wait()
		// The span follows the length of a run, so that the kills fall all over it on any machine.
		if command.ProcessState.Exited() {
			span -= span / 10
		} else {
			killed, span = killed+1, span+span/50
		}
		if retry := o.exec(); retry.Reason != envelope.Authorized && retry.Reason != envelope.Replayed {
			t.Fatalf("the retry got %+v", retry)
		}
	}
	h.Must("ledger", "verify")
	var unknown [2]int // by runs
	for _, entry := range h.audit() {
		o := operations[entry.Decision]
		switch {
		case entry.Reason == envelope.Replayed:
			continue
		case o == nil:
			t.Fatalf("a second verdict: %+v", entry)
		case entry.Reason == envelope.OutcomeUnknown && entry.Verdict == envelope.Error && o.runs() <= 1:
			unknown[o.runs()]++
		case entry.Verdict != envelope.Allow || o.runs() != 1:
			t.Fatalf("%d runs for %+v", o.runs(), entry)
		}
		delete(operations, entry.Decision)
	}
	if len(operations) > 0 {
		t.Fatalf("%d operations have no verdict", len(operations))
	}
	t.Logf("%d kills; outcome unknown: %d that ran, %d that did not; %s", *kills, unknown[1], unknown[0], h.Must("ledger", "rebuild"))
	h.wantComplete()
}

func TestRunOfADeadSupervisorIsClosedAsOutcomeUnknown(t *testing.T) {
	h := newHost(t)
	o := h.authorize()
	command, _ := o.start()
	if live := h.audit(); len(live) != 1 || live[0].Type != envelope.LeafConsumed || live[0].Verdict != "" || live[0].Request.Argv[0] != "sh" {
		t.Fatalf("a live run is listed as %+v", live)
	}
	_, _ = command.Process.Kill(), command.Wait()
	if dead := h.audit(); len(dead) != 1 || dead[0].Verdict != envelope.Error || dead[0].Reason != envelope.OutcomeUnknown {
		t.Fatalf("a dead run is listed as %+v", dead)
	}
	if first := o.want(envelope.Replayed, 1).First; first == nil || first.Reason != envelope.OutcomeUnknown {
		t.Fatalf("the retry was told %+v", first)
	}
	h.wantComplete()
}
