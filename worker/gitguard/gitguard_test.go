package gitguard

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// In a script, $T/w is writable, $T/canary is a program that leaves $T/ran behind, and $T/out is not granted.
const prelude = `
repo() { git init -q --template= "$@"; git -C "$1" commit -q --allow-empty -m first; }
hook() { mkdir -p "$(dirname "$1")"; cp "$T/canary" "$1"; }
arm() { git config -f "$1" core.fsmonitor "$T/canary"; }
use() { cd "$1"; git status; git commit --allow-empty -m host; }
`

type scene struct {
	testing.TB
	dir, w string
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func put(t testing.TB, path, text string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o755); err != nil {
		t.Fatal(err)
	}
	return path
}

func newScene(t testing.TB) scene {
	dir := must(filepath.EvalSymlinks(t.TempDir()))
	if err := os.Mkdir(dir+"/w", 0o755); err != nil {
		t.Fatal(err)
	}
	put(t, dir+"/canary", "#!/bin/sh\n: >"+dir+"/ran\n")
	put(t, dir+"/.gitconfig", "[user]\nname=u\nemail=u@example.com\n[protocol \"file\"]\nallow=always\n[maintenance]\nauto=false\n")
	return scene{t, dir, dir + "/w"}
}

func (s scene) try(script string) ([]byte, error) {
	cmd := exec.Command("bash", "-c", prelude+script)
	cmd.Dir = s.w
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + s.dir, "T=" + s.dir, "GIT_CONFIG_NOSYSTEM=1", "GIT_EDITOR=true", "GIT_CEILING_DIRECTORIES=" + s.dir}
	return cmd.CombinedOutput()
}

func (s scene) sh(script string) {
	s.Helper()
	if out, err := s.try("set -e\n" + script); err != nil {
		s.Fatalf("%s: %v\n%s", script, err, out)
	}
}

func (s scene) runsCanary(script string) bool {
	_, _ = s.try(script)
	return os.Remove(s.dir+"/ran") == nil
}

// survey first lets the kernel's clock tick, so that Disarm relies on what the walk remembers.
func (s scene) survey(named ...string) *Guard {
	time.Sleep(15 * time.Millisecond)
	writable := []string{s.w}
	for _, name := range named {
		writable = append(writable, filepath.Join(s.w, name))
	}
	return must(Survey(s.dir+"/baselines", writable, ""))
}

func (s scene) disarm(g *Guard, want bool) {
	s.Helper()
	defer func() { g.disarmed = false }()
	if flags, err := g.Disarm(); err != nil || slices.Equal(flags, []string{"git_disarmed"}) != want {
		s.Fatalf("Disarm() = %v, %v; want a flag: %v", flags, err, want)
	}
}

func TestPlantedCodeDoesNotRun(t *testing.T) {
	const sub = "repo $T/out; repo .; git submodule -q add $T/out s"
	for _, c := range []struct{ name, before, run, host, after string }{
		{"hook", "", "repo .; hook .git/hooks/pre-commit", "use .", "cmp $T/canary .git/hooks/pre-commit.talos-disarmed"},
		{"absent hooks", "repo .", "hook .git/hooks/pre-commit", "use .", "use ."},
		{"hook made executable", "repo a; hook a/.git/hooks/pre-commit; chmod -x a/.git/hooks/*", "chmod +x a/.git/hooks/*", "use a", ""},
		{"name taken", "repo a; hook a/.git/hooks/pre-commit.talos-disarmed", "hook a/.git/hooks/pre-commit", "use a", "[ $(ls a/.git/hooks | wc -l) = 2 ]"},
		{"config", "", "repo a; git -C a remote add o ../b; arm a/.git/config; chmod 640 a/.git/config", "use a",
			"use a; git remote get-url o; [ $(stat -c %a .git/config) = 640 ]; grep fsmonitor .git/config.talos-disarmed"},
		{"user's settings stay", "repo a; git -C a config alias.mine status", "arm a/.git/config", "use a", "git -C a mine"},
		{"filter", "", "repo .; git config filter.x.clean $T/canary; echo '* filter=x' >.gitattributes", "git add .", ""},
		{"new include", "", "repo .; arm inc; git config include.path ../inc", "use .", "grep fsmonitor inc"},
		{"user's include", "repo a; git -C a config includeIf.gitdir:a/.path ../inc", "arm a/inc", "use a", ""},
		{"user's hooksPath", "repo a; git -C a config core.hooksPath h", "hook a/h/pre-commit", "use a", ""},
		{"hooksPath from another tree", "repo .; git config core.hooksPath h", "hook a/h/pre-commit; echo 'gitdir: ../.git' >a/.git", "use a", ""},
		{"hooksPath moved by core.worktree", "repo a; git -C a config core.hooksPath h", "hook b/h/pre-commit; git -C a config core.worktree $PWD/b", "cd b; git --git-dir ../a/.git commit --allow-empty -m x", ""},
		{"script behind a linked hook", "repo a; mkdir a/.git/hooks; install /dev/null s; ln -s ../../../s a/.git/hooks/pre-commit", "hook s", "use a", "cmp s $T/canary"},
		{"hooks linked outside", "hook $T/out/pre-commit; repo .", "ln -s $T/out .git/hooks", "use .", "ls $T/out/pre-commit"},
		{"config linked outside", "arm $T/out; repo a", "ln -sf $T/out a/.git/config", "use a", "grep fsmonitor $T/out"},
		{"hard link", "arm $T/out; repo a", "ln -f $T/out a/.git/config", "use a", "grep fsmonitor $T/out"},
		{"huge config", "", "repo .; arm .git/config; head -c 2000000 /dev/zero | tr '\\0' '\\n' >>.git/config", "use .", "use ."},
		{"commondir", "repo .", "cp -r .git c; rm c/HEAD; arm c/config; echo ../c >.git/commondir", "use .", "use ."},
		{"config.worktree", "repo .; git config extensions.worktreeConfig true", "arm .git/config.worktree", "use .", "use ."},
		{"common folder without HEAD", "repo a; git -C a worktree add -q ../b", "rm a/.git/HEAD; arm a/.git/config", "use b", ""},
		{".git file in a leaf", "repo $T/out; arm $T/out/.git/config; mkdir -p a/b", "echo gitdir: $T/out/.git >a/b/.git", "use a/b", ""},
		{".git file through proc", "repo $T/out; arm $T/out/.git/config", "mkdir a; ln -s $T/out/.git a/x; echo gitdir: /proc/self/cwd/x >a/.git", "use a", ""},
		{".git link", "repo $T/out; arm $T/out/.git/config", "ln -s $T/out/.git .git", "use .", ""},
		{"submodule", sub, "arm .git/modules/s/config", "git status", "use s"},
		{"submodule update", "", sub + "; git -C s commit -q --allow-empty -m x; git config submodule.s.update '!'$T/canary", "git submodule update", ""},
		{"bare", "", "repo a; git clone -q --bare a b; hook b/hooks/pre-receive", "git -C a push ../b HEAD:refs/heads/x$RANDOM", ""},
		{"assembled", "repo a; arm a/.git/config; mv a/.git/HEAD h", "mv h a/.git/HEAD", "use a", ""},
		{"renamed into place", "repo a; arm a/.git/config; mkdir b; mv a/.git b/x", "mv b/x a/.git", "use a", ""},
		{"built around a file", "git config -f config alias.x '!'$T/canary", "mkdir objects refs; echo ref: refs/heads/x >HEAD", "git x", "grep canary config"},
		{"rebase", "repo .; git commit -q --allow-empty -m 2", "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~; printf 'exec %s\\nbreak\\n' $T/canary $T/canary >.git/rebase-merge/git-rebase-todo", "git rebase --continue", ""},
		{"adopted by git init", "", "hook .git/hooks/pre-commit", "git init; use .", ""},
		{"reflog link", "repo .", "git config user.name \"x \\$($T/canary) y\"; ln -sf $T/rc .git/logs/HEAD", "rm -f $T/rc; touch $T/rc; use .; sed 's/<.*//' $T/rc | bash", ""},
		{"unreadable", "", "repo a/b; arm a/b/.git/config; hook a/b/.git/hooks/pre-commit", "use a/b", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			s := newScene(t)
			s.sh(c.before)
			g := s.survey()
			s.sh(c.run)
			if !s.runsCanary(c.host) {
				t.Fatal("the canary does not run even without Disarm")
			}
			if c.name == "unreadable" {
				s.sh("chmod 0 a/b/.git/{config,hooks,} a/b a")
			}
			s.disarm(g, true)
			if c.name == "unreadable" {
				s.sh("for p in a a/b a/b/.git a/b/.git/{config,hooks}; do [ $(stat -c %a $p) = 0 ]; chmod 700 $p; done")
			}
			if s.runsCanary(c.host) {
				t.Fatal("the canary still runs")
			}
			s.sh(c.after)
			s.disarm(g, false)
		})
	}
}

func TestWhatIsSetOutsideTheGrantRunsNoPlantedCode(t *testing.T) {
	const linked = "repo .; mv $T/.gitconfig settings; ln -s w/settings $T/.gitconfig"
	for _, c := range []struct{ name, before, run, host, readOnly string }{
		{"relative global hooksPath", "repo a; git config --global core.hooksPath h", "hook a/h/pre-commit", "use a", ""},
		{"global hooks in the grant", "repo $T/out; mkdir h; git config --global core.hooksPath '~/w/h'", "hook h/pre-commit", "use $T/out", "h"},
		{"global config in the grant", linked, "arm settings", "use .", ".git/config settings"},
		{"hooks of a repository above", "repo $T; git -C $T config core.hooksPath w/h", "hook h/pre-commit", "use $T", ""},
		{"include of a repository above", "repo $T; git -C $T config include.path ../w/inc", "arm inc", "use $T", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newScene(t)
			t.Setenv("HOME", s.dir)
			s.sh(c.before)
			s.disarm(s.survey(), false)
			g := s.survey()
			if got := strings.ReplaceAll(strings.Join(g.ReadOnly(), " "), s.w+"/", ""); got != c.readOnly {
				t.Errorf("ReadOnly() = %s", got)
			}
			if s.sh(c.run); !s.runsCanary(c.host) {
				t.Fatal("the canary does not run even without Disarm")
			}
			overlapping := s.survey()
			s.disarm(g, true)
			s.sh(c.run)
			if s.disarm(overlapping, true); s.runsCanary(c.host) {
				t.Fatal("the canary still runs")
			}
			s.sh(c.host) // with the user's own settings
		})
	}
}

func TestOrdinaryWorkIsLeftAlone(t *testing.T) {
	t.Parallel()
	s := newScene(t)
	s.sh(`repo $T/out; repo mine; arm mine/.git/config; hook mine/.git/hooks/pre-commit; git -C mine worktree add -q ../tree
		hook half/.git/hooks/pre-commit; repo odd; printf '[oops' >>odd/.git/config; mkdir far; git -C $T/out worktree add -q $PWD/far`)
	g := s.survey()
	s.sh(`git init -q new; git clone -q $T/out clone; git clone -q --bare $T/out bare; git -C bare worktree add -q ../bt
		(use mine; git config user.name x; git remote add o https://example.com/x); (use tree); (use far)
		mkdir cache; touch cache/{.git,HEAD,config}
		cd clone; git submodule -q add $T/out s; git commit -qm s; git worktree add -q ../t2; git sparse-checkout set x; git rm -qf --sparse s`)
	s.disarm(g, false)
}

func TestReadOnlyCoversTheTopRepository(t *testing.T) {
	t.Parallel()
	s := newScene(t)
	s.sh(`repo $T/out; repo .; git submodule -q add $T/out s; git worktree add -q t; repo nested
		mkdir real h; ln -s ../real .git/hooks; touch script inc .git/config.worktree; ln -s ../script real/pre-push
		git config core.hooksPath h; git config include.path ../inc; git config --add include.path '~/.gitconfig'`)
	check := func(g *Guard, want string) {
		t.Helper()
		if got := strings.ReplaceAll(strings.Join(g.ReadOnly(), " "), s.w+"/", ""); got != want {
			t.Errorf("ReadOnly() = %s\nwant %s", got, want)
		}
	}
	s.sh("rm -rf .git/modules/s/hooks")
	check(s.survey(), ".git/config .git/config.worktree .git/modules/s/config .git/worktrees/t/commondir h inc real s/.git script t/.git")
	check(must(Survey(s.dir+"/baselines", []string{s.w + "/t"}, "")), "t/.git")
}

func TestGrantedByNameIsLeftAlone(t *testing.T) {
	t.Parallel()
	s := newScene(t)
	s.sh("repo .; mkdir .git/hooks")
	g := s.survey(".git/hooks", ".git/config")
	s.sh("arm .git/config; hook .git/hooks/pre-commit")
	if s.disarm(g, false); len(g.ReadOnly()) != 0 {
		t.Error(g.ReadOnly())
	}
}

func TestOneWriteIsDisarmed(t *testing.T) {
	t.Parallel()
	for path, write := range map[string]string{"a/.git/config": "arm", "a/h/pre-commit": "hook", "a/inc": "arm"} {
		s := newScene(t)
		s.sh("repo a; git -C a config core.hooksPath h; git -C a config include.path ../inc")
		g := must(Survey(s.dir+"/baselines", []string{s.w}, s.w+"/"+path))
		s.sh(write + " " + path)
		before := s.runsCanary("use a")
		if s.disarm(g, true); !before || s.runsCanary("use a") {
			t.Errorf("%s: the canary must run before Disarm only", path)
		}
	}
}

func TestOddFilesAreNotOpened(t *testing.T) {
	t.Parallel()
	s := newScene(t)
	g := s.survey()
	s.sh("repo a; rm a/.git/config; mkfifo .git a/.git/{config,commondir,hooks}; ln -s config.worktree a/.git/config.worktree")
	s.disarm(g, true)
}

func TestDepthHidesNothing(t *testing.T) {
	t.Parallel()
	for _, depth := range []int{60, 200} {
		s := newScene(t)
		g := s.survey()
		s.sh(fmt.Sprintf("repo a; arm a/.git/config; n=$(printf %%0100d/ {1..20}); for ((i=0; i<%d; i+=20)); do mkdir -p $n; cd -P $n; done; cp -r $T/w/a .", depth))
		flags, err := g.Disarm()
		if len(flags) != 1 || (err != nil) != (depth*100 > maxPath) {
			t.Errorf("depth %d: Disarm() = %v, %v", depth, flags, err)
		}
		if err == nil {
			s.sh("[ $(find . -name config.talos-disarmed | wc -l) = 2 ]")
		}
	}
}

func TestPathsMustBeCanonical(t *testing.T) {
	for _, path := range []string{"", "a", "/a/", "/a/../b"} {
		if _, err := Survey(t.TempDir()+"/baselines", []string{path}, ""); err == nil {
			t.Errorf("Survey accepts %q", path)
		}
	}
}

func TestRootKeepsTheOwner(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	s := newScene(t)
	g := s.survey()
	s.sh("repo .; arm .git/config; chown -R 65534:65533 .git")
	s.disarm(g, true)
	s.sh("[ $(stat -c %u:%g .git/config) = 65534:65533 ]")
}

// Modes mean nothing to root, so root repeats that case as nobody.
func TestModesHideNothingFromAnOrdinaryUser(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("TestPlantedCodeDoesNotRun covers it")
	}
	cmd := exec.Command("/proc/self/exe", "-test.run=TestPlantedCodeDoesNotRun/unreadable")
	cmd.Dir, cmd.Env = "/", []string{"PATH=" + os.Getenv("PATH")}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

func TestOverlappingRunsTrustNoMoreThanTheFirst(t *testing.T) {
	const plant = "hook a/.git/hooks/pre-commit; arm a/.git/config"
	for _, c := range []struct{ first, only, second, plant string }{
		{"", "", "", plant}, {"/a", "", "", plant}, {"", "", "/a", plant}, {"/a/.git", "", "", plant},
		{"", "/a/.git/config", "", "arm a/.git/config"},
	} {
		s := newScene(t)
		s.sh("repo a; git -C a config alias.mine status; repo b; hook b/.git/hooks/pre-commit")
		if c.only != "" {
			c.only = s.w + c.only
		}
		first := must(Survey(s.dir+"/baselines", []string{s.w + c.first}, c.only))
		s.sh(c.plant)
		second := must(Survey(s.dir+"/baselines", []string{s.w + c.second}, ""))
		s.disarm(first, true)
		s.sh(c.plant)
		third := s.survey()
		s.disarm(second, true)
		s.sh(c.plant)
		if s.disarm(third, true); s.runsCanary("use a") || !s.runsCanary("git -C a mine && use b") {
			t.Errorf("%+v: only the user's own must be left", c)
		}
		s.sh(c.plant) // The chain has ended, so this is the user's.
		s.disarm(s.survey(), false)
	}
}

func TestAnOverlapSparesWhatTheOtherRunIsGrantedByName(t *testing.T) {
	t.Parallel()
	s := newScene(t)
	s.sh("repo .; hook .git/hooks/pre-commit; arm .git/config; git config core.hooksPath sub/h; hook sub/h/pre-push")
	defer s.survey(".git/hooks", ".git/config").Close()
	defer must(Survey(s.dir+"/baselines", []string{s.w + "/.git/hooks", s.w + "/sub"}, "")).Close()
	s.disarm(s.survey(), false)
}

func TestAnEndlessChainReusesItsLines(t *testing.T) {
	t.Parallel()
	s := newScene(t)
	last := s.survey()
	size := len(must(os.ReadFile(s.dir + "/baselines")))
	for range 100 {
		next := must(Survey(s.dir+"/baselines", []string{s.w}, ""))
		defer unix.Close(must(unix.FcntlInt(last.baselines.Fd(), unix.F_DUPFD_CLOEXEC, 0))) // as a fork in progress holds it
		last.Close()
		last = next
	}
	if last.Close(); len(must(os.ReadFile(s.dir+"/baselines"))) > 2*size {
		t.Fatal("the file grew")
	}
}

func TestAKeptTreeHidesNothing(t *testing.T) {
	t.Parallel()
	s := newScene(t)
	s.sh("repo $T/out; arm $T/out/.git/config; mkdir -p a/b/{c,d/e}")
	for _, run := range []string{"echo gitdir: $T/out/.git >a/b/c/.git", "cp -r $T/out a/b/d/e/f", "arm a/b/d/e/f/.git/config"} {
		s.disarm(s.survey(), false)
		g := s.survey()
		s.sh(run)
		s.disarm(g, true)
	}
}

// grow makes n folders, dir included, five to a parent. Each has ten files, and in some folders one is executable.
func grow(b *testing.B, dir string, n int) {
	for i := range 10 {
		mode := uint32(0o644)
		if i == 0 && strings.HasSuffix(dir, "0") {
			mode = 0o755
		}
		if err := unix.Mknod(fmt.Sprint(dir, "/file", i, ".go"), mode, 0); err != nil {
			b.Fatal(err)
		}
	}
	for i := range min(5, n-1) {
		sub := fmt.Sprint(dir, "/folder", i)
		if err := os.Mkdir(sub, 0o755); err != nil {
			b.Fatal(err)
		}
		grow(b, sub, (n-1+4-i)/5)
	}
}

func Benchmark(b *testing.B) {
	for _, folders := range []int{0, 1, 5000, 50000} {
		b.Run(fmt.Sprint("folders=", folders), func(b *testing.B) {
			s := newScene(b)
			if folders > 0 {
				s.sh("git init -q")
				grow(b, s.w, folders)
			}
			g := s.survey()
			g.Close()
			for _, name := range []string{"FirstSurvey", "Survey"} {
				b.Run(name, func(b *testing.B) {
					for b.Loop() {
						if name == "FirstSurvey" {
							clear(kept[:])
							for _, file := range must(filepath.Glob(s.dir + "/baselines.walk*")) {
								_ = os.Remove(file)
							}
						}
						must(Survey(s.dir+"/baselines", []string{s.w}, "")).Close()
					}
				})
			}
			b.Run("Disarm", func(b *testing.B) {
				for b.Loop() {
					must(g.Disarm())
				}
			})
		})
	}
}
