//go:build linux && cgo

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/talos/talos/kernel"
	"github.com/talos/talos/worker"
	"golang.org/x/term"
)

// reportGrace is how long a signalled talos may take over its last lines, which nobody may be reading.
const reportGrace = 2 * time.Second

// attend ties a call to this process's signals and terminal. A signal that would kill talos ends the
// worker instead, so that there is still evidence.
func attend(call *kernel.Call) (ctx context.Context, restore func()) {
	ctx, end := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 8)
	// Catching signals takes the runtime a millisecond, and matters only once the envelope is consumed.
	var catching sync.WaitGroup
	call.Ready = catching.Wait
	catching.Go(func() {
		signal.Notify(signals, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGPIPE)
		for _, kind := range []os.Signal{syscall.SIGINT, syscall.SIGHUP} {
			if !signal.Ignored(kind) { // as under nohup
				signal.Notify(signals, kind)
			}
		}
	})
	signal.Ignore(syscall.SIGTTIN) // in the background, reading the terminal is then the end of input

	call.Streams.Stdout = reporter{call.Streams.Stdout}

	var cooked *term.State
	sizes := make(chan worker.Size, 1)
	resize := func() {
		size := worker.Size{Rows: 24, Columns: 80}
		if columns, rows, err := term.GetSize(syscall.Stdin); err == nil && rows > 0 {
			size = worker.Size{Rows: uint16(rows), Columns: uint16(columns)}
		}
		size.SendTo(sizes)
	}
	if call.Request.TTY {
		call.Streams.Sizes = sizes
		signal.Notify(signals, syscall.SIGWINCH)
		resize()
		cooked, _ = term.MakeRaw(syscall.Stdin) // nil if it is no terminal
	}
	// A stopped talos would hold a running workload to neither its timeout nor a revocation.
	signal.Ignore(syscall.SIGTSTP, syscall.SIGTTOU)
	attested := make(chan struct{})
	go func() {
		for received := range signals {
			switch number, _ := received.(syscall.Signal); number {
			case syscall.SIGWINCH:
				resize()
			case syscall.SIGPIPE: // the write fails, and the workload gets its own
			default:
				end(worker.Ending{By: "signal", ExitCode: 128 + int(number)})
				<-attested
				time.Sleep(reportGrace)
				os.Exit(128 + int(number))
			}
		}
	}()
	return ctx, func() {
		if cooked != nil {
			_ = term.Restore(syscall.Stdin, cooked)
		}
		close(attested)
	}
}

// A reporter says why output could not be written, which ends the run.
type reporter struct{ to io.Writer }

func (r reporter) Write(output []byte) (int, error) {
	n, err := r.to.Write(output)
	if err != nil && !errors.Is(err, syscall.EPIPE) {
		complain(fmt.Errorf("the run's output is lost: %w", err))
	}
	return n, err
}
