package main

import (
	"fmt"
	"os"
	"syscall"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
)

// refuseRootAsGuest keeps root out of another user's state, whose owner could not read the files that root leaves.
func refuseRootAsGuest(dir state.Dir) error {
	var stat syscall.Stat_t
	if os.Geteuid() == 0 && syscall.Stat(string(dir), &stat) == nil && stat.Uid != 0 {
		return envelope.Refuse(envelope.BadState,
			fmt.Sprintf("%s belongs to uid %d, who could not read what root writes there", envelope.Quote(string(dir)), stat.Uid),
			fmt.Sprintf("run talos as that user, as with `sudo -u '#%d'`", stat.Uid))
	}
	return nil
}
