package evidence

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

// A Verifier checks evidence against a trust file. All but Trust is optional.
type Verifier struct {
	Trust       policy.Trust
	Now         time.Time     // needed with MaxAge
	MaxAge      time.Duration // a bundle judged further from Now than this is Stale
	Checkpoints []Kept
	LogDirs     []string // folders that WriteLog wrote, one for each host
}

// An audit is a Verifier with its inputs opened.
type audit struct {
	Verifier
	issuers []envelope.Issuer

	logs, kept []input
	inherited  *fault           // the worst of theirs
	users      map[runID]string // the host that consumed each envelope, by the bundles so far
}

func (v Verifier) begin() *audit {
	a := &audit{Verifier: v, issuers: v.Trust.Issuers(), users: map[runID]string{}}
	a.openInputs()
	return a
}

// Verify checks one bundle file. A fault of a checkpoint or of a log counts against it.
func (v Verifier) Verify(file []byte) Report {
	a := v.begin()
	return a.verify(file, a.inherited)
}

// verify makes every check that the ones before leave possible, since the lowest status wins.
func (a *audit) verify(file []byte, inherited *fault) Report {
	bundle, host, bad := a.openBundle(file)
	if bad != nil {
		return worst(bad, inherited).report("")
	}
	in, proofFault := openProof(bundle.Proof, logKeys{host})
	s, bad := openStatement(bundle.DSSE)
	if bad != nil {
		if report, is := a.verifySelftest(bundle, host, inherited); is {
			return report
		}
		return worst(bad, proofFault, inherited).report("")
	}
	x := &s.Predicate
	payload, chainFault := a.checkChain(x)
	content := worst(chainFault, agree(slices.Equal(s.Subject, x.subjects()), "the subjects are not those of the predicate"), checkSecrets(x))
	var place *fault
	if in != nil {
		place = a.checkPlace(host.Name, in)
		if chainFault == nil {
			content = worst(content, checkLeaf(x, payload, bundle.DSSE, in.Leaf))
		}
	}
	if content == nil {
		place = worst(place, a.checkRevokedElsewhere(host.Name, x, payload))
	}
	bad = worst(content, proofFault, place, a.checkAge(x.Time), inherited)
	report := bad.report("")
	if chainFault == nil && x.Consumed {
		report.use = &use{identify(payload.Issuer, payload.Nonce), host.Name}
	}
	if content == nil && (bad == nil || bad.status == Stale || bad.status == Incomplete) {
		report.Verdict, report.Reason, report.Account = x.Verdict, x.Reason, a.account(x, payload, host, in)
	}
	return report
}

// openBundle returns a bundle whose DSSE a trusted host signed.
func (a *audit) openBundle(file []byte) (bundle bundleFile, host policy.Root, bad *fault) {
	if len(file) > MaxBundleSize {
		return bundleFile{}, host, fail(Unreadable, "it is larger than 32 MiB, which no bundle is")
	}
	bundle, err := envelope.DecodeText[bundleFile](file)
	switch {
	case err != nil:
		return bundleFile{}, host, fail(Unreadable, "it is not a bundle: "+err.Error())
	case bundle.PayloadType == envelope.PayloadType:
		return bundleFile{}, host, fail(Unreadable, "it is an envelope, not a bundle")
	case len(bundle.Signatures) == 0:
		return bundleFile{}, host, fail(NotRun, "it is not signed")
	}
	host, trusted := a.Trust.Find(policy.RoleEvidence, bundle.Signatures[0].KeyID)
	switch {
	case !trusted:
		return bundleFile{}, host, fail(NotRun, "it is signed by no evidence key of the trust file")
	case !bundle.SignedBy(host.Key):
		return bundleFile{}, host, fail(Tampered, "the signature of host "+envelope.Quote(host.Name)+" does not match the content")
	}
	return bundle, host, nil
}

func openStatement(dsse envelope.DSSE) (statement, *fault) {
	s, err := envelope.DecodeCanonical[statement](dsse.Payload)
	if err != nil || dsse.PayloadType != PayloadType || s.Type != statementType || s.PredicateType != PredicateType || s.Predicate.Version != Version {
		return statement{}, fail(Unreadable, "what was signed is not a "+PredicateType+" statement; a newer talos may read it")
	}
	return s, nil
}

func checkLeaf(x *Execution, payload envelope.Payload, dsse envelope.DSSE, logged []byte) *fault {
	signed, err := dsse.Canonical()
	if err != nil {
		return fail(Unreadable, "the signed statement has no canonical form")
	}
	leaf, err := envelope.Canonical(x.leaf(payload, signed))
	return agree(err == nil && bytes.Equal(leaf, logged), "the log's entry is not the one for this statement")
}

// checkAge counts both ways, or a bundle that is dated ahead would stay fresh.
func (a *audit) checkAge(dated int64) *fault {
	if a.MaxAge != 0 && a.Now.Sub(time.UnixMilli(dated)).Abs() > a.MaxAge {
		return fail(Stale, fmt.Sprintf("it is dated %s, more than %s from now", moment(dated), a.MaxAge))
	}
	return nil
}
