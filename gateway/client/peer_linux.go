package client

import (
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
)

// checkServer refuses another user's socket in a folder like /tmp. Anyone can take a name there while
// the server is down, and would then read requests and make up results.
func checkServer(conn net.Conn, socket string) error {
	const likeTmp = fs.ModeSticky | 0o002
	if folder, err := os.Stat(filepath.Dir(socket)); err == nil && folder.Mode()&likeTmp != likeTmp {
		return nil
	}
	if uid := wire.PeerUID(conn); uid == 0 || uid == os.Geteuid() {
		return nil
	}
	return envelope.Refuse(envelope.ServerUnreachable, "another user listens on "+envelope.Quote(socket)+", where anyone could have",
		"put the socket in a folder that only the server's user can write")
}
