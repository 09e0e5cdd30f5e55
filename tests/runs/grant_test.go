package runs

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

func TestDenyThroughALinkRefusesTheRun(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Work+"/secret", "canary")
	rig.Write(t, h.Work+"/decoy", "")
	if err := os.Symlink("decoy", h.Work+"/redirected"); err != nil {
		t.Fatal(err)
	}
	if _, result := h.Result("run", "--allow", "fs.write:.", "--deny", "fs.read:redirected", "--", "cat", "secret"); result.Reason != envelope.BadInput {
		t.Errorf("a link in the grant: %+v", result)
	}

	file := h.Dir + "/envelope"
	h.Must("authorize", "--allow", "fs.read:.", "--deny", "fs.read:"+h.Dir+"/alias/secret", "-o", file, "--", "cat", h.Work+"/secret")
	if err := os.Symlink(h.Work, h.Dir+"/alias"); err != nil {
		t.Fatal(err)
	}
	if _, result := h.Result("exec", "--envelope", file, "--", "cat", h.Work+"/secret"); result.Reason != envelope.DenyNotEnforceable {
		t.Errorf("a link into the grant: %+v", result)
	}
}

func TestReadingTheRootShowsTmpAndLeavesAPlaceToWrite(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Work+"/file", "seen")
	if out := h.Must("run", "--allow", "fs.read:/", "--approve-with", h.Approver("alice"), "--", "sh", "-c", "mktemp >/dev/null && cat file"); out != "seen" {
		t.Error(out)
	}
}

func TestWriteThatWouldBeLostIsRefused(t *testing.T) {
	h := rig.NewHost(t)
	request := rig.Write(t, h.Work+"/request", fmt.Sprintf(`{"kind": "write_file", "path": %q, "content": "x"}`, h.State+"/cache/new"))
	if _, result := h.Result("run", "--allow", "fs.write:"+h.State+"/cache", "--request", request); result.Reason != envelope.BadGrantPath {
		t.Errorf("%+v", result)
	}
}

func TestFIFOThatIsReadOnlyByNameTakesNoWrite(t *testing.T) {
	h := rig.NewHost(t)
	if err := syscall.Mkfifo(h.Work+"/fifo", 0o666); err != nil {
		t.Fatal(err)
	}
	for _, grant := range [][]string{{"--allow", "fs.read:fifo"}, {"--allow", "fs.write:.", "--deny", "fs.write:fifo"}} {
		if out, result := h.Result("run", append(grant, "--", "sh", "-c", "exec 3<>"+h.Work+"/fifo")...); result.Verdict != envelope.Allow || out.Status == 0 {
			t.Errorf("%s: %+v", grant, out)
		}
	}
}

func TestDeviceSetMayReadItsDriversEntryInProc(t *testing.T) {
	h := rig.NewHost(t)
	h.EditPolicy("", "[devices.mock]\nnodes = [\"/dev/null\"]\nread = [\"/proc/driver\"]")
	h.Must("run", "--allow", "device.use:mock", "--", "ls", "/proc/driver")
}

func TestRunKeepsItsOutcomeWhenItsTreeCannotBeInspected(t *testing.T) {
	h := rig.NewHost(t)
	script := "import os\nfor _ in range(100): os.mkdir('d'*200); os.chdir('d'*200)\nraise SystemExit(7)"
	if out, result := h.Result("run", "--allow", "fs.write:.", "--", "/usr/bin/python3", "-c", script); result.ExitCode != 7 || result.EndedBy != "exit" {
		t.Errorf("%+v %s", out, result.Message)
	}
}

func TestTerminalHangsUpWhenItsReaderCloses(t *testing.T) {
	h := rig.NewHost(t)
	line := h.Command("run", "--tty", "--timeout", "60s", "--result", "result", "--", "yes")
	pipeline := exec.Command("bash", append([]string{"-c", `mkfifo open; "$@" <>open | head -1`, "-"}, line.Args...)...)
	pipeline.Dir, pipeline.Env = line.Dir, line.Env
	if rig.Wait(t, pipeline); rig.ReadJSON[envelope.Result](t, h.Work+"/result").EndedBy == "timeout" {
		t.Error("it ran to its timeout")
	}
}

func TestHugeExecutableIsNotCopiedPastTheMemoryLimit(t *testing.T) {
	h := rig.NewHost(t)
	if err := os.Truncate(rig.Write(t, h.Work+"/huge", "#!/bin/sh\n"), 257<<20); err != nil {
		t.Fatal(err)
	}
	if _, result := h.Result("run", "--allow", "fs.read:.", "--memory", "16MiB", "--", "./huge"); result.Reason != envelope.NotExecutable {
		t.Errorf("%+v", result)
	}
}

func TestUsageErrorReplacesAnEarlierResultAndNoInput(t *testing.T) {
	h := rig.NewHost(t)
	file := h.Work + "/file"
	for _, flag := range [][]string{{"--result=file"}, {"-result", "file"}} {
		h.Must("run", "--result", "file", "--", "true")
		if h.Talos(append(append([]string{"run"}, flag...), "--pids", "x", "--", "true")...); strings.Contains(rig.Read(t, file), "ALLOW") {
			t.Errorf("%s: the ALLOW is still there", flag)
		}
	}
	for _, rest := range []string{"--bogus", "--tty"} {
		rig.Write(t, file, "input")
		if h.Talos("exec", "--envelope", "file", "--result", "./file", rest, "--", "true"); rig.Read(t, file) != "input" {
			t.Errorf("%s: the input is gone", rest)
		}
	}
}

func TestDenyThatHidesNothingIsNotSilent(t *testing.T) {
	h := rig.NewHost(t)
	if _, result := h.Result("run", "--allow", "fs.read:.", "--deny", "fs.read:*.env", "--", "true"); result.Reason != envelope.DenyNotEnforceable {
		t.Errorf("a pattern: %+v", result)
	}
	if out, result := h.Result("run", "--allow", "fs.read:.", "--deny", "fs.read:.evn", "--", "true"); len(result.Flags) != 1 || !strings.Contains(out.Stderr, "spelling") {
		t.Errorf("a slip: %+v", out)
	}
}

func TestNoSlipDestroysAFile(t *testing.T) {
	h := rig.NewHost(t)
	key, file := h.Approver("alice"), rig.Write(t, h.Work+"/file", "#!/bin/sh\n")
	empty := rig.Write(t, h.Work+"/empty", fmt.Sprintf(`{"kind": "write_file", "path": %q}`, file))
	request := rig.Write(t, h.Work+"/request", `{"argv": ["true"]}`)
	h.Must("authorize", "-o", "envelope", "--", "true")
	for kept, line := range map[string][]string{
		key:                  {"approve", "--envelope", "envelope", "--key", key, "--yes", "-o", key, "--", "true"},
		h.Work + "/envelope": {"approve", "--envelope", "envelope", "--key", key, "--yes", "-o", "envelope", "--", "true"},
		request:              {"authorize", "--request", request, "-o", "request"},
		file:                 {"run", "--allow", "fs.write:.", "--request", empty},
		h.Work + "/./file":   {"run", "--allow", "fs.write:.", "--result", "file", "--", "./file"},
	} {
		if before := rig.Read(t, kept); h.Talos(line...).Status == 0 || rig.Read(t, kept) != before {
			t.Errorf("%q changed %s", line, kept)
		}
	}
}
