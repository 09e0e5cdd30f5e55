//go:build linux && cgo

package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/kernel/archive"
	"github.com/talos/talos/kernel/audit"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
	"github.com/urfave/cli/v2"
)

const timeUsage = "a `TIME`: 2027-01-31 (UTC), 2027-01-31T09:00:00Z, or an age such as 90m or 30d"

func auditCommand() *cli.Command {
	return &cli.Command{
		Name: "audit", Usage: "list what ran, what was refused and what was revoked",
		Flags: []cli.Flag{
			list("principal", "only an issuer's, agent's or approver's `NAME`, or a key's fingerprint"),
			list("tenant", "only a tenant's `NAME`"),
			text("since", "only from "+timeUsage),
			text("until", "only before a `TIME`"),
			list("verdict", "only a `VERDICT`: ALLOW, DENY or ERROR"),
			list("reason", "only a `REASON`, such as replayed"),
			list("archive", "look in `DIR` for bundles that were archived"),
			text("format", "print a `FORMAT`: table (the default), json (a line for each entry), csv or html"),
			jsonFlag(),
		},
		Action: withLedger(runAudit),
	}
}

func runAudit(c *cli.Context, dir state.Dir, log *ledger.Ledger) error {
	var filterErr error
	filter := func(flag string) string {
		// An empty or a second value would answer another question than the one that was asked.
		values := c.StringSlice(flag)
		if len(values) > 1 || c.IsSet(flag) && strings.Join(values, "") == "" {
			filterErr = usage(c, "--%s takes one value", flag)
		}
		return strings.Join(values, "")
	}
	query := audit.Query{
		Principal: filter("principal"), Tenant: filter("tenant"), Archives: c.StringSlice("archive"),
		Verdict: envelope.Verdict(strings.ToUpper(filter("verdict"))), Reason: envelope.Reason(strings.ToLower(filter("reason"))),
	}
	var sinceErr, untilErr, trustErr error
	query.Since, sinceErr = readTime(c, "since")
	query.Until, untilErr = readTime(c, "until")
	query.Trust, trustErr = dir.Trust()
	if err := cmp.Or(filterErr, sinceErr, untilErr, trustErr); err != nil {
		return err
	}
	for _, folder := range query.Archives {
		if info, err := os.Stat(folder); err != nil || !info.IsDir() {
			return usage(c, "there is no folder %s", envelope.Quote(folder))
		}
	}
	if v := query.Verdict; v != "" && v != envelope.Allow && v != envelope.Deny && v != envelope.Error {
		return usage(c, "--%s takes ALLOW, DENY or ERROR", "verdict")
	}
	format := "table"
	if c.Bool("json") {
		format = "json"
	}
	count, err := query.Write(progress.Stdout(), cmp.Or(c.String("format"), format), log)
	progress.Stop()
	if err == nil && count == 0 {
		fmt.Fprintln(os.Stderr, "talos: no entry matches")
	}
	if err == nil && ledger.InFleet(string(dir)) {
		fmt.Fprintln(os.Stderr, "talos: this covers only this host's log; run it on each host of the fleet")
	}
	if files, _ := archive.Unlogged(dir); len(files) > 0 {
		fmt.Fprintf(os.Stderr, "talos: %d verdicts in evidence/unlogged are not in the log, and not listed; run `talos ledger rebuild`\n", len(files))
	}
	return err
}

// readTime reads a moment, or an age. Without the flag it returns the zero time.
func readTime(c *cli.Context, flag string) (time.Time, error) {
	value := c.String(flag)
	if !c.IsSet(flag) {
		return time.Time{}, nil
	}
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if moment, err := time.Parse(layout, value); err == nil {
			return moment, nil
		}
	}
	if age, err := parseDuration(value); err == nil && age >= 0 && value != "0" {
		return time.Now().Add(-age), nil
	}
	return time.Time{}, usage(c, "--%s takes "+strings.ReplaceAll(timeUsage, "`TIME`", "time"), flag)
}
