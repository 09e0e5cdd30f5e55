package export

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/policy"
	"golang.org/x/sys/unix"
)

// A Summary counts the files, links and folders that an export changed.
type Summary struct {
	Written int `json:"written"`
	Removed int `json:"removed"`
}

// Export makes in the folder the changes that the ref has had since the two were last alike. If the
// person changed one of those paths too, it changes nothing. After any failure it can be run again.
func (c Copy) Export(stack layer.Stack) (Summary, error) {
	if inGit(c.Dir) || policy.Within(c.Dir, c.State) {
		return Summary{}, envelope.Refuse(envelope.BadInput, envelope.Quote(c.Dir)+" is in .git or in the state folder", "export to another folder")
	}
	want, err := c.Store.Compose(stack)
	if err != nil {
		return Summary{}, err
	}
	f, err := c.lock()
	if err != nil {
		return Summary{}, envelope.Refuse(envelope.BadInput, "cannot export to "+envelope.Quote(c.Dir)+": "+err.Error(), "name a folder that you can write, by its real path")
	}
	defer f.Close()
	r, err := c.load()
	names, namesErr := f.names(".")
	if err := cmp.Or(err, namesErr); err != nil {
		return Summary{}, err
	}
	if !slices.ContainsFunc(names, func(name string) bool { return !inGit(name) }) {
		r = record{} // whoever empties a folder wants all of the ref again
	}
	p := plan{Copy: c, folder: f, want: want, steps: map[string]sighting{}, folders: map[string]fs.FileMode{}}
	if err := p.prepare(r, stack); err != nil {
		return Summary{}, err
	}
	if !slices.ContainsFunc(r.Begun, func(begun layer.Stack) bool { return slices.Equal(begun, stack) }) {
		r.Begun = append(r.Begun, stack)
	}
	if err := c.save(r); err != nil {
		return Summary{}, err
	}
	done, err := p.carryOut()
	if err == nil && done != (Summary{}) {
		err = unix.Syncfs(int(f.Fd())) // or a crash would leave old files that pass for the person's edits
	}
	if err != nil {
		return done, err
	}
	return done, c.save(record{Stack: stack, Imported: slices.DeleteFunc(r.Imported, func(id envelope.Digest) bool { return slices.Contains(stack, id) })})
}

func (c Copy) lock() (folder, error) {
	if err := os.MkdirAll(c.Dir, 0o777); err != nil {
		return folder{}, err
	}
	fd, err := unix.Openat2(unix.AT_FDCWD, c.Dir, &unix.OpenHow{Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return folder{}, err
	}
	f := folder{os.NewFile(uintptr(fd), c.Dir), ".talos-" + c.key()[:16]}
	if unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) == unix.EWOULDBLOCK {
		return folder{}, cmp.Or(f.Close(), error(unix.EBUSY))
	}
	return f, nil
}

func inGit(name string) bool { return slices.ContainsFunc(strings.Split(name, "/"), layer.IsGit) }

// A plan is all that an export will do, settled before it does any of it.
type plan struct {
	Copy
	folder     folder
	base, want *layer.Tree
	begun      []*layer.Tree
	steps      map[string]sighting    // the paths to change, and what is there now
	folders    map[string]fs.FileMode // those that are made or written in, and their permissions afterwards
	conflicts  []string
}

func (p *plan) prepare(r record, stack layer.Stack) (err error) {
	if p.base, err = p.shared(r, stack); err != nil {
		return err
	}
	paths := append(p.base.Paths(), p.want.Paths()...)
	for _, begun := range r.Begun {
		tree, err := p.Store.Compose(begun)
		if err != nil {
			return err
		}
		p.begun, paths = append(p.begun, tree), append(paths, tree.Paths()...)
	}
	slices.Sort(paths)
	for _, name := range slices.Backward(slices.Compact(paths)) { // a folder's fate depends on what stays in it
		if err := p.consider(name); err != nil {
			return err
		}
	}
	for name := range p.steps {
		if err := p.enter(name); err != nil {
			return err
		}
	}
	return errConflicts(p.Dir, p.conflicts)
}

// consider decides whether a path is left alone, changed, or in conflict.
func (p *plan) consider(name string) error {
	base, want := p.base.Node(name).Entry, p.want.Node(name).Entry
	if base == want && len(p.begun) == 0 || inGit(name) {
		return nil
	}
	progress.Count(progress.PathsCompared)
	seen, err := p.folder.look(name)
	if err != nil {
		return err
	}
	if len(p.begun) > 0 && !policy.Within(path.Join(p.Dir, name), p.State) {
		_ = p.folder.at(name, func(parent int, _ string) error { return unix.Unlinkat(parent, p.folder.spare, 0) })
	}
	ours := seen.Entry == base || slices.ContainsFunc(p.begun, func(t *layer.Tree) bool { return halfway(base, t.Node(name).Entry, seen.Entry) })
	switch full := path.Join(p.Dir, name); {
	case seen.Entry == want:
	case !ours && (base == want || seen.Type == want.Type && seen.Sum == want.Sum): // the person's edit, or permissions
	case !ours && (seen.Type != layer.Folder || base.Type != layer.Folder), policy.Within(full, p.State), policy.Within(p.State, full):
		p.conflicts = append(p.conflicts, name)
	case seen.Type == layer.Folder && want.Type != layer.Folder:
		names, err := p.folder.names(name)
		if !slices.ContainsFunc(names, func(in string) bool { return p.steps[name+"/"+in].Type == layer.Absent }) {
			p.steps[name] = seen
		} else if want.Type != layer.Absent {
			p.conflicts = append(p.conflicts, name)
		}
		return err
	default:
		p.steps[name] = seen
	}
	return nil
}

// halfway reports whether an export that was turning base into goal can have left seen.
func halfway(base, goal, seen layer.Entry) bool {
	switch seen.Type {
	case layer.Absent:
		return base.Type != goal.Type
	case layer.Folder:
		opened := base.Type == layer.Folder && seen.Perm == base.Perm|0o700
		return opened || goal.Type == layer.Folder && (seen == goal || seen.Perm == goal.Perm|0o700 || base.Type != layer.Folder && seen.Perm == 0o700)
	}
	return seen == goal
}

// enter makes sure that a step has a folder to happen in: the person may have removed it, or put a link there.
func (p *plan) enter(name string) error {
	if want := p.want.Node(name); want.Type == layer.Folder {
		p.folders[name] = want.Perm
	}
	parent := path.Dir(name)
	_, planned := p.steps[parent]
	if _, known := p.folders[parent]; known || planned || parent == "." {
		return nil
	}
	seen, err := p.folder.look(parent)
	if seen.Type == layer.Folder {
		p.folders[parent] = seen.Perm
	} else {
		p.conflicts = append(p.conflicts, name)
	}
	return err
}

func errConflicts(dir string, paths []string) error {
	if len(paths) == 0 {
		return nil
	}
	slices.Sort(paths)
	var named []string
	for _, name := range paths[:min(len(paths), 50)] {
		named = append(named, envelope.Quote(name))
	}
	if more := len(paths) - len(named); more > 0 {
		named = append(named, fmt.Sprintf("and %d more", more))
	}
	return envelope.Refuse(envelope.Conflict, fmt.Sprintf("nothing was written, since %s has its own version of %s", envelope.Quote(dir), strings.Join(named, ", ")),
		"export to a new folder and copy the ref's version over yours once you have saved your edits")
}

// carryOut opens read-only folders, removes from the bottom up, writes from the top down, and closes them again.
func (p *plan) carryOut() (done Summary, err error) {
	for name, seen := range p.steps {
		if _, known := p.folders[name]; !known && seen.Type == layer.Folder {
			p.folders[name] = seen.Perm
		}
	}
	paths, folders := slices.Sorted(maps.Keys(p.steps)), slices.Sorted(maps.Keys(p.folders))
	for _, name := range folders {
		_ = p.folder.chmod(name, p.folders[name]|0o700) // it may not be there yet
	}
	defer func() {
		for _, name := range slices.Backward(folders) {
			if failed := p.folder.chmod(name, p.folders[name]); !missing(failed) {
				err = cmp.Or(err, failed)
			}
		}
	}()
	for _, name := range slices.Backward(paths) {
		seen, want := p.steps[name], p.want.Node(name)
		if seen.Type == layer.Absent || seen.Type == want.Type || seen.HasContent() && want.HasContent() {
			continue
		}
		if err := p.folder.remove(name, seen); err != nil {
			return done, err
		}
		p.steps[name] = sighting{}
		done.Removed++
	}
	for _, name := range paths {
		seen, want := p.steps[name], p.want.Node(name)
		if want.Type == layer.Absent {
			continue
		}
		if seen.Type != layer.Folder {
			if err := p.folder.put(name, seen, want); err != nil {
				return done, err
			}
		}
		done.Written++
		progress.Count(progress.PathsWritten)
	}
	return done, nil
}
