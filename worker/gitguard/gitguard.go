// Package gitguard keeps a workload from making the host's Git run its code later.
//
// One inspection runs twice. Before the run it records everything in the writable folders that Git would obey and
// that could run code. After the run it sets aside whatever of that kind is not on record. It trusts the list of
// writable paths and what it finds before the run; any name may be swapped while it looks.
package gitguard

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// FlagDisarmed is the flag of a run that left something to set aside.
const FlagDisarmed = "git_disarmed"

// A Guard remembers what Git would have obeyed before a run. It is not safe for concurrent use.
type Guard struct {
	writable []string
	only     string                     // the one file that the run can replace, or "" if it can change any
	trees    map[string]*folder         // by outermost writable folder
	record   map[[sha256.Size]byte]bool // true if it was part of a whole repository
	tops     []string                   // Git folders of the repositories at the top of a writable folder
	readOnly map[string]bool

	after    bool // the run is over
	pinning  bool // the repository under inspection belongs in readOnly
	partial  bool // it is not a repository yet
	disarmed bool

	mu  sync.Mutex // guards err during a walk
	err error
}

// Survey looks at the canonical paths with a write grant before the workload starts.
// A protected path that is itself listed, or lies in a listed hooks folder, is left alone.
func Survey(writable []string) (*Guard, error) { return SurveyWrite(writable, "") }

// SurveyWrite is Survey for a run that can only replace the file at path. It walks no tree.
func SurveyWrite(writable []string, path string) (*Guard, error) {
	for _, w := range append([]string{cmp.Or(path, "/")}, writable...) {
		if !filepath.IsAbs(w) || w != filepath.Clean(w) {
			return nil, fmt.Errorf("survey Git repositories: %q is not a canonical path", w)
		}
	}
	g := &Guard{
		writable: slices.Compact(slices.Sorted(slices.Values(writable))), only: path,
		trees: map[string]*folder{}, record: map[[sha256.Size]byte]bool{}, readOnly: map[string]bool{},
	}
	if g.inspect(); g.err != nil {
		return nil, fmt.Errorf("survey Git repositories: %w", g.err)
	}
	return g, nil
}

// ReadOnly lists, sorted, the existing symlink-free paths that the worker must bind read-only.
func (g *Guard) ReadOnly() []string { return slices.Sorted(maps.Keys(g.readOnly)) }

// Disarm sets aside what the run planted. Every workload process must be dead.
// It does all that it can before it returns an error, which means that something dangerous may be left.
func (g *Guard) Disarm() (flags []string, err error) {
	g.after, g.disarmed, g.err = true, false, nil
	if g.inspect(); g.disarmed {
		flags = []string{FlagDisarmed}
	}
	if g.err != nil {
		err = fmt.Errorf("disarm Git repositories: %w", g.err)
	}
	return flags, err
}

func (g *Guard) inspect() {
	w := walk{g: g}
	defer w.relock()
	if g.only == "" {
		w.all()
	} else {
		w.found = slices.Clone(g.writable)
		for dir := g.only; dir != filepath.Dir(dir); {
			dir = filepath.Dir(dir)
			w.found = append(w.found, dir)
		}
	}
	slices.Sort(w.found)
	w.found = slices.Compact(w.found)
	for _, top := range []bool{true, false} { // The tops say which of the others are theirs.
		for _, dir := range w.found {
			if g.granted(dir) == top {
				g.candidate(dir)
			}
		}
	}
}

// known reports whether path held this content before the run. Until the run is over it records that it did.
func (g *Guard) known(path string, content ...string) bool {
	key := sha256.Sum256(fmt.Appendf(nil, "%q%q", path, content))
	if !g.after {
		g.record[key] = g.record[key] || !g.partial
	}
	whole, ok := g.record[key]
	return whole || ok && (g.partial || !g.after) // What lay dormant is not the user's once the run has woken it.
}

func (g *Guard) pin(path string) {
	if g.pinning && g.exposed(path) {
		g.readOnly[path] = true
	}
}

func (g *Guard) granted(path string) bool { return slices.Contains(g.writable, path) }

// exposed reports whether the workload can change path without a grant that names it.
func (g *Guard) exposed(path string) bool { return within(path, g.writable...) && !g.granted(path) }

func within(path string, dirs ...string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool {
		rest, ok := strings.CutPrefix(path, dir)
		return ok && (rest == "" || rest[0] == '/' || dir == "/")
	})
}

// fail keeps the first error.
func (g *Guard) fail(path string, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err != nil && g.err == nil {
		g.err = fmt.Errorf("%.300q: %w", path, err)
	}
}

// seen reports whether a look at path succeeded, and fails if what it missed could be the workload's.
// The walk unlocks our own folders, and another user's are as closed to the workload as they are to us.
func (g *Guard) seen(path string, err error) bool {
	absent := errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
	foreign := errors.Is(err, unix.EACCES) && unix.Geteuid() != 0
	if err != nil && !absent && !foreign && within(path, g.writable...) {
		g.fail(path, err)
	}
	return err == nil
}
