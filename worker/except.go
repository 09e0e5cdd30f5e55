package worker

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// An entry is a host path that is hidden or read-only inside a grant, and the file that it was.
// Replacing it on the host drops the mount that covers it, so the watch ends the run when that
// happens.
type entry struct {
	path          string
	device, inode uint64 // zero if it was absent
}

func lookUp(name string) (e entry, folder bool, err error) {
	fd, err := openPath(unix.AT_FDCWD, name)
	if err != nil {
		return entry{path: name}, false, err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	err = unix.Fstat(fd, &stat)
	return entry{name, stat.Dev, stat.Ino}, isFolder(&stat), err
}

func (e entry) replaced() bool {
	now, _, _ := lookUp(e.path)
	return now != e
}

// except adds the calls that cover hidden paths, and bind read-only and protected ones on themselves.
func (w *Worker) except(p *stub.Program, s *scope, protected []string) error {
	for _, name := range slices.Concat(w.spec.Hide, w.spec.ReadOnly) {
		// By its name it may lie outside every grant, and lead into one.
		switch _, _, err := lookUp(name); {
		case errors.Is(err, unix.ELOOP):
			return unreachable(name, err)
		case err != nil && strings.ContainsAny(name, "*?[{"):
			return &Fault{DenyNotEnforceable, fmt.Sprintf("the denied path %q does not exist, and is not taken as a pattern", name), "deny each file or folder by its name"}
		}
	}
	hide := map[string]bool{}
	for _, name := range slices.Concat(w.spec.ReadOnly, protected) {
		if s.writable(name) {
			hide[name] = false
		}
	}
	for _, name := range slices.AppendSeq(slices.Clip(w.spec.Hide), maps.Keys(w.spec.StandIns)) {
		if w.tree.shows(name) {
			hide[name] = true
			continue
		}
		for base := range w.tree.attached {
			if within(base, name) {
				hide[base] = true
			}
		}
	}

	for _, name := range s.unguardedFIFOs(hide) {
		moveTo(p, cloneIn(p, emptyFile, mayRead), inside(name))
	}

	fixed := map[string]bool{}
	for i, name := range slices.Sorted(maps.Keys(hide)) {
		if hiddenAbove(name, hide) {
			continue
		}
		e, folder, err := lookUp(name)
		w.watched = append(w.watched, e)
		standIn, replaced := w.spec.StandIns[name]
		switch absent := errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR); {
		case absent && !s.writable(name):
			w.flags = []string{"deny_absent"} // it may be misspelt
			continue
		case absent:
			return &Fault{DenyNotEnforceable, fmt.Sprintf("the denied path %q does not exist, and the workload could create it", name), "create it first, or leave the deny out"}
		case err != nil:
			return unreachable(name, err)
		case !hide[name]:
			moveTo(p, cloneIn(p, inside(name), mayRead), inside(name))
		case folder:
			moveTo(p, cloneIn(p, emptyFolder, mayRead), inside(name))
		case replaced && !slices.Contains(w.spec.Hide, name):
			source := fmt.Sprintf("%s/stand-in-%d", backstage, i)
			p.Try(unix.SYS_CLOSE, writeFile(p, source, standIn)) // or the root could not turn read-only
			moveTo(p, cloneIn(p, source, mayRead), inside(name))
		default:
			moveTo(p, cloneIn(p, emptyFile, mayRead), inside(name))
		}
		for above := path.Dir(name); s.writable(path.Dir(above)); above = path.Dir(above) {
			fixed[above] = true
		}
	}
	fix(p, slices.Sorted(maps.Keys(fixed)))
	return nil
}

func unreachable(name string, err error) error {
	return &Fault{DenyNotEnforceable, fmt.Sprintf("cannot open the denied path %q without following a link: %v", name, err), "deny the real path"}
}

// unguardedFIFOs finds the FIFOs in read-only folders that lie below a writable one, such as the
// private /tmp. A read-only mount lets a FIFO be written, and Landlock hands the rights of a folder
// down through every mount below it, so these are covered. One that the host makes later is not.
func (s *scope) unguardedFIFOs(hide map[string]bool) (names []string) {
	var folders []string
	for name, hidden := range hide {
		if !hidden && !hiddenAbove(name, hide) {
			folders = append(folders, name)
		}
	}
	for _, m := range s.mounts {
		if m.rights == mayRead && (within(m.path, "/tmp") || within(m.path, "/dev/shm")) && m.path != "/tmp" && m.path != "/dev/shm" {
			folders = append(folders, m.path)
		}
	}
	for _, folder := range folders {
		_ = filepath.WalkDir(folder, func(name string, found fs.DirEntry, _ error) error {
			switch {
			case found == nil:
			case name != folder && (hide[name] || s.byPath[name] != nil && s.writable(name)):
				if found.IsDir() {
					return fs.SkipDir // it may be written, or cannot be seen
				}
			case found.Type() == fs.ModeNamedPipe:
				names = append(names, name)
			}
			return nil
		})
	}
	return names
}

func hiddenAbove(name string, hide map[string]bool) bool {
	for name != "/" {
		if name = path.Dir(name); hide[name] {
			return true
		}
	}
	return false
}

// fix stops the folders from being renamed, which would leave a denied file under a name that the
// next run does not deny. The kernel refuses to rename whatever is a mount point anywhere in the
// namespace, so each is bound backstage and mounted upon. In the grant itself nothing changes, and
// files can still be renamed in and out.
func fix(p *stub.Program, folders []string) {
	if len(folders) == 0 {
		return
	}
	const pile = backstage + "/pile"
	p.Call("create "+pile, unix.SYS_MKDIRAT, unix.AT_FDCWD, p.Text(pile), 0)
	for _, folder := range folders {
		moveTo(p, cloneIn(p, inside(folder), mayRead), pile)
	}
	moveTo(p, cloneIn(p, emptyFolder, mayRead), pile)
}
