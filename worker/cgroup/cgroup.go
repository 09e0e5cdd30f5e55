// Package cgroup gives each worker a control group, on v2 or v1, that bounds its memory and
// processes. It makes groups only below the supervisor's own, or below one that the policy names.
package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	mountPoint = "/sys/fs/cgroup"
	// On v2 a group with processes cannot have limited children, so a supervisor that is alone in a
	// delegated group steps into this child of it.
	supervisorLeaf = "supervisor"
	maxPids        = 1 << 22 // the kernel's own ceiling
)

// A Parent is where groups are made: one folder on v2; the memory and pids folders on v1.
type Parent struct {
	folders []string
	prefix  string // names this PID namespace, in which the pid that follows it can be looked up
}

// Find returns the place for this process's groups, or says why there is none. The helper and its
// children may have to move with this process.
func Find(named string, helper int) (*Parent, error) {
	var namespace unix.Stat_t
	if err := unix.Stat("/proc/self/ns/pid", &namespace); err != nil {
		return nil, err
	}
	parent := &Parent{prefix: fmt.Sprintf("talos-%d-", namespace.Ino)}
	if named != "" {
		parent.folders = []string{named}
		return parent, delegate(named)
	}
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	own := map[string]string{}
	for line := range strings.Lines(string(membership)) {
		if fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3); len(fields) == 3 {
			own[fields[1]] = filepath.Join(mountPoint, fields[1], fields[2])
		}
	}
	if own["memory"] != "" {
		parent.folders = []string{own["memory"], own["pids"]}
		for _, folder := range parent.folders {
			if err := unix.Access(folder, unix.W_OK); err != nil {
				return nil, fmt.Errorf("the cgroup %q is not writable: %w", folder, err)
			}
		}
		return parent, nil
	}
	parent.folders = []string{strings.TrimSuffix(own[""], "/"+supervisorLeaf)}
	if err = delegate(parent.folders[0]); errors.Is(err, unix.EBUSY) {
		err = stepAside(parent.folders[0], strconv.Itoa(os.Getpid()), strconv.Itoa(helper))
	}
	return parent, err
}

// delegate makes a v2 group hand the memory and pids controllers to its children.
func delegate(folder string) error {
	if err := unix.Access(folder+"/cgroup.procs", unix.W_OK); err != nil {
		return fmt.Errorf("the cgroup %q is not delegated to this user: %w", folder, err)
	}
	enabled := strings.Fields(read(folder + "/cgroup.subtree_control"))
	if slices.Contains(enabled, "memory") && slices.Contains(enabled, "pids") {
		return nil
	}
	return write(folder+"/cgroup.subtree_control", "+memory +pids")
}

// stepAside moves this process, the helper and the helper's children into a leaf, unless the group
// holds any other.
func stepAside(folder, self, helper string) error {
	foreign := func(pid string) bool {
		return pid != self && pid != helper && !strings.Contains(read("/proc/"+pid+"/status"), "\nPPid:\t"+helper+"\n")
	}
	leaf := filepath.Join(folder, supervisorLeaf)
	// The helper may fork until it has moved, so the list is read a second time.
	for range 2 {
		pids := strings.Fields(read(folder + "/cgroup.procs"))
		if slices.ContainsFunc(pids, foreign) {
			return fmt.Errorf("the cgroup %q holds other processes", folder)
		}
		if err := os.MkdirAll(leaf, 0o755); err != nil {
			return err
		}
		for _, pid := range pids {
			if err := write(leaf+"/cgroup.procs", pid); err != nil {
				return err
			}
		}
	}
	return delegate(folder)
}

// Group names one of this process's groups. It does not make it.
func (p *Parent) Group(name string) *Group {
	group := &Group{}
	for _, folder := range p.folders {
		group.Folders = append(group.Folders, fmt.Sprintf("%s/%s%d-%s", folder, p.prefix, os.Getpid(), name))
	}
	return group
}

// Sweep removes the empty groups of supervisors that are dead.
func (p *Parent) Sweep() {
	for _, folder := range p.folders {
		entries, _ := os.ReadDir(folder)
		for _, entry := range entries {
			rest, ours := strings.CutPrefix(entry.Name(), p.prefix)
			owner, _, _ := strings.Cut(rest, "-")
			if pid, err := strconv.Atoi(owner); ours && err == nil && pid > 0 && errors.Is(unix.Kill(pid, 0), unix.ESRCH) {
				_ = unix.Rmdir(filepath.Join(folder, entry.Name()))
			}
		}
	}
}

// A Group is one worker's cgroup.
type Group struct{ Folders []string }

// V2 reports whether the group is on cgroup v2.
func (g *Group) V2() bool { return len(g.Folders) == 1 }

// Create makes the group, and opens its way in: on v2 the folder, for CLONE_INTO_CGROUP; on v1 the
// tasks files. Both avoid the global lock behind cgroup.procs, which takes milliseconds.
func (g *Group) Create() (entrances []int, err error) {
	for _, folder := range g.Folders {
		if err = unix.Mkdir(folder, 0o755); errors.Is(err, unix.EEXIST) && unix.Rmdir(folder) == nil {
			err = unix.Mkdir(folder, 0o755) // a dead supervisor with the same pid left it
		}
		entrance, flags := folder+"/tasks", unix.O_WRONLY
		if g.V2() {
			entrance, flags = folder, unix.O_PATH
		}
		fd := -1
		if err == nil {
			fd, err = unix.Open(entrance, flags|unix.O_CLOEXEC, 0)
		}
		if err != nil {
			return entrances, fmt.Errorf("cannot make the cgroup %q: %w", folder, err)
		}
		entrances = append(entrances, fd)
	}
	return entrances, nil
}

// Limit bounds memory, swap included, and processes, and checks that the kernel counts the worker.
func (g *Group) Limit(memory, pids int64) error {
	bytes, folder, last := strconv.FormatInt(memory, 10), g.Folders[0], g.Folders[len(g.Folders)-1]
	limit, swap, swapValue := "/memory.limit_in_bytes", "/memory.memsw.limit_in_bytes", bytes
	if g.V2() {
		limit, swap, swapValue = "/memory.max", "/memory.swap.max", "0"
	}
	if err := errors.Join(write(folder+limit, bytes), write(last+"/pids.max", strconv.FormatInt(min(pids, maxPids), 10))); err != nil {
		return err
	}
	if err := write(folder+swap, swapValue); err != nil {
		var host unix.Sysinfo_t
		if unix.Sysinfo(&host) != nil || host.Totalswap > 0 {
			return fmt.Errorf("the host has swap that the cgroup cannot bound: %w", err)
		}
	}
	if number(last+"/pids.current", "") != 1 {
		return errors.New("the worker is not in its cgroup")
	}
	return nil
}

// OutOfMemory reports whether the kernel killed a process of the group for want of memory.
func (g *Group) OutOfMemory() bool {
	if g.V2() {
		return number(g.Folders[0]+"/memory.events", "\noom_kill ") > 0
	}
	return number(g.Folders[0]+"/memory.oom_control", "\noom_kill ") > 0
}

// OutOfPids reports whether the limit made a fork fail.
func (g *Group) OutOfPids() bool {
	return number(g.Folders[len(g.Folders)-1]+"/pids.events", "max ") > 0
}

// PeakMemory returns the most that the group was charged, page cache included.
func (g *Group) PeakMemory() int64 {
	if g.V2() {
		return number(g.Folders[0]+"/memory.peak", "")
	}
	return number(g.Folders[0]+"/memory.max_usage_in_bytes", "")
}

// Remove deletes the group, and reports whether it is gone. The kernel counts a process for a moment
// after it has died.
func (g *Group) Remove() bool {
	for _, folder := range g.Folders {
		for pause := 50 * time.Microsecond; errors.Is(unix.Rmdir(folder), unix.EBUSY); pause *= 2 {
			if pause > time.Second {
				return false
			}
			time.Sleep(pause)
		}
	}
	return true
}

// read and write avoid os.File, which would register each of these files with the poller.
func read(file string) string {
	fd, err := unix.Open(file, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var buffer [512]byte
	n, _ := unix.Read(fd, buffer[:])
	return string(buffer[:max(n, 0)])
}

func write(file, value string) error {
	fd, err := unix.Open(file, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		_, err = unix.Write(fd, []byte(value))
	}
	if err != nil {
		return fmt.Errorf("cannot write %s to %q: %w", value, file, err)
	}
	return nil
}

// number returns the number that follows label in file, or 0.
func number(file, label string) int64 {
	_, rest, _ := strings.Cut(read(file), label)
	digits, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.ParseInt(digits, 10, 64)
	return n
}
