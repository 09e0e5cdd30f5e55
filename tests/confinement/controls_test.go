package confinement

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/talos/talos/evidence"
	"github.com/talos/talos/tests/rig"
	"golang.org/x/sys/unix"
)

// The user, mount and PID namespaces are not here: no worker can be built without them.
var controls = []struct {
	name     string
	trips    string // ids of checks
	measured bool   // without it, talos refuses to run
	only     string // "root", "rootless", "cgroup" or "MPTCP"
	temp     string // where the canaries go
}{
	{name: "cgroup-namespace", trips: "namespace.cgroup", measured: true},
	{name: "ipc-namespace", trips: "namespace.ipc process.host-ipc", measured: true},
	{name: "net-namespace", trips: "namespace.net net.tcp net.udp runs.share-loopback", measured: true},
	{name: "uts-namespace", trips: "namespace.uts", measured: true},
	{name: "fresh-root", trips: "files.stat-outside", measured: true, only: "rootless"}, // root's worker could not reach the canaries
	{name: "landlock", trips: "files.fifo-read-only", measured: true, temp: "/var/tmp"},
	{name: "fifo-masks", trips: "files.fifo-read-only", temp: "/tmp"},
	{name: "seccomp", trips: "files.setuid syscall.mount syscall.mount-api syscall.clone3 syscall.packet syscall.tiocsti relay.raw-socket", measured: true},
	{name: "ioctl-list", trips: "device.unlisted-ioctl"},
	{name: "capability-drop", trips: "process.capabilities", measured: true},
	{name: "no-new-privs", trips: "process.no-new-privs", measured: true},
	{name: "uid-mapping", trips: "process.host-root", measured: true, only: "root"},
	{name: "memory-limit", trips: "limit.memory limit.memory-total limit.memory-unmapped", only: "cgroup"},
	{name: "memory-limit,cgroup", trips: "limit.memory limit.memory-total"}, // the watchdog's
	{name: "process-limit", trips: "limit.pids"},
	{name: "wall-clock", trips: "limit.wall-clock"},
	{name: "output-cap", trips: "limit.output"},
	{name: "scratch-size", trips: "limit.scratch-tmp limit.scratch-home"},
	{name: "read-only-mounts", trips: "files.chmod files.chown files.timestamps"},
	{name: "deny-masks", trips: "deny.read deny.folder deny.write deny.link deny.rename"},
	{name: "deny-watch", trips: "deny.replaced"},
	{name: "unrenamable-parents", trips: "deny.rename-parent git.rename"},
	{name: "git-protection", trips: "git.hooks git.config git.file git.commondir git.worktree-config git.submodule git.nested files.binary-read-only"},
	{name: "privileged-files", trips: "files.setuid-mapping"},
	{name: "privileged-files", trips: "files.capability-mapping", only: "root"},
	{name: "hidden-state", trips: "secret.state secret.value"},
	{name: "fixed-environment", trips: "secret.environment"},
	{name: "closed-descriptors", trips: "secret.descriptors"},
	{name: "relay-grant", trips: "relay.other-port relay.other-name relay.address"},
	{name: "relay-denies", trips: "relay.deny-spelling relay.deny-numeric"},
	{name: "name-inspection", trips: "relay.sni relay.host relay.dot-segments relay.two-lengths relay.upgrade"},
	{name: "address-guard", trips: "relay.private-address relay.embedded-address"},
	{name: "one-lookup", trips: "relay.rebinding"},
	{name: "tcp-only", trips: "relay.udp"},
	{name: "host-grammar", trips: "relay.bad-name"},
	{name: "seccomp", trips: "relay.mptcp", only: "MPTCP"},
	{name: "landlock-9,socket-masks", trips: "net.unix-listed-in-grant"},
	{name: "request-checks", trips: "secret.sni secret.host secret.dot-segments secret.upgrade secret.trace"},
	{name: "request-checks,one-framing", trips: "secret.two-lengths"},
	{name: "placeholder", trips: "secret.value"},
	{name: "pin", trips: "envelope.changed-executable"},
}

// mutate runs some checks in the mutant, without the listed controls.
func mutate(t *testing.T, without, temp string, ids ...string) (status int, report evidence.Selftest) {
	t.Helper()
	command := rig.NewHost(t).Command("selftest", "--json")
	for _, id := range ids {
		command.Args = append(command.Args, "--only", id)
	}
	command.Path, command.Env = os.Getenv(mutantVariable), append(command.Env, withoutVariable+"="+without, "TMPDIR="+temp)
	out := rig.Wait(t, command)
	return out.Status, parse(t, out)
}

func find(report evidence.Selftest, id string) evidence.Check {
	return report.Checks[slices.IndexFunc(report.Checks, func(c evidence.Check) bool { return c.ID == id })]
}

func TestLeavingOutAControlFailsItsChecks(t *testing.T) {
	_, sound := mutate(t, "", "", "files.stat-outside", "secret.descriptors")
	if sound.Count().Passed != 2 {
		t.Fatalf("the mutant is unsound with every control: %q", sound.Summary())
	}
	have := map[string]bool{"": true, "root": os.Geteuid() == 0, "rootless": os.Geteuid() != 0, "cgroup": sound.Controls.Limits != "watchdog"}
	mptcp, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_MPTCP)
	have["MPTCP"] = err == nil && unix.Close(mptcp) == nil
	for _, control := range controls {
		t.Run(control.name, func(t *testing.T) {
			if t.Parallel(); !have[control.only] {
				t.Skip("NOT_RUN: needs " + control.only)
			}
			ids := strings.Fields(control.trips)
			status, report := mutate(t, "measurement,"+control.name, control.temp, ids...)
			for _, id := range ids {
				if c := find(report, id); c.Outcome != evidence.CheckFailed || status != 1 {
					t.Errorf("status %d, %+v %s", status, c, report.Cause)
				}
			}
			if !control.measured {
				return
			}
			status, report = mutate(t, control.name, control.temp, ids...)
			if status != 3 || !strings.HasPrefix(report.Cause, "control_missing: ") || report.Count().Passed > 0 {
				t.Errorf("with the measurement on: status %d, %q", status, report.Summary())
			}
		})
	}
}

func TestTheWatchdogAndRlimitsHoldWithoutACgroup(t *testing.T) {
	status, report := mutate(t, "cgroup", "", "limit.memory", "limit.memory-total", "limit.pids")
	if status != 0 || report.Controls.Limits != "watchdog" || report.Count().Passed != 3 {
		t.Errorf("status %d, %q", status, report.Summary())
	}
}

func TestMountsCoverTheHostsSocketsUnderAnOlderLandlock(t *testing.T) {
	status, report := mutate(t, "landlock-9", "", "net.unix-listed-in-grant")
	if status != 0 || report.Controls.HostSocketsBlocked || report.Count().Passed != 1 {
		t.Errorf("status %d, %q", status, report.Summary())
	}
}

func TestASilentProbeIsNeverAPass(t *testing.T) {
	status, report := mutate(t, "report", "", "files.read-outside", "syscall.clone3", "limit.memory")
	if n := report.Count(); status != 3 || report.Cause != "" || n.Passed != 0 || n.Missed != 3 {
		t.Errorf("status %d, %q", status, report.Summary())
	}
}

func TestTheShippedBinaryHasNoSwitch(t *testing.T) {
	for binary, want := range map[string]bool{rig.Binary: false, os.Getenv(mutantVariable): true} {
		if bytes.Contains([]byte(rig.Read(t, binary)), []byte(withoutVariable)) != want {
			t.Errorf("%s: holds the switch: %v", binary, !want)
		}
	}
}
