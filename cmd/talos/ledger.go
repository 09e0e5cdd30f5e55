//go:build linux && cgo

package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/archive"
	"github.com/talos/talos/kernel/refs"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
	"github.com/urfave/cli/v2"
	"golang.org/x/mod/sumdb/tlog"
)

func ledgerCommand() *cli.Command {
	command := func(name, argument, usage string, action cli.ActionFunc, flags ...cli.Flag) *cli.Command {
		return &cli.Command{Name: name, ArgsUsage: argument, Usage: usage, Action: action, Flags: append(flags, jsonFlag())}
	}
	return &cli.Command{
		Name: "ledger", Usage: "check, copy and recover the ledger",
		Subcommands: []*cli.Command{
			command("checkpoint", "", "print a signed note of the log's size and root, to keep elsewhere", withLedger(printCheckpoint)),
			command("verify", "", "recompute the log, and check the ledger against it", withLedger(verifyLedger)),
			command("backup", "FILE", "write a snapshot to a new file, while runs go on", withLedger(backUp)),
			command("export", "DIR", "write the log and past policies to a new folder, for auditors", withStore(exportLog)),
			command("rebuild", "", "write lost bundle files again, and log refusals from a time when the ledger was down", withStore(rebuild)),
			command("archive", "DIR", "move old bundles out of the ledger and the evidence folder", withStore(archiveBundles),
				text("before", "move those dated before "+timeUsage)),
			command("recover", "", "take a new audience after a fault, which voids every earlier envelope", inState(recoverLedger)),
			command("migrate", "URL", "move the ledger to an empty PostgreSQL database, to start a fleet; - reads the URL from standard input", inState(migrate)),
		},
	}
}

// withLedger makes an action of a function that needs the ledger, with its orphaned runs closed.
func withLedger(action func(*cli.Context, state.Dir, *ledger.Ledger) error) cli.ActionFunc {
	return inState(func(c *cli.Context, dir state.Dir) error {
		if c.Command.ArgsUsage != "" && (c.NArg() != 1 || c.Args().First() == "") {
			return usage(c, "give one %s", c.Command.ArgsUsage)
		}
		progress.Start(c.Command.HelpName)
		log, err := ledger.Open(string(dir))
		if err != nil {
			return err
		}
		kernel.CloseOrphans(dir, log)
		return action(c, dir, log)
	})
}

func withStore(action func(*cli.Context, *archive.Store) error) cli.ActionFunc {
	return withLedger(func(c *cli.Context, dir state.Dir, log *ledger.Ledger) error {
		store, err := archive.Open(dir, log)
		if err == nil {
			err = action(c, store)
		}
		if _, explained := errors.AsType[*envelope.Refusal](err); err != nil && !explained {
			return envelope.Refuse(envelope.EvidenceFailed, err.Error(), "check that the folder is writable and has room, then run this again")
		}
		return err
	})
}

// tell prints a sentence, or with --json the value.
func tell[T any](c *cli.Context, value T, sentence string) error {
	if c.Bool("json") {
		return printJSON(value)
	}
	return printBytes([]byte(sentence+"\n"), nil)
}

// logHead is how far a log has come.
type logHead struct {
	Size       int64  `json:"size"`
	Root       string `json:"root"`
	Checkpoint string `json:"checkpoint,omitzero"`
}

func headOf(tree tlog.Tree) logHead { return logHead{Size: tree.N, Root: tree.Hash.String()} }

func printCheckpoint(c *cli.Context, dir state.Dir, log *ledger.Ledger) error {
	key, keyErr := dir.Key(state.EvidenceKey)
	head, err := log.Head()
	if err := cmp.Or(keyErr, err); err != nil {
		return err
	}
	note, err := evidence.Checkpoint(key, head.Audience, head.Tree)
	if err != nil || !c.Bool("json") {
		return printBytes(note, err)
	}
	return printJSON(logHead{head.N, head.Hash.String(), string(note)})
}

func verifyLedger(c *cli.Context, _ state.Dir, log *ledger.Ledger) error {
	tree, err := log.Verify()
	if err != nil {
		return err
	}
	return tell(c, headOf(tree), fmt.Sprintf("The ledger verifies: %d entries, root %s", tree.N, tree.Hash))
}

func backUp(c *cli.Context, _ state.Dir, log *ledger.Ledger) error {
	file := c.Args().First()
	if err := log.Backup(file); err != nil {
		return err
	}
	return tell(c, map[string]string{"file": file}, "Wrote "+envelope.Escape(file))
}

func exportLog(c *cli.Context, store *archive.Store) error {
	tree, err := store.Export(c.Args().First())
	if err != nil {
		return err
	}
	return tell(c, headOf(tree), fmt.Sprintf("Wrote %d entries to %s", tree.N, envelope.Escape(c.Args().First())))
}

func rebuild(c *cli.Context, store *archive.Store) error {
	tally, err := store.Rebuild()
	if err != nil {
		return err
	}
	if progress.Stop(); tally.Unlogged > 0 {
		fmt.Fprintf(os.Stderr, "talos: %d files stay in evidence/unlogged: a run has only one verdict, and the log takes only this host's\n", tally.Unlogged)
	}
	return tellTally(c, tally, fmt.Sprintf("Wrote %d bundles, %d of them newly logged", tally.Written, tally.Logged))
}

func archiveBundles(c *cli.Context, store *archive.Store) error {
	before, err := readTime(c, "before")
	if err := cmp.Or(need(c, "before"), err); err != nil {
		return err
	}
	tally, err := store.Archive(c.Args().First(), before)
	if err != nil {
		return err
	}
	return tellTally(c, tally, fmt.Sprintf("Moved %d bundles to %s", tally.Written, envelope.Escape(c.Args().First())))
}

func tellTally(c *cli.Context, tally archive.Tally, sentence string) error {
	if err := tell(c, tally, sentence); err != nil || tally.Keyless == 0 {
		return err
	}
	return envelope.Refuse(envelope.BadState, fmt.Sprintf("%d lost bundles stay in the ledger alone, since the evidence key that signed them is gone", tally.Keyless),
		"restore it to keys/retired, and run this again")
}

func recoverLedger(c *cli.Context, dir state.Dir) error {
	if _, err := dir.Trust(); err != nil {
		return err // or a mistyped folder would get a ledger
	}
	progress.Start(c.Command.HelpName)
	recovery, err := ledger.Recover(string(dir), time.Now())
	if err != nil {
		return err
	}
	log, err := ledger.Open(string(dir))
	if err != nil {
		return err
	}
	kernel.CloseOrphans(dir, log)
	sentence := "Recovered: " + recovery.Note + ".\nNo earlier envelope can run. Issuers on other hosts need a new `talos policy export`." +
		"\nCheckpoints have a new origin, under the same key: give auditors a new `talos ledger checkpoint`, and tell them why."
	if ledger.InFleet(string(dir)) {
		sentence += "\nThat holds for the whole fleet. Run this also on any host that still refuses with ledger_rolled_back."
	}
	if recovery.Aside != "" {
		sentence += "\nThe files that could not be kept are in " + envelope.Escape(recovery.Aside)
	}
	losses, lossErr := refs.Refs{Dir: dir, Log: log}.Losses()
	for _, lost := range losses {
		sentence += fmt.Sprintf("\nRef %s had %d layers, and the log now gives it %d. To get its content back: talos ref restore %[1]s %[4]s", lost.Ref, lost.Had, lost.Has, envelope.Quote(lost.File))
	}
	if ids, _ := log.Layers(""); len(ids)+len(losses) > 0 {
		sentence += "\nNo earlier layer can be merged any more."
	}
	type report struct {
		ledger.Recovery
		Losses []refs.Loss `json:"lost_refs,omitempty"`
	}
	if err := cmp.Or(tell(c, report{recovery, losses}, sentence), lossErr); err != nil {
		return err
	}
	if recovery.Damaged > 0 {
		return envelope.Refuse(envelope.LedgerCorrupt, "ledger.revoked has damaged lines, so revocations may be lost", "repeat them, then delete those lines")
	} else if recovery.InDoubt {
		fmt.Fprintln(os.Stderr, "talos: there is no ledger.revoked to cover the gap, so revocations may be lost; repeat them, if there were any")
	}
	return nil
}
