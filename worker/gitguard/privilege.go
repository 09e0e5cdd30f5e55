package gitguard

import (
	"errors"

	"golang.org/x/sys/unix"
)

// A write takes a file's setuid and setgid bits and its capabilities away. A store through a shared mapping does not.
//
// A file can gain them and leave its folder's ctime as it is. So a walk remembers a folder's programs, the files with
// an execute, setuid or setgid bit, and looks at those before each run. It looks at the others when the folder changes.

const setID = unix.S_ISUID | unix.S_ISGID

// A Privileged file is setuid or setgid, or has a capability.
type Privileged struct {
	Path  string // canonical
	Owner int
	Mode  uint32
}

// Privileged lists those that Survey found, in no order.
func (g *Guard) Privileged() []Privileged { return g.privileged }

// sift says what an entry of an open folder is. One that cannot be told counts as a program, and is examined.
func (w *walk) sift(fd int, name string) (isFolder, program bool) {
	w.spared.Add(1)
	var st unix.Stat_t
	if err := unix.Fstatat(fd, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return false, true
	}
	return isDir(&st), isRegular(&st) && st.Mode&(setID|0o111) != 0
}

// examine finds out whether a program is privileged, and notes it only if it is not.
func (w *walk) examine(path string, f *node) {
	f.ino = 0
	w.g.seen(path, with(path, func(fd int, st *unix.Stat_t) error {
		if !isRegular(st) {
			return nil
		}
		_, err := unix.Getxattr(procPath(fd), "security.capability", nil)
		if st.Mode&setID == 0 && (errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EOPNOTSUPP)) {
			w.note(f, st)
			return nil
		}
		w.g.mu.Lock()
		defer w.g.mu.Unlock()
		w.g.privileged = append(w.g.privileged, Privileged{path, int(st.Uid), st.Mode})
		return nil
	}))
}
