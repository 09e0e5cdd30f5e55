package worker

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/talos/talos/worker/filter"
	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// deviceFiles returns the plain paths that come with the devices. Links among them are left out:
// they lead into paths that the set lists too.
func deviceFiles(devices []Device) []string {
	var globs []string
	for _, device := range devices {
		globs = append(globs, device.Read...)
	}
	return slices.DeleteFunc(expand(globs), func(name string) bool {
		_, _, err := lookUp(name)
		return err != nil
	})
}

// openDevices finds the granted nodes, and returns their locks. It takes only
// path descriptors, so the supervisor never speaks to a driver.
func (s *scope) openDevices(spec *Spec, privileged bool) (locks descriptors, err error) {
	var exclusive []string // also where another granted set lists the same node
	for _, device := range spec.Devices {
		if device.Exclusive {
			exclusive = append(exclusive, expand(device.Nodes)...)
		}
	}
	for _, device := range spec.Devices {
		names := expand(device.Nodes)
		if len(names) == 0 {
			return locks, &Fault{BadGrantPath, fmt.Sprintf("this host has no device %q", device.Nodes), "load its driver, or leave the grant out"}
		}
		s.ioctls = append(s.ioctls, device.Ioctls...)
		for _, name := range names {
			if slices.ContainsFunc(s.nodes, func(m *mount) bool { return m.path == name }) {
				continue
			}
			m, err := openMount(name, mayDrive, &s.lent)
			if err != nil {
				return locks, badPath(name, err)
			}
			if kind := m.stat.Mode & unix.S_IFMT; kind != unix.S_IFCHR && (kind != unix.S_IFBLK || !device.Block) {
				return locks, &Fault{BadGrantPath, fmt.Sprintf("%q is not a character device", name), "for a block device, set block = true in the policy's device set"}
			}
			if isPty(m) && spec.TTY {
				return locks, &Fault{BadGrantPath, fmt.Sprintf("the host's pty %q takes the place of the worker's own terminals", name), "leave out --tty"}
			}
			s.nodes = append(s.nodes, m)
			if err := lockDevice(m, slices.Contains(exclusive, name), &locks); err != nil {
				return locks, err
			}
			// A pty works only through its own node, so there can be no twin. Root's is lent later.
			if privileged && isPty(m) && m.stat.Uid != 0 {
				if err := s.runAsOwner(m); err != nil {
					return locks, err
				}
			}
		}
	}
	if len(spec.Devices) > 0 {
		if s.ioctls = append([]filter.Ioctl{}, s.ioctls...); spec.TTY {
			s.ioctls = append(s.ioctls, filter.Terminal()...)
		}
	}
	return locks, nil
}

func isPty(m *mount) bool { return within(m.path, "/dev/pts") }

// lockDevice keeps every other run from an exclusive device, and an exclusive run from one that is in
// use. The locks bind every talos on the host, whatever its user and state folder, and end with their holder.
func lockDevice(m *mount, exclusive bool, locks *descriptors) error {
	busy := &Fault{DeviceBusy, fmt.Sprintf("another run holds the device %q, and one of the two needs it alone", m.path), "try again when it has ended"}
	// Each device has two bytes of the folder /dev: a run marks its own kind of use, then looks for the other.
	mine := int64(m.stat.Rdev) << 2
	if m.stat.Mode&unix.S_IFMT == unix.S_IFBLK {
		mine |= 2
	}
	if exclusive {
		// A folder takes only read locks, so an abstract socket name decides between exclusive runs.
		mine |= 1
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err == nil {
			err = unix.Bind(locks.add(fd), &unix.SockaddrUnix{Name: fmt.Sprintf("@talos/device/%x", mine)})
		}
		if errors.Is(err, unix.EADDRINUSE) {
			return busy
		} else if err != nil {
			return err
		}
	}
	fd, err := unix.Open("/dev", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	folder, other := uintptr(locks.add(fd)), unix.Flock_t{Type: unix.F_WRLCK, Start: mine ^ 1, Len: 1}
	err = cmp.Or(unix.FcntlFlock(folder, unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK, Start: mine, Len: 1}), unix.FcntlFlock(folder, unix.F_OFD_GETLK, &other))
	if err == nil && other.Type != unix.F_UNLCK {
		return busy
	}
	return err
}

// attachNodes adds the granted nodes to the worker's /dev. Device files cannot be id-mapped, so a root
// supervisor makes twins that belong to the worker's account, on a tmpfs that nothing else sees.
func (w *Worker) attachNodes(p *stub.Program, s *scope) error {
	const shelf = backstage + "/nodes"
	if slices.ContainsFunc(s.nodes, isPty) {
		p.Call("drop the private ptys", unix.SYS_UMOUNT2, p.Text("dev/pts"), unix.MNT_DETACH)
	}
	twins := 0
	for i, m := range s.nodes {
		if w.tree.attached[m.path] {
			continue // one of those that every worker has
		}
		if w.pool.launcher.privileged && isPty(m) && m.stat.Uid == 0 {
			if err := w.lendPty(m, s.account); err != nil {
				return fmt.Errorf("cannot lend %q to the worker: %w", m.path, err)
			}
		}
		if !w.pool.launcher.privileged || isPty(m) {
			if err := w.attach(p, m, &s.lent); err != nil {
				return err
			}
			continue
		}
		if twins == 0 {
			var err error
			if twins, err = newTmpfs(&s.lent); err != nil {
				return fmt.Errorf("cannot make room for device nodes: %w", err)
			}
			p.Call("create "+shelf, unix.SYS_MKDIRAT, unix.AT_FDCWD, p.Text(shelf), 0)
			moveTo(p, p.Call("take a mount", unix.SYS_DUP, p.Pass(twins)), shelf)
		}
		name := strconv.Itoa(i)
		err := cmp.Or(unix.Mknodat(twins, name, m.stat.Mode&unix.S_IFMT|0o600, int(m.stat.Rdev)),
			unix.Fchownat(twins, name, s.account.uid, s.account.gid, 0), w.landlock.allowAt(twins, name, false, mayDrive))
		if err != nil {
			return fmt.Errorf("cannot make the node %q: %w", m.path, err)
		}
		w.tree.makePlace(p, m.path, false)
		moveTo(p, cloneIn(p, shelf+"/"+name, mayDrive), inside(m.path))
	}
	return nil
}

// lendPty gives a pty of root's to the worker's account, as login does, until the worker drops its locks.
func (w *Worker) lendPty(m *mount, to account) error {
	var held [2]int
	if err := unix.Pipe2(held[:], unix.O_CLOEXEC); err != nil {
		return err
	}
	w.locks.add(held[1])
	released := os.NewFile(uintptr(held[0]), "lock")
	node, err := unix.FcntlInt(uintptr(m.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return cmp.Or(err, released.Close())
	}
	w.pool.launcher.busy.Go(func() {
		_, _ = released.Read(make([]byte, 1))
		_, _, _ = unix.Fchownat(node, "", 0, -1, unix.AT_EMPTY_PATH), unix.Close(node), released.Close()
	})
	return unix.Fchownat(node, "", to.uid, -1, unix.AT_EMPTY_PATH)
}

func newTmpfs(lent *descriptors) (int, error) {
	context, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, err
	}
	if err := cmp.Or(unix.FsconfigSetString(lent.add(context), "mode", "711"), unix.FsconfigCreate(context)); err != nil {
		return 0, err
	}
	fd, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID)
	if err != nil {
		return 0, err
	}
	return lent.add(fd), nil
}
