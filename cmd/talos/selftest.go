//go:build linux && cgo

package main

import (
	"cmp"
	"os/signal"
	"syscall"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/selftest"
	"github.com/talos/talos/kernel/state"
	"github.com/urfave/cli/v2"
)

func selftestCommand() *cli.Command {
	return &cli.Command{
		Name: "selftest", Usage: "try to get out of a worker on this host, and report each attempt",
		Flags: []cli.Flag{
			text("evidence", "write the report to `FILE` as a bundle, signed with the state's evidence key"),
			text("junit", "write the report to `FILE` as JUnit XML"),
			list("require", "exit 3 unless the optional check `ID` runs"),
			list("only", "run the check `ID`, and none that is not named"),
			&cli.BoolFlag{Name: "server", Usage: "make each attempt through talos serve"},
			jsonFlag(),
		},
		Action: func(c *cli.Context) error {
			status, err := runSelftest(c)
			if err != nil {
				complain(err) // any other status would be a statement about the host
				return exitStatus(exitUsage)
			}
			return exitWith(status)
		},
	}
}

func probeCommand() *cli.Command {
	return &cli.Command{
		Name: selftest.ProbeCommand, Hidden: true, ArgsUsage: "ARG...",
		Action: func(c *cli.Context) error { return selftest.Probe(c.Args().Slice()) },
	}
}

func runSelftest(c *cli.Context) (status int, err error) {
	var key *envelope.PrivateKey
	if c.IsSet("evidence") {
		if key, err = evidenceKey(c); err != nil {
			return 0, err
		}
	}
	ctx, stop := signal.NotifyContext(c.Context, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	progress.Start(c.Command.HelpName)
	report, err := selftest.Run(ctx, selftest.Options{Require: c.StringSlice("require"), Only: c.StringSlice("only"), Server: c.Bool("server")})
	if err != nil {
		return 0, err
	}
	if c.Bool("json") {
		err = printJSON(report)
	} else {
		err = printBytes(selftest.Text(report), nil)
	}
	if c.IsSet("junit") {
		err = cmp.Or(err, writeOutput(c, "junit", selftest.JUnit(report)))
	}
	if key != nil {
		bundle, signErr := evidence.SignSelftest(key, report)
		if signErr != nil {
			return 0, signErr
		}
		err = cmp.Or(err, writeOutput(c, "evidence", bundle))
	}
	return selftest.Status(report), err
}

func evidenceKey(c *cli.Context) (*envelope.PrivateKey, error) {
	dir, err := stateDir(c)
	if err == nil {
		_, err = dir.Init()
	}
	if err != nil {
		return nil, err
	}
	return dir.Key(state.EvidenceKey)
}
