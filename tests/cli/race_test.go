package cli

import (
	"fmt"
	"io"
	"maps"
	"os/exec"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/tests/rig"
)

// race starts n processes, gives them all the input once they exist, and counts their reasons.
func race(h *rig.Host, n int, input, verb string, arguments ...string) map[envelope.Reason]int {
	results := h.T.TempDir()
	commands, gates := make([]*exec.Cmd, n), make([]io.WriteCloser, n)
	for i := range commands {
		commands[i] = h.Command(append([]string{verb, "--result", fmt.Sprint(results, "/", i)}, arguments...)...)
		var err error
		if gates[i], err = commands[i].StdinPipe(); err == nil {
			err = commands[i].Start()
		}
		if err != nil {
			h.T.Fatal(err)
		}
	}
	for _, gate := range gates {
		_, _ = io.WriteString(gate, input) // the result says if it was missed
	}
	for _, gate := range gates {
		_ = gate.Close()
	}
	reasons := map[envelope.Reason]int{}
	for i, command := range commands {
		_ = command.Wait() // judged below
		result := rig.ReadJSON[kernel.Result](h.T, fmt.Sprint(results, "/", i))
		if reasons[result.Reason]++; command.ProcessState.ExitCode() != result.Status() || !result.Consumed {
			h.T.Errorf("%v, with the result %+v", command.ProcessState, result)
		}
	}
	return reasons
}

func TestRacingProcessesGiveExactlyOneRun(t *testing.T) {
	h := rig.NewHost(t)
	request := []string{"--cwd", ".", "--", "sh", "-c", "echo >>runs"}
	for round := 1; round <= 20; round++ {
		signed := h.Must(append([]string{"authorize", "--allow", "fs.write:.", "-o", "-"}, request...)...)
		reasons := race(h, 64, signed, "exec", append([]string{"--envelope", "-"}, request...)...)
		if runs := len(rig.Read(t, h.Work+"/runs")); runs != round || !maps.Equal(reasons, map[envelope.Reason]int{envelope.Authorized: 1, envelope.Replayed: 63}) {
			t.Fatalf("round %d: %d runs so far, and %v", round, runs, reasons)
		}
	}
	if out := h.Must("verify-bundle", h.State+"/evidence"); !strings.HasSuffix(out, "VERIFIED overall, from 1280 reports\n") {
		t.Errorf("the bundles end with %q", out[len(out)-100:])
	}
}

func TestManyFirstRunsShareOneNewState(t *testing.T) {
	h := rig.NewHost(t)
	h.State = h.Dir + "/never/seen"
	if reasons := race(h, 16, `{"argv": ["true"]}`, "run", "--request", "-"); reasons[envelope.Authorized] != 16 {
		t.Errorf("got %v", reasons)
	}
	h.Must("verify-bundle", h.State+"/evidence")
}
