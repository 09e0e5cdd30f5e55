package worker

import (
	"fmt"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// What talos keeps in the worker's root for itself.
const (
	ownFolder     = "/talos"
	landlockProbe = "talos/probe"
	emptyFolder   = "talos/void" // covers hidden folders
	emptyFile     = "talos/none" // covers hidden files
	backstage     = "talos/back" // no workload can enter it
	hostTree      = backstage + "/host"
)

const nameServices = "passwd: files\ngroup: files\nhosts: files"

// buildRoot adds the calls that make the fresh root. It begins as a tmpfs on top of the host's root,
// which absolute paths still reach; init stands in it, and names its parts by relative paths. The
// host's tree then stays backstage until closeRoot, since a rootless worker can bind only what its
// own namespace holds.
func (w *Worker) buildRoot(p *stub.Program) error {
	p.Call("stop mounts from reaching the host", unix.SYS_MOUNT, 0, p.Text("/"), 0, unix.MS_REC|unix.MS_SLAVE, 0)
	context := p.Call("create the root", unix.SYS_FSOPEN, p.Text("tmpfs"), 0)
	size := w.pool.config.ScratchBytes
	const bytesPerInode = 4096 // an empty file costs the kernel memory too
	for _, option := range [][2]string{{"mode", "755"}, {"size", fmt.Sprint(max(size, 1<<16))}, {"nr_inodes", fmt.Sprint(size/bytesPerInode + 4096)}} {
		p.Call("size the root", unix.SYS_FSCONFIG, context, unix.FSCONFIG_SET_STRING, p.Text(option[0]), p.Text(option[1]), 0)
	}
	p.Call("create the root", unix.SYS_FSCONFIG, context, unix.FSCONFIG_CMD_CREATE, 0, 0, 0)
	root := p.Call("mount the root", unix.SYS_FSMOUNT, context, 0, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
	p.Call("mount the root", unix.SYS_MOVE_MOUNT, root, p.Text(""), unix.AT_FDCWD, p.Text("/"), unix.MOVE_MOUNT_F_EMPTY_PATH)
	p.Call("enter the root", unix.SYS_FCHDIR, root)
	p.Return(root)
	p.Try(unix.SYS_UMASK, 0)

	w.tree = tree{made: map[string]bool{"/": true}, attached: map[string]bool{}}
	for _, folder := range []string{"/etc", "/proc", "/dev/pts", "/dev/shm", "/tmp", Home} {
		w.tree.makeFolder(p, folder)
	}
	for _, folder := range []string{emptyFolder, backstage} {
		p.Call("create "+folder, unix.SYS_MKDIRAT, unix.AT_FDCWD, p.Text(folder), 0)
	}
	makeFile(p, emptyFile, 0)
	makeFile(p, landlockProbe, 0o444)
	for _, file := range [][2]string{
		{"etc/passwd", "talos:x:1000:1000:talos:" + Home + ":/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"},
		{"etc/group", "talos:x:1000:\nnogroup:x:65534:\n"},
		{"etc/hosts", "127.0.0.1 localhost talos\n::1 localhost\n"},
		{"etc/nsswitch.conf", nameServices + "\n"},
	} {
		writeFile(p, file[0], file[1])
	}
	for _, link := range [][2]string{
		{"/dev/fd", "/proc/self/fd"}, {"/dev/stdin", "fd/0"}, {"/dev/stdout", "fd/1"}, {"/dev/stderr", "fd/2"}, {"/dev/ptmx", "pts/ptmx"},
	} {
		w.tree.makeLink(p, link[0], link[1])
	}
	p.Call("close descriptors", unix.SYS_CLOSE_RANGE, stub.Channel+1, -1)
	base, err := w.pool.basePaths()
	if err != nil {
		return err
	}
	if err := w.attachBase(p, base); err != nil {
		return err
	}
	// These stay writable when the root turns read-only.
	for _, folder := range []string{"tmp", "dev/shm", inside(Home)} {
		p.Call("mount "+folder, unix.SYS_MOUNT, p.Text(folder), p.Text(folder), 0, unix.MS_BIND, 0)
	}
	const inert = unix.MS_NOSUID | unix.MS_NOEXEC
	p.Call("mount /dev/pts", unix.SYS_MOUNT, p.Text("devpts"), p.Text("dev/pts"), p.Text("devpts"), inert, p.Text("ptmxmode=600,mode=600,max=256"))
	p.Call("mount /proc", unix.SYS_MOUNT, p.Text("proc"), p.Text("proc"), p.Text("proc"), inert|unix.MS_NODEV, 0)
	// It lists the keys of the worker's host uid, which rootless is the user's own.
	p.CallUnless(unix.ENOENT, "hide /proc/keys", unix.SYS_MOUNT, p.Text("dev/null"), p.Text("proc/keys"), 0, unix.MS_BIND, 0)
	p.Call("create "+hostTree, unix.SYS_MKDIRAT, unix.AT_FDCWD, p.Text(hostTree), 0)
	p.Call("change root", unix.SYS_PIVOT_ROOT, p.Text("."), p.Text(hostTree))
	return nil
}

// writeFile adds the calls that make a read-only file. It returns the descriptor, which they leave open.
func writeFile(p *stub.Program, name, content string) stub.Arg {
	fd := p.Call("create "+name, unix.SYS_OPENAT, unix.AT_FDCWD, p.Text(name), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, 0o444)
	p.Call("write "+name, unix.SYS_WRITE, fd, p.Text(content), stub.Arg(len(content)))
	return fd
}

// setAttributes adds the call that changes the root's mount, and with AT_RECURSIVE all on it.
func setAttributes(p *stub.Program, flags stub.Arg, attr unix.MountAttr) {
	p.Call("restrict the root", unix.SYS_MOUNT_SETATTR, unix.AT_FDCWD, p.Text("."), flags, stub.Put(p, attr), unix.MOUNT_ATTR_SIZE_VER0)
}

// freezeRoot adds the call that makes the root read-only. It must come before main looks at anything:
// while main updates a link's access time, the kernel answers EBUSY.
func freezeRoot(p *stub.Program) {
	setAttributes(p, 0, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}

// closeRoot adds the call that drops the host's tree.
func closeRoot(p *stub.Program) {
	p.Call("drop the host's tree", unix.SYS_UMOUNT2, p.Text(hostTree), unix.MNT_DETACH)
}
