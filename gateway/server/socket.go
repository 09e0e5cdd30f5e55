package server

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"

	"github.com/talos/talos/envelope"
	"golang.org/x/sys/unix"
)

// Callers lists, by uid, the tenants that a peer may speak for. "*" is any.
type Callers map[int][]string

func (c Callers) knows(uid int) bool { return len(c[uid]) > 0 }

func (c Callers) check(uid int, tenant string) error {
	if slices.Contains(c[uid], "*") || slices.Contains(c[uid], tenant) {
		return nil
	}
	return envelope.Refuse(envelope.CallerNotAllowed, fmt.Sprintf("uid %d may not speak for that tenant", uid), "start the server with --caller USER=TENANT")
}

// shared reports whether anyone but the server's own user may connect.
func (c Callers) shared() bool { return len(c) > 1 || !c.knows(os.Geteuid()) }

const maxSocketPath = 107

// listen takes the place of a socket that a dead server left, and of nothing else.
func listen(name string, shared bool) (net.Listener, error) {
	refuse := func(cause string) (net.Listener, error) {
		return nil, envelope.Refuse(envelope.BadInput, "cannot listen on "+envelope.Quote(name)+": "+cause, "name another --socket")
	}
	if len(name) > maxSocketPath {
		return refuse(fmt.Sprintf("Linux takes at most %d bytes", maxSocketPath))
	}
	if removeStale(name) {
		return refuse("a server is there already")
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: name})
	if err != nil {
		return refuse(err.Error())
	}
	// The name must outlast a drain: a run whose grant covers it ends as tampered when it goes.
	listener.SetUnlinkOnClose(false)
	// The mode only keeps strangers from holding connections. The peer's uid decides.
	mode := fs.FileMode(0o600)
	if shared {
		mode = 0o666
	}
	if err := os.Chmod(name, mode); err != nil {
		_ = listener.Close()
		return refuse(err.Error())
	}
	return listener, nil
}

// removeStale removes a socket that nobody listens on, and reports whether somebody does.
func removeStale(name string) (live bool) {
	if info, err := os.Lstat(name); err != nil || info.Mode()&fs.ModeSocket == 0 {
		return false
	}
	other, err := net.Dial("unix", name)
	if err == nil {
		_ = other.Close()
	} else if errors.Is(err, unix.ECONNREFUSED) {
		_ = os.Remove(name)
	}
	return err == nil
}
