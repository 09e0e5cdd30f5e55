package worker

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

// coverSockets stands in, as far as mounts can, for a Landlock that does not govern Unix sockets. It
// covers those that the kernel now lists for this network namespace, under the names that they were
// bound by: an SSH agent's or a tmux server's in a granted /tmp, say.
func (w *Worker) coverSockets(p *stub.Program, s *scope) error {
	if w.landlock.blocksSockets() || len(s.mounts) == 0 {
		return nil
	}
	table, err := os.ReadFile("/proc/self/net/unix")
	if err != nil {
		return fmt.Errorf("cannot list the host's sockets: %w", err)
	}
	bound := map[string]bool{} // each accepted connection repeats its server's name
	for line := range strings.Lines(string(table)) {
		if _, name, ok := strings.Cut(strings.TrimSuffix(line, "\n"), " /"); ok {
			bound["/"+name] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(bound)) {
		var stat unix.Stat_t
		if name, err = filepath.EvalSymlinks(name); err != nil || s.around(name) == nil || unix.Lstat(name, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFSOCK {
			continue
		}
		// It may be gone by now. And what init cannot reach, main cannot.
		cover := cloneIn(p, emptyFile, mayRead)
		target := p.Try(unix.SYS_OPENAT2, unix.AT_FDCWD, p.Text(inside(name)), stub.Put(p, noLinks), unix.SizeofOpenHow)
		p.CallUnless(unix.EBADF, fmt.Sprintf("cover the socket %q", name), unix.SYS_MOVE_MOUNT,
			cover, p.Text(""), target, p.Text(""), unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
		p.Try(unix.SYS_CLOSE, target)
		p.Try(unix.SYS_CLOSE, cover)
	}
	return nil
}
