package worker

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/talos/talos/worker/cgroup"
	"github.com/talos/talos/worker/egress"
	"github.com/talos/talos/worker/gitguard"
	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// A Worker is confined, scoped and measured, and has not seen its request's arguments.
type Worker struct {
	Controls   Controls
	Executable Executable // zero for a file action

	pool       *Pool
	init, main *stub.Process
	group      *cgroup.Group // nil where the watchdog stands in
	landlock   ruleset
	root       int
	tree       tree
	pipes      [3]*os.File // our ends of the standard streams; with a terminal, the first two are its master
	held       descriptors
	locks      descriptors

	spec        Spec
	git         *gitguard.Guard
	relay       *egress.Relay
	flags       []string
	watched     []entry
	execute     func(p *stub.Program, argv, env stub.Arg)
	closed      func() error // waits until the root is closed
	readOnlyTmp bool         // the host's /tmp is granted for reading
	ran         bool
	closing     sync.Once
}

// Start returns a worker that is ready to run spec. The caller must close it.
func (pool *Pool) Start(spec Spec) (*Worker, error) {
	s := &scope{account: pool.account}
	defer s.lent.close()
	locks, err := s.openDevices(&spec, pool.launcher.privileged)
	if err == nil {
		err = s.open(&spec)
	}
	if err == nil && pool.launcher.privileged {
		err = s.mapOwners(pool.launcher)
	}
	var w *Worker
	if err == nil {
		w, err = pool.take(s)
	}
	if err != nil {
		locks.close()
		return nil, err
	}
	w.spec, w.locks = spec, locks
	if err := w.start(s); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w *Worker) start(s *scope) error {
	// Anywhere else, a write would land in a private folder and be lost.
	if name := w.spec.Path; w.spec.changesFile() && !w.spec.inOverlay(name) && (!s.writable(name) || withinOne(name, w.spec.Hide)) {
		return &Fault{BadGrantPath, fmt.Sprintf("no worker may write %q", name), "name another path"}
	}
	w.readOnlyTmp = s.byPath["/tmp"] != nil && !s.writable("/tmp")
	protected, err := w.protected(s)
	if err != nil {
		return err
	}
	if err := w.addFiles(); err != nil {
		return err
	}
	if err := w.startRelay(); err != nil {
		return err
	}
	if err := w.apply(s, protected); err != nil {
		return err
	}
	// Unmounting waits for the kernel, and main cannot get backstage meanwhile.
	var closing stub.Program
	closeRoot(&closing)
	if err := w.init.Send(&closing); err != nil {
		return err
	}
	w.closed = sync.OnceValue(func() error { return w.init.Receive(&closing) })
	if err := cmp.Or(w.confine(s), w.closed()); err != nil {
		return err
	}
	// Init needs nothing more. It keeps one capability that is useless in a user namespace, because
	// the kernel then lets no process without it change init's priority or affinity.
	var seal stub.Program
	seal.Call("close descriptors", unix.SYS_CLOSE_RANGE, stub.Channel+1, -1)
	dropCapabilities(&seal, 1<<unix.CAP_WAKE_ALARM)
	return w.init.Run(&seal)
}

// self is the program that supervises, which no workload may replace.
var self = sync.OnceValue(func() string {
	name, _ := os.Executable()
	name, _ = filepath.EvalSymlinks(name)
	return name
})

// protected returns what stays read-only in any grant: this program, what Git would run, and privileged files.
func (w *Worker) protected(s *scope) (names []string, err error) {
	writable := slices.DeleteFunc(slices.Clone(topFolders(w.spec.Write)), func(name string) bool { return !s.writable(name) })
	switch {
	case len(writable) == 0:
		return nil, nil
	case w.spec.Action == Command:
		w.git, err = gitguard.Survey(w.pool.config.Baselines, writable, "")
	case w.spec.changesFile() && !w.spec.inOverlay(w.spec.Path):
		w.git, err = gitguard.Survey(w.pool.config.Baselines, writable, w.spec.Path)
	default:
		return nil, nil
	}
	if errors.Is(err, unix.EROFS) || errors.Is(err, unix.ENOSPC) {
		return nil, &Fault{Unwritable, "cannot write to the state folder: " + err.Error(), "make its disk writable, with room to spare"}
	} else if err != nil {
		return nil, &Fault{BadGrantPath, "cannot protect the Git repositories and privileged files in the grant: " + err.Error(), "mend that, or grant a narrower folder"}
	}
	names, err = w.privileged(s)
	if names = append(names, w.git.ReadOnly()...); self() != "" && s.writable(self()) {
		names = append(names, self())
	}
	return names, err
}

// maxPrivileged bounds the mounts that they take, and the watch on those.
const maxPrivileged = 256

// privileged returns the privileged files that the workload could write. The others get no mount, which
// would only keep it from removing them.
func (w *Worker) privileged(s *scope) (names []string, err error) {
	excepted := slices.Concat(w.spec.Hide, w.spec.ReadOnly)
	for _, file := range w.git.Privileged() {
		if !s.writable(file.Path) || withinOne(file.Path, excepted) {
			continue
		}
		// The group's bits bound what an ACL gives.
		if file.Owner == s.account.uid || file.Owner == s.around(file.Path).owner().uid || file.Mode&0o022 != 0 {
			names = append(names, file.Path)
		}
	}
	if len(names) > maxPrivileged {
		return nil, &Fault{BadGrantPath, fmt.Sprintf("the write grant holds more than %d files that are setuid, setgid or have a capability, such as %.200q", maxPrivileged, slices.Min(names)),
			"clear the bits that they do not need, grant a narrower folder, or --deny fs.write of theirs"}
	}
	return names, nil
}

// confine puts the last controls on main, and pins the executable from inside them.
func (w *Worker) confine(s *scope) error {
	var p stub.Program
	measureLandlock := w.landlock.enforce(&p)
	// Since Linux 5.14 this counts the processes of one user namespace, init among them. Where there
	// is a cgroup, that is left to refuse first, since it says when it did.
	processes := w.spec.Limits.Pids + 1
	if w.group != nil {
		processes++
	}
	setLimit(&p, unix.RLIMIT_NPROC, uint64(processes))
	cwd := w.spec.cwd()
	entered := p.Try(unix.SYS_CHDIR, p.Text(cwd))
	if w.spec.TTY {
		openTerminal(&p)
	}
	found := w.search(&p)
	if err := w.main.Send(&p); err != nil {
		return err
	}
	var limited error
	if w.group != nil {
		limited = w.group.Limit(w.spec.Limits.Memory, w.spec.Limits.Pids)
	}
	if err := w.main.Receive(&p); err != nil {
		return err
	}
	if w.spec.TTY {
		if err := w.adoptTerminal(p.Returned()[0]); err != nil {
			return err
		}
	}
	if limited != nil {
		return &Fault{HostUnsupported, "the limits cannot be enforced: " + limited.Error(), "raise --memory if it is tiny (512 is bytes, 512MiB is not), or run `talos doctor`"}
	}
	if errno := unix.Errno(-p.Result(entered)); errno != 0 {
		return &Fault{BadGrantPath, fmt.Sprintf("cannot enter the cwd %q: %v", cwd, errno), "name a granted folder that exists"}
	}
	measureLandlock(&w.Controls)
	switch w.spec.Action {
	case Command:
		return w.pin(found, s)
	case ReadFile, WriteFile, DeleteFile, ListDir:
		return nil
	}
	return errors.New("unknown action")
}

// Close ends the worker. What is left of it is removed in the background; Launcher.Close waits for that.
func (w *Worker) Close() {
	w.closing.Do(func() {
		w.main.Close()
		w.init.Close()
		w.relay.Close()
		w.locks.close()
		w.git.Close()
		w.pool.launcher.busy.Go(func() {
			for _, pipe := range w.pipes {
				_ = pipe.Close()
			}
			w.held.close()
			if w.group != nil {
				w.pool.release(w.group)
			}
		})
	})
}
