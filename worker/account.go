package worker

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// Under a root supervisor the workload is never host uid 0: RLIMIT_NPROC would not bind it, and
// root's files would open to it. It gets an unprivileged account, and sees each granted path through
// a mount that maps the path's owner to that account.

// An account is a host user and group.
type account struct{ uid, gid int }

func (m *mount) owner() account { return account{int(m.stat.Uid), int(m.stat.Gid)} }

// sourceFolders lie in a system folder, but hold ordinary projects.
var sourceFolders = []string{"/usr/src", "/usr/local/src"}

// system reports whether m is one of root's system folders. Mapping one would open /etc/shadow.
func (m *mount) system() bool {
	whole := []string{"/bin", "/boot", "/etc", "/lib*", "/proc", "/run", "/sbin", "/sys", "/usr", "/var/backups", "/var/log", "/var/spool"}
	tops := []string{"/dev", "/home", "/opt", "/var", "/var/cache", "/var/lib"}
	return m.stat.Uid == 0 && (slices.Contains(tops, m.path) || withinAny(m.path, whole) && !withinAny(m.path, sourceFolders))
}

// mapOwners clones every granted path, id-mapped where it can be. Where one cannot, the worker runs
// as that path's owner instead.
func (s *scope) mapOwners(l *Launcher) error {
	// Writing needs the owner more than reading does, so those paths choose first.
	writableFirst := slices.SortedStableFunc(slices.Values(s.mounts), func(a, b *mount) int { return cmp.Compare(b.rights, a.rights) })
	for again := true; again; {
		again = false
		for _, m := range writableFirst {
			err := s.mapOwner(l, m)
			switch {
			case err == nil:
			case !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EPERM):
				return badPath(m.path, err)
			case m.rights == mayRead && (m.stat.Uid == 0 || s.borrowed):
				// It is attached as it is, and reads as it does to any user.
			default:
				if err := s.runAsOwner(m); err != nil {
					return err
				}
				again = true
			}
		}
	}
	return nil
}

func (s *scope) mapOwner(l *Launcher, m *mount) error {
	m.clone = 0
	if m.system() || m.owner().uid == s.account.uid {
		return nil
	}
	idmap, err := l.idmap(m.owner(), s.account)
	if err != nil {
		return err
	}
	return m.cloneOnHost(idmap, &s.lent)
}

func (s *scope) runAsOwner(m *mount) error {
	owner := m.owner()
	if owner.uid == 0 || s.borrowed && owner.uid != s.account.uid {
		return &Fault{BadGrantPath, fmt.Sprintf("%q is on a file system without id-mapped mounts, and the workload cannot run as its owner, uid %d", m.path, owner.uid),
			"give it to the ordinary user who owns the other granted paths, or run talos as such a user"}
	}
	if owner.gid == 0 {
		owner.gid = s.account.gid
	}
	s.account, s.borrowed = owner, true
	return nil
}

// idmap returns a user namespace that maps files of the owner to the worker's account.
func (l *Launcher) idmap(owner, worker account) (int, error) {
	l.idmapsMu.Lock()
	defer l.idmapsMu.Unlock()
	key := [2]account{owner, worker}
	if fd, ok := l.idmaps[key]; ok {
		return fd, nil
	}
	holder, pid, err := l.fork(unix.CLONE_NEWUSER).finish(swapped(owner.uid, worker.uid), swapped(owner.gid, worker.gid))
	if err != nil {
		return 0, diagnose(err)
	}
	defer holder.Close()
	fd, err := unix.Open("/proc/"+strconv.Itoa(pid)+"/ns/user", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		l.idmaps[key] = fd
	}
	return fd, err
}

// swapped maps one id to another. It keeps the other 16-bit ids as they are, because the kernel
// refuses to change a file whose owner or group has no mapping at all.
func swapped(from, to int) string {
	const ids = 1 << 16
	mapping, next := idRange(from, to, 1), 0
	for _, gap := range []int{min(from, to), max(from, to), ids} {
		if end := min(gap, ids); next < end {
			mapping += idRange(next, next, end-next)
		}
		next = gap + 1
	}
	return mapping
}

func idRange(inside, outside, count int) string {
	return fmt.Sprintf("%d %d %d\n", inside, outside, count)
}
