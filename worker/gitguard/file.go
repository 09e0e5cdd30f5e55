package gitguard

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	maxFile = 1 << 20
	suffix  = ".talos-disarmed"
)

// open opens an absolute path, of any length, that has no symlink in it. With O_PATH the last name may be one.
func open(path string, flags uint64) (int, error) {
	at := unix.AT_FDCWD
	if len(path) >= unix.PathMax {
		cut := strings.IndexByte(path[len(path)-unix.PathMax/2:], '/')
		if cut < 0 {
			return -1, unix.ENOENT
		}
		cut += len(path) - unix.PathMax/2
		var err error
		if at, err = open(path[:cut], unix.O_PATH|unix.O_DIRECTORY); err != nil {
			return -1, err
		}
		defer closeFD(at)
		path = "." + path[cut:]
	}
	return unix.Openat2(at, path, &unix.OpenHow{Flags: flags | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
}

func closeFD(fd int) { _ = unix.Close(fd) }

// with calls f on an O_PATH descriptor, which names a FIFO or device without opening it.
func with(path string, f func(fd int, st *unix.Stat_t) error) error {
	fd, err := open(path, unix.O_PATH)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return err
	}
	return f(fd, &st)
}

func procPath(fd int) string         { return "/proc/self/fd/" + strconv.Itoa(fd) }
func isDir(st *unix.Stat_t) bool     { return st.Mode&unix.S_IFMT == unix.S_IFDIR }
func isRegular(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFREG }
func isLink(st *unix.Stat_t) bool    { return st.Mode&unix.S_IFMT == unix.S_IFLNK }

// locked reports whether we own a file and its mode denies us some of bits.
func locked(st *unix.Stat_t, bits uint32) bool {
	return st.Mode&bits != bits && int(st.Uid) == unix.Geteuid()
}

// unlock lends the owner bits until the result is called. If it fails, so does the access that needed them.
func unlock(fd int, st *unix.Stat_t, bits uint32) (relock func()) {
	if !locked(st, bits) || unix.Chmod(procPath(fd), st.Mode|bits) != nil {
		return func() {}
	}
	return func() { _ = unix.Chmod(procPath(fd), st.Mode) }
}

// A file is what Git would reach by some name.
type file struct {
	path string // canonical
	stat unix.Stat_t
}

// resolve finds name as Git would from the canonical folder dir. It reads symlinks instead of following them, and
// sets aside one that the run put in the way.
func (g *Guard) resolve(dir, name string) (f file, ok bool) {
	for links := 0; links <= 40; {
		if filepath.IsAbs(name) {
			dir = "/"
		}
		first, rest, _ := strings.Cut(strings.TrimLeft(name, "/"), "/")
		f.path, name = filepath.Join(dir, first), strings.TrimLeft(rest, "/")
		var target string
		if !g.seen(f.path, with(f.path, func(fd int, st *unix.Stat_t) error {
			if f.stat = *st; !isLink(st) {
				return nil
			}
			buf := make([]byte, unix.PathMax)
			n, err := unix.Readlinkat(fd, "", buf)
			target = string(buf[:max(n, 0)])
			return err
		})) {
			break
		}
		switch {
		case target == "" && name == "":
			return f, true
		case target == "":
			dir = f.path
		case g.exposed(f.path) && !g.known(f.path, "link", target):
			g.setAside(f.path, nil)
			return f, false
		default:
			name = target + "/" + name
			links++
		}
	}
	return f, false
}

// read returns the content of a small regular file. For anything else it returns a text that changes when the file
// does, and false.
func (g *Guard) read(f file) (text string, whole bool) {
	text = fmt.Sprint(f.stat.Ino, f.stat.Size, f.stat.Ctim)
	g.seen(f.path, with(f.path, func(fd int, st *unix.Stat_t) error {
		if !isRegular(st) || st.Size > maxFile {
			return nil
		}
		if g.exposed(f.path) {
			defer unlock(fd, st, unix.S_IRUSR)()
		}
		r, err := os.Open(procPath(fd))
		if err != nil {
			return err
		}
		defer r.Close()
		data, err := io.ReadAll(io.LimitReader(r, st.Size))
		text, whole = string(data), err == nil
		return err
	}))
	return text, whole
}

// names lists the entries of dir that pass keep and are not already set aside.
func (g *Guard) names(dir string, keep func(name []byte, kind byte) bool) (names []string) {
	if fd, err := open(dir, unix.O_DIRECTORY); g.seen(dir, err) {
		defer closeFD(fd)
		g.seen(dir, entries(fd, func(name []byte, kind byte) {
			if keep(name, kind) && !strings.HasSuffix(string(name), suffix) {
				names = append(names, string(name))
			}
		}))
	}
	return names
}

// setAside renames path to a name that Git ignores. A replacement, if any, is a new file with the same owner and mode.
func (g *Guard) setAside(path string, replacement []byte) {
	if !g.exposed(path) {
		return
	}
	name := filepath.Base(path)
	err := with(filepath.Dir(path), func(dir int, st *unix.Stat_t) error {
		defer unlock(dir, st, unix.S_IRWXU)()
		var old unix.Stat_t
		if err := unix.Fstatat(dir, name, &old, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return err
		}
		if unix.Renameat2(dir, name, dir, name+suffix, unix.RENAME_NOREPLACE) != nil {
			// The name is taken or too long, or the file system lacks the flag.
			if err := unix.Renameat(dir, name, dir, fmt.Sprintf("%.200s.%s%s", name, rand.Text(), suffix)); err != nil {
				return err
			}
		}
		if g.disarmed = true; replacement == nil {
			return nil
		}
		fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		if err != nil {
			return err
		}
		f := os.NewFile(uintptr(fd), name)
		_, err = f.Write(replacement)
		_ = f.Chown(int(old.Uid), int(old.Gid)) // Only root can give a file away.
		return errors.Join(err, unix.Fchmod(fd, old.Mode&0o777), f.Close())
	})
	if !errors.Is(err, unix.ENOENT) { // An overlapping run may have set it aside first.
		g.fail(path, err)
	}
}
