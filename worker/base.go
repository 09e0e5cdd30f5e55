package worker

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// harmlessDevices are in every worker.
var harmlessDevices = []string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"}

// A basePath is a host path that every worker may read. A link stays a link.
type basePath struct {
	path, link string
	folder     bool
}

// findBase returns the base paths that exist, each folder without what lies in it.
func findBase(globs []string) (base []basePath, err error) {
	for _, name := range expand(globs) {
		if slices.ContainsFunc(base, func(b basePath) bool { return within(name, b.path) }) {
			continue
		}
		found := basePath{path: name}
		info, err := os.Lstat(name)
		if err == nil && info.Mode()&fs.ModeSymlink != 0 {
			found.link, err = os.Readlink(name)
		}
		if err != nil {
			return nil, &Fault{HostUnsupported, "cannot read a base path: " + err.Error(), "take it out of the policy"}
		}
		found.folder = info.IsDir()
		base = append(base, found)
	}
	return base, nil
}

// expand returns the paths that exist for the globs, each folder before what lies in it.
func expand(globs []string) []string {
	var names []string
	for _, glob := range globs {
		matches, _ := filepath.Glob(glob) // the policy has checked its syntax
		names = append(names, matches...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// attachBase binds the base paths and the harmless devices. No workload can change these paths, so
// unlike a grant they go by name, and are made read-only together.
func (w *Worker) attachBase(p *stub.Program, base []basePath) (err error) {
	bind := func(name string, folder bool, rights uint64) {
		w.tree.makePlace(p, name, folder)
		// ENOENT: the host replaced the file this very moment, as ldconfig does.
		p.CallUnless(unix.ENOENT, "bind the base path "+name, unix.SYS_MOUNT, p.Text(name), p.Text(inside(name)), 0, unix.MS_BIND|unix.MS_REC, 0)
		if !within(name, "/etc") { // which has a rule as a whole
			err = cmp.Or(err, w.landlock.allowAt(unix.AT_FDCWD, name, folder, rights))
		}
	}
	for _, b := range base {
		if b.link != "" {
			w.tree.makeLink(p, b.path, b.link)
		} else {
			bind(b.path, b.folder, mayRead)
		}
	}
	// The root itself is among them, and has yet to be written.
	restrict := func(rights uint64) {
		setAttributes(p, unix.AT_RECURSIVE, attributes(rights))
		setAttributes(p, 0, unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	}
	restrict(mayRead)
	for _, name := range harmlessDevices {
		bind(name, false, mayDrive)
	}
	restrict(mayDrive)
	if err != nil {
		return &Fault{HostUnsupported, fmt.Sprint(err), "list only real paths as the policy's base"}
	}
	return nil
}
