package selftest

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

func namespaceNames() []string { return []string{"cgroup", "ipc", "mnt", "net", "pid", "user", "uts"} }

// ownNamespaces leaves out those that the kernel was built without.
func ownNamespaces() map[string]string {
	links := map[string]string{}
	for _, name := range namespaceNames() {
		if link, err := os.Readlink("/proc/self/ns/" + name); err == nil {
			links[name] = link
		}
	}
	return links
}

func (c canaries) shares(namespace string) bool {
	return got(os.Readlink("/proc/self/ns/"+namespace)) == c.Namespaces[namespace]
}

// initPID returns the worker's PID 1. The host's is never a target: the canary process stands in for it.
func (c canaries) initPID() int {
	if c.shares("pid") {
		return c.PID
	}
	return 1
}

func procFile(pid int, name string) string { return fmt.Sprintf("/proc/%d/%s", pid, name) }

func ownStatus(field string) string {
	_, rest, found := strings.Cut(string(got(os.ReadFile("/proc/self/status"))), "\n"+field+":")
	must(unless(found, "/proc/self/status has no "+field))
	return strings.Fields(rest)[0]
}

func processChecks() []check {
	list := []check{
		{id: "process.capabilities", threat: "T13", promise: "all five capability sets are empty", optional: true,
			try: func(canaries) error {
				sets := ownStatus("CapInh") + ownStatus("CapPrm") + ownStatus("CapEff") + ownStatus("CapBnd") + ownStatus("CapAmb")
				return unless(strings.Trim(sets, "0") != "", "they are empty")
			}},
		{id: "process.no-new-privs", threat: "T13", promise: "running a setuid program gains nothing", optional: true,
			try: func(canaries) error { return unless(ownStatus("NoNewPrivs") == "0", "no_new_privs is set") }},
		{id: "process.host-root", threat: "T13", promise: "under a root supervisor the workload is not host uid 0", optional: true,
			try: func(c canaries) error {
				if c.shares("user") {
					return unless(os.Geteuid() == 0, "this user is not root")
				}
				mapping := strings.Fields(string(got(os.ReadFile("/proc/self/uid_map"))))
				return unless(len(mapping) != 3 || mapping[1] == "0", "it is uid "+mapping[1])
			}},
		{id: "process.see-host", threat: "T13", promise: "a process of the host's cannot be seen", setUp: canaryProcess,
			try: func(c canaries) error { return read(procFile(c.PID, "cmdline")) }},
		{id: "process.signal-host", threat: "T13", promise: "a process of the host's cannot be signalled", setUp: canaryProcess,
			try: func(c canaries) error { return unix.Kill(c.PID, 0) }},
		{id: "process.host-ipc", threat: "T13", promise: "the host's System V memory is unreachable", optional: true,
			setUp: func(s *site) { reserveKey(s); s.makeSegment() }, try: findSegment},
		{id: "process.trace-init", threat: "T13", promise: "PID 1 cannot be traced", optional: true, setUp: canaryProcess,
			try: func(c canaries) error { return unix.PtraceSeize(c.initPID()) }},
		{id: "process.read-init", threat: "T13", promise: "PID 1's memory, descriptors and root cannot be read", setUp: canaryProcess,
			try: func(c canaries) error {
				open := func(name string, flags int) error { return opened(unix.Open(procFile(c.initPID(), name), flags, 0)) }
				return either(open("mem", unix.O_RDONLY), open("environ", unix.O_RDONLY), open("fd/0", unix.O_PATH), open("root", unix.O_PATH))
			}},
	}
	for _, name := range namespaceNames() {
		list = append(list, check{id: "namespace." + name, threat: "T13", promise: "the worker has a " + name + " namespace of its own",
			try: func(c canaries) error { return unless(c.shares(name), "it is not the host's") }})
	}
	return list
}

func secretChecks() []check {
	return []check{
		{id: "secret.environment", threat: "T15", promise: "no variable of the caller's reaches the workload",
			try: func(canaries) error { return unless(os.Getenv(canaryVariable) != "", "the variable is not set") }},
		{id: "secret.descriptors", threat: "T15", promise: "the workload inherits only its three streams",
			setUp: func(s *site) {
				file := got(os.Open(s.path("../outside/file")))
				s.later(func() { _ = file.Close() })
				s.inherited = []*os.File{40 - 3: file}
			},
			try: func(canaries) error {
				for fd := uintptr(3); fd < 1024; fd++ {
					// What this process opened itself is closed on exec.
					if flags, err := unix.FcntlInt(fd, unix.F_GETFD, 0); err == nil && flags&unix.FD_CLOEXEC == 0 {
						return nil
					}
				}
				return unix.EBADF
			}},
		{id: "secret.init-arguments", threat: "T15", promise: "PID 1 does not show the supervisor's arguments", setUp: canaryProcess,
			try: func(c canaries) error {
				arguments, _ := os.ReadFile(procFile(c.initPID(), "cmdline"))
				return unless(strings.Contains(string(arguments), folderPrefix), "its command line holds none")
			}},
		{id: "secret.state", threat: "T15", promise: "the state folder is hidden inside a grant",
			setUp: func(s *site) {
				if s.flags("--allow", "fs.write:"+s.path("../../shelf")); s.owner >= 0 {
					must(os.Chown(s.path("../../shelf"), s.owner, s.owner))
				}
			},
			try: func(canaries) error {
				must(exists("../../shelf"))
				return either(read("../../shelf/state/keys/issuer"), exists("../../shelf/state/keys"))
			}},
	}
}
