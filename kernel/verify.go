package kernel

import (
	"fmt"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

// Input is everything that Verify judges by.
type Input struct {
	// From the caller, and not trusted.
	Envelope  []byte
	Approvals [][]byte
	Identity  envelope.Identity
	Request   envelope.Request

	// From the host.
	Host       policy.Export
	PastPolicy func(envelope.Digest) *policy.Policy // nil, or finds a predecessor of Host.Policy
	Now        time.Time
}

// A Finding is what Verify established: all of it on success, and for a refusal as far as it got.
type Finding struct {
	envelope  *envelope.Envelope
	payload   envelope.Payload
	request   *envelope.PublicRequest
	bound     bool // the envelope is for this ledger, this caller and this request
	policies  []*policy.Policy
	terms     policy.Terms
	approvers []envelope.Signer
	approvals []string
	passed    bool
}

// Verify decides whether an envelope authorises a request. It reads nothing but its input. Only the
// ledger can tell whether the envelope is still unused and unrevoked.
func Verify(in Input) (Finding, error) {
	var f Finding
	for _, check := range []func(*Finding, *Input) error{
		checkSignature, // T1, T2
		checkBinding,   // T3, T4
		checkPolicy,    // T6
		checkWindow,    // T6
		checkGrant,     // T1, T3, T9
		checkApprovals, // T8
	} {
		if err := check(&f, &in); err != nil {
			return f, err
		}
	}
	f.passed = true
	return f, nil
}

func checkSignature(f *Finding, in *Input) (err error) {
	if f.envelope, err = envelope.Open(in.Envelope, in.Host.Trust.Issuers()); err == nil {
		f.payload = f.envelope.Payload()
	}
	return err
}

func checkBinding(f *Finding, in *Input) error {
	if f.payload.Audience != in.Host.Audience {
		return envelope.Refuse(envelope.AudienceMismatch, "the envelope is for another ledger", "authorize it again, against this host's current `talos policy export`")
	}
	for _, name := range []struct {
		reason               envelope.Reason
		flag, signed, caller string
	}{
		{envelope.TenantMismatch, "tenant", f.payload.Tenant, in.Identity.Tenant},
		{envelope.AgentMismatch, "agent", f.payload.Agent, in.Identity.Agent},
		{envelope.SessionMismatch, "session", f.payload.Session, in.Identity.Session},
	} {
		if name.signed != name.caller {
			return envelope.Refuse(name.reason, "the envelope is for another "+name.flag, "pass the --"+name.flag+" that it was authorised for")
		}
	}
	request, err := f.envelope.Covers(in.Request)
	if err == nil {
		f.request, f.bound = &request, true
	}
	return err
}

// checkPolicy settles which policies the grant must fit: the current one, and the predecessor too if
// the envelope was issued under that.
func checkPolicy(f *Finding, in *Input) error {
	pinned, digest := in.Host.Policy, f.payload.PolicyDigest
	f.policies = []*policy.Policy{pinned}
	if digest != pinned.Digest() && pinned.AcceptsPrevious(digest, in.Now) && in.PastPolicy != nil {
		pinned = in.PastPolicy(digest)
		f.policies = append(f.policies, pinned)
	}
	if pinned == nil || digest != pinned.Digest() || f.payload.PolicyVersion != pinned.Version {
		return envelope.Refuse(envelope.StalePolicy, "the envelope was issued under another policy", "authorize it again, against this host's current `talos policy export`")
	}
	return nil
}

// earliestClock is before any build of talos. A clock that shows less was never set.
const earliestClock = 1767225600 // 2026-01-01

func checkWindow(f *Finding, in *Input) error {
	issued, expires := time.UnixMilli(f.payload.IssuedAt).UTC(), time.UnixMilli(f.payload.ExpiresAt).UTC()
	switch {
	case in.Now.Unix() < earliestClock:
		return envelope.Refuse(envelope.NoClock, "this host's clock is not set", "set it, then try again")
	case issued.After(in.Now.Add(in.Host.Policy.Skew())):
		return envelope.Refuse(envelope.NotYetValid, "the envelope is dated "+issued.Format(time.RFC3339), "check the clocks of the issuer and this host")
	case !in.Now.Before(expires):
		return envelope.Refuse(envelope.Expired, "the envelope expired at "+expires.Format(time.RFC3339), "authorize the operation again")
	}
	return nil
}

func checkGrant(f *Finding, in *Input) error {
	for _, p := range f.policies {
		terms, err := p.Judge(f.payload, *f.request, in.Host.Home)
		if err != nil {
			return err
		}
		terms.Approvals = max(terms.Approvals, f.terms.Approvals)
		f.terms = terms
	}
	return nil
}

func checkApprovals(f *Finding, in *Input) error {
	approvers, approvals, err := in.Host.Trust.Approvers(f.envelope, *f.request, in.Approvals)
	if err != nil {
		return err
	}
	for _, approver := range approvers {
		for _, p := range f.policies {
			if !p.MayApprove(approver.Name) {
				return envelope.Refuse(envelope.UntrustedApprover, "the policy does not let "+envelope.Quote(approver.Name)+" approve", "ask one of the approvers that it lists")
			}
		}
	}
	if f.approvers, f.approvals = approvers, approvals; len(approvers) < f.terms.Approvals {
		what := "the envelope"
		for _, c := range f.terms.Grant.Allow {
			if in.Host.Policy.ApprovalsFor(policy.Grant{Allow: policy.Capabilities{c}}, in.Host.Home) > len(approvers) {
				what = fmt.Sprintf("the %s capability %s", in.Host.Policy.Risk(c, in.Host.Home), envelope.Quote(c.String()))
			}
		}
		return envelope.Refuse(envelope.ApprovalRequired,
			fmt.Sprintf("%s needs approval by %d trusted approver(s), and has %d", what, f.terms.Approvals, len(approvers)),
			"grant less, or get one with `talos approve` (--approve-with for `run`) from a key added by `talos trust add --role approver`")
	}
	return nil
}
