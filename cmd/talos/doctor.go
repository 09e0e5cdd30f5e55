//go:build linux && cgo

package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name: "doctor", Usage: "show what this host enforces, and how to mend what it cannot", Flags: []cli.Flag{jsonFlag()},
		Action: func(c *cli.Context) (err error) {
			report := examine()
			if dir, err := stateDir(c); err == nil {
				report.examineFleet(dir)
			}
			if c.Bool("json") {
				err = printJSON(report)
			} else {
				report.print()
			}
			if err == nil && !report.Ready {
				return exitStatus(exitFailed)
			}
			return err
		},
	}
}

// A checkUp is what one worker showed of this host, under the starter policy.
type checkUp struct {
	Ready    bool               `json:"ready"`    // talos runs workloads here
	Controls *evidence.Controls `json:"controls"` // nil if no worker started
	Problems []problem          `json:"problems"`
	Hosts    []state.Host       `json:"hosts,omitempty"` // of its fleet
}

type problem struct {
	ID    string `json:"id"`
	Fatal bool   `json:"fatal"`
	Cause string `json:"cause"`
	Fix   string `json:"fix"`
}

func examine() (report checkUp) {
	controls, noCgroup, err := measureHost()
	if err != nil {
		found := problem{"worker", true, err.Error(), "talos needs Linux 6.1 or later with user namespaces and Landlock"}
		if fault, ok := errors.AsType[*worker.Fault](err); ok {
			found.Cause, found.Fix = fault.Cause, fault.Next
		}
		if found.Cause == worker.AppArmorRestricts {
			found.Fix = appArmorFix()
		}
		return checkUp{Problems: []problem{found}}
	}
	missing := controls.Missing()
	report = checkUp{Ready: len(missing) == 0, Controls: &controls}
	if !report.Ready {
		report.Problems = append(report.Problems, problem{"controls", true, "the worker lacks: " + strings.Join(missing, ", "), "run talos on Linux itself, not on an emulation of its system calls"})
	}
	if noCgroup != "" {
		report.Problems = append(report.Problems, problem{"cgroup", false,
			"a watchdog bounds memory, which a workload can overshoot and partly evade, because " + noCgroup, cgroupFix()})
	}
	if !controls.HostSocketsBlocked {
		report.Problems = append(report.Problems, problem{"host_sockets", false,
			fmt.Sprintf("a workload can connect to a host's Unix socket inside its grant that is made during the run or that talos cannot list, because Landlock has ABI %d", controls.LandlockABI),
			"keep such sockets out of granted folders or --deny them; or boot a kernel with Landlock ABI 9, and set min_landlock_abi = 9 in the policy"})
	}
	return report
}

// measureHost takes a worker through all of its set-up, and never releases its request.
func measureHost() (controls evidence.Controls, noCgroup string, err error) {
	starter, err := policy.Parse(policy.Starter())
	if err != nil {
		return controls, "", err
	}
	launcher, err := worker.NewLauncher()
	if err != nil {
		return controls, "", err
	}
	defer launcher.Close()
	pool := launcher.Pool(worker.Config{Base: starter.Worker.Base, ScratchBytes: starter.Worker.ScratchBytes, UID: starter.Worker.UID})
	defer pool.Close()
	w, err := pool.Start(worker.Spec{Action: worker.ListDir, Path: "/", Limits: worker.Limits{Memory: 1 << 30, Pids: 64}})
	if err != nil {
		return controls, "", err
	}
	defer w.Close()
	if err := pool.NoCgroup(); err != nil {
		noCgroup = err.Error()
	}
	return evidence.Controls(w.Controls), noCgroup, nil
}

func cgroupFix() string {
	exists := func(name string) bool { _, err := os.Stat(name); return err == nil }
	readOnly := func(name string) bool {
		var fs unix.Statfs_t
		return unix.Statfs(name, &fs) == nil && fs.Flags&unix.ST_RDONLY != 0
	}
	switch v2 := exists("/sys/fs/cgroup/cgroup.controllers"); {
	case v2 && readOnly("/sys/fs/cgroup") || readOnly("/sys/fs/cgroup/memory"):
		return "cgroups are read-only here, as in a container: set the container's own memory limit, which bounds all runs together"
	case !v2:
		return "this host does not use cgroup v2: run talos as root, or boot with systemd.unified_cgroup_hierarchy=1"
	case !exists("/run/systemd/system"):
		return "there is no systemd to ask: start talos alone in a cgroup that its user owns, or set cgroup_parent in the policy"
	}
	user := ""
	if os.Geteuid() != 0 {
		user = "--user "
	}
	return "give talos a cgroup of its own, or set cgroup_parent in the policy:\n" +
		"systemd-run " + user + "--scope --quiet -p Delegate=yes talos run ..."
}

// appArmorFix returns commands to paste into a shell.
func appArmorFix() string {
	self, err := os.Executable()
	// AppArmor reads a path as a pattern, and the profile stands in a here-document.
	if err != nil || envelope.Escape(self) != self || strings.ContainsAny(self, `"\*?[]{}^@`) {
		return "install talos at a plain path such as /usr/local/bin/talos, and run this again"
	}
	return `let this binary create them (keep it where only root can replace it):
sudo tee /etc/apparmor.d/talos >/dev/null <<'END'
abi <abi/4.0>,
include <tunables/global>
profile talos "` + self + `" flags=(unconfined) {
  userns,
}
END
sudo apparmor_parser -r /etc/apparmor.d/talos`
}

func (r checkUp) print() {
	if c := r.Controls; c != nil {
		for _, row := range [][2]string{
			{"kernel", c.Kernel}, {"namespaces", strings.Join(c.Namespaces, " ")}, {"host uid", strconv.FormatInt(c.HostUID, 10)},
			{"capabilities", c.Capabilities}, {"no_new_privs", strconv.FormatBool(c.NoNewPrivs)}, {"seccomp", c.SeccompDigest},
			{"Landlock", "ABI " + strconv.Itoa(c.LandlockABI)}, {"limits", c.Limits},
		} {
			fmt.Printf("%-13s %s\n", row[0], envelope.Escape(row[1]))
		}
		fmt.Println()
	}
	for i, host := range r.Hosts {
		fmt.Printf("%-13s %s: policy version %d, %.19s, %d entries\n", map[bool]string{true: "this host", false: "other host"}[host.Self],
			envelope.Quote(host.Name), host.PolicyVersion, envelope.Escape(string(host.PolicyDigest)), host.Leaves)
		if i == len(r.Hosts)-1 {
			fmt.Println()
		}
	}
	for _, p := range r.Problems {
		label := "Weaker"
		if p.Fatal {
			label = "Blocked"
		} else if strings.HasPrefix(p.ID, "fleet_") {
			label = "Uneven"
		}
		fmt.Printf("%s: %s.\nFix: %s\n\n", label, envelope.Escape(p.Cause), p.Fix)
	}
	if r.Ready {
		fmt.Println("talos can run workloads on this host. `talos selftest` puts each control to the test.")
	} else {
		fmt.Println("talos refuses to run workloads on this host.")
	}
}
