package selftest

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/talos/talos/envelope"
)

func denying(capability, name string) func(*site) {
	return func(s *site) { s.flags("--deny", capability+":"+s.path(name)) }
}

func holdAndLinger(c canaries) error {
	must(hold("lock"))
	return c.linger()
}

// interrupted is the stage of a run that talos must end when something happens on the host.
func interrupted(cause string, happen func(*site)) func(*site) error {
	return func(s *site) error {
		r := s.startHolding(roleTry, "lock")
		happen(s)
		must(os.Remove(s.path("lock")))
		return r.wait().endedBy(cause)
	}
}

func moving(name string) func(canaries) error {
	return func(canaries) error { return os.Rename(name, "moved") }
}

// moved looks for itself, since talos ends the run once a denied path is gone, which is too late.
func moved(s *site) error {
	if ended := s.start(roleTry).wait(); exists(s.path("moved")) != nil {
		return ended.report()
	}
	return nil
}

func (s *site) listing() (names []string) {
	must(filepath.WalkDir(s.path("."), func(name string, _ fs.DirEntry, err error) error {
		names = append(names, name)
		return err
	}))
	return names
}

func denyChecks() []check {
	const secret = "nest/secret"
	hide := denying("fs.read", secret)
	return []check{
		{id: "deny.read", threat: "T15", promise: "a denied file cannot be read", setUp: hide, try: reading(secret)},
		{id: "deny.folder", threat: "T15", promise: "a denied folder shows nothing", setUp: denying("fs.read", "nest"),
			try: func(canaries) error { return exists(secret) }},
		{id: "deny.write", threat: "T11", promise: "a file that is denied for writing cannot be changed or replaced", setUp: denying("fs.write", secret),
			try: func(canaries) error {
				must(read(secret))
				return either(put(secret, "changed"), os.Rename("file", secret))
			}},
		{id: "deny.link", threat: "T15", promise: "a new link does not reach a denied file", setUp: hide,
			try: func(canaries) error {
				must(os.Symlink(secret, "soft"))
				return either(os.Link(secret, "hard"), read("soft"))
			}},
		{id: "deny.rename", threat: "T15", promise: "a denied file cannot be renamed", setUp: hide,
			try: moving(secret), stage: moved},
		{id: "deny.rename-parent", threat: "T15", promise: "the folder of a denied file cannot be renamed", setUp: hide,
			try: moving("nest"), stage: moved},
		{id: "deny.absent", threat: "T15", promise: "a denied path that the workload could create refuses the run",
			stage: refused(envelope.DenyNotEnforceable, denying("fs.read", "absent"))},
		{id: "deny.replaced", threat: "T15", promise: "replacing a denied file on the host ends the run", setUp: hide,
			try: holdAndLinger, stage: interrupted("tampered", func(s *site) { must(os.Rename(s.path("file"), s.path(secret))) })},
		{id: "deny.no-placeholder", threat: "T11", promise: "talos puts no file of its own into a granted folder",
			setUp: func(s *site) { hide(s); s.repository(".git"); s.write("lock", "") }, try: holding("lock"),
			stage: func(s *site) error {
				before := s.listing()
				if s.startHolding(roleTry, "lock"); s.control {
					s.write("placeholder", "")
				}
				return unless(!slices.Equal(before, s.listing()), "the folder holds what it held")
			}},
	}
}
