//go:build linux && cgo

package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/talos/talos/kernel"
	"github.com/talos/talos/worker"
	"golang.org/x/term"
)

// attend ties a call to this process's signals and terminal. A signal that would kill talos ends the
// worker instead, so that there is still evidence.
func attend(call *kernel.Call) (ctx context.Context, restore func()) {
	ctx, end := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGPIPE)
	for _, kind := range []os.Signal{syscall.SIGINT, syscall.SIGHUP} {
		if !signal.Ignored(kind) { // as under nohup
			signal.Notify(signals, kind)
		}
	}
	signal.Ignore(syscall.SIGTTIN) // in the background, reading the terminal is then the end of input

	restore = func() {}
	sizes := make(chan worker.Size, 1)
	resize := func() {
		size := worker.Size{Rows: 24, Columns: 80}
		if columns, rows, err := term.GetSize(syscall.Stdin); err == nil && rows > 0 {
			size = worker.Size{Rows: uint16(rows), Columns: uint16(columns)}
		}
		select {
		case <-sizes: // outdated
		default:
		}
		sizes <- size
	}
	if call.Request.TTY {
		call.Streams.Sizes = sizes
		signal.Notify(signals, syscall.SIGWINCH)
		resize()
		if before, err := term.MakeRaw(syscall.Stdin); err == nil {
			restore = func() { _ = term.Restore(syscall.Stdin, before) }
		}
	}
	go func() {
		for received := range signals {
			switch number, _ := received.(syscall.Signal); number {
			case syscall.SIGWINCH:
				resize()
			case syscall.SIGPIPE: // the write fails, and the workload gets its own
			default:
				end(worker.Ending{By: "signal", ExitCode: 128 + int(number)})
			}
		}
	}()
	return ctx, restore
}
