package worker

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// A Fault is a refusal to start a worker, with something that the user can do about it.
type Fault struct {
	Kind        Kind
	Cause, Next string
}

func (f *Fault) Error() string { return f.Cause + "; " + f.Next }

// Kind sorts faults. Each is spelt as the reason that a result gives for it.
type Kind string

// The kinds of fault.
const (
	HostUnsupported    Kind = "host_unsupported"
	BadGrantPath       Kind = "bad_grant_path"
	DenyNotEnforceable Kind = "deny_not_enforceable"
	Unwritable         Kind = "ledger_unavailable"
	DeviceBusy         Kind = "device_busy"
	CommandNotFound    Kind = "command_not_found"
	NotExecutable      Kind = "not_executable"
)

// AppArmorRestricts is the cause whose fix does not fit on a line.
const AppArmorRestricts = "AppArmor restricts user namespaces on this host"

// badPath explains why a granted path could not be opened.
func badPath(name string, err error) error {
	switch {
	case errors.Is(err, unix.ENOENT):
		return &Fault{BadGrantPath, fmt.Sprintf("the granted path %q does not exist", name), "create it, or grant its folder"}
	case errors.Is(err, unix.ELOOP):
		return &Fault{BadGrantPath, fmt.Sprintf("the granted path %q passes through a symbolic link", name), "grant the real path"}
	}
	return &Fault{BadGrantPath, fmt.Sprintf("cannot open the granted path %q: %v", name, err), "grant a path that this user can reach"}
}

// diagnose names the host setting behind a failure to build a blank worker, where one is to blame.
func diagnose(err error) error {
	errno, _ := errors.AsType[unix.Errno](err)
	if errno != unix.EPERM && errno != unix.EACCES && errno != unix.ENOSPC && errno != unix.ENOSYS && errno != unix.EINVAL {
		return err
	}
	holds := func(file, text string) bool {
		content, _ := os.ReadFile(file)
		return strings.Contains("\n"+string(content), text)
	}
	blocked := func(cause, next string) error { return &Fault{HostUnsupported, cause, next} }
	rootless := os.Geteuid() != 0
	filtered := holds("/proc/self/status", "\nSeccomp:\t2")
	masked := holds("/proc/self/mountinfo", " /proc/sys ro") || holds("/proc/self/mountinfo", " /proc/kcore ")
	restricted := rootless && holds("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "\n1\n")
	_, compiledOut := os.Stat("/proc/self/ns/user")
	switch {
	case compiledOut != nil:
		return blocked("this kernel has no user namespaces", "boot a kernel built with CONFIG_USER_NS")
	case holds("/proc/sys/user/max_user_namespaces", "\n0\n"):
		return blocked("user namespaces are switched off", "run `sudo sysctl -w user.max_user_namespaces=65536`")
	case rootless && holds("/proc/sys/kernel/unprivileged_userns_clone", "\n0\n"):
		return blocked("user namespaces are switched off for ordinary users", "run `sudo sysctl -w kernel.unprivileged_userns_clone=1`")
	case errno == unix.ENOSPC:
		return blocked(fmt.Sprintf("the host ran out of namespaces or mounts (%v)", err), "raise the limits under /proc/sys/user")
	case !rootless && !holds("/proc/self/uid_map", " 4294967295\n") && strings.Contains(err.Error(), "_map"):
		return blocked(fmt.Sprintf("this root is inside a user namespace that lacks the worker's uid (%v)", err), "run talos as an ordinary user, or set a mapped uid in the policy")
	case !rootless && !mayAdminister():
		return blocked(fmt.Sprintf("root lacks CAP_SYS_ADMIN here, as in a container (%v)", err), "run talos as an ordinary user")
	case errno == unix.EACCES && holds("/proc/self/attr/current", " (enforce)"):
		return blocked(fmt.Sprintf("the AppArmor profile that talos runs under forbids building a worker (%v)", err),
			"start the container with --security-opt apparmor=unconfined (Kubernetes: appArmorProfile of type Unconfined)")
	case masked && (!filtered || strings.Contains(err.Error(), "mount /proc")):
		return blocked(fmt.Sprintf("parts of /proc are masked, so no new one may be mounted (%v)", err),
			"start the container with --security-opt systempaths=unconfined (Kubernetes: procMount: Unmasked, with hostUsers: false)")
	case restricted && !masked: // A container shows its host's setting, but has limits of its own to lift first.
		return blocked(AppArmorRestricts, "install the profile that `talos doctor` prints")
	case filtered:
		return blocked(fmt.Sprintf("a seccomp profile forbids building a worker (%v)", err),
			"start the container with talos's profile, --security-opt seccomp=docs/containers/seccomp.json (Kubernetes: seccompProfile of type Localhost)")
	}
	return blocked(err.Error(), "talos needs Linux 6.1 or later with user namespaces, and does not run in a chroot")
}

func mayAdminister() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0
}
