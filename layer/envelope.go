package layer

import (
	"cmp"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

// ManifestOf returns the members of a manifest that the envelope of its run decides.
func ManifestOf(e *envelope.Envelope) Manifest {
	p := e.Payload()
	m := Manifest{Ref: p.Ref, Author: Author{Kind: Agent, Principal: cmp.Or(p.Agent, p.Issuer)}, Intent: p.Intent, Envelope: e.Digest(), InstructionsDigest: p.InstructionsDigest}
	m.Grant, m.Denies, m.ScopeClaim = TermsOf(p)
	return m
}

// TermsOf returns a payload's layer capabilities. Without a claim of its own, it claims its grant.
func TermsOf(p envelope.Payload) (grant, denies, claim []string) {
	overRef := func(list []string) []string {
		parsed, _ := policy.ParseCapabilities(list) // an envelope whose lists do not parse never runs
		return parsed.OverRef().Strings()
	}
	if claim = p.Claims; len(claim) == 0 {
		claim = p.Grant
	}
	return overRef(p.Grant), overRef(p.Denies), overRef(claim)
}
