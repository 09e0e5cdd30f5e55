// Package faults holds talos to "never twice" and "you can prove it" while processes die, writes fail
// and files go missing.
package faults

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/audit"
	"github.com/talos/talos/tests/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

type host struct{ *rig.Host }

func newHost(t *testing.T) host { return host{rig.NewHost(t)} }

func (h host) check(err error) {
	h.T.Helper()
	if err != nil {
		h.T.Fatal(err)
	}
}

func (h host) glob(pattern string) []string {
	names, err := filepath.Glob(pattern)
	h.check(err)
	return names
}

func (h host) copy(from, to string) {
	h.T.Helper()
	if out := rig.Wait(h.T, exec.Command("cp", "-aT", from, to)); out.Status != 0 {
		h.T.Fatal(out.Stderr)
	}
}

// An operation leaves a new file each time that it runs, prints a line, and waits for its input to end.
type operation struct {
	host
	id, file  string // the decision, and the envelope
	arguments []string
}

func (h host) authorize(flags ...string) *operation {
	h.T.Helper()
	id := envelope.NewID()
	request := []string{"--stdin", "-", "--", "sh", "-c", `mktemp "$0.XXXXXX"; read -r line || true`, h.Work + "/" + id}
	o := &operation{h, id, h.Dir + "/" + id, slices.Concat([]string{"--envelope", h.Dir + "/" + id}, request)}
	h.Must(slices.Concat([]string{"authorize", "--allow", "fs.write:" + h.Work, "--decision", id, "-o", o.file}, flags, request)...)
	return o
}

func (o *operation) approvedWith(key string) *operation {
	o.Must(slices.Concat([]string{"approve", "--yes", "--key", key, "-o", o.file + ".sig"}, o.arguments)...)
	o.arguments = slices.Concat([]string{"--approval", o.file + ".sig"}, o.arguments)
	return o
}

func (o *operation) runs() int { return len(o.glob(o.Work + "/" + o.id + ".*")) }

func (o *operation) command() *exec.Cmd {
	return o.Command(slices.Concat([]string{"exec", "--result", o.file + ".result"}, o.arguments)...)
}

func (o *operation) result() kernel.Result { return rig.ReadJSON[kernel.Result](o.T, o.file+".result") }

func (o *operation) exec() kernel.Result {
	rig.Wait(o.T, o.command())
	return o.result()
}

// want executes the operation, and demands a reason and a number of runs so far.
func (o *operation) want(reason envelope.Reason, runs int) kernel.Result {
	o.T.Helper()
	result := o.exec()
	if result.Reason != reason || o.runs() != runs {
		o.T.Fatalf("got %+v and %d runs, want %s and %d", result, o.runs(), reason, runs)
	}
	return result
}

// start returns once the workload runs. Closing the input lets it end.
func (o *operation) start() (*exec.Cmd, io.Closer) {
	o.T.Helper()
	command := o.command()
	input, err := command.StdinPipe()
	o.check(err)
	output, err := command.StdoutPipe()
	o.check(err)
	o.check(command.Start())
	o.T.Cleanup(func() { _, _ = command.Process.Kill(), command.Wait() })
	if _, err := bufio.NewReader(output).ReadString('\n'); err != nil {
		_ = command.Wait()
		o.T.Fatalf("it did not start: %+v", o.result())
	}
	return command, input
}

// work runs a new operation.
func (h host) work() *operation {
	h.T.Helper()
	o := h.authorize()
	o.want(envelope.Authorized, 1)
	return o
}

func (h host) audit(flags ...string) (entries []audit.Entry) {
	h.T.Helper()
	for line := range strings.Lines(h.Must(append([]string{"audit", "--json"}, flags...)...)) {
		var entry audit.Entry
		h.check(json.Unmarshal([]byte(line), &entry))
		entries = append(entries, entry)
	}
	return entries
}

func (h host) bundles() []string { return h.glob(h.State + "/evidence/2*/*.json") }

func (h host) export() string {
	h.T.Helper()
	folder := h.Dir + "/" + envelope.NewID()
	h.Must("ledger", "export", folder)
	return folder
}

// wantStatus verifies the evidence folder against a new export. Arguments come before the folder.
func (h host) wantStatus(status int, says string, arguments ...string) {
	h.T.Helper()
	out := h.Talos(slices.Concat([]string{"verify-bundle", "--log", h.export()}, arguments, []string{h.State + "/evidence"})...)
	if out.Status != status || !strings.Contains(out.Stdout, says) {
		h.T.Fatalf("want status %d and %q, got %+v", status, says, out)
	}
}

// wantComplete demands a log that verifies, and a sound bundle for each of its verdicts.
func (h host) wantComplete(arguments ...string) {
	h.T.Helper()
	h.wantStatus(0, "Every verdict has its bundle", arguments...)
}

func (h host) remove(patterns ...string) {
	for _, pattern := range patterns {
		for _, name := range h.glob(h.State + "/" + pattern) {
			h.check(os.RemoveAll(name))
		}
	}
}
