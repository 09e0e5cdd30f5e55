package gitguard

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	maxPath     = 16 << 10 // A folder is opened by its path, so the cost of a chain grows with the square of its depth.
	soloFolders = 64       // A smaller tree is done before a second thread wakes.
	maxTasks    = 16       // More than the cores: most subtrees are done before a thread that found no work wakes again.
	maxPrefix   = 256      // Past this, opening a folder costs less than naming it in each look-up.
	maxKept     = 100_000  // nodes in a tree, of about 100 bytes each
)

// A node is what a walk remembers of a folder or a program. While ino and ctime stand, so does the rest.
type node struct {
	name     string
	ino      uint64 // 0 if it must be read again
	ctime    unix.Timespec
	marked   bool    // the folder holds a HEAD or a .git
	sifted   bool    // the folder's programs are among its children
	program  bool    // see privilege.go
	children []*node // sorted by name
}

// A tree is the last walk of a writable folder. Any run may use and update it.
type tree struct {
	sync.Mutex
	root string
	node
}

// kept lets a resident process start from its last walks. A root takes the place of any other with the same hash.
var kept [8]atomic.Pointer[tree]

// A walk finds the folders that may be a Git folder or the top of a work tree, and before a run the privileged files.
type walk struct {
	g      *Guard
	start  unix.Timespec
	root   string
	rootFD int
	dev    uint64 // the device whose ctime and nlink are reliable, or 0
	nodes  atomic.Int64
	spared atomic.Int64 // system calls that the next walk need not make
	tasks  atomic.Int64
	wg     sync.WaitGroup

	mu       sync.Mutex
	found    []string
	unlocked []file
}

func (w *walk) all() {
	g := w.g
	g.fail("clock", unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &w.start))
	for _, root := range outermost(g.writable) {
		slot := sha256.Sum256([]byte(root))[0] % byte(len(kept))
		place := &kept[slot]
		t := cmp.Or(g.trees[root], place.Load())
		fresh := t == nil || t.root != root
		if fresh {
			t = &tree{root: root}
		}
		g.trees[root] = t
		t.Lock()
		g.seen(root, with(root, func(fd int, st *unix.Stat_t) error {
			var fs unix.Statfs_t
			err := unix.Fstatfs(fd, &fs)
			if w.dev = 0; reliable(&fs) {
				w.dev = st.Dev
			}
			last := saved{g.walks + strconv.Itoa(int(slot)), root, w.dev}
			if fresh && w.dev != 0 && isDir(st) {
				last.read(&t.node)
			}
			if w.root, w.rootFD = root, fd; isDir(st) {
				w.visit(root, &t.node, st)
			} else if !g.after {
				w.examine(root, new(node))
			}
			if w.wg.Wait(); w.spared.Swap(0) >= worthSaving && fresh && w.dev != 0 && w.nodes.Load() <= maxKept {
				last.write(&t.node)
			}
			return err
		}))
		t.Unlock()
		if place.Store(t); w.nodes.Swap(0) > maxKept {
			place.Store(nil)
		}
	}
}

func reliable(fs *unix.Statfs_t) bool {
	return slices.Contains([]int64{unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC}, fs.Type)
}

// stands reports whether what f remembers is still true.
func (w *walk) stands(f *node, st *unix.Stat_t) bool {
	return f.ino != 0 && f.ino == st.Ino && f.ctime == st.Ctim && st.Dev == w.dev && (w.g.after || f.sifted || f.program)
}

// note remembers st for the next walk. A change in the current tick of the
// kernel's clock may leave ctime as it is, so only an older one, with nanoseconds, is proof.
func (w *walk) note(f *node, st *unix.Stat_t) {
	if f.ino, f.ctime = 0, st.Ctim; st.Ctim.Nsec != 0 && st.Ctim.Nano() < w.start.Nano() && st.Dev == w.dev {
		f.ino = st.Ino
		w.spared.Add(callsToRead)
	}
}

func (w *walk) visit(path string, f *node, st *unix.Stat_t) {
	if len(path) > maxPath {
		w.g.fail(path, errors.New("folders are nested too deeply to check; remove them"))
		return
	}
	if locked(st, 0o500) {
		w.g.fail(path, with(path, func(fd int, st *unix.Stat_t) error {
			if !isDir(st) {
				return unix.ENOTDIR
			}
			w.mu.Lock()
			defer w.mu.Unlock()
			w.unlocked = append(w.unlocked, file{path, *st})
			return unix.Chmod(procPath(fd), st.Mode|0o500)
		}))
	}
	// An unchanged folder is not even opened. A link swapped in can mislead these look-ups, but only while its run
	// lives, and nothing is remembered from them.
	fd, prefix := w.rootFD, strings.TrimPrefix(path[len(w.root):]+"/", "/")
	opened := !w.stands(f, st) || len(prefix) > maxPrefix
	if opened {
		var err error
		if fd, err = open(path, unix.O_DIRECTORY); !w.g.seen(path, err) {
			if errors.Is(err, unix.EACCES) && unix.Access(path, unix.W_OK|unix.X_OK) == nil {
				w.g.fail(path, err) // Another user's drop box.
			}
			return
		}
		// The path may lead to another folder by now.
		if prefix, f.ino = "", 0; w.g.seen(path, unix.Fstat(fd, st)) && w.g.seen(path, w.list(f, fd)) {
			w.note(f, st)
		}
	}
	w.report(f, path, "")
	var inner []func()
	for _, c := range f.children {
		if c.program && w.g.after {
			continue
		}
		var st unix.Stat_t
		if err := unix.Fstatat(fd, prefix+c.name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			w.g.seen(path, err)
		} else if c.program {
			if !w.stands(c, &st) {
				w.examine(filepath.Join(path, c.name), c)
			}
		} else if isDir(&st) && st.Nlink == 2 && st.Dev == w.dev && !locked(&st, 0o500) && (opened && w.g.after || w.stands(c, &st) && len(c.children) == 0) {
			// Two links mean no subfolders, and two look-ups cost less than a listing.
			if !w.stands(c, &st) {
				w.note(c, &st)
				c.marked, c.sifted, c.children = mayExist(fd, c.name+"/.git") || mayExist(fd, c.name+"/HEAD"), false, nil
			}
			w.report(c, path, c.name)
		} else if st := st; isDir(&st) {
			inner = append(inner, func() { w.visit(strings.TrimSuffix(path, "/")+"/"+c.name, c, &st) })
		}
	}
	if opened {
		closeFD(fd) // Depth must not use up descriptors.
	}
	large := w.nodes.Add(int64(len(f.children))) > soloFolders
	for i, visit := range inner {
		if large && i+1 < len(inner) && w.tasks.Load() < maxTasks {
			w.tasks.Add(1)
			w.wg.Go(func() { visit(); w.tasks.Add(-1) })
		} else {
			visit()
		}
	}
}

func mayExist(at int, name string) bool {
	var st unix.Stat_t
	return !errors.Is(unix.Fstatat(at, name, &st, unix.AT_SYMLINK_NOFOLLOW), unix.ENOENT)
}

func (w *walk) report(f *node, dir, name string) {
	if f.marked {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.found = append(w.found, filepath.Join(dir, name))
	}
}

// list reads f's entries, and keeps what is known of those that are still there.
func (w *walk) list(f *node, fd int) error {
	old := f.children
	f.marked, f.sifted, f.children = false, !w.g.after, nil
	byName := func(a, b *node) int { return strings.Compare(a.name, b.name) }
	err := entries(fd, func(name []byte, kind byte) {
		// Some file systems ignore case.
		f.marked = f.marked || bytes.EqualFold(name, []byte(".git")) || bytes.EqualFold(name, []byte("HEAD"))
		isFolder, program := kind == unix.DT_DIR || kind == unix.DT_UNKNOWN, false
		if f.sifted && (kind == unix.DT_REG || kind == unix.DT_UNKNOWN) {
			isFolder, program = w.sift(fd, string(name))
		}
		if isFolder || program {
			c := &node{name: string(name), program: program}
			if i, ok := slices.BinarySearchFunc(old, c, byName); ok && old[i].program == program {
				c = old[i]
			}
			f.children = append(f.children, c)
		}
	})
	slices.SortFunc(f.children, byName)
	return err
}

var buffers = sync.Pool{New: func() any { return new([16 << 10]byte) }}

// entries calls each for every entry of an open folder but "." and "..".
func entries(fd int, each func(name []byte, kind byte)) error {
	buf := buffers.Get().(*[16 << 10]byte)
	defer buffers.Put(buf)
	for {
		n, err := unix.Getdents(fd, buf[:])
		if n <= 0 {
			return err
		}
		// A linux_dirent64 has its length at offset 16, its type at 18 and its name from 19.
		for rest := buf[:n]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[16:]):] {
			if name := rest[19 : 19+bytes.IndexByte(rest[19:], 0)]; string(name) != "." && string(name) != ".." {
				each(name, rest[18])
			}
		}
	}
}

// relock gives folders their modes back, innermost first.
func (w *walk) relock() {
	for _, f := range slices.Backward(w.unlocked) {
		_ = with(f.path, func(fd int, st *unix.Stat_t) error {
			if !isDir(st) || st.Ino != f.stat.Ino {
				return nil
			}
			return unix.Chmod(procPath(fd), f.stat.Mode)
		})
	}
}
