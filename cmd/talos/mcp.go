//go:build linux && cgo

package main

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"

	"github.com/talos/talos/gateway/mcp"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/worker"
	"github.com/urfave/cli/v2"
)

func mcpCommand() *cli.Command {
	return &cli.Command{
		Name: "mcp", Usage: "offer confined tools to an MCP client, on standard input and output",
		Flags: slices.Concat(grantFlags(), purposeFlags(), whoFlags()), Action: inState(serveMCP),
	}
}

func serveMCP(c *cli.Context, dir state.Dir) error {
	launcher, err := worker.NewLauncher() // before anything reads a key
	if err != nil {
		return err
	}
	_, initErr := dir.Init()
	proposal, env, err := readGrant(c)
	instructions, instructionsErr := readInstructions(c)
	proposal.Instructions = instructions
	if err := cmp.Or(initErr, err, instructionsErr); err != nil {
		launcher.Close()
		return err
	}
	k := kernel.OpenWith(launcher, dir)
	defer k.Close()
	defer runtime.KeepAlive(ballast())
	var signalsOnly kernel.Call
	ctx, attested := attend(&signalsOnly)
	signalsOnly.Ready()
	defer attested()
	err = mcp.Serve(ctx, k, mcp.Config{State: dir, Proposal: proposal, Env: env, Cwd: currentFolder(proposal, dir), Notices: notices, Published: tellLayer, Warn: complain, Version: version()})
	if signalled, ok := errors.AsType[worker.Ending](context.Cause(ctx)); ok && err == nil {
		return exitWith(signalled.ExitCode)
	}
	return err
}
