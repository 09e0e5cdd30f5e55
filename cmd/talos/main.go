// Command talos runs one authorised operation, once, in a confined worker, and leaves signed evidence.
// This package turns flags into calls and results into text. It decides nothing.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/kernel/state"
	"github.com/urfave/cli/v2"
)

const (
	exitFailed = 1
	exitUsage  = 2
)

// exitStatus is an error that has been reported already.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// exitWith ends a command with the status.
func exitWith(status int) error {
	if status == 0 {
		return nil
	}
	return exitStatus(status)
}

func main() {
	log.SetOutput(io.Discard) // only net/http writes there, and it may quote a header that holds a secret
	os.Exit(talos(os.Args))
}

func talos(arguments []string) int {
	app := &cli.App{
		Name:                      "talos",
		Usage:                     "run one authorised operation, once, confined, with signed evidence",
		Version:                   version(),
		Flags:                     []cli.Flag{stateFlag()},
		Commands:                  append(hostCommands(), approveCommand(), verifyBundleCommand(), checkCommand()),
		DisableSliceFlagSeparator: true, // paths may hold commas
		OnUsageError:              usageError,
		ExitErrHandler:            func(*cli.Context, error) {},
		Action:                    unknownCommand,
	}
	complete(app.Commands)
	err := app.Run(arguments)
	progress.Stop()
	if status, reported := errors.AsType[exitStatus](err); reported || err == nil {
		return int(status)
	}
	complain(err)
	if envelope.ReasonOf(err) == envelope.BadInput {
		return exitUsage
	}
	return exitFailed
}

// worktreeCommit is set by scripts/build in a linked Git worktree, where Go records no commit.
var worktreeCommit string

// version names the build. `go install MODULE@VERSION` records only the version, which is a tag or ends in the commit.
func version() string {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return "unknown"
	}
	var revision, dirty string
	for _, setting := range info.Settings {
		switch {
		case setting.Key == "vcs.revision":
			revision = setting.Value
		case setting.Key == "vcs.modified" && setting.Value == "true":
			dirty = ", dirty"
		}
	}
	if commit := cmp.Or(worktreeCommit, revision+dirty); commit != "" {
		return info.Main.Version + " (commit " + commit + ")"
	}
	return info.Main.Version
}

// complete gives every command what they all share.
func complete(commands []*cli.Command) {
	for _, command := range commands {
		command.HideHelpCommand = true // or a workload could not be called "help"
		command.Flags = append(command.Flags, stateFlag())
		if command.OnUsageError == nil {
			command.OnUsageError = usageError
		}
		if len(command.Subcommands) > 0 {
			command.Action = unknownCommand
			complete(command.Subcommands)
			continue
		}
		action := command.Action
		command.Action = func(c *cli.Context) error {
			if err := checkArguments(c); err != nil {
				return c.Command.OnUsageError(c, err, true)
			}
			return action(c)
		}
	}
}

// checkArguments refuses what the flag parser would pass over in silence.
func checkArguments(c *cli.Context) error {
	// An unset shell variable must not drop a pin or a result file, or pick another state folder.
	for _, flag := range c.Command.Flags {
		name := flag.Names()[0]
		if _, isText := flag.(interface{ Get(*cli.Context) string }); isText && !slices.Contains([]string{"tenant", "agent", "session"}, name) {
			if slices.ContainsFunc(c.Lineage(), func(level *cli.Context) bool { return level.IsSet(name) && level.String(name) == "" }) {
				return fmt.Errorf("--%s is empty", name)
			}
		}
	}
	arguments := c.Args().Slice()
	if len(arguments) > 0 && c.Command.ArgsUsage == "" {
		return fmt.Errorf("unexpected argument %s", envelope.Quote(arguments[0]))
	}
	if before := len(os.Args) - len(arguments) - 1; before < 0 || os.Args[before] == "--" {
		return nil
	}
	if i := slices.IndexFunc(arguments, func(s string) bool { return len(s) > 1 && s[0] == '-' }); i >= 0 {
		flag, _, _ := strings.Cut(arguments[i], "=")
		return fmt.Errorf("%s follows an argument: put talos's flags first, then -- and the rest", envelope.Quote(flag))
	}
	return nil
}

func unknownCommand(c *cli.Context) error {
	if !c.Args().Present() {
		return errors.Join(cli.ShowSubcommandHelp(c), exitStatus(exitUsage))
	}
	return usage(c, "unknown command %s", envelope.Quote(c.Args().First()))
}

func usageError(c *cli.Context, err error, _ bool) error { return usage(c, "%s", err.Error()) }

// usage returns the refusal for a mistake on the command line.
func usage(c *cli.Context, format, value string) error {
	return envelope.Refuse(envelope.BadInput, fmt.Sprintf(format, value), "see `"+c.Command.HelpName+" --help`")
}

// need refuses unless each flag has a value.
func need(c *cli.Context, flags ...string) error {
	for _, flag := range flags {
		if c.String(flag) == "" {
			return usage(c, "--%s is required", flag)
		}
	}
	return nil
}

// complain prints an error as one line.
func complain(err error) {
	line := envelope.Escape(err.Error())
	if refusal, ok := errors.AsType[*envelope.Refusal](err); ok {
		line = string(refusal.Reason) + ": " + line
	}
	// A database's URL in the wrong place comes back as an unknown command, argument or file.
	for _, argument := range os.Args[1:] {
		if strings.HasPrefix(argument, "-") {
			_, argument, _ = strings.Cut(argument, "=")
		}
		if strings.Contains(argument, "://") && strings.Contains(argument, "@") || strings.Contains(argument, "password=") {
			line = strings.NewReplacer(envelope.Quote(argument), "[hidden]", envelope.Escape(argument), "[hidden]").Replace(line)
		}
	}
	progress.Stop()
	fmt.Fprintln(os.Stderr, "talos:", line)
}

func stateFlag() cli.Flag {
	return text("state", "the state `DIR` (default: $TALOS_STATE, else $XDG_STATE_HOME/talos)")
}

// stateDir returns the state folder. The flag may stand before or after the command.
func stateDir(c *cli.Context) (state.Dir, error) {
	var named string
	for _, level := range c.Lineage() {
		named = cmp.Or(named, level.String("state"))
	}
	named, err := expandHome(cmp.Or(named, os.Getenv("TALOS_STATE")))
	if err != nil {
		return "", err
	}
	return state.Locate(named)
}

// ownStateDir is stateDir for a command that may write there.
func ownStateDir(c *cli.Context) (state.Dir, error) {
	dir, err := stateDir(c)
	if err != nil {
		return "", err
	}
	return dir, refuseRootAsGuest(dir)
}

// inState makes an action of a function that needs the state folder.
func inState(action func(*cli.Context, state.Dir) error) cli.ActionFunc {
	return func(c *cli.Context) error {
		dir, err := ownStateDir(c)
		if err != nil {
			return err
		}
		return action(c, dir)
	}
}

func jsonFlag() cli.Flag { return &cli.BoolFlag{Name: "json", Usage: "print JSON"} }

// jsonLine returns value as one line of JSON.
func jsonLine[T any](value T) ([]byte, error) {
	line, err := json.Marshal(value, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
	return append(line, '\n'), err
}

// printJSON prints value as one line of JSON.
func printJSON[T any](value T) error { return printBytes(jsonLine(value)) }

func printBytes(data []byte, err error) error {
	if progress.Stop(); err == nil {
		_, err = os.Stdout.Write(data)
	}
	return err
}
