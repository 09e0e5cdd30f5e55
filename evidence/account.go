package evidence

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

// account tells what a checked statement says. The inclusion is nil if the bundle has no proof.
func (a *audit) account(x *Execution, p envelope.Payload, host policy.Root, in *Inclusion) []string {
	account := []string{fmt.Sprintf("At %s, agent %s of tenant %s, in session %s, asked %s.", moment(x.Time),
		envelope.Quote(x.Identity.Agent), envelope.Quote(x.Identity.Tenant), envelope.Quote(x.Identity.Session), asked(x.Request))}
	if x.Envelope != nil {
		account = append(account, granted(p))
	}
	for _, approver := range x.Approvers {
		account = append(account, fmt.Sprintf("%s approved it with key %s.", envelope.Quote(approver.Name), approver.Key))
	}
	account = append(account, decided(x))
	if x.Consumed {
		if x.PolicyDigest != p.PolicyDigest {
			account = append(account, fmt.Sprintf("Policy version %d was in force, and accepted envelopes of the earlier policy.", x.PolicyVersion))
		}
		if x.Executable != nil {
			account = append(account, executed(*x.Executable, p))
		}
		if x.Controls != nil {
			account = append(account, confined(*x.Controls))
		}
	}
	if x.Run != nil {
		account = append(append(account, ended(*x.Run)), x.Run.Network.account()...)
	}
	if op := x.Refused; op != nil {
		account = append(account, fmt.Sprintf("The grant lacks %s, which it needed.", envelope.Quote(op.Lacking)))
	}
	if l := x.Layer; l != nil {
		account = append(account, fmt.Sprintf("It published layer %s for ref %s, with %s.", envelope.Escape(string(l.ID)), envelope.Quote(l.Ref), cmp.Or(list(l.Flags, " and "), "no flag")))
	}
	if in == nil {
		return append(account, fmt.Sprintf("Host %s signed this.", envelope.Quote(host.Name)))
	}
	account = append(account, fmt.Sprintf("Host %s signed this, and holds it as entry %d of its log.", envelope.Quote(host.Name), in.Index))
	for _, given := range a.logs {
		if given.log != nil && x.Consumed {
			account = append(account, given.log.revocationsOf(x.leaf(p, nil))...)
		}
	}
	return account
}

func moment(milliseconds int64) string {
	return time.UnixMilli(milliseconds).UTC().Format(time.RFC3339)
}

// list quotes values, as many as a reader can take in.
func list(values []string, separator string) string {
	const room = 2000
	var out strings.Builder
	for i, value := range values {
		if i > 0 {
			out.WriteString(separator)
		}
		if out.Len()+len(value) > room {
			return fmt.Sprintf("%s[%d more in the bundle]", out.String(), len(values)-i)
		}
		out.WriteString(envelope.Quote(value))
	}
	return out.String()
}

func asked(r *envelope.PublicRequest) string {
	switch {
	case r == nil:
		return "for something that is not a valid request"
	case r.Kind.OnDraft():
		return "for " + string(r.Kind) + " of draft " + envelope.Quote(r.Draft)
	case r.Kind != envelope.KindArgv:
		text := "for " + envelope.Escape(string(r.Kind)) + " on " + envelope.Quote(r.Path)
		for _, member := range r.Model.Members() {
			text += ", " + member.Name + " " + envelope.Quote(strings.Trim(member.Text, `"`))
		}
		return text
	}
	text := "to run " + list(r.Argv, " ")
	if len(r.Hidden) > 0 {
		text += fmt.Sprintf(" (digests stand for the arguments at %v)", r.Hidden[:min(len(r.Hidden), 100)])
	}
	if r.Cwd != "" {
		text += " in " + envelope.Quote(r.Cwd)
	}
	if len(r.Env) > 0 {
		text += ", setting " + list(slices.Sorted(maps.Keys(r.Env)), ", ")
	}
	if r.Stdin != envelope.StdinNone {
		text += ", with " + envelope.Escape(string(r.Stdin)) + " input"
	}
	if r.TTY {
		text += ", on a terminal"
	}
	return text
}

func granted(p envelope.Payload) string {
	grant := "no capability"
	if len(p.Grant) > 0 {
		grant = list(p.Grant, ", ")
	}
	if len(p.Denies) > 0 {
		grant += ", except " + list(p.Denies, ", ")
	}
	if p.Ref != "" {
		grant += ", with ref " + envelope.Quote(p.Ref)
	}
	return fmt.Sprintf("Issuer %s signed an envelope (decision %s, policy version %d, valid until %s) that grants %s.",
		envelope.Quote(p.Issuer), envelope.Quote(p.Decision), p.PolicyVersion, moment(p.ExpiresAt), grant)
}

func decided(x *Execution) string {
	reason := envelope.Escape(string(x.Reason))
	switch {
	case x.Verdict == envelope.Allow:
		return "talos allowed it (ALLOW) and consumed the envelope."
	case x.Verdict == envelope.Deny:
		return "talos refused it (DENY, " + reason + "); this attempt ran nothing and consumed nothing."
	case x.Consumed:
		return "talos consumed the envelope and then failed (ERROR, " + reason + "); the request may have run, wholly or in part."
	default:
		return "talos failed (ERROR, " + reason + "); this attempt ran nothing."
	}
}

func executed(file Executable, p envelope.Payload) string {
	pin := "as the envelope pins it"
	if p.ExecutableDigest == "" {
		pin = "which the envelope does not pin"
	}
	return fmt.Sprintf("The executable was %s, %s, %s.", envelope.Quote(file.Path), envelope.Escape(string(file.Digest)), pin)
}

func confined(c Controls) string {
	sockets := "blocked"
	if !c.HostSocketsBlocked {
		sockets = "not blocked"
	}
	return fmt.Sprintf("The worker, on Linux %s, had 7 new namespaces, host uid %d, no capabilities, no_new_privs, a seccomp filter, "+
		"Landlock ABI %d (host sockets in granted folders %s) and %s limits.", envelope.Escape(c.Kernel), c.HostUID, c.LandlockABI, sockets, c.Limits)
}

func ended(run Run) string {
	text := fmt.Sprintf("The run %s after %d ms, with exit code %d, %d bytes of output and %d bytes of error output",
		ending(run.EndedBy), run.EndedAt-run.StartedAt, run.ExitCode, run.Stdout.Bytes, run.Stderr.Bytes)
	if len(run.Flags) > 0 {
		text += "; talos flagged " + list(run.Flags, ", ")
	}
	return text + "."
}

// ending words each way in which a run can end, and no other.
func ending(endedBy string) string {
	switch endedBy {
	case "exit":
		return "exited"
	case "signal":
		return "was ended by a signal"
	case "timeout", "memory", "output", "disk":
		return "was ended by its " + endedBy + " limit"
	case "revoked", "cancelled":
		return "was " + endedBy
	case "ledger":
		return "was ended because the ledger failed, and so could not rule out a revocation,"
	case "tampered":
		return "was ended because a denied path was replaced on the host,"
	}
	return ""
}
