package evidence

import (
	"maps"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
)

// maxSkew is the most, in milliseconds, by which a policy lets an issuer's clock differ.
const maxSkew = 60 * 60 * 1000

// checkChain judges again what the host says it judged, and returns the payload of the envelope, if
// there is one.
func (a *audit) checkChain(x *Execution) (envelope.Payload, *fault) {
	shape := checkShape(x)
	if x.Envelope == nil {
		return envelope.Payload{}, worst(shape, agree(!x.Consumed && len(x.Approvals)+len(x.Approvers) == 0, "it has a consumption or an approval, but no envelope"))
	}
	e, err := envelope.OpenDSSE(*x.Envelope, a.issuers)
	if err != nil {
		return envelope.Payload{}, refused(err)
	}
	p := e.Payload()
	bad := worst(shape, a.checkApprovals(x, e),
		agree(x.EnvelopeDigest == e.Digest() && x.Salt == p.Nonce && x.Envelope.Signatures[0].KeyID == e.Key().ID(), "it names another envelope than it holds"))
	if x.Consumed {
		bad = worst(bad, checkAuthorized(x, p))
	}
	return p, bad
}

// refused gives a status to the refusal of an embedded envelope or approval.
func refused(err error) *fault {
	switch reason := envelope.ReasonOf(err); reason {
	case envelope.UntrustedKey:
		return fail(NotRun, "its envelope is signed by no issuer of the trust file")
	case envelope.UntrustedApprover:
		return fail(NotRun, "an approval is signed by no approver of the trust file")
	case envelope.BadSignature:
		return fail(Tampered, "the issuer's signature does not match the envelope")
	case envelope.BadApproval:
		return fail(Tampered, "an approval does not sign this envelope and request")
	default:
		return fail(Contradictory, "talos refuses the envelope or an approval that it holds: "+string(reason))
	}
}

func checkShape(x *Execution) *fault {
	allowed, run := x.Verdict == envelope.Allow, x.Run
	return worst(
		agree(allowed || x.Verdict == envelope.Deny || x.Verdict == envelope.Error, "its verdict is unknown"),
		agree(x.Reason != "" && allowed == (x.Reason == envelope.Authorized), "its reason does not go with its verdict"),
		agree(x.EnvelopeDigest.Valid(), "it names no envelope"),
		agree(!allowed || run != nil, "it says ALLOW, but has no run"),
		agree(x.Layer == nil || allowed && x.Layer.ID.Valid() && run != nil && run.EndedBy != "revoked" && run.EndedBy != "ledger", "it names a layer, but no allowed run that could publish one"),
		agree(x.Refused == nil || x.Reason == envelope.OutsideGrant, "it names a refused op, but another reason"),
		agree(x.Consumed || run == nil, "it has a run, but no consumption"),
		agree(!x.Consumed || x.Verdict != envelope.Deny, "it says DENY, but has a consumption"),
		agree(run == nil || ending(run.EndedBy) != "" && run.Stdout.valid() && run.Stderr.valid() && (run.Stdin == nil || run.Stdin.valid()),
			"its run has no known ending, or a stream without a digest"),
	)
}

func (s Stream) valid() bool { return s.Digest.Valid() && s.Bytes >= 0 }

func (a *audit) checkApprovals(x *Execution, e *envelope.Envelope) *fault {
	if x.Request == nil {
		return agree(len(x.Approvals)+len(x.Approvers) == 0, "it has an approval, but no request")
	}
	var files [][]byte
	for _, approval := range x.Approvals {
		files = append(files, []byte(approval))
	}
	approvers, _, err := a.Trust.Approvers(e, *x.Request, files)
	if err != nil {
		return refused(err)
	}
	return agree(slices.Equal(approvers, x.Approvers), "the approvers that it names are not those who signed")
}

// checkAuthorized holds for every consumption. A refusal need not pass it: what fails here is why
// it was refused.
func checkAuthorized(x *Execution, p envelope.Payload) *fault {
	if x.Request == nil || x.Controls == nil && !x.Request.Kind.Workerless() {
		return fail(Contradictory, "it has a consumption, but no request or no measured controls")
	}
	digest, err := x.Request.Digest()
	fileAction := x.Request.Kind != envelope.KindArgv
	var missing []string
	if x.Controls != nil {
		missing = x.Controls.Missing()
	}
	return worst(
		agree(err == nil && digest == p.RequestDigest, "the request is not the one that the envelope authorises"),
		agree(x.Identity == p.Identity, "the tenant, agent or session is not the envelope's"),
		agree(x.Audience == p.Audience, "the envelope is for another ledger"),
		agree(p.IssuedAt-maxSkew <= x.Time && x.Time < p.ExpiresAt, "the envelope was consumed outside its validity window"),
		agree(x.PolicyDigest.Valid() && (x.PolicyDigest != p.PolicyDigest || x.PolicyVersion == p.PolicyVersion), "it has no policy, or gives the envelope's another version"),
		agree(p.Approvals <= x.ApprovalsRequired && x.ApprovalsRequired <= len(x.Approvers), "it has fewer approvals than were required"),
		agree(fileAction || x.Executable != nil && x.Executable.Digest.Valid(), "it does not say which executable ran"),
		agree(fileAction || p.ExecutableDigest == "" || x.Executable != nil && x.Executable.Digest == p.ExecutableDigest, "the executable is not the one that the envelope pins"),
		agree(x.Run == nil || x.Run.Stdin == nil || x.Request.Stdin == envelope.StdinStream, "the run read a stream that the request does not declare"),
		agree(x.Run == nil || x.Run.Network.within(p), "it lists a destination as allowed that the grant does not allow"),
		agree(x.Layer == nil || p.Ref != "" && x.Layer.Ref == p.Ref, "its layer is for another ref than the envelope names"),
		agree(x.Layer == nil || x.Request.Draft == "" || x.Request.Kind == envelope.KindPublish, "it names a layer, but its request publishes none"),
		agree(len(missing) == 0, "the worker lacked required controls: "+strings.Join(missing, ", ")),
	)
}

// checkSecrets reads only the members that hold free text. Digests and base64 could match by chance,
// and an envelope that holds a credential does not open.
func checkSecrets(x *Execution) *fault {
	texts := []string{x.Identity.Tenant, x.Identity.Agent, x.Identity.Session, string(x.Reason)}
	if r := x.Request; r != nil {
		texts = slices.AppendSeq(append(append(texts, r.Argv...), r.Cwd, r.Path, r.Draft), maps.Keys(r.Env))
		for _, member := range r.Model.Members() {
			texts = append(texts, member.Text)
		}
		for _, value := range r.Env {
			if !value.Valid() {
				return fail(SecretFound, "the value of a variable stands in it, not a digest")
			}
		}
	}
	if x.Executable != nil {
		texts = append(texts, x.Executable.Path)
	}
	if x.Run != nil {
		texts = append(texts, x.Run.Flags...)
		for _, d := range x.Run.Network.listed() {
			texts = append(texts, d.Host, d.Cause)
		}
	}
	if slices.ContainsFunc(texts, envelope.LooksSecret) {
		return fail(SecretFound, "an argument, path, name or flag in it looks like a credential")
	}
	return nil
}
