package layer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"golang.org/x/sys/unix"
)

// A treeWriter makes the changes of one layer in a tree that nothing else is using. It follows no
// link, since it enters each folder of a path before it touches the path.
type treeWriter struct {
	owner    owner
	modified time.Time
	below    *Head // if the tree is an empty upper folder

	root  int
	open  map[string]fs.FileMode // folders that let their owner in for now, and the modes that are due
	files []Change               // that wait until all of their folders are entered
}

// makeFolder makes the top of a tree, if it is missing, and gives it its mode.
func (o owner) makeFolder(name string) error {
	if err := os.Mkdir(name, 0o700); err != nil && !os.IsExist(err) {
		return err
	}
	return cmp.Or(os.Lchown(name, o.uid, o.gid), os.Chmod(name, 0o755))
}

func (w *treeWriter) write(ctx context.Context, tree string, l *Layer, changes []Change) error {
	root, err := openFolder(unix.AT_FDCWD, tree)
	if err != nil {
		return err
	}
	defer root.Close()
	w.root, w.open, w.files = int(root.Fd()), map[string]fs.FileMode{}, nil
	failed := func(name string, err error) error {
		if _, explained := errors.AsType[*envelope.Refusal](err); explained {
			return err
		}
		if errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ENOTEMPTY) {
			return Misfit(l.ID, name)
		}
		return fmt.Errorf("cannot write %s of layer %s: %w", envelope.Quote(name), l.ID, err)
	}
	for _, c := range slices.Backward(changes) {
		if err := w.remove(c); err != nil {
			return failed(c.Path, err)
		}
	}
	for _, c := range changes {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := w.put(c, l.Node(c)); err != nil {
			return failed(c.Path, err)
		}
	}
	if c, err := w.putFiles(ctx, l); err != nil && ctx.Err() == nil {
		return failed(c.Path, err)
	} else if err != nil {
		return context.Cause(ctx)
	}
	for _, c := range changes { // after the files, since one may have taken a folder's place
		if err := w.hide(c); err != nil {
			return failed(c.Path, err)
		}
	}
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(w.open))) {
		if err := unix.Fchmodat(w.root, name, uint32(w.open[name]), 0); err != nil {
			return failed(name, err)
		}
	}
	return nil
}

// enter makes sure that a folder is one, and can be written.
func (w *treeWriter) enter(folder string) error {
	if _, open := w.open[folder]; open || folder == "." {
		return nil
	}
	if err := w.enter(path.Dir(folder)); err != nil {
		return err
	}
	var stat unix.Stat_t
	switch err := unix.Fstatat(w.root, folder, &stat, unix.AT_SYMLINK_NOFOLLOW); {
	case err == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR:
		w.open[folder] = fs.FileMode(stat.Mode).Perm()
		return unix.Fchmodat(w.root, folder, 0o700, 0)
	case err != nil && !errors.Is(err, unix.ENOENT):
		return err
	case err == nil || w.below == nil:
		return unix.ENOTDIR
	}
	n, err := w.below.Node(folder)
	if err != nil || n.Type != Folder {
		return cmp.Or(err, error(unix.ENOTDIR))
	}
	return w.makeFolder(folder, n.Perm)
}

func (w *treeWriter) makeFolder(name string, perm fs.FileMode) error {
	if err := unix.Mkdirat(w.root, name, 0o700); err != nil {
		return err
	}
	w.open[name] = perm
	return w.own(name)
}

func (w *treeWriter) own(name string) error {
	return unix.Fchownat(w.root, name, w.owner.uid, w.owner.gid, unix.AT_SYMLINK_NOFOLLOW)
}

// remove takes away what was at c's path, unless it is a folder that stays one.
func (w *treeWriter) remove(c Change) error {
	if w.below != nil || c.Before.Type == Absent || c.Before.Type == Folder && c.After.Type == Folder {
		return nil
	}
	if err := w.enter(path.Dir(c.Path)); err != nil {
		return err
	}
	if c.Before.Type != Folder {
		return unix.Unlinkat(w.root, c.Path, 0)
	}
	delete(w.open, c.Path)
	return unix.Unlinkat(w.root, c.Path, unix.AT_REMOVEDIR)
}

// hide makes the whiteout of a path that c deletes, in an upper folder.
func (w *treeWriter) hide(c Change) error {
	if c.After.Type != Absent || w.below == nil {
		return nil
	}
	if err := w.enter(path.Dir(c.Path)); errors.Is(err, unix.ENOTDIR) {
		return nil // what took its folder's place hides it
	} else if err != nil {
		return err
	}
	return unix.Mknodat(w.root, c.Path, unix.S_IFCHR, 0)
}

func (w *treeWriter) put(c Change, n Node) error {
	if n.Type == Absent {
		return nil
	}
	switch err := w.enter(path.Dir(c.Path)); {
	case err != nil:
		return err
	case n.Type == Folder && c.Before.Type == Folder:
		err := w.enter(c.Path)
		w.open[c.Path] = n.Perm
		return err
	case n.Type == Folder:
		return w.makeFolder(c.Path, n.Perm)
	case n.Type == File:
		w.files = append(w.files, c)
		return nil
	}
	var target strings.Builder
	if err := n.CopyTo(&target); err != nil {
		return err
	}
	if err := unix.Symlinkat(target.String(), w.root, c.Path); err != nil {
		return err
	}
	return cmp.Or(w.own(c.Path), w.date(c.Path))
}

func (w *treeWriter) date(name string) error {
	at := unix.NsecToTimespec(w.modified.UnixNano())
	return unix.UtimesNanoAt(w.root, name, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
}

// putFiles gives each core a stretch of the files, so that two seldom want the same folder's lock.
// It returns a change that failed.
func (w *treeWriter) putFiles(ctx context.Context, l *Layer) (failed Change, err error) {
	if len(w.files) == 0 {
		return failed, nil
	}
	content, err := l.open()
	if err != nil {
		return w.files[0], err
	}
	defer content.Close()
	var first sync.Once
	var cores sync.WaitGroup
	for stretch := range slices.Chunk(w.files, max(len(w.files)/min(runtime.GOMAXPROCS(0), 8)+1, 64)) {
		cores.Go(func() {
			for _, c := range stretch {
				if failure := cmp.Or(ctx.Err(), w.putFile(c.Path, l.Node(c), content)); failure != nil {
					first.Do(func() { failed, err = c, failure })
					return
				}
			}
		})
	}
	cores.Wait()
	return failed, err
}

func (w *treeWriter) putFile(name string, n Node, content descriptor) error {
	progress.Count(progress.PathsWritten)
	fd, err := unix.Openat(w.root, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	return cmp.Or(n.copy(descriptor(fd), content), unix.Fchown(fd, w.owner.uid, w.owner.gid), unix.Fchmod(fd, uint32(n.Perm)), unix.Close(fd), w.date(name))
}
