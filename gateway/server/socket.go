package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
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
	if info, err := os.Lstat(name); err == nil && info.Mode()&fs.ModeSocket != 0 {
		other, err := net.Dial("unix", name)
		if err == nil {
			_ = other.Close()
			return refuse("a server is there already")
		}
		if errors.Is(err, unix.ECONNREFUSED) {
			_ = os.Remove(name)
		}
	}
	listener, err := net.Listen("unix", name)
	if err != nil {
		return refuse(err.Error())
	}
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

type peerKey struct{}

func withPeer(ctx context.Context, conn net.Conn) context.Context {
	if socket, ok := conn.(*net.UnixConn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) {
				if credentials, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
					ctx = context.WithValue(ctx, peerKey{}, int(credentials.Uid))
				}
			})
		}
	}
	return ctx
}

// peer returns the caller's uid, or -1.
func peer(r *http.Request) int {
	if uid, ok := r.Context().Value(peerKey{}).(int); ok {
		return uid
	}
	return -1
}
