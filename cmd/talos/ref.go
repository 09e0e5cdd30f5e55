//go:build linux && cgo

package main

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/kernel/refs"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/ledger"
	"github.com/urfave/cli/v2"
	"golang.org/x/crypto/ssh"
)

func refCommand() *cli.Command {
	command := func(name, arguments, usage string, action func(*cli.Context, refs.Refs) error, flags ...cli.Flag) *cli.Command {
		return &cli.Command{Name: name, ArgsUsage: arguments, Usage: usage, Action: withRefs(counted(action)), Flags: append(flags, jsonFlag())}
	}
	return &cli.Command{
		Name: "ref", Usage: "keep a tree that only its policy changes",
		Subcommands: []*cli.Command{
			command("create", "NAME", "make a ref of what a folder holds", createRef, text("from", "the `DIR` to take in"), authorFlag(), intentFlag(), dotenvFlag()),
			command("import", "NAME DIR", "make a layer of your edits in a working copy", importRef, authorFlag(), intentFlag(), dotenvFlag(),
				&cli.BoolFlag{Name: "replace", Usage: "let the folder's files win where the ref has changed them too"}),
			command("export", "NAME DIR", "bring a working copy up to date, and keep your edits in it", exportRef),
			command("list", "", "list the refs", listRefs),
			command("log", "NAME", "check a ref's layers, and list them", logRef),
			command("restore", "NAME FILE", "bring back the content of a stack that `talos ledger recover` reported lost", restoreRef, authorFlag()),
		},
	}
}

func revertCommand() *cli.Command {
	return &cli.Command{
		Name: "revert", ArgsUsage: "ID", Usage: "make the layer that undoes a merged one",
		Flags: []cli.Flag{text("ref", "the ref's `NAME` (default: the layer's own)"), authorFlag(), intentFlag(), jsonFlag()},
		Action: withRefs(counted(func(c *cli.Context, r refs.Refs) error {
			key, err := authorKey(c, r)
			if err != nil {
				return err
			}
			l, err := r.Revert(c.Args().First(), c.String("ref"), c.String("intent"), key)
			return tellAuthored(c, l, false, err)
		})),
	}
}

func authorFlag() cli.Flag {
	return text("key", "sign as the trusted owner of this SSH key `FILE` (default: the state's issuer key)")
}

func dotenvFlag() cli.Flag {
	return &cli.BoolFlag{Name: "dotenv", Usage: "take in .env files too, which every run on the ref can then read"}
}

func intentFlag() cli.Flag { return text("intent", "one line of `TEXT` that says why") }

// withRefs makes an action of a function that needs the refs, and runs no check.
func withRefs(action func(*cli.Context, refs.Refs) error) cli.ActionFunc {
	return inState(func(c *cli.Context, dir state.Dir) error {
		if _, err := dir.Trust(); err != nil {
			return err // it says to run init
		}
		log, err := ledger.Open(string(dir))
		if err != nil {
			return err
		}
		progress.Start(c.Command.HelpName)
		return action(c, refs.Refs{Dir: dir, Log: log, Dotenv: c.Bool("dotenv")})
	})
}

// counted refuses other arguments than the command's usage names.
func counted(action func(*cli.Context, refs.Refs) error) func(*cli.Context, refs.Refs) error {
	return func(c *cli.Context, r refs.Refs) error {
		if c.NArg() != len(strings.Fields(c.Command.ArgsUsage)) || slices.Contains(c.Args().Slice(), "") {
			return usage(c, "give %s", c.Command.ArgsUsage)
		}
		return action(c, r)
	}
}

func authorKey(c *cli.Context, r refs.Refs) (ssh.Signer, error) {
	progress.Stop() // it may ask for a passphrase
	defer progress.Start(c.Command.HelpName)
	return loadSigner(cmp.Or(c.String("key"), r.Dir.Path(state.IssuerKey)))
}

// openCopy opens a folder under its real path.
func openCopy(name string) (*os.File, error) {
	name, err := canonical(name)
	if err != nil {
		return nil, err
	}
	folder, err := os.Open(name + "/.")
	if err == nil {
		err = checkOpened(folder, name)
	}
	if err != nil {
		return nil, envelope.Refuse(envelope.BadInput, "cannot read the folder: "+err.Error(), "check the path")
	}
	return folder, nil
}

func createRef(c *cli.Context, r refs.Refs) error {
	if err := need(c, "from"); err != nil {
		return err
	}
	folder, folderErr := openCopy(c.String("from"))
	key, err := authorKey(c, r)
	if err := cmp.Or(folderErr, err); err != nil {
		return err
	}
	l, err := r.Create(c.Context, c.Args().First(), folder, c.String("intent"), key)
	return tellAuthored(c, l, true, err)
}

func importRef(c *cli.Context, r refs.Refs) error {
	folder, folderErr := openCopy(c.Args().Get(1))
	key, err := authorKey(c, r)
	if err := cmp.Or(folderErr, err); err != nil {
		return err
	}
	l, err := r.Import(c.Args().First(), folder, c.Bool("replace"), c.String("intent"), key)
	return tellAuthored(c, l, false, err)
}

func exportRef(c *cli.Context, r refs.Refs) error {
	folder, err := canonical(c.Args().Get(1))
	if err != nil {
		return err
	}
	done, err := r.Export(c.Args().First(), folder)
	if err != nil {
		return err
	}
	return tell(c, done, fmt.Sprintf("%s is up to date. Written: %d. Removed: %d.", envelope.Escape(folder), done.Written, done.Removed))
}

func restoreRef(c *cli.Context, r refs.Refs) error {
	key, err := authorKey(c, r)
	if err != nil {
		return err
	}
	l, created, err := r.Restore(c.Context, c.Args().First(), c.Args().Get(1), key)
	return tellAuthored(c, l, created, err)
}

// authored is what a command that makes a person's layer prints. Without changes there is no layer.
type authored struct {
	Layer   envelope.Digest `json:"layer,omitzero"`
	Ref     string          `json:"ref,omitzero"`
	Changes int             `json:"changes"`
	Dropped []string        `json:"dropped,omitempty"`
}

func tellAuthored(c *cli.Context, l *layer.Layer, created bool, err error) error {
	if err != nil {
		return err
	}
	if l == nil {
		return tell(c, authored{}, "Nothing has changed, so there is no layer.")
	}
	id := refs.Short(l.ID)
	sentence := fmt.Sprintf("Made layer %s for ref %s. Changes: %d. Next: talos layer merge %[1]s", id, l.Ref, len(l.Changes))
	if created {
		sentence = fmt.Sprintf("Made ref %s of layer %s. Paths: %d.", l.Ref, id, len(l.Changes))
	}
	if len(l.Dropped) > 0 {
		sentence += "\nLeft out: " + strings.Join(l.Dropped, ", ")
	}
	return tell(c, authored{l.ID, l.Ref, len(l.Changes), l.Dropped}, sentence)
}

func listRefs(c *cli.Context, r refs.Refs) error {
	type row struct {
		Ref    string          `json:"ref"`
		Height int64           `json:"height"`
		Stack  envelope.Digest `json:"stack"`
	}
	names, err := r.Log.Refs()
	if err != nil {
		return err
	}
	const format = "%-20s %6v  %s"
	rows, lines := []row{}, []string{fmt.Sprintf(format, "REF", "LAYERS", "STACK")}
	for _, name := range names {
		tip, err := r.Log.Tip(name)
		if err != nil {
			return err
		}
		rows, lines = append(rows, row{name, tip.Height, tip.Hash}), append(lines, fmt.Sprintf(format, envelope.Escape(name), tip.Height, refs.Short(tip.Hash)))
	}
	return tell(c, rows, strings.Join(lines, "\n"))
}

func logRef(c *cli.Context, r refs.Refs) error {
	layers, err := r.History(c.Args().First())
	if err != nil {
		return err
	}
	const format = "%-12s  %-20s  %-20s %7v  %s"
	lines := []string{fmt.Sprintf(format, "LAYER", "MADE", "AUTHOR", "CHANGES", "INTENT")}
	for _, l := range layers {
		intent := envelope.Quote(l.Intent)
		if len(l.Flags) > 0 {
			intent += " " + envelope.Escape(fmt.Sprint(l.Flags))
		}
		made := time.UnixMilli(l.Time).UTC().Format(time.RFC3339)
		lines = append(lines, fmt.Sprintf(format, refs.Short(l.ID), made, envelope.Escape(l.Author.Kind+" "+l.Author.Principal), l.Changes, intent))
	}
	return tell(c, layers, strings.Join(lines, "\n"))
}
