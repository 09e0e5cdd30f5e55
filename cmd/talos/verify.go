package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/urfave/cli/v2"
)

func trustFlag() cli.Flag {
	return text("trust", "a trust `FILE`, as printed by \"talos trust export\" (default: the state's)")
}

func readTrust(c *cli.Context) (policy.Trust, error) {
	if !c.IsSet("trust") {
		dir, err := stateDir(c)
		if err != nil {
			return policy.Trust{}, err
		}
		if _, err := os.Stat(string(dir)); err != nil {
			return policy.Trust{}, usage(c, "there is no state folder here to take the trusted keys from, so %s is required", "--trust FILE")
		}
		return dir.Trust()
	}
	return readTrustFile(c.String("trust"))
}

func readTrustFile(name string) (policy.Trust, error) {
	file, err := readInput("trust file", name, policy.MaxTrustSize)
	if err != nil {
		return policy.Trust{}, err
	}
	return policy.ParseTrust(file)
}

func verifyBundleCommand() *cli.Command {
	return &cli.Command{
		Name: "verify-bundle", Usage: "check evidence offline, and say what happened", ArgsUsage: "BUNDLE_OR_DIR...",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "last", Usage: "instead of a path: check the newest bundle in the state folder"},
			trustFlag(),
			text("max-age", "call a bundle STALE when it is older than a `DURATION` such as 24h or 30d"),
			list("checkpoint", "check against a checkpoint `FILE` that was kept elsewhere"),
			list("log", "check against the log that \"talos ledger export\" wrote to `DIR`; in a fleet, one for each host"),
			jsonFlag(),
		},
		Action: func(c *cli.Context) error {
			status, err := verifyBundles(c)
			if err != nil {
				complain(err) // any other status would be a statement about the evidence
				return exitStatus(exitUsage)
			}
			return exitWith(status.ExitCode())
		},
	}
}

// bundlePaths returns what to verify. It has no default, or an unset shell variable would verify another run.
func bundlePaths(c *cli.Context) ([]string, error) {
	if c.Args().Present() == c.Bool("last") {
		return nil, usage(c, "give either %s or --last", c.Command.ArgsUsage)
	}
	if c.Args().Present() {
		return c.Args().Slice(), nil
	}
	dir, err := stateDir(c)
	if err != nil {
		return nil, err
	}
	if newest, err := newestBundle(dir.Path(state.Evidence)); newest != "" || err != nil {
		return []string{newest}, err
	}
	return nil, envelope.Refuse(envelope.BadInput, "found no bundle in "+envelope.Quote(dir.Path(state.Evidence)), "make one with `talos run`, or pick another folder with --state")
}

// newestBundle goes by the verdicts' own times. Names mislead once a recovery has used an index again,
// and so do the files' times after a rebuild, so each only nominates one.
func newestBundle(root string) (newest string, err error) {
	days, _ := fs.Glob(os.DirFS(root), "????-??-??")
	var nominated []string
	for _, day := range slices.Backward(days) {
		if nominated, err = lastIn(filepath.Join(root, day)); nominated != nil || err != nil {
			break
		}
	}
	unlogged, unloggedErr := lastIn(filepath.Join(root, "unlogged"))
	latest := int64(math.MinInt64)
	for _, name := range append(unlogged, nominated...) {
		content, _ := state.ReadFile(name, evidence.MaxBundleSize)
		record, err := evidence.ReadRecord(content)
		if info, statErr := os.Stat(name); err != nil && statErr == nil {
			record.Leaf.Time = info.ModTime().UnixMilli() // no sound one may stand in for a damaged one
		}
		if record.Leaf.Time >= latest {
			newest, latest = name, record.Leaf.Time
		}
	}
	return newest, cmp.Or(err, unloggedErr)
}

// lastIn returns the folder's bundle that was written last, and the one whose name comes last.
func lastIn(folder string) (last []string, _ error) {
	entries, err := os.ReadDir(folder)
	if err != nil && !os.IsNotExist(err) {
		return nil, err
	}
	var written time.Time
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && strings.HasSuffix(entry.Name(), ".json") {
			name := filepath.Join(folder, entry.Name())
			if last == nil || !info.ModTime().Before(written) {
				last, written = []string{name, name}, info.ModTime()
			}
			last[1] = name
		}
	}
	return last, nil
}

func verifyBundles(c *cli.Context) (status evidence.Status, err error) {
	paths, err := bundlePaths(c)
	if err != nil {
		return "", err
	}
	verifier := evidence.Verifier{Now: time.Now(), LogDirs: c.StringSlice("log")}
	var trustErr, ageErr error
	verifier.Trust, trustErr = readTrust(c)
	verifier.MaxAge, ageErr = readDuration(c, "max-age")
	for _, flag := range []string{"checkpoint", "log"} {
		if values := c.StringSlice(flag); c.IsSet(flag) && len(values) == 0 || slices.Contains(values, "") {
			return "", usage(c, "--%s is empty", flag)
		}
	}
	for _, path := range c.StringSlice("checkpoint") {
		content, readErr := readInput("checkpoint", path, 1<<20)
		verifier.Checkpoints, err = append(verifier.Checkpoints, evidence.Kept{Path: path, Content: content}), cmp.Or(err, readErr)
	}
	if err := cmp.Or(trustErr, ageErr, err); err != nil {
		return "", err
	}
	progress.Start(c.Command.HelpName)
	out, count, asJSON := bufio.NewWriter(progress.Stdout()), 0, c.Bool("json")
	status = verifier.VerifyPaths(paths, func(report evidence.Report) {
		progress.Count(progress.Bundles)
		if count++; asJSON {
			line, _ := jsonLine(report) // strings always encode
			_, _ = out.Write(line)
			return
		}
		fmt.Fprintln(out, report.Status, envelope.Escape(report.Path))
		if report.Cause != "" {
			fmt.Fprintln(out, " ", report.Cause)
		}
		for _, sentence := range report.Account {
			fmt.Fprintln(out, " ", sentence)
		}
	})
	if isFolder := func(path string) bool { info, err := os.Stat(path); return err == nil && info.IsDir() }; !asJSON &&
		len(verifier.LogDirs) == 0 && slices.ContainsFunc(paths, isFolder) {
		fmt.Fprintln(out, "Without --log, missing bundles and later revocations were not looked for.")
	}
	if count > 1 && !asJSON {
		fmt.Fprintf(out, "%s overall, from %d reports\n", status, count)
	}
	return status, out.Flush()
}
