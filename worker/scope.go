package worker

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"

	"github.com/talos/talos/worker/filter"
	"github.com/talos/talos/worker/stub"
)

// A scope is a Spec's grant, opened on the host. From here on the supervisor goes by descriptors and
// init follows no link, so swapping a path for a link changes nothing.
type scope struct {
	account  account
	borrowed bool           // the account is that of a path's owner
	ioctls   []filter.Ioctl // nil without a device
	mounts   []*mount       // each folder before what lies in it
	byPath   map[string]*mount
	nodes    []*mount
	lent     descriptors
}

// open opens the granted paths. One that is missing refuses the run.
func (s *scope) open(spec *Spec) error {
	granted := map[string]uint64{}
	for _, name := range slices.Concat(topFolders(spec.Read), deviceFiles(spec.Devices)) {
		granted[name] = mayRead
	}
	for _, name := range topFolders(spec.Write) {
		granted[name] = mayWrite
	}
	s.byPath = map[string]*mount{}
	for _, name := range slices.Sorted(maps.Keys(granted)) {
		covers := func(folder string) bool { return within(name, folder) }
		if slices.ContainsFunc(spec.Hide, covers) {
			continue
		}
		if name == "/dev" || name == "/proc" || within(name, ownFolder) {
			return &Fault{BadGrantPath, fmt.Sprintf("the worker has a %q of its own", name), "grant another path"}
		}
		rights, outer := granted[name], s.around(name)
		if slices.ContainsFunc(spec.ReadOnly, covers) {
			rights = mayRead
		} else if outer != nil {
			rights |= outer.rights
		}
		m, err := openMount(name, rights, &s.lent)
		if err != nil {
			return badPath(name, err)
		}
		// A mount of its own would only make renames across it fail.
		if outer == nil || outer.rights&rights != rights || outer.owner() != m.owner() || outer.system() != m.system() {
			s.mounts, s.byPath[name] = append(s.mounts, m), m
		}
	}
	return nil
}

// topFolders replaces "/" by what lies in it, less links and what the worker has of its own.
func topFolders(names []string) []string {
	if !slices.Contains(names, "/") {
		return names
	}
	tops := slices.DeleteFunc(expand([]string{"/*"}), func(name string) bool {
		_, _, err := lookUp(name)
		return err != nil || slices.Contains([]string{"/dev", "/proc", "/sys", ownFolder}, name)
	})
	return slices.DeleteFunc(append(tops, names...), func(name string) bool { return name == "/" })
}

// around returns the innermost granted mount that holds name, or nil.
func (s *scope) around(name string) *mount {
	for ; len(name) > 1; name = path.Dir(name) {
		if m := s.byPath[name]; m != nil {
			return m
		}
	}
	return nil
}

func (s *scope) writable(name string) bool {
	m := s.around(name)
	return m != nil && m.rights == mayWrite
}

// apply mounts the scope in the blank worker.
func (w *Worker) apply(s *scope, protected []string) error {
	p := new(stub.Program)
	for batch := range slices.Chunk(s.mounts, stub.MaxPassed/2) {
		if p.Passes() > 0 {
			if err := w.init.Run(p); err != nil {
				return err
			}
			p = new(stub.Program)
		}
		for _, m := range batch {
			if err := w.attach(p, m, &s.lent); err != nil {
				return err
			}
		}
	}
	if err := cmp.Or(w.attachNodes(p, s), w.coverSockets(p, s), w.except(p, s, protected)); err != nil {
		return err
	}
	if w.spec.Overlay != nil {
		return w.runWithOverlay(p, s)
	}
	freezeRoot(p)
	return w.init.Run(p)
}
