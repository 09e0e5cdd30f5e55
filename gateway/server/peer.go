package server

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/talos/talos/gateway/wire"
	"golang.org/x/sys/unix"
)

const (
	nobody           = -1
	strangersAllowed = 32        // connections of all unknown users together, which only get their refusal
	spareAllowed     = 256       // connections of a caller, beyond a call and a cancellation for each place
	sendBuffer       = 512 << 10 // holds a whole chunk of output, so that the next is hashed while the caller reads
	hangUpInterval   = 200 * time.Millisecond
)

// peers counts connections by user, so that none can use up the server's descriptors or memory.
type peers struct {
	config  Config
	allowed int

	mu    sync.Mutex
	users map[net.Conn]int
	held  map[int]int
}

func newPeers(config Config) *peers {
	return &peers{config: config, allowed: 2*(config.Concurrency+config.Queue) + spareAllowed, users: map[net.Conn]int{}, held: map[int]int{}}
}

type connection struct {
	net.Conn
	uid int
}

type connectionKey struct{}

// arrive notes who has connected, and hangs up on one who has too many connections.
func (p *peers) arrive(ctx context.Context, conn net.Conn) context.Context {
	c := connection{conn, wire.PeerUID(conn)}
	if socket, ok := conn.(*net.UnixConn); ok {
		_ = socket.SetWriteBuffer(sendBuffer)
	}
	user, allowed := c.uid, p.allowed
	if !p.config.serves(user) {
		user, allowed = nobody, strangersAllowed
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.held[user] < allowed {
		p.users[conn], p.held[user] = user, p.held[user]+1
	} else {
		_ = conn.Close()
	}
	return context.WithValue(ctx, connectionKey{}, c)
}

func (p *peers) change(conn net.Conn, state http.ConnState) {
	if state != http.StateClosed {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if user, counted := p.users[conn]; counted {
		delete(p.users, conn)
		p.held[user]--
	}
}

// peer returns the caller's uid, or nobody.
func peer(r *http.Request) int {
	if c, ok := r.Context().Value(connectionKey{}).(connection); ok {
		return c.uid
	}
	return nobody
}

// watchHangUp ends a call whose caller has gone. net/http learns that only by reading, and a stream is
// not read while the workload leaves its input waiting.
func watchHangUp(ctx context.Context, r *http.Request, end func(error)) {
	c, _ := r.Context().Value(connectionKey{}).(connection)
	socket, ok := c.Conn.(*net.UnixConn)
	if !ok {
		return
	}
	raw, err := socket.SyscallConn()
	for err == nil {
		select {
		case <-ctx.Done():
			return
		case <-time.After(hangUpInterval):
			err = raw.Control(func(fd uintptr) {
				polled := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}
				if _, _ = unix.Poll(polled, 0); polled[0].Revents&(unix.POLLHUP|unix.POLLRDHUP) != 0 {
					end(nil)
				}
			})
		}
	}
}
