package runs

import (
	"os"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/tests/rig"
)

func TestDoctorReportsWhatARunMeasuresAndNeedsNoState(t *testing.T) {
	h := rig.NewHost(t)
	_, result := h.Result("run", "--", "true")
	want := attested(t, h, result, "exit", 0).Controls
	h.State = h.Dir + "/absent"
	var report struct {
		Ready    bool
		Controls *evidence.Controls
		Problems []struct{ ID, Fix string }
	}
	must(t, json.Unmarshal([]byte(h.Must("doctor", "--json")), &report, json.MatchCaseInsensitiveNames(true)))
	fixes := map[string]bool{}
	for _, problem := range report.Problems {
		fixes[problem.ID] = problem.Fix != ""
	}
	if !report.Ready || !reflect.DeepEqual(report.Controls, want) || fixes["cgroup"] != (want.Limits == "watchdog") || fixes["host_sockets"] == want.HostSocketsBlocked {
		t.Errorf("a run measured %+v, the doctor %+v in %+v", want, report.Controls, report)
	}
	if _, err := os.Stat(h.State); err == nil {
		t.Error("it made a state folder")
	}
}

// Each case stages a host in a mount namespace of its own, and changes no setting of the real one.
// A covered file in /proc is what makes the worker fail.
func TestDoctorNamesWhatBlocksAWorker(t *testing.T) {
	rig.NeedRoot(t)
	h := rig.NewHost(t)
	const user = "--reuid=4242 --regid=4242 --clear-groups"
	const ubuntu = "mount -t tmpfs none /proc/sys/kernel && echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
	for name, c := range map[string]struct{ stage, as, want string }{
		"weak root":           {"true", "--bounding-set=-sys_admin", "root lacks CAP_SYS_ADMIN"},
		"one uid":             {"true", user + " unshare --map-root-user", "lacks the worker's uid"},
		"container":           {"mount --bind /proc/sys /proc/sys && mount -o remount,ro,bind /proc/sys", user, "--security-opt systempaths=unconfined"},
		"container on Ubuntu": {"mount --bind /proc/sys /proc/sys && mount -o remount,ro,bind /proc/sys && " + ubuntu, user, "--security-opt systempaths=unconfined"},
		"AppArmor":            {ubuntu, user, "profile talos \"" + rig.Binary + "\" flags=(unconfined) {\n  userns,\n}"},
	} {
		command := under(h.Command("doctor"), tool(t, "setpriv"), strings.Fields(c.as)...)
		if target, _ := os.Readlink(command.Path); strings.HasSuffix(target, "busybox") {
			t.Skip("NOT_RUN: needs util-linux's setpriv")
		}
		under(command, "/bin/sh", "-c", c.stage+` && exec "$@"`, "sh").Dir = "/"
		command.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		if out := rig.Wait(t, command); out.Status != 1 || !strings.Contains(out.Stdout, c.want) {
			t.Errorf("%s: %+v", name, out)
		}
	}
}

func TestDoctorOffersSystemdOnlyWhereItCanWork(t *testing.T) {
	rig.NeedRoot(t)
	h := rig.NewHost(t)
	const v2 = "mount -t tmpfs none /run && mount -t tmpfs none /sys/fs/cgroup && touch /sys/fs/cgroup/cgroup.controllers"
	for stage, want := range map[string]string{
		v2: "there is no systemd",
		v2 + " && mount -o remount,ro /sys/fs/cgroup": "the container's own memory limit",
		v2 + " && mkdir -p /run/systemd/system":       "systemd-run --scope",
	} {
		command := under(h.Command("doctor"), "/bin/sh", "-c", stage+` && exec "$@"`, "sh")
		command.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		if out := rig.Wait(t, command); out.Status != 0 || !strings.Contains(out.Stdout, want) {
			t.Errorf("%s: %+v", want, out)
		}
	}
}
