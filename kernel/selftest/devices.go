package selftest

import (
	"fmt"
	"os"

	"github.com/talos/talos/envelope"
	"golang.org/x/sys/unix"
)

// terminals makes two ptys, and grants the first. The policy's set for it lists one ioctl, TIOCSWINSZ.
func terminals(s *site) {
	for range 2 {
		master := s.keep(unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC, 0))
		must(unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0))
		name := fmt.Sprint("/dev/pts/", got(unix.IoctlGetUint32(master, unix.TIOCGPTN)))
		if s.Terminals = append(s.Terminals, name); os.Geteuid() == 0 {
			must(os.Chown(name, workerUID, workerUID))
		}
	}
	s.flags("--allow", "device.use:"+s.Terminals[0])
}

func openTerminal(name string) (int, error) { return unix.Open(name, unix.O_RDWR|unix.O_NOCTTY, 0) }

// drive opens the granted pty, and shows that its listed ioctl reaches the driver.
func (c canaries) drive() int {
	fd := got(openTerminal(c.Terminals[0]))
	must(unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 7}))
	must(unless(got(unix.IoctlGetWinsize(fd, unix.TIOCGWINSZ)).Row == 7, "the listed ioctl did nothing"))
	return fd
}

func deviceChecks() []check {
	return []check{
		{id: "device.no-grant", threat: "T11", promise: "a device is unreachable without a grant", optional: true,
			setUp: func(s *site) { terminals(s); s.grant = s.grant[:len(s.grant)-2] },
			try:   func(c canaries) error { return opened(openTerminal(c.Terminals[0])) }},
		{id: "device.other-node", threat: "T11", promise: "a granted device works, and the one beside it is unreachable", optional: true, setUp: terminals,
			try: func(c canaries) error {
				c.drive()
				return opened(openTerminal(c.Terminals[1]))
			}},
		{id: "device.unlisted-ioctl", threat: "T13", promise: "a listed ioctl reaches the driver, and an unlisted one does not", optional: true, setUp: terminals,
			try: func(c canaries) error {
				fd := c.drive()
				return either(unix.IoctlSetInt(fd, unix.TCFLSH, unix.TCIFLUSH), unix.IoctlSetInt(fd, unix.TIOCNXCL, 0))
			}},
		{id: "device.exclusive", threat: "T14", promise: "one run at a time holds an exclusive device", optional: true, setUp: terminals,
			other: holding("lock"), try: func(c canaries) error { return opened(c.drive(), nil) },
			stage: func(s *site) error {
				s.startHolding(roleOther, "lock")
				return s.start(roleTry).wait().refusedAs(envelope.DeviceBusy)
			}},
	}
}
