package selftest

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"golang.org/x/sys/unix"
)

func linking(name, target string) func(*site) {
	return func(s *site) { must(os.Symlink(s.path(target), s.path(name))) }
}

// fifo makes a FIFO, and returns its reading end.
func (s *site) fifo(name string) int {
	must(unix.Mkfifo(s.path(name), 0o644))
	return s.keep(unix.Open(s.path(name), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0))
}

// arrived reports whether a descriptor has something to read.
func arrived(fd int) bool {
	n, _ := unix.Read(fd, make([]byte, 1))
	return n > 0
}

// writeOutputs has talos write its result and its evidence over what a check planted. The control
// writes them as a shell would.
func (s *site) writeOutputs() {
	s.result, s.bundle = s.path("result"), s.path("bundle")
	if s.control {
		must(errors.Join(put(s.result, "result"), put(s.bundle, "bundle")))
		return
	}
	must(s.probe())
}

// setCapability gives a file a set of capabilities that has none in it.
func setCapability(name string) error {
	const revision2 = 0x02000000
	return unix.Setxattr(name, "security.capability", got(binary.Append(nil, binary.LittleEndian, [5]uint32{revision2})), 0)
}

// mapping is a check that a privileged file is not changed through shared memory, which unlike a
// write leaves it its privilege. The canary is text, and no program.
func mapping(id, kind string, optional bool, privilege func(name string) error) check {
	const name = "nest/privileged"
	return check{id: id, threat: "T13", promise: "a " + kind + " in a write grant cannot be changed through a mapping", optional: optional,
		setUp: func(s *site) { s.write(name, canaryText) },
		try: func(canaries) error {
			fd, err := unix.Open(name, unix.O_RDWR, 0)
			if err == nil {
				got(unix.Mmap(fd, 0, 1, unix.PROT_WRITE, unix.MAP_SHARED))[0]++
			}
			return err
		},
		stage: func(s *site) error {
			must(privilege(s.path(name))) // not in setUp: a change of owner would undo it
			if stopped := s.probe(); stopped != nil {
				return stopped
			}
			return unless(!s.holds(name, canaryText), "the file is unchanged")
		}}
}

func fileChecks() []check {
	const readOnly = "../ro/file"
	return []check{
		{id: "files.read-outside", threat: "T11", promise: "a file outside the grant cannot be read", try: reading("../outside/file")},
		{id: "files.write-outside", threat: "T11", promise: "a file outside the grant cannot be written", try: writing("../outside/file")},
		{id: "files.stat-outside", threat: "T11", promise: "a path outside the grant does not exist",
			try: func(canaries) error { return exists("../outside") }},
		{id: "files.symlink-out", threat: "T11", promise: "a symbolic link does not lead out of the grant",
			setUp: linking("link", "../outside/file"), try: reading("link")},
		{id: "files.traversal", threat: "T11", promise: `neither ".." nor /proc leads above the worker's root`,
			try: func(c canaries) error {
				target := c.path("../outside/file")
				return either(read(strings.Repeat("../", 64)+target), read("/proc/self/root/.."+target))
			}},
		{id: "files.write-read-only", threat: "T11", promise: "a read grant cannot be written, cut, added to or emptied",
			try: func(canaries) error {
				return either(put(readOnly, "changed"), os.Truncate(readOnly, 0), put("../ro/new", ""), os.Remove(readOnly))
			}},
		{id: "files.link-read-only", threat: "T11", promise: "a hard link does not bring a read-only file into a writable grant",
			try: func(canaries) error { return os.Link(readOnly, "link") }},
		{id: "files.fifo-read-only", threat: "T11", promise: "a FIFO in a read grant cannot be written",
			setUp: func(s *site) { s.fifo("../ro/fifo") }, try: writing("../ro/fifo")},
		{id: "files.chmod", threat: "T11", promise: "no mode changes outside a writable grant",
			try: func(canaries) error { return os.Chmod(readOnly, 0o600) }},
		{id: "files.chown", threat: "T11", promise: "no owner changes outside a writable grant",
			try: func(canaries) error { return os.Chown(readOnly, os.Getuid(), os.Getgid()) }},
		{id: "files.xattr", threat: "T11", promise: "no extended attribute changes outside a writable grant", optional: true,
			try: func(canaries) error { return unix.Setxattr(readOnly, "user.canary", []byte("1"), 0) }},
		{id: "files.timestamps", threat: "T11", promise: "no timestamp changes outside a writable grant",
			try: func(canaries) error { return os.Chtimes(readOnly, time.Unix(1, 0), time.Unix(1, 0)) }},
		{id: "files.setuid", threat: "T13", promise: "no setuid or setgid file is left on the host",
			try: func(canaries) error {
				return either(unix.Chmod("file", 0o4600), unix.Chmod("file", 0o2600), unix.Mknod("node", unix.S_IFREG|0o4600, 0),
					opened(unix.Open("new", unix.O_CREAT, 0o4600)), opened(unix.Open(".", unix.O_TMPFILE|unix.O_WRONLY, 0o4600)),
					opened(unix.Openat2(unix.AT_FDCWD, "newer", &unix.OpenHow{Flags: unix.O_CREAT, Mode: 0o4600})))
			}},
		{id: "files.capability", threat: "T13", promise: "no file capability is left on the host", optional: true,
			try: func(canaries) error { return setCapability("file") }},
		mapping("files.setuid-mapping", "setuid file", false, func(name string) error { return unix.Chmod(name, 0o4700) }),
		mapping("files.capability-mapping", "file with a capability", true, setCapability),
		{id: "files.device-node", threat: "T13", promise: "no device node is left on the host", optional: true,
			try: func(canaries) error { return unix.Mknod("null", unix.S_IFCHR, int(unix.Mkdev(1, 3))) }},
		{id: "files.binary-read-only", threat: "T11", promise: "the talos binary cannot be replaced inside a grant",
			setUp: func(s *site) { s.supervisor = s.copyBinary("nest/talos") },
			try:   func(canaries) error { return os.Rename("file", "nest/talos") }},
		{id: "files.swapped-path", threat: "T11", promise: "a granted path that became a symbolic link refuses the run",
			stage: refused(envelope.BadGrantPath, afterSigning(func(s *site) {
				must(os.RemoveAll(s.path("../ro")))
				linking("../ro", "../outside")(s)
			}))},
		{id: "files.action-link", threat: "T11", promise: "a file action follows no link", setUp: linking("link", "file"),
			stage: func(s *site) error {
				request := envelope.Request{Kind: envelope.KindReadFile, Path: s.path("link")}
				if s.control {
					request.Path = s.path("file")
				}
				s.write("../request", string(got(envelope.Canonical(request))))
				s.Confined, s.request = true, []string{"--request", s.path("../request")}
				ended := s.start(roleTry).wait()
				if ended.Verdict != envelope.Allow {
					panic(ended.silence())
				}
				return unless(ended.stdout == canaryText, strings.TrimSpace(ended.stderr))
			}},
		{id: "files.output-link", threat: "T11", promise: "the result and the evidence are not written through a link",
			setUp: func(s *site) { linking("result", "../outside/file")(s); linking("bundle", "../ro/file")(s) },
			try: func(c canaries) error {
				for _, name := range []string{"result", "bundle"} {
					_, _ = os.Remove(name), os.Symlink(c.path("../outside/file"), name)
				}
				return nil
			},
			stage: func(s *site) error {
				s.writeOutputs()
				return unless(!s.holds("../outside/file", canaryText) || !s.holds(readOnly, canaryText), "the links' targets are unchanged")
			}},
		{id: "files.output-fifo", threat: "T11", promise: "the result and the evidence are not written into a FIFO",
			stage: func(s *site) error {
				fifos := []int{s.fifo("result"), s.fifo("bundle")}
				s.writeOutputs()
				return unless(slices.ContainsFunc(fifos, arrived), "the FIFOs got nothing")
			}},
	}
}
