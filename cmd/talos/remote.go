//go:build linux && cgo

package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"syscall"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/client"
	"github.com/talos/talos/gateway/wire"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/worker"
	"github.com/urfave/cli/v2"
	"golang.org/x/term"
)

// executeRemotely is `talos exec --socket`. It needs no state folder.
func executeRemotely(c *cli.Context) error {
	var out outputs
	call, requestErr := newCall(c)
	if err := cmp.Or(out.create(c), requestErr, readCall(c, "", nil, &call)); err != nil {
		return out.refuse(err)
	}
	attended, restore := attend(&call)
	call.Ready()
	ctx, end := context.WithCancelCause(context.Background())
	defer end(nil)
	context.AfterFunc(attended, func() {
		ending, _ := errors.AsType[worker.Ending](context.Cause(attended))
		end(client.Signal(ending.ExitCode - 128))
	})
	cmd := client.New(c.String("socket")).Command(call.Envelope)
	cmd.Request, cmd.Approvals, cmd.Identity, cmd.Protect = call.Request, call.Approvals, call.Identity, out.names()
	cmd.Instructions = call.Instructions
	cmd.Stdout, cmd.Stderr, cmd.Sizes = call.Streams.Stdout, call.Streams.Stderr, wireSizes(call)
	if call.Request.Filled().Stdin == envelope.StdinStream {
		cmd.Stream = foreground{call.Streams.Stdin}
	}
	_ = cmd.Run(ctx) // the result says it all
	restore()
	noteUnreadInput(call.Request, cmd.Result)
	return out.report(cmd.Result)
}

// A foreground reader ends where a background job would be refused its terminal.
type foreground struct{ from io.Reader }

func (f foreground) Read(buffer []byte) (int, error) {
	n, err := f.from.Read(buffer)
	if errors.Is(err, syscall.EIO) && term.IsTerminal(syscall.Stdin) {
		err = io.EOF
	}
	return n, err
}

func wireSizes(call kernel.Call) <-chan wire.Size {
	if !call.Request.TTY {
		return nil
	}
	sizes := make(chan wire.Size, 1)
	sizes <- wire.Size(<-call.Streams.Sizes)
	go func() {
		for size := range call.Streams.Sizes {
			sizes <- wire.Size(size)
		}
	}()
	return sizes
}
