//go:build linux && cgo

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/gateway/client"
	"github.com/talos/talos/gateway/review"
	"github.com/talos/talos/gateway/wire"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/refs"
	"github.com/talos/talos/layer/diff"
	"github.com/talos/talos/layer/model"
	"github.com/urfave/cli/v2"
	"golang.org/x/term"
)

// A desk is a review.Desk on the state folder, or a client of a server's.
type desk interface {
	List(context.Context, wire.Review) ([]wire.Summary, error)
	Show(context.Context, wire.Review) (wire.Status, error)
	Diff(context.Context, wire.Review, io.Writer) error
	Text(context.Context, wire.Review) (wire.Signable, error)
	Submit(context.Context, wire.Review) (envelope.Signer, error)
	Merge(context.Context, wire.Review) (wire.Merge, error)
	Instructions(context.Context, wire.Review) (wire.Instructions, error)
}

type layerAction func(*cli.Context, desk, wire.Review) error

func layerCommand() *cli.Command {
	command := func(name, arguments, usage string, action layerAction, flags ...cli.Flag) *cli.Command {
		return &cli.Command{Name: name, ArgsUsage: arguments, Usage: usage, Action: atDesk(action), Flags: append(flags, text("socket", "ask the server at `PATH`, and need no state folder"))}
	}
	target := func() cli.Flag { return text("ref", "the target ref's `NAME` (default: the layer's own)") }
	key := func() cli.Flag {
		return text("key", "your private SSH key `FILE`, or the public one of a key in ssh-agent")
	}
	toggle := func(name, usage string) cli.Flag { return &cli.BoolFlag{Name: name, Usage: usage} }
	step := func(name, usage string, flags ...cli.Flag) *cli.Command {
		return command(name, "ID", usage, submitStep, append(flags, key(), target(), toggle("yes", "do not ask"), jsonFlag())...)
	}
	return &cli.Command{
		Name: "layer", Usage: "review the changes that wait for a ref, and merge them",
		Subcommands: []*cli.Command{
			command("list", "", "list the layers", listLayers, text("ref", "only those of the ref `NAME`"), jsonFlag()),
			command("show", "ID", "show a layer's manifest and ops, and what its merge still needs", showLayer, target(), jsonFlag()),
			command("diff", "ID", "show a layer's changes: in colour on a terminal, else as a patch for `git apply`", diffLayer, target(),
				toggle("html", "print a self-contained page"), toggle("color", "print what a terminal would get, for a pager"), toggle("text", "show binary files as lines too")),
			command("instructions", "ID", "print the prompt behind a layer", printInstructions, jsonFlag()),
			step("sign", "sign a layer as its author"),
			step("approve", "approve a layer for a ref"),
			step("waive", "let a layer merge without passing a check", list("check", "the check's `NAME` (default: those that last failed)")),
			command("merge", "ID", "merge a layer, if its ref's policy lets it", mergeLayer, text("into", "the ref's `NAME` (default: the layer's own)"), key(), jsonFlag()),
			revertCommand(),
		},
	}
}

func atDesk(action layerAction) cli.ActionFunc {
	return func(c *cli.Context) error {
		if c.NArg() != len(strings.Fields(c.Command.ArgsUsage)) {
			return usage(c, "give %s", c.Command.ArgsUsage)
		}
		q := wire.Review{Layer: c.Args().First(), Ref: cmp.Or(c.String("ref"), c.String("into")), Checks: c.StringSlice("check")}
		if c.IsSet("socket") {
			progress.Start(c.Command.HelpName)
			err := action(c, client.New(c.String("socket")), q)
			if refused, ok := errors.AsType[*client.Error](err); ok {
				cause, next, _ := strings.Cut(refused.Message, "; ")
				return envelope.Refuse(refused.Reason, cause, next)
			}
			return err
		}
		return withRefs(func(c *cli.Context, r refs.Refs) error {
			if c.Command.Name == "merge" { // only its checks need workers
				k, err := kernel.Open(r.Dir)
				if err != nil {
					return err
				}
				defer k.Close()
				if r, err = refs.Of(k); err != nil {
					return err
				}
			}
			r.Models = new(model.Judge)
			return action(c, review.Desk{Refs: r, Owner: true}, q)
		})(c)
	}
}

func listLayers(c *cli.Context, d desk, q wire.Review) error {
	layers, err := d.List(c.Context, q)
	if err != nil {
		return err
	}
	const format = "%-12s  %-10s %-20s  %-20s %7v  %-14s %s"
	lines := []string{fmt.Sprintf(format, "LAYER", "REF", "MADE", "AUTHOR", "CHANGES", "STATE", "INTENT")}
	for _, l := range layers {
		state := cmp.Or(strings.Join(l.Flags, ","), "unmerged")
		if l.Damage != "" {
			state = "damaged"
		} else if len(l.Merged) > 0 {
			state = "merged"
		}
		made := time.UnixMilli(l.Time).UTC().Format(time.RFC3339)
		lines = append(lines, envelope.Escape(fmt.Sprintf(format, refs.Short(l.ID), l.Ref, made, l.Author.Kind+" "+l.Author.Principal, l.Changes, state, envelope.Quote(l.Intent))))
	}
	return tell(c, layers, strings.Join(lines, "\n"))
}

func describeLayer(s wire.Status) string {
	var lines []string
	for _, fact := range review.Facts(s) {
		lines = append(lines, envelope.Escape(fmt.Sprintf("%-10s %s", fact.Label, fact.Value)))
	}
	lines = append(lines, "")
	for _, op := range s.Ops {
		lines = append(lines, envelope.Escape(strings.TrimSpace(fmt.Sprintf("%-7s %-12s %s  %s", op.Tier, op.Name, envelope.Quote(op.Path), op.Change))))
	}
	return strings.Join(lines, "\n")
}

func showLayer(c *cli.Context, d desk, q wire.Review) error {
	status, err := d.Show(c.Context, q)
	if err != nil {
		return err
	}
	return tell(c, status, describeLayer(status))
}

func diffLayer(c *cli.Context, d desk, q wire.Review) error {
	switch q.Binary = c.Bool("text"); {
	case c.Bool("html"):
		q.Format = string(diff.HTML)
	case c.Bool("color") || term.IsTerminal(syscall.Stdout):
		q.Format = string(diff.Color)
	}
	return d.Diff(c.Context, q, progress.Stdout())
}

// printEscaped prints another's text line by line, each after a prefix.
func printEscaped(to io.Writer, prefix, text string) {
	progress.Stop()
	for line := range strings.Lines(text) {
		fmt.Fprintln(to, prefix+envelope.Escape(strings.ReplaceAll(strings.TrimSuffix(line, "\n"), "\t", "    ")))
	}
}

func printInstructions(c *cli.Context, d desk, q wire.Review) error {
	instructions, err := d.Instructions(c.Context, q)
	switch {
	case err != nil:
		return err
	case c.Bool("json"):
		return printJSON(instructions)
	case term.IsTerminal(syscall.Stdout):
		printEscaped(os.Stdout, "", instructions.Text)
		return nil
	}
	return printBytes([]byte(instructions.Text), nil)
}

// signStep signs the step that the command is named for, once agree has had its say.
func signStep(c *cli.Context, d desk, q wire.Review, agree func(wire.Signable) error) (wire.Review, error) {
	q.Act = c.Command.Name
	signable, err := d.Text(c.Context, q)
	if err == nil {
		err = agree(signable)
	}
	if err != nil {
		return q, err
	}
	progress.Stop() // it may ask for a passphrase
	key, err := loadSigner(c.String("key"))
	if err != nil {
		return q, err
	}
	signature, err := envelope.SignText(key, refs.Act(q.Act).Namespace(), []byte(signable.Text)) // never in a namespace of a server's choosing
	if err != nil {
		return q, errKey(c.String("key"), err.Error(), "try again")
	}
	progress.Start(c.Command.HelpName)
	signable.Step.Signature = string(signature)
	return signable.Step, nil
}

func submitStep(c *cli.Context, d desk, q wire.Review) error {
	if err := need(c, "key"); err != nil {
		return err
	}
	q, err := signStep(c, d, q, func(signable wire.Signable) error {
		status, err := d.Show(c.Context, signable.Step)
		if err != nil {
			return err
		}
		progress.Stop()
		fmt.Fprintf(os.Stderr, "%s\n\nYour key will sign:\n", describeLayer(status))
		if printEscaped(os.Stderr, "    ", signable.Text); c.Bool("yes") {
			return nil
		}
		return confirm("Sign this?")
	})
	if err != nil {
		return err
	}
	by, err := d.Submit(c.Context, q)
	if err != nil {
		return err
	}
	did := strings.TrimSuffix(q.Act, "e") + "ed"
	if len(q.Checks) > 0 {
		did += " " + strings.Join(q.Checks, ", ") + " of"
	}
	return tell(c, by, envelope.Escape(fmt.Sprintf("%s %s layer %s for ref %s.", envelope.Quote(by.Name), did, refs.Short(envelope.Digest(q.Layer)), q.Ref)))
}

func mergeLayer(c *cli.Context, d desk, q wire.Review) (err error) {
	if c.IsSet("key") {
		if q, err = signStep(c, d, q, func(wire.Signable) error { return nil }); err != nil {
			return err
		}
	}
	ctx, stop := signal.NotifyContext(c.Context, syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	merge, err := d.Merge(ctx, q)
	switch {
	case err == nil:
		return tell(c, merge, envelope.Escape(fmt.Sprintf("Merged layer %s into ref %s, which now has %d layers.", refs.Short(merge.Layer), merge.Ref, merge.Height)))
	case c.Bool("json") && merge.Refused != nil:
		return cmp.Or(printJSON(merge), err)
	}
	printEscaped(os.Stderr, "| ", string(merge.Output))
	return err
}
