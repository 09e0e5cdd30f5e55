package selftest

import "os"

// serve starts the site's server, if the suite asks for one. Each site has its own, so that it is the
// server that inherits what a check leaves a supervisor, and that a check may kill.
func (s *site) serve() {
	if !s.served || s.server != nil {
		return
	}
	socket := s.Dir + "/socket"
	s.socket = []string{"--socket", socket}
	s.server = s.launch([]string{s.supervisor, "serve", "--pool", "1", "--socket", socket}, "", "")
	listening := func() bool {
		info, err := os.Lstat(socket)
		return err == nil && info.Mode().Perm() == 0o600 // which it sets last
	}
	if s.soon(func() bool { return s.server.over() || listening() }); !listening() {
		_ = s.server.process.Kill()
		must(unless(false, "the server did not start: "+s.server.wait().stderr))
	}
}
