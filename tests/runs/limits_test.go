package runs

import (
	"crypto/sha256"
	"slices"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/tests/rig"
)

// hold keeps a buffer of this size in memory for some seconds, since nothing reads the pipe.
func hold(size, seconds string) string {
	return "dd if=/dev/zero bs=" + size + " count=1 2>/dev/null | sleep " + seconds
}

func TestTheResultNamesTheLimitThatEndedTheRun(t *testing.T) {
	h := rig.NewHost(t)
	for _, c := range []struct{ name, endedBy, flag, value, script string }{
		{"time", "timeout", "--timeout", "300ms", "trap '' TERM; sleep 30"},
		{"memory of one process", "memory", "--memory", "32MiB", hold("128M", "30")},
		{"memory of many processes", "memory", "--memory", "64MiB", "for i in 1 2 3 4 5 6 7 8; do " + hold("24M", "30") + " & done; wait"},
		{"memory in private files", "memory", "--memory", "32MiB", "dd if=/dev/zero of=/dev/shm/f bs=1M count=128; sleep 30"},
		{"output", "output", "--max-output", "1000", "head -c 1000000 /dev/zero; sleep 30"},
	} {
		t.Run(c.name, func(t *testing.T) {
			out, result := h.Result("run", shell(c.script, c.flag, c.value)...)
			attested(t, h, result, c.endedBy, 124)
			if out.Status != 124 || !strings.Contains(out.Stderr, "raise "+c.flag) {
				t.Fatalf("status %d, %q", out.Status, out.Stderr)
			}
		})
	}
}

func TestMemoryFilesCountOnce(t *testing.T) {
	h := rig.NewHost(t)
	python := func(script string) kernel.Result {
		_, result := h.Result("run", "--memory", "96MiB", "--", tool(t, "python3"), "-c", "import mmap, os, time\n"+script)
		return result
	}
	attested(t, h, python("f = os.memfd_create('f')\nfor _ in range(200): os.write(f, bytes(1<<20))\ntime.sleep(30)"), "memory", 124)
	attested(t, h, python("f = open('/dev/shm/f', 'w+b'); f.truncate(60<<20); m = mmap.mmap(f.fileno(), 0)\n"+
		"for _ in range(60): m.write(bytes(1<<20))\ntime.sleep(0.3)"), "exit", 0)
}

func TestAWorkloadsOwnEndIsNotTakenForALimit(t *testing.T) {
	h := rig.NewHost(t)
	_, result := h.Result("run", shell("exit 124")...)
	attested(t, h, result, "exit", 124)
	_, result = h.Result("run", shell("kill -KILL $$")...)
	attested(t, h, result, "signal", 137)
}

func TestOutputStopsAtExactlyItsLimit(t *testing.T) {
	h := rig.NewHost(t)
	prints(t, h, "12345", "printf 12345", "--max-output", "5")
	out, result := h.Result("run", shell("printf 123456", "--max-output", "5")...)
	recorded := attested(t, h, result, "output", 124).Run.Stdout
	if out.Stdout != "12345" || recorded.Bytes != 5 || recorded.Digest != envelope.DigestOf(sha256.Sum256([]byte(out.Stdout))) {
		t.Fatalf("printed %q, recorded %+v", out.Stdout, recorded)
	}
}

func TestProcessesStopAtTheirLimit(t *testing.T) {
	h := rig.NewHost(t)
	out, result := h.Result("run", shell(`i=1; while [ $i -lt 40 ]; do sleep 30 & i=$((i+1)); echo $i; done`, "--pids", "5")...)
	if out.Stdout != "2\n3\n4\n5\n" {
		t.Fatalf("%+v", out)
	}
	if limits := attested(t, h, result, "exit", out.Status).Controls.Limits; slices.Contains(result.Flags, "pids_limit") != (limits != "watchdog") {
		t.Fatalf("under %s the flags are %q", limits, result.Flags)
	}
}

func TestEvidenceRecordsCPUTimeAndPeakMemory(t *testing.T) {
	h := rig.NewHost(t)
	// The kernel kills the inner shell after a second of CPU time, and nothing but init reaps it.
	const script = `dd if=/dev/zero of=/dev/null bs=48M count=1; (ulimit -t 1; while :; do :; done &) | cat`
	_, result := h.Result("run", shell(script, "--memory", "512MiB", "--timeout", "1m")...)
	if run := attested(t, h, result, "exit", 0).Run; run.CPUMicros < 500_000 || run.PeakMemoryBytes < 48<<20 || run.PeakMemoryBytes > 256<<20 {
		t.Fatalf("%+v", run)
	}
}

func TestPrivateFoldersShareOneSize(t *testing.T) {
	h := rig.NewHost(t)
	h.EditPolicy(`scratch = "4GiB"`, `scratch = "8MiB"`)
	prints(t, h, "fits\nfits\nfull\n", `for f in /tmp $HOME /dev/shm; do dd if=/dev/zero of=$f/f bs=1M count=3 && echo fits || echo full; done`)
}

func TestAPolicyCanDemandACgroup(t *testing.T) {
	h := rig.NewHost(t)
	_, result := h.Result("run", "--", "true")
	limits := attested(t, h, result, "exit", 0).Controls.Limits
	t.Log("limits:", limits)
	h.EditPolicy("[worker]", "[worker]\nrequire_cgroup = true")
	if limits == "watchdog" {
		refused(t, h, envelope.HostUnsupported, "demands a cgroup")
	} else {
		prints(t, h, "ran\n", "echo ran")
	}
}

func TestAFolderThatIsNoCgroupRefusesTheRun(t *testing.T) {
	h := rig.NewHost(t)
	h.EditPolicy("[worker]", "[worker]\ncgroup_parent = \"/sys/fs/cgroup/talos-test-absent\"")
	refused(t, h, envelope.HostUnsupported, "talos-test-absent")
}
