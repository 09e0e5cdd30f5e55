//go:build linux && cgo

package main

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/urfave/cli/v2"
)

func whoFlags() []cli.Flag {
	return []cli.Flag{text("tenant", "the tenant's `NAME`"), text("agent", "the agent's `NAME`"), text("session", "the session's `ID`")}
}

func readIdentity(c *cli.Context) envelope.Identity {
	return envelope.Identity{Tenant: c.String("tenant"), Agent: c.String("agent"), Session: c.String("session")}
}

func grantFlags() []cli.Flag {
	const fromPolicy = "from the policy"
	return []cli.Flag{
		list("allow", "grant a `CAPABILITY`: fs.read:PATH, fs.write:PATH or device.use:NODE"),
		list("deny", "take a `CAPABILITY` out of the grant"),
		&cli.StringFlag{Name: "timeout", Usage: "end the run after a `DURATION` such as 60s", DefaultText: fromPolicy},
		&cli.StringFlag{Name: "memory", Usage: "bound total memory to a `SIZE` such as 1GiB", DefaultText: fromPolicy},
		&cli.Int64Flag{Name: "pids", Usage: "bound processes and threads to `N`", DefaultText: fromPolicy},
		&cli.StringFlag{Name: "max-output", Usage: "end the run after `SIZE` of output", DefaultText: fromPolicy},
		&cli.StringFlag{Name: "ttl", Usage: "let the envelope expire after a `DURATION`", DefaultText: fromPolicy},
		&cli.IntFlag{Name: "approvals", Usage: "demand `N` distinct approvers", DefaultText: fromPolicy},
		// These parse so that the policy can refuse them by name, as it does all that nothing enforces.
		&cli.StringFlag{Name: "ref", Hidden: true},
		&cli.StringSliceFlag{Name: "claim", Hidden: true, KeepSpace: true},
	}
}

// readGrant builds a proposal that has no request yet.
func readGrant(c *cli.Context) (policy.Proposal, error) {
	var failure error
	capabilities := func(flag string) (parsed policy.Capabilities) {
		for _, typed := range c.StringSlice(flag) {
			capability, err := policy.ParseTyped(typed, func(name string) (string, error) {
				name, err := canonical(name)
				failure = cmp.Or(failure, err) // it has a next step of its own
				return name, err
			})
			parsed, failure = append(parsed, capability), cmp.Or(failure, err)
		}
		return parsed
	}
	size := func(flag string) (n int64) {
		if c.IsSet(flag) {
			var err error
			n, err = policy.ParseSize(c.String(flag))
			failure = cmp.Or(failure, err)
		}
		return n
	}
	duration := func(flag string) time.Duration {
		d, err := readDuration(c, flag)
		failure = cmp.Or(failure, err)
		return d
	}
	if c.IsSet("pids") && c.Int64("pids") < 1 || c.Int("approvals") < 0 {
		failure = usage(c, "%s", "--pids must be at least 1, and --approvals at least 0")
	}
	proposal := policy.Proposal{
		Identity: readIdentity(c), Decision: c.String("decision"),
		Grant:  policy.Grant{Allow: capabilities("allow"), Deny: capabilities("deny")},
		Limits: envelope.Limits{TimeoutMS: duration("timeout").Milliseconds(), MemoryBytes: size("memory"), Pids: c.Int64("pids"), OutputBytes: size("max-output")},
		TTL:    duration("ttl"), Approvals: c.Int("approvals"), Ref: c.String("ref"), Claims: capabilities("claim"),
	}
	return proposal, failure
}

func authorizeCommand() *cli.Command {
	return &cli.Command{
		Name: "authorize", Usage: "sign an envelope for one request", ArgsUsage: requestUsage,
		Flags: slices.Concat(grantFlags(), whoFlags(), requestFlags(), []cli.Flag{
			text("target", "issue for another host, whose policy export is in `FILE`"),
			text("pin", "pin the executable to a `DIGEST` (sha256:...), or none (default: the file found here; with --target, none)"),
			text("decision", "the `ID` of the decision behind the envelope"),
			text("approval-text", "write the text that approvers sign to `FILE`"),
			outputFlag("envelope"),
		}),
		Action: inState(authorize),
	}
}

func authorize(c *cli.Context, dir state.Dir) error {
	proposal, grantErr := readGrant(c)
	request, requestErr := readRequest(c)
	if err := cmp.Or(need(c, "output"), grantErr, requestErr); err != nil {
		return err
	}
	proposal.Request = request
	host, err := readTarget(c, dir)
	if err != nil {
		return err
	}
	if host.Home != state.Home() && namesHome(c) {
		return usage(c, "~ is not this user's home on the target, but %s: write the path out", envelope.Quote(host.Home))
	}
	if pin := c.String("pin"); pin != "none" {
		proposal.Executable = envelope.Digest(pin)
	}
	file, err := kernel.Issue(dir, host, proposal, !c.IsSet("target") && !c.IsSet("pin"))
	if err != nil {
		return err
	}
	if c.IsSet("approval-text") {
		text, _, err := approvalText(file, host.Trust, request)
		if err != nil {
			return err
		}
		if err := writeOutput(c, "approval-text", text); err != nil {
			return err
		}
	}
	return writeOutput(c, "output", file)
}

func namesHome(c *cli.Context) bool {
	return inHome(c.String("cwd")) || slices.ContainsFunc(slices.Concat(c.StringSlice("allow"), c.StringSlice("deny")), func(capability string) bool {
		_, target, _ := strings.Cut(capability, ":")
		return inHome(strings.TrimSpace(target))
	})
}

func readTarget(c *cli.Context, dir state.Dir) (policy.Export, error) {
	if !c.IsSet("target") {
		return dir.Export()
	}
	file, err := readInput("export", c.String("target"), 4*(policy.MaxPolicySize+policy.MaxTrustSize)) // it is indented
	if err != nil {
		return policy.Export{}, err
	}
	return policy.ParseExport(file)
}
