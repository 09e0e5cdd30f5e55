package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
)

// A host is a new state folder, and a folder to grant.
type host struct {
	dir, work string
	state     state.Dir
	export    policy.Export
}

func newHost() *host {
	dir := state.RealPath(must(os.MkdirTemp("/var/tmp", "talos-bench-"))) // /tmp may be in memory, where a sync is free
	h := &host{dir: dir, work: dir + "/work", state: state.Dir(dir + "/state")}
	check(os.Mkdir(h.work, 0o755))
	must(h.state.Init())
	h.export = must(h.state.Export())
	return h
}

func (h *host) syncCost() time.Duration {
	file := must(os.Create(h.dir + "/sync"))
	defer file.Close()
	return interleave(20, func() time.Duration {
		must(file.WriteAt(make([]byte, 4096), 0))
		return timed(func() { check(file.Sync()) })
	})[0].median()
}

// folders returns the work folder and n-1 more.
func (h *host) folders(n int) []string {
	names := []string{h.work}
	for i := 1; i < n; i++ {
		names = append(names, fmt.Sprintf("%s/g%d", h.dir, i))
		check(os.MkdirAll(names[i], 0o755))
	}
	return names
}

// issue signs an envelope that pins the executable and may write the folders.
func (h *host) issue(request envelope.Request, folders ...string) []byte {
	proposal := policy.Proposal{Request: request, TTL: time.Hour}
	for _, folder := range folders {
		proposal.Grant.Allow = append(proposal.Grant.Allow, policy.Capability{Name: policy.FSWrite, Target: folder})
	}
	return must(kernel.Issue(h.state, h.export, proposal, true))
}

func (h *host) talos(arguments ...string) *exec.Cmd {
	return exec.Command(*binary, append([]string{"--state", string(h.state)}, arguments...)...)
}

// exec returns `talos exec` for a new envelope.
func (h *host) exec(argv []string, folders []string, flags ...string) *exec.Cmd {
	file := h.dir + "/envelope.json"
	check(os.WriteFile(file, h.issue(envelope.Request{Argv: argv}, folders...), 0o600))
	return h.talos(slices.Concat([]string{"exec", "--envelope", file}, flags, []string{"--"}, argv)...)
}

// bubblewrap returns the yardstick, with the same folders writable.
func bubblewrap(argv []string, folders []string) *exec.Cmd {
	arguments := []string{
		"--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--clearenv", "--ro-bind", "/usr", "/usr",
		"--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64", "--symlink", "usr/bin", "/bin",
		"--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind", folders[0], "/w",
	}
	for _, folder := range folders[1:] {
		arguments = append(arguments, "--bind", folder, folder)
	}
	return exec.Command("bwrap", append(arguments, argv...)...)
}

// whole times a process from its start to its exit, and demands that it succeeds.
func whole(command *exec.Cmd) time.Duration {
	command.Stderr = os.Stderr
	return timed(func() {
		if err := command.Run(); err != nil {
			log.Fatalf("%.300v: %v", command, err)
		}
	})
}

// unconfined returns a plain command, with as little environment as the others have.
func unconfined(argv []string) *exec.Cmd {
	command := exec.Command(argv[0], argv[1:]...)
	command.Env = []string{"PATH=/usr/bin"}
	return command
}
