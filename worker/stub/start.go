package stub

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// shared is the address of every stub's memory. It is set before the first stub starts.
var shared *memory

var reserve = sync.OnceValue(func() error {
	address, err := unix.MmapPtr(-1, 0, nil, unsafe.Sizeof(memory{}), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	shared = (*memory)(address)
	if err == nil {
		_ = unix.Madvise(unsafe.Slice((*byte)(address), unsafe.Sizeof(memory{})), unix.MADV_NOHUGEPAGE) // a stub touches a few pages
	}
	return err
})

// An Origin is the stub from which all others are forked.
type Origin struct {
	*Process
	PID   int
	stack uintptr
	first *Program
}

// Start clones this process into a stub. Until it has run Shed, the stub is a copy of this process
// and must fork nothing.
func Start() (*Origin, error) {
	if err := reserve(); err != nil {
		return nil, fmt.Errorf("cannot reserve memory: %w", err)
	}
	process, err := NewProcess()
	if err != nil {
		return nil, err
	}
	defer process.Forked()
	origin := &Origin{Process: process}
	if origin.PID, origin.stack = cloneOnCleanStack(process.peer); origin.PID < 0 {
		process.Close()
		return nil, fmt.Errorf("cannot start a process: %w", unix.Errno(-origin.PID))
	}
	// The stub holds a copy of this end as well, and would never see it close.
	var p Program
	p.Call("close descriptors", unix.SYS_CLOSE_RANGE, Channel+1, -1)
	p.Call("close descriptors", unix.SYS_CLOSE_RANGE, 0, Channel-1)
	for range Channel {
		p.Call("fill the standard descriptors", unix.SYS_EVENTFD2, 0, unix.EFD_CLOEXEC)
	}
	origin.first = &p
	if err := process.Send(&p); err != nil {
		_ = unix.Kill(origin.PID, unix.SIGKILL)
		origin.Wait()
		return nil, err
	}
	return origin, nil
}

const stackMargin = 1 << 10 // more than nosplit code can use

// cloneOnCleanStack clones between two stretches of zeroed stack, so that the pages which Shed keeps
// hold nothing that this process left there.
func cloneOnCleanStack(socket int) (pid int, stack uintptr) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, old unix.Sigset_t
	all.Val[0] = ^all.Val[0]
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &old); err != nil {
		return -int(unix.EINVAL), 0
	}
	defer unix.PthreadSigmask(unix.SIG_SETMASK, &old, nil) //nolint:errcheck // it worked a moment ago
	zeroed(func() {
		zeroed(func() {})
		pid, stack = clone(shared, uintptr(socket))
	})
	return pid, stack
}

//go:noinline
func zeroed(below func()) {
	var stretch [4096 + 2*stackMargin]byte
	below()
	runtime.KeepAlive(&stretch)
}

// Shed makes the origin drop all that it inherited: the heap, the arguments, the environment and
// the signal handlers. What it forks afterwards holds nothing of the supervisor's but its code.
func (o *Origin) Shed() error {
	maps, err := os.ReadFile("/proc/" + strconv.Itoa(o.PID) + "/maps")
	if err != nil {
		return fmt.Errorf("cannot read /proc: %w", err)
	}
	var p Program
	page := uintptr(os.Getpagesize())
	drop := func(from, to uintptr) {
		p.Call("drop inherited memory", unix.SYS_MADVISE, Arg(from), Arg(to-from), unix.MADV_DONTNEED)
	}
	own := uintptr(unsafe.Pointer(shared))
	kept := [][2]uintptr{{o.stack - stackMargin, o.stack + stackMargin}, {own, own + unsafe.Sizeof(memory{})}}
	if kept[0][0] > kept[1][0] {
		kept[0], kept[1] = kept[1], kept[0]
	}
	for line := range bytes.Lines(maps) {
		span, access, _ := bytes.Cut(line, []byte(" "))
		low, high, _ := bytes.Cut(span, []byte("-"))
		from, lowErr := strconv.ParseUint(string(low), 16, 64)
		to, highErr := strconv.ParseUint(string(high), 16, 64)
		if lowErr != nil || highErr != nil || len(access) < 4 {
			return fmt.Errorf("cannot parse the memory map line %q", line)
		}
		start, end := uintptr(from), uintptr(to)
		if access[3] == 's' {
			p.Call("drop shared memory", unix.SYS_MUNMAP, Arg(start), Arg(end-start))
		} else if access[1] == 'w' {
			// Emptied, not unmapped: the kernel goes on writing to the thread's rseq area.
			for _, keep := range kept {
				if first, last := keep[0]&^(page-1), (keep[1]+page-1)&^(page-1); first < end && start < last {
					drop(start, max(start, first))
					start = min(end, last)
				}
			}
			drop(start, end)
		}
	}
	for signal := unix.Signal(1); signal <= 64; signal++ {
		if signal != unix.SIGKILL && signal != unix.SIGSTOP {
			p.OnSignal(signal, signal == unix.SIGCHLD) // so that its children need no reaping
		}
	}
	p.Call("leave the terminal", unix.SYS_SETSID)
	p.Call("leave the current folder", unix.SYS_CHDIR, p.Text("/"))
	if err := o.Send(&p); err != nil {
		return err
	}
	if err := o.Receive(o.first); err != nil {
		return err
	}
	return o.Receive(&p)
}

// Wait ends the origin, and returns when it has run its will.
func (o *Origin) Wait() {
	o.Close()
	for {
		if _, err := unix.Wait4(o.PID, nil, unix.WALL, nil); err != unix.EINTR {
			return
		}
	}
}
