package worker

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"sync"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// A Launcher is the process that every worker is forked from. It has none of this process's memory,
// and is best started before any key is read all the same. It is also the janitor: when this process
// ends, however it ends, the launcher waits for the workers to go and removes their cgroups.
type Launcher struct {
	origin     *stub.Origin
	privileged bool
	host       func() (observation, error) // the launcher's own, for workers to differ from
	busy       sync.WaitGroup              // blanks being built, and workers being removed

	mu      sync.Mutex
	last    func() error // waits for the answer to the latest program
	first   *forking     // the first worker's namespaces, until a pool takes them
	cgroups []string     // every folder that a worker may have used

	idmapsMu sync.Mutex
	idmaps   map[[2]account]int
}

// workerNamespaces are created with init. Main adds the cgroup namespace once it is in its cgroup.
const workerNamespaces = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS

// NewLauncher starts a launcher, which sets about the first worker's namespaces at once.
func NewLauncher() (*Launcher, error) {
	origin, err := stub.Start()
	if err != nil {
		return nil, err
	}
	l := &Launcher{origin: origin, privileged: os.Geteuid() == 0, last: func() error { return nil }, idmaps: map[[2]account]int{}}
	var detach, look stub.Program
	detach.Detach()
	detached := l.send(&detach)
	l.first = l.fork(workerNamespaces)
	read := observe(&look)
	observed, bequeathed := l.send(&look), l.bequeath(nil)
	l.host = sync.OnceValues(func() (observation, error) {
		if err := cmp.Or(detached(), observed(), bequeathed()); err != nil {
			return observation{}, err
		}
		return read(), nil
	})
	return l, nil
}

// send starts a program in the launcher. The function waits for it, and so for all sent before it.
func (l *Launcher) send(p *stub.Program) (wait func() error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.sendLocked(p)
}

func (l *Launcher) sendLocked(p *stub.Program) (wait func() error) {
	before, err := l.last, l.origin.Send(p)
	l.last = sync.OnceValue(func() error {
		_, before = before(), nil // its sender gets its error
		if err != nil {
			return err
		}
		return l.origin.Receive(p)
	})
	return l.last
}

// Check reports whether the launcher still answers.
func (l *Launcher) Check() error {
	var p stub.Program
	p.Call("reach the launcher", unix.SYS_GETPID)
	return l.send(&p)()
}

// A forking is a stub that the launcher is starting in new namespaces.
type forking struct {
	child      *stub.Process
	pid        func() (int, error)
	privileged bool
}

func (l *Launcher) fork(namespaces uint64) *forking {
	child, err := stub.NewProcess()
	if err != nil {
		return &forking{pid: func() (int, error) { return 0, err }}
	}
	defer child.Forked()
	var p stub.Program
	result := p.Fork("create namespaces", namespaces, -1, child)
	wait := l.send(&p)
	return &forking{child: child, privileged: l.privileged, pid: func() (int, error) {
		err := wait()
		return p.Result(result), err
	}}
}

// forkWorker is fork for a worker's init.
func (l *Launcher) forkWorker() *forking {
	l.mu.Lock()
	first := l.first
	l.first = nil
	l.mu.Unlock()
	if first != nil {
		return first
	}
	return l.fork(workerNamespaces)
}

// finish waits for the stub, and gives its user namespace these maps.
func (f *forking) finish(uids, gids string) (child *stub.Process, pid int, err error) {
	pid, err = f.pid()
	write := func(file, content string) {
		if err == nil {
			err = writeProc("/proc/"+strconv.Itoa(pid)+file, content)
		}
	}
	if !f.privileged {
		write("/setgroups", "deny")
	}
	write("/uid_map", uids)
	write("/gid_map", gids)
	if err != nil {
		f.child.Close()
		return nil, 0, err
	}
	return f.child, pid, nil
}

func writeProc(file, content string) error {
	fd, err := unix.Open(file, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		_, err = unix.Write(fd, []byte(content))
	}
	if err != nil {
		return fmt.Errorf("cannot map the worker's user (%s): %w", file, err)
	}
	return nil
}

// bequeath adds cgroups to those that the launcher removes at its end.
func (l *Launcher) bequeath(cgroups []string) (wait func() error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cgroups = append(l.cgroups, cgroups...)
	will := stub.NewWill()
	// With SIGCHLD ignored this returns when the last child is gone. Each init ends by itself,
	// since its socket has closed too.
	will.Try(unix.SYS_WAIT4, -1, 0, unix.WALL)
	for _, folder := range l.cgroups {
		will.Try(unix.SYS_UNLINKAT, unix.AT_FDCWD, will.Text(folder), unix.AT_REMOVEDIR)
	}
	return l.sendLocked(will)
}

// Close waits until nothing is left of the launcher and its workers. Close the pools and workers first.
func (l *Launcher) Close() {
	l.busy.Wait()
	if l.first != nil {
		l.first.child.Close()
	}
	_ = l.last() // the launcher must have its will before it finds the socket closed
	for _, fd := range l.idmaps {
		_ = unix.Close(fd)
	}
	l.origin.Wait()
}
