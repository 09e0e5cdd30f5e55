package worker

import (
	"fmt"
	"path"
	"strings"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// descriptors are closed together.
type descriptors []int

func (d *descriptors) add(fd int) int {
	*d = append(*d, fd)
	return fd
}

func (d *descriptors) close() {
	for _, fd := range *d {
		_ = unix.Close(fd)
	}
	*d = nil
}

// noLinks opens a path without following a link anywhere in it, and without opening the file itself.
var noLinks = unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}

func openPath(folder int, name string) (int, error) { return unix.Openat2(folder, name, &noLinks) }

// openPathIn is openPath in a stub.
func openPathIn(p *stub.Program, name string) stub.Arg {
	return p.Call(fmt.Sprintf("open %q", strings.TrimPrefix(name, hostTree)), unix.SYS_OPENAT2, unix.AT_FDCWD, p.Text(name), stub.Put(p, noLinks), unix.SizeofOpenHow)
}

// inside turns an absolute path into init's name for it in the new root.
func inside(name string) string { return name[1:] }

// A mount is a host path that the worker sees under the same name.
type mount struct {
	path   string
	fd     int
	stat   unix.Stat_t
	rights uint64
	clone  int // a detached copy, which only a root supervisor can make; else 0
}

func openMount(name string, rights uint64, lent *descriptors) (*mount, error) {
	fd, err := openPath(unix.AT_FDCWD, name)
	if err != nil {
		return nil, err
	}
	m := &mount{path: name, fd: lent.add(fd), rights: rights}
	return m, unix.Fstat(fd, &m.stat)
}

func isFolder(stat *unix.Stat_t) bool { return stat.Mode&unix.S_IFMT == unix.S_IFDIR }

// attributes keep a mount to its rights, which also stops chmod, chown and the like: Landlock does
// not govern those. A device works on a read-only mount.
func attributes(rights uint64) unix.MountAttr {
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID, Propagation: unix.MS_PRIVATE}
	if rights != mayWrite {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if rights != mayDrive {
		attr.Attr_set |= unix.MOUNT_ATTR_NODEV
	}
	return attr
}

const (
	wholeTree = unix.AT_EMPTY_PATH | unix.AT_RECURSIVE
	cloneTree = wholeTree | unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC
)

// cloneOnHost makes m.clone, id-mapped if it is given a user namespace.
func (m *mount) cloneOnHost(idmap int, lent *descriptors) error {
	fd, err := unix.OpenTree(m.fd, "", cloneTree)
	if err != nil {
		return err
	}
	attr := attributes(m.rights)
	if idmap != 0 {
		attr.Attr_set, attr.Userns_fd = attr.Attr_set|unix.MOUNT_ATTR_IDMAP, uint64(idmap)
	}
	if err := unix.MountSetattr(lent.add(fd), "", wholeTree, &attr); err != nil {
		return err
	}
	m.clone = fd
	return nil
}

// cloneIn adds the calls with which init copies the tree at name, for moveTo.
func cloneIn(p *stub.Program, name string, rights uint64) stub.Arg {
	purpose, source := fmt.Sprintf("bind %q", strings.TrimPrefix(name, hostTree)), openPathIn(p, name)
	clone := p.Call(purpose, unix.SYS_OPEN_TREE, source, p.Text(""), cloneTree)
	p.Call(purpose, unix.SYS_MOUNT_SETATTR, clone, p.Text(""), wholeTree, stub.Put(p, attributes(rights)), unix.MOUNT_ATTR_SIZE_VER0)
	p.Try(unix.SYS_CLOSE, source)
	return clone
}

// moveTo adds the calls that mount a clone on name, and close it.
func moveTo(p *stub.Program, clone stub.Arg, name string) {
	target := openPathIn(p, name)
	p.Call(fmt.Sprintf("mount on %q", "/"+name), unix.SYS_MOVE_MOUNT, clone, p.Text(""), target, p.Text(""), unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
	p.Try(unix.SYS_CLOSE, target)
	p.Try(unix.SYS_CLOSE, clone)
}

// attach adds m to the worker's root and to its Landlock rules.
func (w *Worker) attach(p *stub.Program, m *mount, lent *descriptors) error {
	if m.clone == 0 && w.pool.launcher.privileged && m.stat.Mode&unix.S_IFMT != unix.S_IFCHR {
		// Init is no longer root, and may not get past the folders above the path.
		if err := m.cloneOnHost(0, lent); err != nil {
			return fmt.Errorf("cannot bind %q: %w", m.path, err)
		}
	}
	w.tree.makePlace(p, m.path, isFolder(&m.stat))
	if m.clone != 0 {
		moveTo(p, p.Call("take a mount", unix.SYS_DUP, p.Pass(m.clone)), inside(m.path))
	} else {
		moveTo(p, cloneIn(p, hostTree+m.path, m.rights), inside(m.path))
	}
	return w.landlock.allow(m.fd, isFolder(&m.stat), m.rights)
}

// tree is what the worker's root holds so far.
type tree struct{ made, attached map[string]bool }

// shows reports whether name lies in something that was attached from the host.
func (t *tree) shows(name string) bool {
	for ; name != "/"; name = path.Dir(name) {
		if t.attached[name] {
			return true
		}
	}
	return false
}

// makePlace makes a mount point for name, unless it lies in a host folder: nothing is ever created
// there.
func (t *tree) makePlace(p *stub.Program, name string, folder bool) {
	switch {
	case t.shows(name) || within(name, "/proc"): // the worker's own /proc has the drivers' entries
	case folder:
		t.makeFolder(p, name)
	default:
		t.makeFolder(p, path.Dir(name))
		makeFile(p, inside(name), 0)
	}
	t.attached[name] = true
}

func (t *tree) makeFolder(p *stub.Program, name string) {
	if !t.made[name] {
		t.makeFolder(p, path.Dir(name))
		t.made[name] = true
		p.Call(fmt.Sprintf("create %q", name), unix.SYS_MKDIRAT, unix.AT_FDCWD, p.Text(inside(name)), 0o755)
	}
}

func (t *tree) makeLink(p *stub.Program, name, target string) {
	t.makeFolder(p, path.Dir(name))
	p.Call("create "+name, unix.SYS_SYMLINKAT, p.Text(target), unix.AT_FDCWD, p.Text(inside(name)))
}

func makeFile(p *stub.Program, name string, mode stub.Arg) {
	p.CallUnless(unix.EEXIST, fmt.Sprintf("create %q", "/"+name), unix.SYS_MKNODAT, unix.AT_FDCWD, p.Text(name), unix.S_IFREG|mode, 0)
}
