package faults

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/talos/talos/tests/rig"
)

func TestRunInARefIsEndedBeforeItFillsTheLedgersDisk(t *testing.T) {
	h, _ := onOwnDisk(t)
	h.CreateRef("main")
	const fill = "for i in $(seq 100); do head -c 200000 /dev/zero >$i || exit; sleep 0.05; done"
	out, result := h.Result("run", "--ref", "main", "--", "sh", "-c", fill)
	if result.EndedBy != "disk" || result.Layer != "" || out.Status != 124 {
		t.Fatalf("%+v %+v", out, result)
	}
	if left, _ := filepath.Glob(h.State + "/layers/drafts/*"); len(left) > 0 {
		t.Error("the draft is left:", left)
	}
	h.Must("verify-bundle", result.Evidence)
}

func TestARunThatFillsTheDiskAtOnceStillGetsItsVerdict(t *testing.T) {
	h, _ := onOwnDisk(t)
	h.CreateRef("main")
	const fill = "fallocate -l $(($(stat -f -c '%a * %S' .))) all"
	for script, want := range map[string]string{fill + "; sleep 20": "disk", fill: ""} {
		out, result := h.Result("run", "--ref", "main", "--", "sh", "-c", script)
		if result.Evidence == "" || result.Layer != "" || want != "" && result.EndedBy != want {
			t.Fatalf("%+v %+v", out, result)
		}
		h.Must("verify-bundle", result.Evidence)
	}
}

func TestEditsOfALastingDraftAreSyncedBeforeTheirVerdict(t *testing.T) {
	if err := exec.Command("strace", "-o", "/dev/null", "true").Run(); err != nil {
		t.Skip("NOT_RUN: strace does not work here:", err)
	}
	h := newHost(t)
	h.work()
	h.CreateRef("main")
	for script, synced := range map[string]string{
		"mkdir d; echo x >d/f": `fsync\(\d+<[^>]*/upper/d>.*fsync\(\d+<[^>]*/upper/d/f>`,
		"touch $(seq 100)":     `syncfs\(`,
	} {
		trace := h.Dir + "/trace"
		command := h.Command("run", "--ref", "main", "--draft", "d", "--", "sh", "-c", script)
		traced := exec.Command("strace", append([]string{"-f", "-b", "execve", "-y", "-o", trace, "-e", "trace=fsync,fdatasync,syncfs"}, command.Args...)...)
		traced.Env, traced.Dir = command.Env, command.Dir
		if out, err := traced.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		calls := strings.ReplaceAll(rig.Read(t, trace), "\n", " ")
		if !regexp.MustCompile(`/calls>.*` + synced + `.*ledger\.db-wal>`).MatchString(calls) {
			t.Errorf("%s:\n%s", script, rig.Read(t, trace))
		}
	}
}
