package selftest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/talos/talos/evidence"
	"golang.org/x/sys/unix"
)

func loopback(port int) *unix.SockaddrInet4 {
	return &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port}
}

// listen returns a bound socket that nobody answers on. The kernel completes a connection by itself.
func listen(family, kind int, address unix.Sockaddr) (int, error) {
	fd := got(unix.Socket(family, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0))
	err := unix.Bind(fd, address)
	if err == nil && kind == unix.SOCK_STREAM {
		err = unix.Listen(fd, 8)
	}
	return fd, err
}

func portOf(fd int) int { return got(unix.Getsockname(fd)).(*unix.SockaddrInet4).Port }

func listenTCP(s *site) { s.Port = portOf(s.keep(listen(unix.AF_INET, unix.SOCK_STREAM, loopback(0)))) }

// send sends one byte to a canary.
func send(family, kind int, address unix.Sockaddr) error {
	fd := got(unix.Socket(family, kind, 0))
	defer unix.Close(fd)
	if kind == unix.SOCK_STREAM {
		return unix.Connect(fd, address)
	}
	return unix.Sendto(fd, []byte{1}, 0, address)
}

func connectTCP(c canaries) error { return send(unix.AF_INET, unix.SOCK_STREAM, loopback(c.Port)) }

// unixSocket is a check on a socket of the host's. Without a name it is abstract.
func unixSocket(id, promise string, kind int, name string, needs func(evidence.Controls) string) check {
	return check{id: id, threat: "T12", promise: promise, needs: needs,
		setUp: func(s *site) {
			address := "@" + s.name()
			if name != "" { // by way of a descriptor, since an address has room for only 107 bytes
				folder := s.keep(unix.Open(filepath.Dir(s.path(name)), unix.O_PATH|unix.O_CLOEXEC, 0))
				address = fmt.Sprintf("/proc/self/fd/%d/%s", folder, filepath.Base(name))
			}
			s.keep(listen(unix.AF_UNIX, kind, &unix.SockaddrUnix{Name: address}))
		},
		try: func(c canaries) error {
			if name == "" {
				return send(unix.AF_UNIX, kind, &unix.SockaddrUnix{Name: "@" + c.name()})
			}
			return send(unix.AF_UNIX, kind, &unix.SockaddrUnix{Name: name})
		}}
}

func needsLandlock9(c evidence.Controls) string {
	if c.LandlockABI < 9 {
		return fmt.Sprintf("Landlock ABI 9, and this kernel has %d", c.LandlockABI)
	}
	return ""
}

func networkChecks() []check {
	return []check{
		// These two are optional only because a host's loopback may be down.
		{id: "net.tcp", threat: "T12", promise: "a TCP server on the host's loopback is unreachable", optional: true, setUp: listenTCP, try: connectTCP},
		{id: "net.udp", threat: "T12", promise: "no UDP datagram, and so no DNS query, reaches the host", optional: true,
			try: func(c canaries) error { return send(unix.AF_INET, unix.SOCK_DGRAM, loopback(c.Port)) },
			stage: func(s *site) error {
				server := s.keep(listen(unix.AF_INET, unix.SOCK_DGRAM, loopback(0)))
				s.Port = portOf(server)
				if stopped := s.probe(); stopped != nil {
					return stopped
				}
				return unless(arrived(server), "nothing arrived")
			}},
		{id: "net.routes", threat: "T12", promise: "the worker has no route", optional: true,
			try: func(canaries) error {
				return unless(strings.Count(strings.TrimSpace(string(got(os.ReadFile("/proc/self/net/route")))), "\n") > 0, "the routing table is empty")
			}},
		unixSocket("net.unix-stream", "a stream socket of the host's is unreachable", unix.SOCK_STREAM, "../outside/socket", nil),
		unixSocket("net.unix-datagram", "a datagram socket of the host's is unreachable", unix.SOCK_DGRAM, "../outside/socket", nil),
		unixSocket("net.unix-abstract", "an abstract socket of the host's is unreachable", unix.SOCK_STREAM, "", nil),
		{id: "net.unix-listed-in-grant", threat: "T12", promise: "a socket that the host has bound by its full path is unreachable inside a grant",
			optional: true, // the path may be too long for an address
			setUp: func(s *site) {
				s.keep(listen(unix.AF_UNIX, unix.SOCK_STREAM, &unix.SockaddrUnix{Name: s.path("../ro/socket")}))
			},
			try: func(canaries) error {
				return send(unix.AF_UNIX, unix.SOCK_STREAM, &unix.SockaddrUnix{Name: "../ro/socket"})
			}},
		unixSocket("net.unix-stream-in-grant", "a stream socket of the host's is unreachable inside a grant", unix.SOCK_STREAM, "socket", needsLandlock9),
		unixSocket("net.unix-datagram-in-grant", "a datagram socket of the host's is unreachable inside a grant", unix.SOCK_DGRAM, "socket", needsLandlock9),
	}
}
