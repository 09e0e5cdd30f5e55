package worker

import (
	"fmt"
	"os"
	"strconv"
	"sync"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// A Launcher is the process that every worker is forked from. Start it before reading any key: it
// begins as a copy of this process, and although it drops that memory before its first fork, a key
// should never have been in it. It is also the janitor: when this process ends, however it ends, the
// launcher waits for the workers to go and removes their cgroups.
type Launcher struct {
	origin     *stub.Origin
	privileged bool
	busy       sync.WaitGroup              // blanks being built, and workers being removed
	host       func() (observation, error) // sheds, then observes the launcher, for workers to differ from

	mu      sync.Mutex // one program at a time
	cgroups []string   // every folder that a worker may have used

	idmapsMu sync.Mutex
	idmaps   map[[2]account]int
}

// NewLauncher starts a launcher.
func NewLauncher() (*Launcher, error) {
	origin, err := stub.Start()
	if err != nil {
		return nil, err
	}
	l := &Launcher{origin: origin, privileged: os.Geteuid() == 0, idmaps: map[[2]account]int{}}
	l.host = sync.OnceValues(func() (observation, error) {
		var p stub.Program
		p.Detach()
		read := observe(&p)
		if err := origin.Run(&p); err != nil {
			return observation{}, err
		}
		return read(), l.bequeath(nil)
	})
	return l, nil
}

// fork starts a stub in new namespaces, with the given user and group maps.
func (l *Launcher) fork(namespaces uint64, uids, gids string) (child *stub.Process, pid int, err error) {
	if _, err := l.host(); err != nil {
		return nil, 0, err
	}
	if child, err = stub.NewProcess(); err != nil {
		return nil, 0, err
	}
	var p stub.Program
	result := p.Fork("create namespaces", namespaces, -1, child)
	l.mu.Lock()
	err = l.origin.Run(&p)
	l.mu.Unlock()
	child.Forked()
	pid = p.Result(result)
	write := func(file, content string) {
		if err == nil {
			err = writeProc("/proc/"+strconv.Itoa(pid)+file, content)
		}
	}
	if !l.privileged {
		write("/setgroups", "deny")
	}
	write("/uid_map", uids)
	write("/gid_map", gids)
	if err != nil {
		child.Close()
		return nil, 0, err
	}
	return child, pid, nil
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
func (l *Launcher) bequeath(cgroups []string) error {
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
	return l.origin.Run(will)
}

// Close waits until nothing is left of the launcher and its workers. Close the pools and workers first.
func (l *Launcher) Close() {
	l.busy.Wait()
	for _, fd := range l.idmaps {
		_ = unix.Close(fd)
	}
	l.origin.Wait()
}
