package worker

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// Controls are what the kernel said about a worker before it had the request. None of them can be
// undone from inside.
type Controls struct {
	Kernel             string
	Namespaces         []string // those that differ from the supervisor's
	HostUID            int64
	Capabilities       string // the five sets together, in hex
	NoNewPrivs         bool
	SeccompFilters     int // beyond those of the supervisor
	SeccompDigest      string
	LandlockABI        int  // 0 unless Landlock refused a file that nothing else protects
	HostSocketsBlocked bool // also inside granted folders
	Limits             string
}

var namespaceNames = [...]string{"cgroup", "ipc", "mnt", "net", "pid", "user", "uts"}

// An observation is what /proc/self showed a stub.
type observation struct {
	namespaces     [len(namespaceNames)]string
	status, uidMap string
}

// observe adds the calls that read /proc/self. The function gives the result after the run.
func observe(p *stub.Program) func() observation {
	self := p.Call("open /proc/self", unix.SYS_OPENAT, unix.AT_FDCWD, p.Text("/proc/self"), unix.O_PATH|unix.O_CLOEXEC)
	var links [len(namespaceNames)]func() string
	for i, name := range namespaceNames {
		links[i] = readLink(p, self, "ns/"+name, 32)
	}
	file := func(name string, size int) func() string {
		fd, buffer := p.Call("open "+name, unix.SYS_OPENAT, self, p.Text(name), unix.O_RDONLY|unix.O_CLOEXEC), p.Space(size)
		n := p.Call("read "+name, unix.SYS_READ, fd, buffer, stub.Arg(size))
		p.Try(unix.SYS_CLOSE, fd)
		return func() string { return string(p.Memory(buffer, p.Result(n))) }
	}
	status, uidMap := file("status", 8<<10), file("uid_map", 64)
	p.Try(unix.SYS_CLOSE, self)
	return func() observation {
		seen := observation{status: status(), uidMap: uidMap()}
		for i, link := range links {
			seen.namespaces[i] = link()
		}
		return seen
	}
}

func readLink(p *stub.Program, folder stub.Arg, name string, size int) func() string {
	buffer := p.Space(size)
	n := p.Call("read the link "+name, unix.SYS_READLINKAT, folder, p.Text(name), buffer, stub.Arg(size))
	return func() string { return string(p.Memory(buffer, p.Result(n))) }
}

// field returns the value of one line of a /proc file such as status.
func field(text, name string) string {
	_, rest, _ := strings.Cut(text, "\n"+name+":")
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
}

// compare fills in what sets a worker apart from the host. What cannot be read counts as absent.
func (c *Controls) compare(worker, host observation) {
	var name unix.Utsname
	if unix.Uname(&name) == nil {
		c.Kernel = unix.ByteSliceToString(name.Release[:])
	}
	for i, namespace := range namespaceNames {
		if worker.namespaces[i] != host.namespaces[i] {
			c.Namespaces = append(c.Namespaces, namespace)
		}
	}
	if mapping := strings.Fields(worker.uidMap); len(mapping) == 3 && field(worker.status, "Uid") == strings.Repeat(mapping[0]+"\t", 3)+mapping[0] {
		c.HostUID, _ = strconv.ParseInt(mapping[1], 10, 64)
	}
	var capabilities uint64
	for _, set := range []string{"CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"} {
		bits, err := strconv.ParseUint(field(worker.status, set), 16, 64)
		if capabilities |= bits; err != nil {
			capabilities = ^uint64(0)
		}
	}
	c.Capabilities = fmt.Sprintf("%016x", capabilities)
	c.NoNewPrivs = field(worker.status, "NoNewPrivs") == "1"
	own, ownErr := strconv.Atoi(field(worker.status, "Seccomp_filters"))
	inherited, hostErr := strconv.Atoi(field(host.status, "Seccomp_filters"))
	if ownErr == nil && hostErr == nil {
		c.SeccompFilters = own - inherited
	}
}
