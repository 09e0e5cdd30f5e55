// Package stub runs system calls in other processes.
//
// A Go program cannot confine a child of its own between clone and exec, and starting a second Go
// program costs as much as the whole sandbox. So a stub is a bare clone with no runtime: it reads a
// Program from its socket, makes the calls, answers with the results, and waits for the next one.
// Every decision is made by ordinary Go in the supervisor. A stub trusts its socket completely, and
// nothing else can reach that socket.
package stub

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file is all the code that runs in a stub. It has no heap, no scheduler and about 800 bytes of
// stack: it may not allocate, store a pointer, or call anything that is not nosplit.

// Channel is the descriptor of a stub's socket.
const Channel = 3

// MaxPassed is how many descriptors one program can pass. Linux allows 253.
const MaxPassed = 250

// Calls that the stub makes up from several system calls.
const (
	trapFork = 1<<20 + iota // clone3(args[0], args[1]); the child serves the socket args[2]
	trapReap                // see reap
)

const (
	willSize    = 1 << 20 // bytes
	programSize = 8 << 20
	anyErrno    = ^uintptr(0)
	loadTag     = 1 << 62 // an argument with this bit alone on top is the address of an int32
)

type call struct {
	trap     uintptr
	args     [6]uintptr
	result   uintptr // where the result goes, as an int32: negative for an errno
	tolerate uintptr // the errno that does not stop the program
}

// header precedes a program on the socket: size bytes of memory, then count calls. The stub loads
// both at base, and answers with the memory.
type header struct{ base, size, count uintptr }

// memory is a stub's whole state. It lies at one address in the supervisor, which never touches it,
// and in every stub, so that a program can hold pointers.
type memory struct {
	message struct{ name, nameLen, iov, iovLen, control, controlLen, flags uintptr }
	iov     struct{ base, size uintptr }
	rights  struct {
		size        uintptr
		level, kind int32
		fds         [MaxPassed]int32
	}
	head, willHead header
	polls          [2]unix.PollFd
	signal         unix.SignalfdSiginfo
	status         int32
	_              int32
	will           [willSize]byte
	program        [programSize]byte
}

//go:nosplit
//go:norace
func sys(trap, a, b, c, d uintptr) int {
	result, _, errno := syscall.RawSyscall6(trap, a, b, c, d, 0, 0)
	if errno != 0 {
		return -int(errno)
	}
	return int(result)
}

// at turns an address inside m into a pointer.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (m *memory) at(address uintptr) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(m), address-uintptr(unsafe.Pointer(m)))
}

const stackMargin = 1 << 10 // more than nosplit code can use

// clone starts the first stub, and returns its pid or a negative errno. The caller has blocked every
// signal, and the stub leaves them so.
//
//go:nosplit
//go:norace
//go:noinline
func clone(m *memory, socket, page uintptr) int {
	stack := uintptr(unsafe.Pointer(&socket)) // it cannot move while nosplit code runs
	first := (stack - stackMargin) &^ (page - 1)
	pid := sys(unix.SYS_MADVISE, first, stack+stackMargin-first, unix.MADV_KEEPONFORK, 0)
	if pid == 0 {
		pid = sys(unix.SYS_CLONE, 0, 0, 0, 0)
	}
	if pid == 0 {
		sys(unix.SYS_DUP3, socket, Channel, 0, 0) // fails only if it is that descriptor already
		if sys(unix.SYS_CLOSE_RANGE, 0, Channel-1, 0, 0) == 0 && sys(unix.SYS_CLOSE_RANGE, Channel+1, ^uintptr(0), 0, 0) == 0 {
			m.serve()
		}
		sys(unix.SYS_EXIT_GROUP, 1, 0, 0, 0)
	}
	return pid
}

//go:nosplit
//go:norace
func (m *memory) serve() {
	for m.receive() {
		will := m.head.base == uintptr(unsafe.Pointer(&m.will))
		if will {
			m.willHead = m.head
		}
		forked := !will && m.run(&m.head)
		for i := uintptr(unix.SizeofCmsghdr); i < m.rights.size; i += 4 {
			sys(unix.SYS_CLOSE, uintptr(*(*int32)(unsafe.Add(unsafe.Pointer(&m.rights), i))), 0, 0, 0)
		}
		if forked {
			m.willHead.count = 0
		} else if !transfer(unix.SYS_SENDTO, m.head.base, m.head.size) {
			break
		}
	}
	m.run(&m.willHead)
}

//go:nosplit
//go:norace
func (m *memory) receive() bool {
	m.iov.base, m.iov.size = uintptr(unsafe.Pointer(&m.head)), unsafe.Sizeof(m.head)
	m.message.iov, m.message.iovLen = uintptr(unsafe.Pointer(&m.iov)), 1
	m.message.control, m.message.controlLen = uintptr(unsafe.Pointer(&m.rights)), unsafe.Sizeof(m.rights)
	m.rights.size = 0
	got := sys(unix.SYS_RECVMSG, Channel, uintptr(unsafe.Pointer(&m.message)), unix.MSG_WAITALL|unix.MSG_CMSG_CLOEXEC, 0)
	return got == int(m.iov.size) && m.message.flags&unix.MSG_CTRUNC == 0 &&
		transfer(unix.SYS_RECVFROM, m.head.base, m.head.size+m.head.count*unsafe.Sizeof(call{}))
}

//go:nosplit
//go:norace
func transfer(trap, address, size uintptr) bool {
	for size > 0 {
		n := sys(trap, Channel, address, size, unix.MSG_NOSIGNAL)
		if n <= 0 {
			return false
		}
		address, size = address+uintptr(n), size-uintptr(n)
	}
	return true
}

// run makes the calls up to the first that fails. It reports whether it returns in a new child.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (m *memory) run(program *header) bool {
	for i := range program.count {
		c := (*call)(m.at(program.base + program.size + i*unsafe.Sizeof(call{})))
		for j := range len(c.args) {
			if c.args[j]>>62 == 1 {
				c.args[j] = uintptr(*(*int32)(m.at(c.args[j] &^ loadTag)))
			}
		}
		var result int
		switch c.trap {
		case trapFork:
			if result = sys(unix.SYS_CLONE3, c.args[0], c.args[1], 0, 0); result == 0 {
				if sys(unix.SYS_DUP3, c.args[2], Channel, unix.O_CLOEXEC, 0) < 0 {
					sys(unix.SYS_EXIT_GROUP, 1, 0, 0, 0)
				}
				return true
			}
		case trapReap:
			result = m.reap(int(c.args[0]), int32(c.args[1]))
		default:
			value, _, errno := syscall.RawSyscall6(c.trap, c.args[0], c.args[1], c.args[2], c.args[3], c.args[4], c.args[5])
			if result = int(value); errno != 0 {
				result = -int(errno)
			}
		}
		*(*int32)(m.at(c.result)) = int32(result)
		if result < 0 && c.tolerate != anyErrno && c.tolerate != uintptr(-result) {
			break
		}
	}
	return false
}

// reap is the life of a PID 1. It reaps orphans until the given child ends or the supervisor hangs
// up, then kills the rest of the namespace, and returns the child's wait status once none is left.
//
//go:nosplit
//go:norace
func (m *memory) reap(child int, signals int32) int {
	if sys(unix.SYS_GETPID, 0, 0, 0, 0) != 1 {
		return -int(unix.EPERM) // anywhere else, kill(-1) would reach other people's processes
	}
	m.polls[0].Fd, m.polls[0].Events = Channel, unix.POLLIN
	m.polls[1].Fd, m.polls[1].Events = signals, unix.POLLIN
	status, options := -int(unix.ECHILD), uintptr(unix.WALL|unix.WNOHANG)
	for {
		pid := sys(unix.SYS_WAIT4, ^uintptr(0), uintptr(unsafe.Pointer(&m.status)), options, 0)
		switch {
		case pid < 0:
			return status
		case pid == child && status < 0:
			status = int(m.status)
		case pid > 0:
			continue
		case sys(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&m.polls)), 2, 0, 0) > 0 && m.polls[0].Revents == 0:
			sys(unix.SYS_READ, uintptr(signals), uintptr(unsafe.Pointer(&m.signal)), unsafe.Sizeof(m.signal), 0)
			continue
		}
		sys(unix.SYS_KILL, ^uintptr(0), uintptr(unix.SIGKILL), 0, 0)
		options = unix.WALL
	}
}
