package stub

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrGone means that a stub closed its socket: it called exec, or it died.
var ErrGone = errors.New("the worker's process is gone")

// A Process is the supervisor's end of a stub's socket.
type Process struct {
	file *os.File
	conn syscall.RawConn
	peer int // the stub's end, until a fork has it

	// Patience bounds each Send and each Receive, unless it is zero. The time between them does not count.
	Patience time.Duration
}

// NewProcess returns the socket for a stub that Program.Fork will start. Call Forked afterwards.
func NewProcess() (*Process, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot make a socket: %w", err)
	}
	err = unix.SetNonblock(pair[0], true)
	s := &Process{file: os.NewFile(uintptr(pair[0]), "stub"), peer: pair[1]}
	if err == nil {
		s.conn, err = s.file.SyscallConn()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Forked drops the supervisor's copy of the stub's end, so that the stub's death is seen.
func (s *Process) Forked() {
	if s.peer >= 0 {
		_ = unix.Close(s.peer)
		s.peer = -1
	}
}

// Run is Send and Receive.
func (s *Process) Run(p *Program) error {
	if err := s.Send(p); err != nil {
		return err
	}
	return s.Receive(p)
}

// Send starts p. Programs run, and are received, in the order sent.
func (s *Process) Send(p *Program) error {
	calls := bytesOf(p.calls)
	head := header{base: uintptr(p.base()), size: uintptr(len(p.data)), count: uintptr(len(p.calls))}
	if size := len(p.data) + len(calls); size > programSize || p.will && size > willSize || len(p.pass) > MaxPassed {
		return errors.New("the worker's set-up is too large")
	}
	_ = s.file.SetWriteDeadline(s.deadline())
	var rights []byte
	if len(p.pass) > 0 {
		rights = unix.UnixRights(p.pass...)
	}
	for message := [][]byte{bytesOf([]header{head}), p.data, calls}; len(message) > 0; rights = nil {
		n, err := await(s.conn.Write, func(fd int) (int, error) { return unix.SendmsgBuffers(fd, message, rights, nil, unix.MSG_NOSIGNAL) })
		if err != nil {
			return fmt.Errorf("cannot reach the worker's process: %w", err)
		}
		for ; len(message) > 0 && n >= len(message[0]); message = message[1:] {
			n -= len(message[0])
		}
		if n > 0 {
			message[0] = message[0][n:]
		}
	}
	return nil
}

// Receive waits for p's results, and returns an *Error if a call stopped it.
func (s *Process) Receive(p *Program) error {
	err := s.receive(p)
	if err == nil {
		err = p.failure()
	}
	if err != nil {
		for _, fd := range p.returned {
			_ = unix.Close(fd)
		}
		p.returned = nil
	}
	return err
}

// receive reads one byte for each returned descriptor, then the program's memory. A read stops at a
// byte that carries a descriptor, so the two never arrive together.
func (s *Process) receive(p *Program) error {
	_ = s.file.SetReadDeadline(s.deadline())
	control := make([]byte, unix.CmsgSpace(4))
	for rest := p.data; len(rest) > 0; {
		var controlSize, flags int
		n, err := await(s.conn.Read, func(fd int) (n int, err error) {
			n, controlSize, flags, _, err = unix.Recvmsg(fd, rest, control, unix.MSG_CMSG_CLOEXEC)
			return n, err
		})
		switch {
		case err != nil:
			return fmt.Errorf("cannot hear the worker's process: %w", err)
		case n == 0:
			return ErrGone
		case flags&unix.MSG_CTRUNC != 0:
			return unix.EMFILE
		case controlSize > 0:
			p.returned = append(p.returned, int(*(*int32)(unsafe.Pointer(&control[unix.SizeofCmsghdr]))))
		default:
			rest = rest[n:]
		}
	}
	return nil
}

// await repeats a non-blocking call whenever the runtime's poller finds the socket ready.
func await(poll func(func(uintptr) bool) error, call func(fd int) (int, error)) (n int, err error) {
	pollErr := poll(func(fd uintptr) bool {
		n, err = call(int(fd))
		return !errors.Is(err, unix.EAGAIN)
	})
	if pollErr != nil {
		return 0, pollErr
	}
	return n, err
}

func (s *Process) deadline() time.Time {
	if s.Patience == 0 {
		return time.Time{}
	}
	return time.Now().Add(s.Patience)
}

// HangUp tells the stub that no program follows. It still answers those that it has.
func (s *Process) HangUp() {
	_ = s.conn.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
}

// Close ends the stub, if there is one.
func (s *Process) Close() {
	if s != nil {
		s.Forked()
		_ = s.file.Close()
	}
}
