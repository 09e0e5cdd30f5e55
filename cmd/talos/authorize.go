//go:build linux && cgo

package main

import (
	"cmp"
	"slices"
	"strings"
	"syscall"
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
		list("profile", "add the grant, variables and limits of the profile `NAME`: go, node, python, rust, git or the policy's own"),
		list("allow", "grant a `CAPABILITY`: fs.read:PATH, fs.write:PATH, network.fetch:HOST[:PORT], secret.use:NAME, device.use:NODE or, with --ref, file.create:GLOB, file.mutate:GLOB, file.delete:GLOB"),
		list("deny", "take a `CAPABILITY` out of the grant"),
		&cli.StringFlag{Name: "timeout", Usage: "end the run after a `DURATION` such as 60s", DefaultText: fromPolicy},
		&cli.StringFlag{Name: "memory", Usage: "bound total memory to a `SIZE` such as 1GiB", DefaultText: fromPolicy},
		&cli.Int64Flag{Name: "pids", Usage: "bound processes and threads to `N`", DefaultText: fromPolicy},
		&cli.StringFlag{Name: "max-output", Usage: "end the run after `SIZE` of output", DefaultText: fromPolicy},
		&cli.StringFlag{Name: "ttl", Usage: "let the envelope expire after a `DURATION`", DefaultText: fromPolicy},
		&cli.IntFlag{Name: "approvals", Usage: "demand `N` distinct approvers", DefaultText: fromPolicy},
		text("ref", "work on the tree of ref `NAME`, where changes become a layer"),
		list("claim", "say that the layer needs only this file.* `CAPABILITY` of the grant; more is flagged for review"),
	}
}

func purposeFlags() []cli.Flag {
	return []cli.Flag{
		text("intent", "say in a `SENTENCE` what the changes are for"),
		text("instructions", "keep the prompt in `FILE` for reviewers; the envelope holds only its digest"),
	}
}

func readInstructions(c *cli.Context) ([]byte, error) {
	if !c.IsSet("instructions") {
		return nil, nil
	}
	text, err := readChosen("instructions", c.String("instructions"), envelope.MaxInstructionsSize)
	return text, cmp.Or(err, envelope.CheckInstructions(text))
}

// parseTyped reads capabilities whose paths are as a person typed them.
func parseTyped(list []string) (parsed policy.Capabilities, failure error) {
	for _, typed := range list {
		capability, err := policy.ParseTyped(typed, func(name string) (string, error) {
			name, err := canonical(name)
			failure = cmp.Or(failure, err) // it has a next step of its own
			return name, err
		})
		parsed, failure = append(parsed, capability), cmp.Or(failure, err)
	}
	return parsed, failure
}

// readGrant builds a proposal that has no request yet, and also returns the variables of its profiles.
func readGrant(c *cli.Context) (policy.Proposal, map[string]string, error) {
	return readGrantWith(c, c.StringSlice("profile"))
}

// readGrantWith lays the flags over the named profiles.
func readGrantWith(c *cli.Context, names []string) (policy.Proposal, map[string]string, error) {
	profiles, failure := readProfiles(c, names)
	capabilities := func(flag string) policy.Capabilities {
		parsed, err := parseTyped(c.StringSlice(flag))
		failure = cmp.Or(failure, err)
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
		Grant:  policy.Grant{Allow: append(profiles.grant.Allow, capabilities("allow")...), Deny: append(profiles.grant.Deny, capabilities("deny")...)},
		Limits: envelope.Limits{TimeoutMS: duration("timeout").Milliseconds(), MemoryBytes: size("memory"), Pids: c.Int64("pids"), OutputBytes: size("max-output")}.Or(profiles.limits),
		TTL:    duration("ttl"), Approvals: c.Int("approvals"), Ref: c.String("ref"), Claims: capabilities("claim"), Intent: c.String("intent"),
	}
	return proposal, profiles.env, cmp.Or(failure, checkRelativeDenies(c, proposal.Grant.Allow))
}

// checkRelativeDenies refuses a relative deny that misses the grant. It was meant for another folder,
// such as --cwd, the ref or the target's, where the file would lie open.
func checkRelativeDenies(c *cli.Context, allow policy.Capabilities) error {
	for _, typed := range c.StringSlice("deny") {
		if !inCurrentFolder(typed) {
			continue
		}
		denied, err := parseTyped([]string{typed})
		if err != nil {
			return err
		}
		name := denied[0].Target
		if !slices.ContainsFunc(allow, func(a policy.Capability) bool { return policy.Within(name, a.Target) || policy.Within(a.Target, name) }) {
			return envelope.Refuse(envelope.BadInput, "--deny "+envelope.Quote(typed)+" starts in the current folder, so it names "+envelope.Quote(name)+", which is not in the grant",
				"write the path in full")
		}
	}
	return nil
}

func authorizeCommand() *cli.Command {
	return &cli.Command{
		Name: "authorize", Usage: "sign an envelope for one request", ArgsUsage: requestUsage,
		Flags: slices.Concat(grantFlags(), purposeFlags(), whoFlags(), requestFlags(), []cli.Flag{
			targetFlag(),
			text("write-request", "write the whole request to `FILE`, for exec --request; --profile needs it"),
			text("pin", "pin the executable to a `DIGEST` (sha256:...), or none (default: the file found here; with --target, none)"),
			text("decision", "the `ID` of the decision behind the envelope"),
			text("approval-text", "write the text that approvers sign to `FILE`"),
			outputFlag("envelope"),
		}),
		Action: inState(authorize),
	}
}

func authorize(c *cli.Context, dir state.Dir) error {
	proposal, env, grantErr := readGrant(c)
	request, requestErr := readRequest(c)
	instructions, instructionsErr := readInstructions(c)
	if err := cmp.Or(need(c, "output"), grantErr, requestErr, instructionsErr); err != nil {
		return err
	}
	request, proposal.Instructions = request.WithDefaults(env), instructions
	if c.IsSet("profile") {
		// A profile adds to the request, and nobody should have to guess what.
		if !c.IsSet("write-request") {
			return usage(c, "--profile adds to the request: pass %s, and give that file to exec and approve as --request", "--write-request FILE")
		}
		if request.Filled().Kind == envelope.KindArgv {
			request.Cwd = cmp.Or(request.Cwd, currentFolder(proposal, dir))
		}
	}
	proposal.Request = request
	host, err := readHost(c)
	if err != nil {
		return err
	}
	if err := checkHome(c, host); err != nil {
		return err
	}
	if pin := c.String("pin"); pin != "none" {
		proposal.Executable = envelope.Digest(pin)
	}
	file, err := kernel.Issue(dir, host, proposal, !c.IsSet("target") && !c.IsSet("pin"))
	if err != nil {
		return err
	}
	if len(instructions) > 0 && !c.IsSet("target") {
		if err := dir.KeepInstructions(instructions); err != nil {
			return err
		}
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
	if c.IsSet("write-request") {
		if err := writeRequest(c, request); err != nil {
			return err
		}
	}
	return writeOutput(c, "output", file)
}

// writeRequest keeps the file private, since it holds the values that evidence hides.
func writeRequest(c *cli.Context, request envelope.Request) error {
	line, err := envelope.Canonical(request)
	if err != nil {
		return usage(c, "%s cannot hold an argument or a value that is not UTF-8", "--write-request")
	}
	if c.String("write-request") == c.String("output") {
		return usage(c, "%s and --output name the same file", "--write-request")
	}
	defer syscall.Umask(syscall.Umask(0o077))
	return writeOutput(c, "write-request", append(line, '\n'))
}

func checkHome(c *cli.Context, host policy.Export) error {
	if host.Home != state.Home() && namesHome(c) {
		return usage(c, "~ is not this user's home on the target, but %s: write the path out", envelope.Quote(host.Home))
	}
	return nil
}

func namesHome(c *cli.Context) bool {
	return inHome(c.String("cwd")) || slices.ContainsFunc(slices.Concat(c.StringSlice("allow"), c.StringSlice("deny")), func(capability string) bool {
		_, target, _ := strings.Cut(capability, ":")
		return inHome(strings.TrimSpace(target))
	})
}

const maxExportSize = 4 * (policy.MaxPolicySize + policy.MaxTrustSize) // it is indented

func targetFlag() cli.Flag {
	return text("target", "work for another host, whose policy export is in `FILE`")
}

// readHost returns the export of the host that executes.
func readHost(c *cli.Context) (policy.Export, error) {
	if !c.IsSet("target") {
		dir, err := stateDir(c)
		if err != nil {
			return policy.Export{}, err
		}
		return dir.Export()
	}
	return readExport(c.String("target"))
}

func readExport(name string) (policy.Export, error) {
	file, err := readInput("export", name, maxExportSize)
	if err != nil {
		return policy.Export{}, err
	}
	return policy.ParseExport(file)
}
