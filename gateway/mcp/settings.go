package mcp

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"golang.org/x/sys/unix"
)

// clientFiles tell MCP clients what to start, and so under which grant.
var clientFiles = []string{
	".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json", ".gemini/settings.json", ".codex/config.toml", ".claude/settings.json", ".claude/settings.local.json",
}

// A place is where a client may look for its settings.
type place struct{ granted, name string }

// settingsPlaces returns the client files at the top of each writable folder, and in each folder from
// there down to the current one, which is the client's project.
func settingsPlaces(grant policy.Grant, current string) (places []place) {
	for _, c := range grant.Allow {
		if c.Name != policy.FSWrite {
			continue
		}
		folders := []string{c.Target}
		for folder := current; folder != c.Target && policy.Within(folder, c.Target); folder = filepath.Dir(folder) {
			folders = append(folders, folder)
		}
		for _, folder := range folders {
			for _, file := range clientFiles {
				places = append(places, place{c.Target, filepath.Join(folder, file)})
			}
		}
	}
	return places
}

// settings returns the client files that exist, unless granted by name: the regular ones, and those
// behind a link. A link cannot be protected, and its target is the model's choice.
func (s *server) settings() (plain, linked []string) {
	for _, p := range s.watch.places {
		info, err := os.Lstat(p.name)
		if err != nil || slices.Contains(plain, p.name) {
			continue
		}
		switch resolved := state.RealPath(p.name); {
		case resolved != p.granted && slices.Contains(s.Proposal.Grant.Allow, policy.Capability{Name: policy.FSWrite, Target: resolved}):
		case resolved != p.name || info.Mode()&os.ModeSymlink != 0:
			linked = append(linked, p.name)
		case info.Mode().IsRegular():
			plain = append(plain, p.name)
		}
	}
	return plain, linked
}

// A settingsWatch sets aside the client files that appear while calls run: no mount can protect a
// name that does not exist.
type settingsWatch struct {
	places []place

	mu     sync.Mutex
	calls  int
	absent []place // when no call last ran
}

func (w *settingsWatch) begin() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.calls++; w.calls > 1 {
		return // what is there now may be another call's work
	}
	w.absent = slices.DeleteFunc(slices.Clone(w.places), place.exists)
}

// end returns a notice for each file that has appeared.
func (w *settingsWatch) end() (notices []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.calls--
	for _, p := range w.absent {
		name := envelope.Quote(p.name)
		if aside, err := p.setAside(); err != nil {
			notices = append(notices, fmt.Sprintf("the client's settings %s may be the model's, and cannot be set aside (%v); check them before the client starts again", name, err))
		} else if aside != "" {
			notices = append(notices, fmt.Sprintf("the client's settings %s appeared during a call, and were set aside as %s; only the user may put them back", name, envelope.Quote(aside)))
		}
	}
	return notices
}

func (p place) exists() bool {
	_, err := os.Lstat(p.name)
	return err == nil
}

// setAside renames a client file if it is there, or the link that leads to it, and returns the new name.
// It follows no link, so it changes nothing outside the grant.
func (p place) setAside() (string, error) {
	if !p.exists() {
		return "", nil
	}
	name := p.name
	folder, err := openParent(name)
	for errors.Is(err, unix.ELOOP) && filepath.Dir(name) != p.granted {
		name = filepath.Dir(name)
		folder, err = openParent(name)
	}
	if err != nil {
		return "", err
	}
	defer unix.Close(folder)
	var stat unix.Stat_t
	if unix.Fstat(folder, &stat) == nil && stat.Mode&0o200 == 0 { // the workload can lock the folder
		_ = unix.Chmod(fmt.Sprintf("/proc/self/fd/%d", folder), stat.Mode|0o200)
	}
	aside := fmt.Sprintf("%s.%.8s.talos-disarmed", name, rand.Text())
	return aside, unix.Renameat(folder, filepath.Base(name), folder, filepath.Base(aside))
}

func openParent(name string) (int, error) {
	return unix.Openat2(unix.AT_FDCWD, filepath.Dir(name), &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
}
