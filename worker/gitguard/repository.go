package gitguard

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// A repository is a Git folder under inspection, or without a dir the global config.
type repository struct {
	*Guard
	dir       string
	bases     []string // where Git may stand when it runs a hook
	hookPaths []string
	configs   map[string]bool // already read
}

// global inspects the config files that this user's Git reads in every repository, and the hooks that they name.
func (g *Guard) global() {
	g.pinning, g.at, g.everywhere = !g.after, []string{"/"}, nil
	r := repository{Guard: g, configs: map[string]bool{}}
	for _, name := range []string{
		cmp.Or(os.Getenv("GIT_CONFIG_SYSTEM"), "/etc/gitconfig"), os.Getenv("GIT_CONFIG_GLOBAL"), expandHome("~/.gitconfig"),
		cmp.Or(os.Getenv("XDG_CONFIG_HOME"), expandHome("~/.config")) + "/git/config",
	} {
		if filepath.IsAbs(name) {
			r.config("/", name)
		}
	}
	for _, name := range r.hookPaths {
		if filepath.IsAbs(name) {
			r.hooks("/", name)
		} else {
			g.everywhere = append(g.everywhere, name)
		}
	}
}

// candidate inspects dir both as a Git folder and as the top of a work tree.
func (g *Guard) candidate(dir string) {
	g.repository(dir, dir)
	g.at = []string{dir}
	dot, ok := g.resolve(dir, ".git")
	if !ok {
		return
	}
	if isDir(&dot.stat) {
		g.repository(dot.path, dir)
		return
	}
	gitDir, ok := g.pointer(dot, dir, "gitdir: ", g.isGitDir)
	if ok {
		g.repository(gitDir, dir)
	}
	g.pinning = !g.after && (g.granted(dir) || ok && within(gitDir, g.tops...))
	g.pin(dot.path)
}

func (g *Guard) has(dir, name string) bool {
	return g.seen(dir, with(filepath.Join(dir, name), func(int, *unix.Stat_t) error { return nil }))
}

// isGitDir accepts all that Git does, and more: it looks at names only.
func (g *Guard) isGitDir(dir string) bool {
	return g.has(dir, "HEAD") && (g.has(dir, "commondir") || g.has(dir, "objects") && g.has(dir, "refs"))
}

// pointer returns the folder that a .git or commondir file names. One that the run wrote must lead straight to a
// writable folder that passes accept.
func (g *Guard) pointer(f file, dir, prefix string, accept func(string) bool) (string, bool) {
	text, whole := g.read(f)
	name, ok := strings.CutPrefix(strings.TrimRight(text, "\r\n"), prefix)
	if whole && !ok {
		return "", false
	}
	if g.exposed(f.path) && !g.known(f.path, "pointer", dir, text) {
		if target, ok := g.straight(dir, name); !whole || !ok || !accept(target) {
			g.setAside(f.path, nil)
			return "", false
		}
	}
	name, _, _ = strings.Cut(name, "\x00")
	target, ok := g.resolve(dir, name)
	return target.path, ok && whole
}

// straight returns the path that name has from dir, and whether it is writable and reached without a symlink.
// A symlink such as /proc/self/cwd would mean one thing to us and another to Git.
func (g *Guard) straight(dir, name string) (string, bool) {
	if !filepath.IsAbs(name) {
		name = dir + "/" + name
	}
	err := with(name+"/.", func(int, *unix.Stat_t) error { return nil })
	name = filepath.Clean(name)
	return name, (err == nil || errors.Is(err, unix.ENOENT)) && within(name, g.writable...)
}

// repository inspects the Git folder dir, as Git finds it from the folder from.
func (g *Guard) repository(dir, from string) {
	defer func() { g.partial = false }()
	if g.partial = !g.isGitDir(dir); g.partial && filepath.Base(dir) != ".git" { // "git init" adopts a partial .git.
		return
	}
	g.pinning = !g.after && (g.granted(from) || g.granted(dir) || within(dir, g.tops...))
	common := dir
	g.at = []string{from, dir}
	if f, ok := g.resolve(dir, "commondir"); ok && !isDir(&f.stat) {
		g.pin(f.path)
		linked := func(main string) bool { return filepath.Dir(dir) == main+"/worktrees" && g.isGitDir(main) }
		if main, ok := g.pointer(f, dir, "", linked); ok {
			common, g.at = main, append(g.at, main)
		}
	}
	if g.pinning && g.granted(from) {
		g.tops = append(g.tops, common)
	}
	r := repository{Guard: g, dir: dir, bases: slices.Compact([]string{dir, from}), configs: map[string]bool{}}
	if !r.config(common, "config") {
		return
	}
	r.config(dir, "config.worktree")
	r.hooks(common, "hooks")
	for _, name := range slices.Concat(r.hookPaths, g.everywhere) {
		for _, base := range r.bases {
			r.hooks(base, name)
		}
	}
	for _, base := range slices.Compact([]string{dir, common}) {
		r.links(base, "logs", "info", "rebase-merge", "rebase-apply", "sequencer", "rr-cache")
	}
	// "git rebase --continue" and "git cherry-pick --continue" run exec lines, and a merge strategy given as a path.
	isExec := func(line string) bool {
		return strings.HasPrefix(strings.TrimSpace(line), "x") || strings.HasPrefix(strings.TrimSpace(line), "exec")
	}
	isPath := func(line string) bool { return strings.Contains(line, "/") }
	r.script("rebase-merge/git-rebase-todo", isExec)
	r.script("rebase-merge/strategy", isPath)
	r.script("sequencer/opts", isPath)
}

// links sets aside the run's symlinks in dir, and below it in the named subfolders or else in all. Git writes through
// them: a reflog that leads to ~/.bashrc gains a line with the workload's user.name.
func (r *repository) links(dir string, below ...string) {
	for _, name := range r.names(dir, func(_ []byte, kind byte) bool { return kind != unix.DT_REG }) {
		f, ok := r.resolve(dir, name)
		inside := ok && isDir(&f.stat) && f.path == dir+"/"+name && len(f.path) <= maxPath
		if inside && (below == nil || slices.Contains(below, strings.ToLower(name))) {
			r.links(f.path)
		}
	}
}

func (r *repository) script(name string, runs func(line string) bool) {
	if f, ok := r.resolve(r.dir, name); ok && !isDir(&f.stat) {
		text, whole := r.read(f)
		if (!whole || slices.ContainsFunc(strings.Split(text, "\n"), runs)) && !r.known(f.path, "script", text) {
			r.setAside(f.path, nil)
		}
	}
}

func (r *repository) hooks(base, name string) {
	dir, ok := r.resolve(base, name)
	named := r.granted(dir.path) // Its hooks are only recorded, for the runs that overlap.
	if !ok || named && r.after {
		return
	}
	if !within(r.dir, dir.path) { // core.hooksPath=. must not freeze the repository.
		r.pin(dir.path)
	}
	// No hook has a dot in its name; a sample does.
	for _, name := range r.names(dir.path, func(name []byte, _ byte) bool { return !slices.Contains(name, '.') }) {
		f, ok := r.resolve(dir.path, name)
		if !ok || isDir(&f.stat) || r.granted(f.path) {
			continue
		}
		if !named && !within(f.path, dir.path) {
			r.pin(f.path)
		}
		if f.stat.Mode&0o111 == 0 || !r.exposed(f.path) {
			continue
		}
		hook := filepath.Join(dir.path, name)
		if text, _ := r.read(f); !r.known(hook, "hook", text) {
			if !r.exposed(hook) { // Of a link and the script behind it, the link goes if it can.
				hook = f.path
			}
			r.setAside(hook, nil)
		}
	}
}

// config inspects a config file and those that it includes. It returns false if that put an end to the repository.
func (r *repository) config(base, name string) bool {
	f, ok := r.resolve(base, name)
	if !ok || isDir(&f.stat) || r.granted(f.path) {
		return true
	}
	// An include is relative to the name by which Git opened the file, not to where a link leads.
	parent, _ := filepath.Split(name)
	from, _ := r.resolve(base, parent)
	if r.configs[from.path+"\x00"+f.path] {
		return true
	}
	r.configs[from.path+"\x00"+f.path] = true
	r.pin(f.path)

	var all []setting
	text, whole := r.read(f)
	if whole {
		all, whole = parseConfig(text)
	}
	kept := slices.DeleteFunc(slices.Clone(all), func(s setting) bool {
		return r.exposed(f.path) && !r.harmless(s) && !r.known(f.path, "setting", s.section, s.name, s.value)
	})
	if len(kept) < len(all) || !whole && r.exposed(f.path) && !r.known(f.path, "config", text) {
		// A Git folder can be built around any file named config, even one hidden from the workload. Such a file
		// keeps its name, and the folder stops being a repository.
		byGit := func(s setting) bool { return s.key() == "core.repositoryformatversion" }
		if head := r.dir + "/HEAD"; name == "config" && filepath.Base(base) != ".git" && r.exposed(head) && !slices.ContainsFunc(all, byGit) {
			r.setAside(head, nil)
			return false
		}
		r.setAside(f.path, formatConfig(kept))
	}
	for _, s := range kept {
		switch s.key() {
		case "core.worktree":
			if tree, ok := r.straight(r.dir, s.value); ok && !slices.Contains(r.bases, tree) {
				r.bases = append(r.bases, tree)
			}
		case "core.hookspath":
			r.hookPaths = append(r.hookPaths, expandHome(s.value))
		case "include.path", "includeif.*.path":
			if !r.config(from.path, expandHome(s.value)) {
				return false
			}
		}
	}
	return true
}

func (r *repository) harmless(s setting) bool {
	if s.key() != "core.worktree" {
		return s.allowed()
	}
	// Every submodule has one. It says where a checkout writes.
	tree, ok := r.straight(r.dir, s.value)
	return ok && !within(tree, r.dir) && !strings.Contains(strings.ToLower(tree)+"/", "/.git/")
}

func expandHome(path string) string {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		return os.Getenv("HOME") + "/" + rest
	}
	return path
}
