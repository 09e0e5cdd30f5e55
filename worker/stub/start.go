package stub

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// shared is the address of every stub's memory. It is set before the first stub starts.
var shared *memory

var reserve = sync.OnceValue(func() error {
	address, err := unix.MmapPtr(-1, 0, nil, unsafe.Sizeof(memory{}), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	shared = (*memory)(address)
	if err == nil {
		_ = unix.Madvise(unsafe.Slice((*byte)(address), unsafe.Sizeof(memory{})), unix.MADV_NOHUGEPAGE) // a stub touches a few pages; this also keeps it a region of its own
	}
	return err
})

// An Origin is the stub from which all others are forked.
type Origin struct {
	*Process
	PID int
}

// Start clones this process into a stub that has its code and none of its data: no heap, no
// arguments, no environment. The stub's first program must begin with Detach.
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
	data, err := dataRegions()
	if err == nil {
		origin.PID, err = cloneWithout(data, process.peer)
	}
	if err != nil {
		process.Close()
		return nil, fmt.Errorf("cannot start the launcher: %w", err)
	}
	return origin, nil
}

// A region is a range of addresses.
type region struct{ from, to uintptr }

// dataRegions lists this process's private, anonymous memory, less the stubs' own.
func dataRegions() (regions []region, err error) {
	fd, err := unix.Open("/proc/self/maps", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot read /proc: %w", err)
	}
	file := os.NewFile(uintptr(fd), "maps")
	defer file.Close()
	lines := bufio.NewScanner(file)
	for lines.Scan() {
		fields := bytes.Fields(lines.Bytes()) // range, access, offset, device, inode
		if len(fields) < 5 || fields[1][1] != 'w' || string(fields[4]) != "0" {
			continue
		}
		low, high, _ := bytes.Cut(fields[0], []byte("-"))
		from, lowErr := strconv.ParseUint(string(low), 16, 64)
		to, highErr := strconv.ParseUint(string(high), 16, 64)
		if err := cmp.Or(lowErr, highErr); err != nil {
			return nil, err
		}
		regions = append(regions, region{uintptr(from), uintptr(to)})
	}
	own := uintptr(unsafe.Pointer(shared))
	return slices.DeleteFunc(regions, func(r region) bool { return r.from == own }), lines.Err()
}

// cloneWithout clones while the kernel is told to give a child the regions as zeroes. That also
// spares this process a fault on each page that it next writes. The clone keeps only the pages of
// the stack around it, which are zeroed first.
func cloneWithout(data []region, socket int) (pid int, err error) {
	syscall.ForkLock.Lock() // nobody else may fork meanwhile
	defer syscall.ForkLock.Unlock()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, old unix.Sigset_t
	all.Val[0] = ^all.Val[0]
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &old); err != nil {
		return 0, err
	}
	defer unix.PthreadSigmask(unix.SIG_SETMASK, &old, nil) //nolint:errcheck // it worked a moment ago
	advise := func(advice uintptr) (err error) {
		for _, r := range data {
			// ENOMEM: another thread has unmapped part of it since.
			if errno := unix.Errno(-sys(unix.SYS_MADVISE, r.from, r.to-r.from, advice, 0)); errno != 0 && errno != unix.ENOMEM {
				err = errno
			}
		}
		return err
	}
	defer advise(unix.MADV_KEEPONFORK) //nolint:errcheck // the same regions
	if err := advise(unix.MADV_WIPEONFORK); err != nil {
		return 0, err
	}
	page := uintptr(os.Getpagesize())
	zeroed(func() {
		zeroed(func() {})
		pid = clone(shared, uintptr(socket), page)
	})
	if pid < 0 {
		return 0, unix.Errno(-pid)
	}
	return pid, nil
}

//go:noinline
func zeroed(below func()) {
	var stretch [4096 + 2*stackMargin]byte
	below()
	runtime.KeepAlive(&stretch)
}

// Detach adds the calls that part the origin from the supervisor's signal handlers, terminal and
// folder.
func (p *Program) Detach() {
	p.Reserve(72, 1<<10)
	for range Channel {
		p.Call("fill the standard descriptors", unix.SYS_EVENTFD2, 0, unix.EFD_CLOEXEC)
	}
	standard := p.Space(32) // a struct sigaction with SIG_DFL
	for signal := unix.Signal(1); signal <= 64; signal++ {
		if signal != unix.SIGKILL && signal != unix.SIGSTOP {
			p.Call("reset a signal", unix.SYS_RT_SIGACTION, Arg(signal), standard, 0, 8)
		}
	}
	p.OnSignal(unix.SIGCHLD, true) // so that its children need no reaping
	p.Call("leave the process group", unix.SYS_SETPGID)
	p.Call("leave the current folder", unix.SYS_CHDIR, p.Text("/"))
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
