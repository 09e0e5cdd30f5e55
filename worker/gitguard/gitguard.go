// Package gitguard keeps a workload from making the host's Git run its code later.
//
// One inspection runs twice. Before the run it records everything in the writable folders that Git would obey and
// that could run code. After the run it sets aside whatever of that kind is not on record. It trusts the list of
// writable paths, and what it finds before the run unless another run that is not yet disarmed could have made it.
// Any name may be swapped while it looks.
//
// The walk before the run also finds the other files that would give a workload's code more than its grant: see
// [Guard.Privileged].
package gitguard

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// FlagDisarmed is the flag of a run that left something to set aside.
const FlagDisarmed = "git_disarmed"

type digest = [sha256.Size]byte

// trust says how far something found before the run is the user's.
type trust byte

const (
	dormant trust = iota + 1 // it was not part of a whole repository
	active
)

// A Guard remembers what Git would have obeyed before a run. It is not safe for concurrent use.
type Guard struct {
	writable []string
	only     string           // the one file that the run can replace, or "" if it can change any
	trees    map[string]*tree // by outermost writable folder
	walks    string           // how the names of the saved ones begin
	record   map[digest]trust
	doubted  map[digest]trust // how far short of active the other baselines hold it, by whatever way it is reached
	tops     []string         // Git folders of the repositories at the top of a writable folder
	readOnly map[string]bool

	everywhere []string // the relative core.hooksPath values of the global config
	privileged []Privileged

	baselines *os.File
	line      int64    // where ours is in baselines, or -1
	others    []*Guard // the baselines that were outstanding at the survey
	at        []string // the folders of the repository under inspection

	after    bool // the run is over
	pinning  bool // the repository under inspection belongs in readOnly
	partial  bool // it is not a repository yet
	disarmed bool

	mu  sync.Mutex // guards err and privileged during a walk
	err error
}

// Survey looks at the canonical paths with a write grant before the workload starts.
// A protected path that is itself listed, or lies in a listed hooks folder, is left alone.
// Runs that name the same baselines file, which no workload may reach, do not take each other's work for the user's.
// If only is not empty, the run can do no more than replace that file, and no tree is walked.
func Survey(baselines string, writable []string, only string) (*Guard, error) {
	for _, w := range append([]string{cmp.Or(only, "/")}, writable...) {
		if !filepath.IsAbs(w) || w != filepath.Clean(w) {
			return nil, fmt.Errorf("survey Git repositories: %q is not a canonical path", w)
		}
	}
	g := newGuard(slices.Compact(slices.Sorted(slices.Values(writable))), only)
	g.walks = baselines + ".walk"
	g.find(func(found []string) {
		g.fail(baselines, g.join(baselines, func() {
			g.inspect(found)
			// Other runs need to know of the user's files that this one is granted by name.
			if wide := newGuard(outermost(g.writable), only); len(wide.writable) < len(g.writable) {
				wide.record, wide.doubted, wide.others = g.record, g.doubted, g.others
				wide.inspect(found)
			}
		}))
	})
	if g.err != nil {
		g.Close()
		return nil, fmt.Errorf("survey Git repositories: %w", g.err)
	}
	return g, nil
}

func newGuard(writable []string, only string) *Guard {
	return &Guard{
		writable: writable, only: only, line: -1, trees: map[string]*tree{}, readOnly: map[string]bool{},
		record: map[digest]trust{}, doubted: map[digest]trust{},
	}
}

func outermost(dirs []string) []string {
	return slices.DeleteFunc(slices.Clone(dirs), func(dir string) bool { return dir != "/" && within(filepath.Dir(dir), dirs...) })
}

// ReadOnly lists, sorted, the existing symlink-free paths that the worker must bind read-only.
func (g *Guard) ReadOnly() []string { return slices.Sorted(maps.Keys(g.readOnly)) }

// Disarm sets aside what the run planted. Every workload process must be dead.
// It does all that it can before it returns an error, which means that something dangerous may be left.
func (g *Guard) Disarm() (flags []string, err error) {
	defer g.Close()
	g.after, g.err = true, nil
	if g.find(g.inspect); g.disarmed {
		flags = []string{FlagDisarmed}
	}
	if g.err != nil {
		err = fmt.Errorf("disarm Git repositories: %w", g.err)
	}
	return flags, err
}

// find calls use, while they are unlocked, with the folders that may hold a repository.
func (g *Guard) find(use func(found []string)) {
	w := walk{g: g}
	defer w.relock()
	below := g.writable
	if g.only == "" {
		w.all()
	} else {
		w.found, below = slices.Clone(g.writable), []string{g.only}
	}
	for _, dir := range below { // A repository above may keep its hooks or includes here.
		for dir != filepath.Dir(dir) {
			dir = filepath.Dir(dir)
			w.found = append(w.found, dir)
		}
	}
	slices.Sort(w.found)
	use(slices.Compact(w.found))
}

func (g *Guard) inspect(found []string) {
	g.global()
	for _, top := range []bool{true, false} { // The tops say which of the others are theirs.
		for _, dir := range found {
			if g.granted(dir) == top {
				g.candidate(dir)
			}
		}
	}
}

// known reports whether path held this content before the run. Until the run is over it records that it did.
func (g *Guard) known(path string, content ...string) bool {
	key := sha256.Sum256(fmt.Appendf(nil, "%q%q", path, content))
	level := active
	if g.partial {
		level = dormant
	}
	if g.after {
		return g.record[key] >= level // What lay dormant is not the user's once the run has woken it.
	}
	level = max(level, g.record[key])
	for _, other := range g.others {
		if within(filepath.Dir(path), other.writable...) && slices.ContainsFunc(g.at, other.inspects) {
			g.doubted[key] = max(g.doubted[key], active-other.record[key])
		}
	}
	g.record[key] = min(level, active-g.doubted[key])
	return true
}

// inspects reports whether g would have noticed a repository at dir.
func (g *Guard) inspects(dir string) bool {
	if g.only == "" {
		return slices.ContainsFunc(g.writable, func(w string) bool { return within(dir, w) || within(w, dir) })
	}
	return g.granted(dir) || within(g.only, dir)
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
