package wire

import (
	"net"

	"golang.org/x/sys/unix"
)

// PeerUID returns the user at the other end of a Unix socket, or -1.
func PeerUID(conn net.Conn) int {
	uid := -1
	if socket, ok := conn.(*net.UnixConn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) {
				if credentials, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
					uid = int(credentials.Uid)
				}
			})
		}
	}
	return uid
}
