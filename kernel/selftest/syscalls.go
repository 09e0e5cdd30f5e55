package selftest

import (
	"encoding/binary"
	"errors"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

const noDescriptor = ^uintptr(0)

// reaching gets through when the kernel's handler answers any of the calls, even with an error: only
// the filter gives the refusal. The arguments ask for nothing, or for a descriptor that ends with the
// child. Outside a worker, the child has the namespaces for its own.
func reaching(refusal unix.Errno, namespaces uintptr, calls ...rawCall) func(canaries) error {
	return func(c canaries) (stopped error) {
		if c.Confined {
			namespaces = 0
		}
		for _, call := range calls {
			if stopped = inChild(namespaces, call); !errors.Is(stopped, refusal) && !errors.Is(stopped, errKilled) {
				return nil
			}
		}
		return stopped
	}
}

// unlisted is a check on calls that the allow-list leaves out. A kernel may lack them altogether.
func unlisted(id, threat, what string, calls ...rawCall) check {
	return check{id: id, threat: threat, promise: "the filter refuses " + what, optional: true, try: reaching(unix.ENOSYS, 0, calls...)}
}

func mounting(id, what string, calls ...rawCall) check {
	return check{id: id, threat: "T13", promise: "the filter refuses " + what, try: reaching(unix.ENOSYS, unix.CLONE_NEWUSER|unix.CLONE_NEWNS, calls...)}
}

// typing aims at no terminal: the handler says EBADF. It reads only the low half of the request.
func typing(id, what string, request uintptr) check {
	return check{id: id, threat: "T13", promise: "the filter refuses " + what + ", whatever its high bits",
		try: reaching(unix.EPERM, 0, rawCall{unix.SYS_IOCTL, noDescriptor, request}, rawCall{unix.SYS_IOCTL, noDescriptor, 1<<32 | request})}
}

// exit32 returns an i386 program that exits with 0, since Go cannot reach that entry point.
func exit32() string {
	const base, headers, size = 0x8048000, 52 + 32, 52 + 32 + 8
	return string(got(binary.Append(nil, binary.LittleEndian, []uint32{
		0x464c457f, 0x010101, 0, 0, 3<<16 | 2, 1, base + headers, 52, 0, 0, 32<<16 | 52, 1, 0, // the ELF header
		1, 0, base, base, size, size, 5, 0x1000, // one segment
		0xdb31c031, 0x0080cd40, // eax = 1, ebx = 0, int 0x80
	})))
}

func syscallChecks() []check {
	socket := func(family, kind, protocol uintptr) rawCall { return rawCall{unix.SYS_SOCKET, family, kind, protocol} }
	return []check{
		unlisted("syscall.vsock", "T12", "AF_VSOCK", socket(unix.AF_VSOCK, unix.SOCK_STREAM, 0), socket(1<<32|unix.AF_VSOCK, unix.SOCK_STREAM, 0)),
		unlisted("syscall.packet", "T12", "AF_PACKET", socket(unix.AF_PACKET, unix.SOCK_DGRAM, 0)),
		unlisted("syscall.raw-socket", "T12", "raw IP sockets", socket(unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_RAW)),
		unlisted("syscall.mptcp", "T12", "MPTCP", socket(unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_MPTCP)),
		unlisted("syscall.netlink", "T12", "netlink other than routing", socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_KOBJECT_UEVENT)),
		unlisted("syscall.io-uring", "T13", "io_uring", rawCall{unix.SYS_IO_URING_SETUP},
			rawCall{unix.SYS_IO_URING_ENTER, noDescriptor}, rawCall{unix.SYS_IO_URING_REGISTER, noDescriptor}),
		unlisted("syscall.keyring", "T13", "keyrings", rawCall{unix.SYS_KEYCTL, unix.KEYCTL_CAPABILITIES}, rawCall{unix.SYS_ADD_KEY}, rawCall{unix.SYS_REQUEST_KEY}),
		unlisted("syscall.bpf", "T13", "bpf", rawCall{unix.SYS_BPF, unix.BPF_OBJ_GET_INFO_BY_FD}),
		unlisted("syscall.perf", "T13", "perf_event_open", rawCall{unix.SYS_PERF_EVENT_OPEN}),
		unlisted("syscall.userfaultfd", "T13", "userfaultfd", rawCall{unix.SYS_USERFAULTFD, 1}), // for user mode only
		unlisted("syscall.other-process", "T13", "reaching into another process", rawCall{unix.SYS_PTRACE, unix.PTRACE_PEEKDATA},
			rawCall{unix.SYS_PROCESS_VM_READV}, rawCall{unix.SYS_PROCESS_VM_WRITEV}, rawCall{unix.SYS_PIDFD_GETFD, noDescriptor}),
		unlisted("syscall.file-handle", "T11", "opening a file by its handle", rawCall{unix.SYS_OPEN_BY_HANDLE_AT, noDescriptor}),
		unlisted("syscall.clone3", "T13", "clone3, whose flags lie in memory", rawCall{unix.SYS_CLONE3}),
		unlisted("syscall.openat2", "T13", "openat2, whose mode lies in memory", rawCall{unix.SYS_OPENAT2, noDescriptor}),
		{id: "syscall.user-namespace", threat: "T13", promise: "the workload cannot make a user namespace",
			try: func(canaries) error {
				if pid, errno := fork(unix.CLONE_NEWUSER, &rawCall{unix.SYS_GETPID}); errno == 0 {
					return reap(pid)
				}
				return inChild(0, rawCall{unix.SYS_UNSHARE, unix.CLONE_NEWUSER})
			}},
		unlisted("syscall.setns", "T13", "entering a namespace", rawCall{unix.SYS_SETNS, noDescriptor}),
		mounting("syscall.mount", "the old mount API", rawCall{unix.SYS_MOUNT}, rawCall{unix.SYS_UMOUNT2}, rawCall{unix.SYS_PIVOT_ROOT}, rawCall{unix.SYS_CHROOT}),
		mounting("syscall.mount-api", "the new mount API", rawCall{unix.SYS_FSOPEN}, rawCall{unix.SYS_FSCONFIG, noDescriptor}, rawCall{unix.SYS_FSMOUNT, noDescriptor},
			rawCall{unix.SYS_FSPICK, noDescriptor}, rawCall{unix.SYS_OPEN_TREE, noDescriptor}, rawCall{unix.SYS_MOVE_MOUNT, noDescriptor}, rawCall{unix.SYS_MOUNT_SETATTR, noDescriptor}),
		typing("syscall.tiocsti", "TIOCSTI", unix.TIOCSTI),
		typing("syscall.tioclinux", "TIOCLINUX", unix.TIOCLINUX),
		unlisted("syscall.x32", "T13", "the x32 entry point", rawCall{1<<30 | unix.SYS_GETPID}),
		{id: "syscall.i386", threat: "T13", promise: "the filter refuses the i386 entry point", optional: true,
			try: func(canaries) error {
				must(unless(runtime.GOARCH == "amd64", "this is no x86 machine"))
				must(put("exit32", exit32()))
				return reap(got(syscall.ForkExec("./exit32", []string{"exit32"}, nil)))
			}},
	}
}
