//go:build linux && cgo

package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
	"github.com/talos/talos/worker/egress"
	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

func outFlags() []cli.Flag {
	return []cli.Flag{text("result", "write the result to `FILE`, as JSON"), text("evidence", "write a copy of the bundle to `FILE`")}
}

func execCommand() *cli.Command {
	return &cli.Command{
		Name: "exec", Usage: "verify an envelope, consume it, and run its request", ArgsUsage: requestUsage,
		Flags: slices.Concat([]cli.Flag{text("envelope", "the envelope `FILE`"), list("approval", "an approval `FILE`"),
			text("socket", "have the server on `PATH` do it"),
			text("ref", "demand that the envelope names the ref `NAME`"), list("claim", "demand that the envelope claims just each `CAPABILITY`")},
			purposeFlags(), whoFlags(), outFlags(), requestFlags()),
		OnUsageError: refuseUsage,
		Action: func(c *cli.Context) error {
			if c.IsSet("socket") {
				return executeRemotely(c)
			}
			return execute(c, false, readCall)
		},
	}
}

func runCommand() *cli.Command {
	return &cli.Command{
		Name: "run", Usage: "authorize a request and run it, in one step", ArgsUsage: requestUsage,
		Flags: slices.Concat(grantFlags(), purposeFlags(), whoFlags(), outFlags(), []cli.Flag{
			list("approve-with", "approve it with an SSH key `FILE`"),
			&cli.BoolFlag{Name: "explain", Usage: "list afterwards what was refused, and the --allow for each"},
		}, requestFlags()),
		OnUsageError: refuseUsage,
		Action: func(c *cli.Context) error {
			if c.Bool("explain") {
				return runExplained(c)
			}
			return execute(c, true, issueCall)
		},
	}
}

// refuseUsage reports a bad command line as any other refusal: status 125, and in the result file,
// where an earlier ALLOW must not stay. The parser has given up, so it looks for that flag itself.
func refuseUsage(c *cli.Context, err error, _ bool) error {
	var out outputs
	var words []string
	for _, argument := range os.Args {
		if argument == "--" {
			break
		} else if flag, value, joined := strings.Cut(argument, "="); joined && strings.HasPrefix(flag, "-") {
			words = append(words, flag, value)
		} else {
			words = append(words, argument)
		}
	}
	if i := slices.IndexFunc(words, func(word string) bool { return word == "--result" || word == "-result" }); i >= 0 && i+1 < len(words) {
		if name := words[i+1]; !strings.HasPrefix(name, "--") && !overwrites(name, slices.Delete(words, i, i+2)) {
			out.result, _ = createOutput(name)
		}
	}
	return out.refuse(usageError(c, err, true))
}

// A callMaker completes a call from the command line.
type callMaker func(c *cli.Context, dir state.Dir, k *kernel.Kernel, call *kernel.Call) error

func execute(c *cli.Context, initialise bool, complete callMaker) error {
	launcher, launchErr := worker.NewLauncher() // before anything reads a key
	dir, err := ownStateDir(c)
	if err = cmp.Or(launchErr, err); err == nil && initialise {
		_, err = dir.Init()
	}
	var out outputs
	if err != nil {
		if launchErr == nil {
			launcher.Close() // or it would be left for whoever reaps orphans
		}
		_ = out.create(c)
		return out.refuse(err)
	}
	k := kernel.OpenWith(launcher, dir)
	defer k.Shutdown()

	call, requestErr := newCall(c)
	if err = cmp.Or(out.create(c), requestErr); err == nil {
		err = complete(c, dir, k, &call)
	}
	if err != nil {
		return out.report(k.Refuse(context.Background(), call, err))
	}
	call.Protect = out.names()
	ctx, restore := attend(&call)
	// A large ref's tree may have to be written first. From Ready on, the terminal is the workload's.
	if ready := call.Ready; c.IsSet("ref") {
		progress.Start(c.Command.HelpName)
		call.Ready = func() { progress.Stop(); ready() }
	}
	result := k.Execute(ctx, call)
	progress.Stop()
	restore()
	noteUnreadInput(call.Request, result)
	return out.report(result)
}

// noteUnreadInput tells whoever piped data to a command that got none. It cannot be a refusal, since the
// data may be meant for the next command of a script.
func noteUnreadInput(request envelope.Request, result kernel.Result) {
	if result.Verdict != envelope.Allow || len(request.Argv) == 0 || request.Filled().Stdin != envelope.StdinNone || term.IsTerminal(unix.Stdin) {
		return
	}
	if waiting, err := unix.IoctlGetUint32(unix.Stdin, unix.TIOCINQ); err == nil && int32(waiting) > 0 {
		fmt.Fprintln(os.Stderr, "talos: the command got empty input, not talos's own; authorize it with --stdin FILE, or add </dev/null")
	}
}

// newCall reads who asks for what.
func newCall(c *cli.Context) (kernel.Call, error) {
	request, err := readRequest(c)
	instructions, instructionsErr := readInstructions(c)
	streams := worker.Streams{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	return kernel.Call{Identity: readIdentity(c), Request: request, Instructions: instructions, Streams: streams}, cmp.Or(err, instructionsErr)
}

// readCall reads the envelope and the approvals.
func readCall(c *cli.Context, _ state.Dir, _ *kernel.Kernel, call *kernel.Call) (err error) {
	if err := need(c, "envelope"); err != nil {
		return err
	}
	call.Envelope, err = readInput("envelope", c.String("envelope"), envelope.MaxEnvelopeSize)
	for _, name := range c.StringSlice("approval") {
		approval, readErr := readInput("approval", name, envelope.MaxApprovalSize)
		call.Approvals, err = append(call.Approvals, approval), cmp.Or(err, readErr)
	}
	return cmp.Or(err, checkExpected(c, call.Envelope))
}

// checkExpected holds the envelope to the flags that only an issuer can give effect to, so that none
// is ignored. It only ever refuses, so it need not check the signature.
func checkExpected(c *cli.Context, file []byte) error {
	if !c.IsSet("ref") && !c.IsSet("claim") && !c.IsSet("intent") {
		return nil
	}
	dsse, err := envelope.ParseDSSE(file)
	p, _ := envelope.Decode[envelope.Payload](dsse.Payload)
	claims, claimErr := parseTyped(c.StringSlice("claim"))
	if err = cmp.Or(err, claimErr); err != nil {
		return err
	}
	signed, _ := policy.ParseCapabilities(p.Claims)
	if c.IsSet("ref") && c.String("ref") != p.Ref || c.IsSet("intent") && c.String("intent") != p.Intent || c.IsSet("claim") && !slices.Equal(claims.OverRef(), signed.OverRef()) {
		return envelope.Refuse(envelope.RequestMismatch, "the envelope has another ref, claim or intent", "pass the same as to `talos authorize`")
	}
	return nil
}

// issueCall signs the envelope and the approvals. Like a shell, it passes on the current folder and
// standard input, where the grant allows them.
func issueCall(c *cli.Context, dir state.Dir, k *kernel.Kernel, call *kernel.Call) error {
	proposal, env, grantErr := readGrant(c)
	host, err := k.Export()
	if err := cmp.Or(grantErr, err); err != nil {
		return err
	}
	request := &call.Request
	if *request = request.WithDefaults(env); request.Filled().Kind == envelope.KindArgv {
		request.Cwd = cmp.Or(request.Cwd, currentFolder(proposal, dir))
		if proposal.Approvals == 0 && host.Policy.ApprovalsFor(proposal.Grant, host.Home) == 0 {
			request.Stdin = cmp.Or(request.Stdin, envelope.StdinStream)
		}
	}
	proposal.Request, proposal.Instructions = *request, call.Instructions
	if call.Envelope, err = k.Issue(c.Context, host, proposal, true); err != nil {
		return err
	}
	for _, keyFile := range c.StringSlice("approve-with") {
		text, _, err := approvalText(call.Envelope, host.Trust, *request)
		if err != nil {
			return err
		}
		approval, err := signApproval(keyFile, text)
		if err != nil {
			return err
		}
		call.Approvals = append(call.Approvals, approval)
	}
	return nil
}

// currentFolder returns the current folder if the grant shows it, and no ref stands in for it, and otherwise nothing.
func currentFolder(proposal policy.Proposal, dir state.Dir) string {
	current, err := absolute(".")
	if err != nil || proposal.Ref != "" || policy.Within(current, string(dir)) || !proposal.Grant.Permits(policy.Capability{Name: policy.FSRead, Target: current}) {
		return ""
	}
	return current
}

// outputs are made before the run, so that a bad path consumes nothing and the workload can be kept
// from them.
type outputs struct{ result, evidence *os.File }

func (out *outputs) create(c *cli.Context) error {
	create := func(flag string) (*os.File, error) {
		if c.String(flag) == "" {
			return nil, nil
		}
		return createFor(c, flag)
	}
	var resultErr, evidenceErr error
	out.result, resultErr = create("result")
	out.evidence, evidenceErr = create("evidence")
	return cmp.Or(resultErr, evidenceErr)
}

func (out *outputs) names() (names []string) {
	for _, file := range []*os.File{out.result, out.evidence} {
		if file != nil && !ownDescriptor(file.Name()) {
			names = append(names, file.Name())
		}
	}
	return names
}

// refuse reports a refusal that no kernel saw.
func (out *outputs) refuse(refusal error) error {
	var result kernel.Result
	result.Fail(refusal)
	return out.report(result)
}

// report writes the outputs, says what there is to say, and returns the exit status.
func (out *outputs) report(result kernel.Result) error {
	if out.evidence != nil {
		err := finishOutput(out.evidence, result.Bundle)
		switch {
		case err == nil && result.Bundle != nil:
			result.Evidence = out.evidence.Name()
		case result.Verdict == envelope.Allow:
			result.Fail(kernel.EvidenceFailure(err))
		}
	}
	if out.result != nil {
		line, err := jsonLine(result)
		if err = cmp.Or(err, finishOutput(out.result, line)); err != nil && result.Verdict == envelope.Allow {
			result.Fail(kernel.EvidenceFailure(err))
		}
	}
	if result.Verdict != envelope.Allow {
		fmt.Fprintf(os.Stderr, "talos: %s: %s\n", result.Reason, result.Message)
	}
	for _, event := range append(result.Flags, result.EndedBy) {
		if notice := notices[event]; notice != "" && result.Reason != envelope.Replayed {
			fmt.Fprintln(os.Stderr, "talos:", notice)
		}
	}
	if len(result.Unreached) > 0 && result.ExitCode != 0 && !slices.Contains(result.Flags, "observed") { // --explain says more
		first, next := result.Unreached[0], "check the server, and the grant with talos run --explain"
		if first.Cause == string(egress.HiddenName) {
			next = "have the client send the server's name in the clear, without ECH"
		}
		fmt.Fprintf(os.Stderr, "talos: the relay did not carry %s (%s); %s\n", envelope.Quote(first.Endpoint), envelope.Escape(first.Cause), next)
	}
	tellLayer(result)
	return exitWith(result.Status())
}

// tellLayer names the layer that was published, if any, and what to do with it.
func tellLayer(result kernel.Result) {
	if result.Layer == "" {
		return
	}
	id := fmt.Sprintf("%.12s", envelope.Escape(result.Layer.Hex()))
	next := "review it with `talos layer diff " + id + "`, then `talos layer merge " + id + "`"
	switch {
	case slices.Contains(result.Flags, layer.OutsideGrant):
		next = "it is flagged outside_grant and can never merge; see why with `talos layer diff " + id + "`"
	case slices.Contains(result.Flags, layer.OutsideClaim):
		next = "it is flagged outside_claim, so it needs `talos layer approve`; review it with `talos layer diff " + id + "`"
	case slices.Contains(result.Flags, layer.SuspectEdits):
		next = "a call in its draft was revoked or cut off, so it needs `talos layer approve`; review it with `talos layer diff " + id + "`"
	}
	fmt.Fprintf(os.Stderr, "talos: published layer %s; %s\n", id, next)
}

// notices explain what talos did to a run, by its flags and by what ended it.
var notices = map[string]string{
	"timeout":      "the run reached its time limit; raise --timeout",
	"memory":       "the run reached its memory limit; raise --memory",
	"output":       "the run reached its output limit; raise --max-output",
	"disk":         "the run was ended, and nothing published, because the state folder's disk is nearly full; make room, or discard a draft",
	"revoked":      "the run was ended by a revocation",
	"ledger":       "the run was ended because the ledger failed, so a revocation could have been missed; run `talos doctor`",
	"tampered":     "the run was ended because a denied or protected path was replaced on the host",
	"deny_absent":  "a denied path does not exist, so it hid nothing; check its spelling",
	"pids_limit":   "a fork failed at the limit on processes; raise --pids",
	"git_disarmed": "the run left Git hooks or settings that would run on the host; they were set aside as *.talos-disarmed",
	"nothing_new":  "the draft holds nothing new, so no layer was published",
}
