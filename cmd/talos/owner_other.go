//go:build !linux

package main

import "github.com/talos/talos/kernel/state"

// refuseRootAsGuest has nothing to guard where no command writes to a state folder.
func refuseRootAsGuest(state.Dir) error { return nil }
