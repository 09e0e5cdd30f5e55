package worker

import (
	"fmt"

	landlock "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// Sets of Landlock rights. None makes a device node, and none reaches a Unix socket that was made
// outside the worker; the worker's own sockets need no right.
const (
	mayList  = landlock.AccessFSReadDir
	mayRead  = mayList | landlock.AccessFSReadFile | landlock.AccessFSExecute
	mayEdit  = mayList | landlock.AccessFSReadFile | landlock.AccessFSWriteFile | landlock.AccessFSTruncate
	mayDrive = mayEdit | landlock.AccessFSIoctlDev
	mayWrite = mayRead | mayEdit | landlock.AccessFSRemoveDir | landlock.AccessFSRemoveFile | landlock.AccessFSMakeDir |
		landlock.AccessFSMakeReg | landlock.AccessFSMakeSock | landlock.AccessFSMakeFifo | landlock.AccessFSMakeSym | landlock.AccessFSRefer
	fileRights = (mayRead | mayDrive) &^ mayList

	// Before this version Landlock refuses every rename between folders.
	oldestLandlock = 2
)

// A ruleset is a worker's Landlock rules. The supervisor adds them by descriptor, so each is tied to
// the very file that it checked.
type ruleset struct {
	fd, abi int
	handled uint64
	ports   bool
}

func newRuleset(minimum int, closeLocalhost bool) (ruleset, error) {
	abi, err := landlock.LandlockGetABIVersion()
	if err != nil {
		return ruleset{}, &Fault{HostUnsupported, "Landlock is missing or switched off", "add landlock to the kernel's lsm= boot parameter (it needs CONFIG_SECURITY_LANDLOCK)"}
	}
	if minimum = max(minimum, oldestLandlock); abi < minimum {
		return ruleset{}, &Fault{HostUnsupported, fmt.Sprintf("this kernel has Landlock ABI %d, and the policy demands %d", abi, minimum), "boot a newer kernel"}
	}
	attr := landlock.RulesetAttr{HandledAccessFS: landlock.AccessFSRefer<<1 - 1}
	for since, right := range map[int]uint64{3: landlock.AccessFSTruncate, 5: landlock.AccessFSIoctlDev, 9: landlock.AccessFSResolveUnix} {
		if abi >= since {
			attr.HandledAccessFS |= right
		}
	}
	if closeLocalhost {
		if abi < 4 {
			return ruleset{}, &Fault{HostUnsupported, fmt.Sprintf("network.close_localhost needs Landlock ABI 4, and this kernel has %d", abi), "boot Linux 6.7 or later, or take the key out of the policy"}
		}
		attr.HandledAccessNet = landlock.AccessNetBindTCP | landlock.AccessNetConnectTCP
	}
	if abi >= 6 {
		attr.Scoped = landlock.ScopeAbstractUnixSocket | landlock.ScopeSignal
	}
	fd, err := landlock.LandlockCreateRuleset(&attr, 0)
	if err != nil {
		return ruleset{}, fmt.Errorf("cannot create a Landlock ruleset: %w", err)
	}
	return ruleset{fd: fd, abi: abi, handled: attr.HandledAccessFS, ports: closeLocalhost}, nil
}

func (r ruleset) blocksSockets() bool { return r.handled&landlock.AccessFSResolveUnix != 0 }

func (r ruleset) allow(fd int, folder bool, rights uint64) error {
	if !folder {
		rights &= fileRights
	}
	if err := landlock.LandlockAddPathBeneathRule(r.fd, &landlock.PathBeneathAttr{AllowedAccess: rights & r.handled, ParentFd: fd}, 0); err != nil {
		return fmt.Errorf("cannot add a Landlock rule: %w", err)
	}
	return nil
}

// allowPort lets the workload connect to a TCP port, where ports are governed at all.
func (r ruleset) allowPort(port uint16) error {
	if !r.ports {
		return nil
	}
	return landlock.LandlockAddNetPortRule(r.fd, &landlock.NetPortAttr{AllowedAccess: landlock.AccessNetConnectTCP, Port: uint64(port)}, 0)
}

// allowAt adds a rule for a path below the worker's root.
func (r ruleset) allowAt(root int, name string, folder bool, rights uint64) error {
	fd, err := openPath(root, name)
	if err != nil {
		return fmt.Errorf("cannot open the worker's %s: %w", name, err)
	}
	defer unix.Close(fd)
	return r.allow(fd, folder, rights)
}

// allowPrivate adds the rules for what the worker's root holds of its own. Threads name themselves
// by writing to /proc.
func (r ruleset) allowPrivate(root int) error {
	for name, rights := range map[string]uint64{
		".": mayList, "etc": mayRead, "proc": mayEdit, "dev/pts": mayDrive, "tmp": mayWrite, "dev/shm": mayWrite, inside(Home): mayWrite,
	} {
		if err := r.allowAt(root, name, true, rights); err != nil {
			return err
		}
	}
	return nil
}

// enforce restricts main, and has it try a file that only Landlock keeps from it. The function
// records the answer after the run.
func (r ruleset) enforce(p *stub.Program) func(*Controls) {
	p.Call("enforce Landlock", unix.SYS_LANDLOCK_RESTRICT_SELF, p.Pass(r.fd), 0)
	readable := p.Try(unix.SYS_FACCESSAT, unix.AT_FDCWD, p.Text("/"+landlockProbe), unix.R_OK)
	opened := p.Try(unix.SYS_OPENAT, unix.AT_FDCWD, p.Text("/"+landlockProbe), unix.O_RDONLY|unix.O_CLOEXEC)
	return func(c *Controls) {
		if p.Result(readable) == 0 && p.Result(opened) == -int(unix.EACCES) {
			c.LandlockABI, c.HostSocketsBlocked = r.abi, r.blocksSockets()
		}
	}
}
