//go:build !linux

package client

import "net"

// checkServer has nothing to check: a server runs only on Linux, so this socket is a forwarded one.
func checkServer(net.Conn, string) error { return nil }
