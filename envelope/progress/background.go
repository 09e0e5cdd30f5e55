//go:build unix

package progress

import "golang.org/x/sys/unix"

// inBackground reports whether another job, such as the shell at its prompt, has the terminal.
func inBackground(fd int) bool {
	front, err := unix.IoctlGetInt(fd, unix.TIOCGPGRP)
	own, _ := unix.Getpgid(0)
	return err == nil && front != own
}
