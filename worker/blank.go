package worker

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/talos/talos/worker/filter"
	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

const (
	insideID     = 1000 // the workload's uid and gid as it sees them; no id maps to 0
	maxOpenFiles = 1 << 16
	setUpTimeout = 30 * time.Second // for each answer of a stub, not for copying a large executable in between
)

// build returns a blank worker that runs as the account, with extra ioctls if a device is granted.
func (pool *Pool) build(as account, ioctls []filter.Ioctl) (*Worker, error) {
	w := &Worker{pool: pool}
	if err := w.build(as, ioctls); err != nil {
		w.Close()
		if _, explained := errors.AsType[*Fault](err); !explained {
			err = diagnose(err)
		}
		return nil, err
	}
	return w, nil
}

func (w *Worker) build(as account, ioctls []filter.Ioctl) (err error) {
	launcher := w.pool.launcher
	if as.uid == 0 {
		return &Fault{HostUnsupported, "the workload would run as root", "set another worker uid in the policy"}
	}
	if launcher.privileged && !mayAdminister() {
		return fmt.Errorf("cannot bind granted paths: %w", unix.EPERM)
	}
	// New namespaces take the launcher a while. Meanwhile, make all that goes into them.
	forking := launcher.forkWorker()
	var lent descriptors
	defer lent.close()
	var initProgram, mainProgram stub.Program
	initProgram.Reserve(256, 8<<10)
	mainProgram.Reserve(96, 16<<10)
	readMain, err := w.prepare(as, ioctls, &initProgram, &mainProgram, &lent)
	var forkErr error
	w.init, _, forkErr = forking.finish(idRange(insideID, as.uid, 1), idRange(insideID, as.gid, 1))
	if err = cmp.Or(forkErr, err); err != nil {
		return err
	}

	w.init.Patience, w.main.Patience = setUpTimeout, setUpTimeout
	err = cmp.Or(w.init.Send(&initProgram), w.main.Send(&mainProgram))
	w.main.Forked()
	if err != nil {
		return err
	}
	if err := w.init.Receive(&initProgram); err != nil {
		return err
	}
	w.root = w.held.add(initProgram.Returned()[0])
	if err := cmp.Or(w.landlock.allowPrivate(w.root), w.main.Receive(&mainProgram)); err != nil {
		return err
	}
	host, err := launcher.host()
	w.Controls.compare(readMain(), host)
	return err
}

// prepare writes the first program of init and of main.
func (w *Worker) prepare(as account, ioctls []filter.Ioctl, init, main *stub.Program, lent *descriptors) (readMain func() observation, err error) {
	if w.group, err = w.pool.group(); err != nil {
		return nil, err
	}
	if w.landlock, err = newRuleset(w.pool.config.MinLandlockABI, w.pool.config.CloseLocalhost); err != nil {
		return nil, err
	}
	w.held.add(w.landlock.fd)
	if w.main, err = stub.NewProcess(); err != nil {
		return nil, err
	}

	// Only main enters the cgroup, so the limits can neither count nor kill init. Init forks it
	// while it still has the supervisor's uid, which may write to the cgroup.
	into := -1
	w.Controls.Limits = "watchdog"
	if w.group != nil {
		entrances, err := w.group.Create()
		if *lent = append(*lent, entrances...); err != nil {
			return nil, err
		}
		if w.Controls.Limits = "cgroup1"; w.group.V2() {
			w.Controls.Limits, into, entrances = "cgroup2", entrances[0], nil
		}
		for _, tasks := range entrances {
			main.Call("enter the cgroup", unix.SYS_WRITE, main.Pass(tasks), main.Text("0"), 1)
		}
	}
	init.OnSignal(unix.SIGCHLD, false)
	init.Fork("start the worker's main process", 0, into, w.main)
	w.leaveAccount(init)
	init.Call("tie the worker to the launcher", unix.SYS_PRCTL, unix.PR_SET_PDEATHSIG, stub.Arg(unix.SIGKILL))
	nameHost(init)
	if err := w.buildRoot(init); err != nil {
		return nil, err
	}

	if err := w.connect(main, as, lent); err != nil {
		return nil, err
	}
	main.Call("create a cgroup namespace", unix.SYS_UNSHARE, unix.CLONE_NEWCGROUP)
	main.Call("start a session", unix.SYS_SETSID)
	w.leaveAccount(main)
	main.Try(unix.SYS_UMASK, 0o022)
	// A core limit of one byte stops dumps through a pipe too, which a limit of zero does not.
	for _, bound := range [][2]uint64{{unix.RLIMIT_CORE, 1}, {unix.RLIMIT_NOFILE, maxOpenFiles}, {unix.RLIMIT_RTPRIO, 0}, {unix.RLIMIT_NICE, 0}} {
		setLimit(main, int(bound[0]), bound[1])
	}
	dropCapabilities(main, 0)
	if err := w.loadFilter(main, ioctls); err != nil {
		return nil, err
	}
	return observe(main), nil
}

// leaveAccount gives up the supervisor's ids, and shuts the process to others of its new uid.
func (w *Worker) leaveAccount(p *stub.Program) {
	if w.pool.launcher.privileged {
		p.Call("drop root's groups", unix.SYS_SETGROUPS, 0, 0)
	}
	p.Call("change group", unix.SYS_SETRESGID, insideID, insideID, insideID)
	p.Call("change user", unix.SYS_SETRESUID, insideID, insideID, insideID)
	p.Call("forbid tracing", unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 0)
	emptyBoundingSet(p)
}

// nameHost sets the host name and brings up the only interface, loopback.
func nameHost(p *stub.Program) {
	p.Call("set the host name", unix.SYS_SETHOSTNAME, p.Text("talos"), 5)
	type ifreq struct {
		name  [unix.IFNAMSIZ]byte
		flags uint16
		_     [22]byte
	}
	socket := p.Call("open a socket", unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_DGRAM, 0)
	p.Call("bring up loopback", unix.SYS_IOCTL, socket, unix.SIOCSIFFLAGS, stub.Put(p, ifreq{name: [unix.IFNAMSIZ]byte{'l', 'o'}, flags: unix.IFF_UP}))
	p.Try(unix.SYS_CLOSE, socket)
}

// connect gives main three pipes. The workload never holds a descriptor of the caller's.
func (w *Worker) connect(main *stub.Program, as account, lent *descriptors) error {
	for fd := range w.pipes {
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return fmt.Errorf("cannot make a pipe: %w", err)
		}
		ours, theirs := ends[0], ends[1]
		if fd == 0 {
			ours, theirs = theirs, ours
		}
		// Opening /dev/stdout opens the pipe again, which takes its owner.
		err := cmp.Or(unix.SetNonblock(ours, true), unix.Fchown(lent.add(theirs), as.uid, as.gid))
		if w.pipes[fd] = os.NewFile(uintptr(ours), "pipe"); err != nil {
			return fmt.Errorf("cannot hand over a pipe: %w", err)
		}
		main.Call("connect a standard stream", unix.SYS_DUP3, main.Pass(theirs), stub.Arg(fd), 0)
	}
	return nil
}

// setLimit lowers an rlimit to value, or to what this process has if that is less.
func setLimit(p *stub.Program, resource int, value uint64) {
	var have unix.Rlimit
	_ = unix.Getrlimit(resource, &have) // on failure the limit is zero
	value = min(value, have.Max)
	p.Call("set a resource limit", unix.SYS_PRLIMIT64, 0, stub.Arg(resource), stub.Put(p, unix.Rlimit{Cur: value, Max: value}), 0)
}

// emptyBoundingSet keeps any exec from giving a capability. Those that the process has stay.
func emptyBoundingSet(p *stub.Program) {
	const beyondKnown = unix.CAP_LAST_CAP + 4 // the measurement would show one that was missed
	for capability := range stub.Arg(beyondKnown) {
		p.CallUnless(unix.EINVAL, "drop a capability", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability)
	}
}

// dropCapabilities empties the other sets, but for the given permitted ones, and for good.
func dropCapabilities(p *stub.Program, permitted uint64) {
	sets := [2]unix.CapUserData{{Permitted: uint32(permitted)}, {Permitted: uint32(permitted >> 32)}}
	p.Call("drop capabilities", unix.SYS_CAPSET, stub.Put(p, unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}), stub.Put(p, sets))
	p.Call("set no_new_privs", unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1)
}

func (w *Worker) loadFilter(p *stub.Program, ioctls []filter.Ioctl) error {
	if ioctls == nil {
		ioctls = filter.Terminal()
	}
	program, err := filter.Program(ioctls)
	if err != nil {
		return err
	}
	w.Controls.SeccompDigest = fmt.Sprintf("sha256:%x", sha256.Sum256(program))
	header := stub.Put(p, [2]stub.Arg{stub.Arg(len(program) / filter.InstructionSize), p.Bytes(program)}) // struct sock_fprog
	p.Call("load the seccomp filter", unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, header)
	return nil
}
