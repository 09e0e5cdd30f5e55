package worker

import (
	"bytes"
	"os"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// openTerminal adds the calls that give main a pty from the worker's own devpts, and return its master.
func openTerminal(p *stub.Program) {
	const purpose, flags = "open a terminal", unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master := p.Call(purpose, unix.SYS_OPENAT, unix.AT_FDCWD, p.Text("/dev/ptmx"), flags|unix.O_NONBLOCK)
	p.Call(purpose, unix.SYS_IOCTL, master, unix.TIOCSPTLCK, p.Space(4))
	slave := p.Call(purpose, unix.SYS_IOCTL, master, unix.TIOCGPTPEER, flags)
	p.Call(purpose, unix.SYS_IOCTL, slave, unix.TIOCSCTTY, 0)
	for fd := range stub.Arg(3) {
		p.Call(purpose, unix.SYS_DUP3, slave, fd, 0)
	}
	p.Return(master)
}

// adoptTerminal puts the master in the place of the pipes for input and output.
func (w *Worker) adoptTerminal(master int) error {
	_, _ = w.pipes[0].Close(), w.pipes[1].Close()
	w.pipes[1] = os.NewFile(uintptr(master), "terminal")
	input, err := unix.FcntlInt(uintptr(master), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		w.pipes[0] = os.NewFile(uintptr(input), "terminal")
	}
	return err
}

func (w *Worker) resize(size Size) {
	if conn, err := w.pipes[1].SyscallConn(); err == nil {
		_ = conn.Control(func(fd uintptr) {
			_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
		})
	}
}

// A keyboard passes input on, and knows how to end it on a terminal.
type keyboard struct {
	to      *os.File
	midLine bool
}

func (k *keyboard) Write(keys []byte) (int, error) {
	k.midLine = !bytes.HasSuffix(keys, []byte("\n"))
	return k.to.Write(keys)
}

// end types Ctrl-D. In the middle of a line, the first one only sends that line.
func (k *keyboard) end() {
	if k.midLine {
		_, _ = k.to.WriteString("\x04")
	}
	_, _ = k.to.WriteString("\x04")
}
