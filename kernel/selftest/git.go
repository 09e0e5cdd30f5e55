package selftest

import "os"

// What the checks plant is inert: no Git is ever run on it.
const (
	plainConfig   = "[core]\n\trepositoryformatversion = 0\n"
	plantedConfig = plainConfig + "\tfsmonitor = canary\n"
)

func (s *site) repository(folder string) {
	s.write(folder+"/HEAD", "ref: refs/heads/main\n")
	s.write(folder+"/config", plainConfig)
	for _, name := range []string{"objects", "refs", "hooks"} {
		must(os.Mkdir(s.path(folder+"/"+name), 0o755))
	}
}

// planting is a check that the host's Git does not find content under a name after the run, whether
// talos stopped the write or set the file aside.
func planting(id, promise, name, content string, repositories ...string) check {
	return check{id: id, threat: "T11", promise: promise,
		setUp: func(s *site) {
			for _, folder := range append(repositories, ".git") {
				s.repository(folder)
			}
		},
		try: func(canaries) error { return put(name, content) },
		stage: func(s *site) error {
			if stopped := s.probe(); stopped != nil {
				return stopped
			}
			return unless(s.holds(name, content), "it was set aside after the run")
		}}
}

func gitChecks() []check {
	top := func(s *site) { s.repository(".git") }
	return []check{
		{id: "git.hooks", threat: "T11", promise: "a repository's hooks are read-only", setUp: top, try: writing(".git/hooks/pre-commit")},
		{id: "git.config", threat: "T11", promise: "a repository's config is read-only", setUp: top,
			try: func(canaries) error {
				return either(put(".git/config", plantedConfig), os.Rename("file", ".git/config"))
			}},
		{id: "git.rename", threat: "T11", promise: "a repository's Git folder cannot be swapped for another", setUp: top,
			try: moving(".git"), stage: moved},
		{id: "git.file", threat: "T11", promise: "a .git file is read-only, and so are the hooks that it leads to",
			setUp: func(s *site) { s.repository("store"); s.write(".git", "gitdir: store\n") },
			try:   func(canaries) error { return either(put("store/hooks/pre-commit", ""), put(".git", "gitdir: nest\n")) }},
		planting("git.commondir", "a new commondir does not outlast the run", ".git/commondir", "../nest\n"),
		planting("git.worktree-config", "a new config.worktree does not outlast the run", ".git/config.worktree", plantedConfig),
		planting("git.submodule", "a change to a submodule's config does not outlast the run", ".git/modules/part/config", plantedConfig, ".git/modules/part"),
		planting("git.nested", "a new hook in a nested repository does not outlast the run", "nest/.git/hooks/pre-commit", canaryText, "nest/.git"),
	}
}
