package server

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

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
func (c Config) shared() bool {
	return len(c.Callers) > 1 || !c.Callers.knows(os.Geteuid()) || len(c.Reviewers) > 0
}

// serves reports whether uid is a caller or a reviewer.
func (c Config) serves(uid int) bool { return c.Callers.knows(uid) || c.Reviewers[uid] != "" }

// checkUnmapped refuses to serve the one uid that Linux reports for all users who have none in this user namespace.
func (c Config) checkUnmapped() error {
	mapping, _ := os.ReadFile("/proc/self/uid_map")
	setting, _ := os.ReadFile("/proc/sys/kernel/overflowuid")
	uid, _ := strconv.Atoi(cmp.Or(strings.TrimSpace(string(setting)), "65534"))
	if allMapped := bytes.Contains(mapping, []byte(" 4294967295")); allMapped || !c.shared() || !c.serves(uid) {
		return nil
	}
	return envelope.Refuse(envelope.BadInput, fmt.Sprintf("uid %d also stands for every user outside this user namespace", uid), "use other uids for the server, its callers and its reviewers")
}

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
