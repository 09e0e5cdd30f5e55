package main

import (
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/layer/ids"
	"github.com/talos/talos/layer/ifcx"
	"github.com/urfave/cli/v2"
)

func checkCommand() *cli.Command {
	return &cli.Command{
		Name: "check", Usage: "check a file against a specification",
		Subcommands: []*cli.Command{{
			Name: "ids", Usage: "check an IFCX model against an IDS 1.0 file: exit 0 PASS, 1 FAIL, 3 NOT_RUN", ArgsUsage: "SPEC MODEL",
			Flags: []cli.Flag{jsonFlag()},
			Action: func(c *cli.Context) error {
				status, err := checkModel(c)
				if err != nil {
					complain(err) // any other status would be a statement about the model
					return exitStatus(exitUsage)
				}
				return exitWith(status.ExitCode())
			},
		}},
	}
}

func checkModel(c *cli.Context) (ids.Status, error) {
	if c.NArg() != 2 {
		return "", usage(c, "give %s", c.Command.ArgsUsage)
	}
	file, err := readInput("IDS", c.Args().Get(0), ids.MaxSize)
	if err != nil {
		return "", err
	}
	document, err := ids.Parse(file)
	if err != nil {
		return "", err
	}
	if file, err = readInput("model", c.Args().Get(1), ifcx.MaxSize); err != nil {
		return "", err
	}
	progress.Start(c.Command.HelpName)
	if c.Bool("json") {
		report, err := document.Check(file, ids.MaxFindings)
		if err != nil {
			return "", err
		}
		return report.Status, printJSON(report)
	}
	report, err := document.Check(file, ids.TextFindings)
	return report.Status, printBytes([]byte(report.String()), err)
}
