package gitguard

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func remembers(dir string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(dir, &fs) == nil && reliable(&fs)
}

func TestASavedWalkHidesNothing(t *testing.T) {
	s := newScene(t)
	s.sh("repo $T/out; arm $T/out/.git/config; mkdir -p {1..20}/{1..20}; repo 1/1; arm 1/1/.git/config")
	anew := func() *Guard { // as another process would
		for i := range kept {
			kept[i].Store(nil)
		}
		return s.survey()
	}
	s.disarm(anew(), false)
	files := must(filepath.Glob(s.dir + "/baselines.walk*"))
	if len(files) == 0 && !remembers(s.w) {
		t.Skip("NOT_RUN: this file system's change times are not relied on")
	}
	file := files[0]
	whole := string(must(os.ReadFile(file)))
	top, other := new(node), new(node)
	err := with(s.w, func(_ int, st *unix.Stat_t) error {
		saved{file, s.w, st.Dev}.read(top)
		saved{file, s.w, st.Dev + 1}.read(other)
		return nil
	})
	if err != nil || len(top.children) != 20 || len(other.children) != 0 {
		t.Fatalf("read %d folders, and %d for another device: %v", len(top.children), len(other.children), err)
	}
	for _, c := range []struct{ saved, between, run string }{
		{whole, "", "echo gitdir: $T/out/.git >2/2/.git"},
		{whole, "", "hook 1/1/.git/hooks/pre-commit"},
		{whole, "repo 3/3/new; arm 3/3/new/.git/config", "hook 3/3/new/.git/hooks/pre-commit"},
		{whole[:len(whole)/2], "", "cp -r $T/out 4/4/f"},
		{whole[:len(whole)/2] + "\xff\xff\xff\xff" + whole[len(whole)/2+4:], "", "cp -r $T/out 5/5/f"},
	} {
		s.sh(c.between)
		put(t, file, c.saved)
		s.disarm(anew(), false)
		put(t, file, c.saved)
		g := anew()
		s.sh(c.run)
		s.disarm(g, true)
	}
}

func TestSettlingADeadRunKeepsItsWalkOutOfTheCurrentFolder(t *testing.T) {
	s := newScene(t)
	s.sh("mkdir -p $T/other $T/current {1..20}/{1..20}")
	t.Chdir(s.dir + "/current")
	dead := s.survey()
	s.sh("repo 1/1; hook 1/1/.git/hooks/pre-commit")
	_ = dead.baselines.Close() // as a kill does
	for i := range kept {
		kept[i].Store(nil)
	}
	s.disarm(must(Survey(s.dir+"/baselines", []string{s.dir + "/other"}, "")), true)
	if left := must(os.ReadDir(".")); len(left) > 0 || s.runsCanary("use 1/1") {
		t.Fatalf("the hook runs, or the current folder has %v", left)
	}
}
