package refs

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/layer/model"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// A candidate is a layer on its way into a ref, under the policy, trust roots and log of one moment.
type candidate struct {
	Refs
	position
	host  policy.Export
	layer *layer.Layer
	ref   string
	rules policy.Ref

	mentions   []ledger.Mention
	origin     ledger.Entry // the leaf that attests the layer
	unattested error        // or why it does not
	marks      []mark
	calls      []ledger.Entry // the verdicts of the earlier calls in its draft
	sound      bool           // none of those has been revoked

	ops       []layer.Op
	rebase    rebase
	underived error // why those two are not known
	tier      policy.Tier
	protected []string
	byAuthor  bool // its own author asks for the merge, and does not own the state
}

func (r Refs) candidate(prefix, ref string) (c *candidate, err error) {
	c = &candidate{Refs: r}
	if c.layer, err = r.Open(prefix); err != nil {
		return nil, err
	}
	c.ref = cmp.Or(ref, c.layer.Ref)
	var hostErr, positionErr error
	c.host, hostErr = r.Dir.Export()
	c.position, positionErr = r.position(c.ref)
	c.mentions, err = r.Log.Mentions(c.layer.ID)
	if err := cmp.Or(hostErr, positionErr, err); err != nil {
		return nil, err
	} else if len(c.mentions) == 0 {
		return nil, errForged("the log no longer mentions it")
	}
	c.Models = cmp.Or(c.Models, new(model.Judge))
	c.rules, c.unattested, c.underived = c.host.Policy.Ref(c.ref), c.attest(), c.derive()
	c.calls, c.sound = kernel.SoundCalls(r.Log, c.origin.Leaf.Issuer, c.layer.Calls)
	for _, op := range slices.Concat(c.ops, c.rebase.ops) {
		c.tier = max(c.tier, op.Tier(c.host.Policy))
	}
	c.protected = protected(c.rules, c.layer.Changes)
	c.judgeMarks()
	return c, nil
}

// conditions are all that a merge needs but the ref's own checks, which run only once these hold. What
// no person can cure comes first, so that nobody is asked to review in vain.
var conditions = []func(*candidate) error{
	(*candidate).notMerged,
	(*candidate).whole,
	(*candidate).attested,
	(*candidate).withinGrant,
	(*candidate).rightRef,
	(*candidate).authorAllowed,
	(*candidate).tierAllowed,
	(*candidate).fits,
	(*candidate).signed,
	(*candidate).reviewed,
}

func (c *candidate) notMerged() error {
	if slices.Contains(c.stack, c.layer.ID) || slices.Contains(mergedInto(c.mentions), c.ref) {
		return envelope.Refuse(envelope.AlreadyMerged, "ref "+c.ref+" has this layer", "see `talos ref log "+c.ref+"`")
	}
	return nil
}

func (c *candidate) whole() error { return c.layer.Verify() }

func (c *candidate) attested() error {
	_, err := c.base(c.layer)
	for _, change := range c.layer.Changes {
		if slices.ContainsFunc(strings.Split(change.Path, "/"), layer.IsGit) {
			err = errForged("it holds " + envelope.Quote(change.Path) + ", and talos puts no .git in a layer")
		}
	}
	return cmp.Or(c.unattested, err)
}

// withinGrant derives the flags again. A person's layer has no grant, and so no flag.
func (c *candidate) withinGrant() error {
	if c.underived != nil {
		return c.underived
	}
	var flags, later []string
	allow, allowErr := policy.ParseCapabilities(c.layer.Grant)
	deny, denyErr := policy.ParseCapabilities(c.layer.Denies)
	claim, claimErr := policy.ParseCapabilities(c.layer.ScopeClaim)
	grant := policy.Grant{Allow: allow, Deny: deny}
	if c.layer.Author.Kind != layer.Human {
		flags, later = layer.Flags(c.ops, grant, claim), layer.Flags(c.rebase.ops, grant, claim)
	}
	if slices.Contains(c.layer.Flags, layer.SuspectEdits) { // no op shows it; the id, which the log attests, covers it
		flags = append(flags, layer.SuspectEdits)
	}
	switch {
	case cmp.Or(allowErr, denyErr, claimErr) != nil || !slices.Equal(flags, c.layer.Flags):
		return errForged("its flags are not those that its ops earn")
	case slices.Contains(flags, layer.OutsideGrant):
		return envelope.Refuse(envelope.OutsideGrant, "the layer can never merge, since its grant lacks "+lacking(c.ops, grant), "run it again with a grant that covers its changes, and name build output as scratch in the ref's policy")
	case slices.Contains(later, layer.OutsideGrant):
		return envelope.Refuse(envelope.OutsideGrant, "on ref "+c.ref+" as it is now, the layer's grant lacks "+lacking(c.rebase.ops, grant), "make the change again on the ref as it is now")
	}
	return nil
}

// lacking names the capabilities that ops need beyond a grant.
func lacking(ops []layer.Op, grant policy.Grant) string {
	var lacks []string
	var hint string
	for _, op := range ops {
		if needed, lacked := op.Lacks(grant); lacked {
			lacks, hint = append(lacks, envelope.Quote(needed.String())), cmp.Or(hint, model.Hint(op, grant))
			if op.Part != nil {
				lacks[len(lacks)-1] += " (" + op.Sentence() + ")"
			}
		}
	}
	return few(lacks) + hint
}

// beyondClaim reports whether merging models takes an agent's layer outside its claim.
func (c *candidate) beyondClaim() bool {
	claim, _ := policy.ParseCapabilities(c.layer.ScopeClaim) // withinGrant refuses one that does not parse
	return c.layer.Author.Kind != layer.Human && slices.ContainsFunc(c.rebase.ops, func(op layer.Op) bool { return !op.PermittedBy(policy.Grant{Allow: claim}) })
}

func (c *candidate) rightRef() error {
	if c.ref == c.layer.Ref {
		return nil
	}
	issuer := c.origin.Leaf.Issuer
	if root, ok := c.host.Trust.Find(policy.RoleIssuer, c.origin.Leaf.Key); ok {
		issuer = root.Name
	}
	if !c.host.Policy.MayName(issuer, c.ref) {
		return envelope.Refuse(envelope.WrongRef, fmt.Sprintf("the layer was made for ref %s, and has no issuer whose ceiling names ref %s", envelope.Quote(c.layer.Ref), c.ref),
			"make it for that ref, or add the ref to the issuer's refs in policy.toml")
	}
	return nil
}

func (c *candidate) authorAllowed() error {
	if !slices.Contains(c.rules.Authors, c.layer.Author.Kind) {
		return envelope.Refuse(envelope.AuthorNotAllowed, fmt.Sprintf("ref %s takes no %s's layer", c.ref, envelope.Escape(c.layer.Author.Kind)),
			"merge it into another ref, or change the ref's authors in policy.toml")
	}
	return nil
}

func (c *candidate) tierAllowed() error {
	if kind := c.layer.Author.Kind; c.rules.Forbids(kind, c.tier) {
		return envelope.Refuse(envelope.TierForbidden, fmt.Sprintf("the layer has %s ops, which ref %s forbids to every %s", c.tier, c.ref, kind),
			"make it without them, or change the ref's forbid in policy.toml")
	}
	return nil
}

// fits composes the stack, which checks it, and puts the layer on top.
func (c *candidate) fits() error {
	tree, err := c.Store().Compose(c.stack)
	if err != nil {
		return err
	}
	const next = "make the change again on the ref as it is now"
	return cmp.Or(errModelConflict(c.ref, c.rebase.conflicts, next), errConflict(c.ref, tree.Apply(&layer.Layer{Changes: c.rebase.changes}), next))
}

func errConflict(ref string, paths []string, next string) error {
	if len(paths) == 0 {
		return nil
	}
	return envelope.Refuse(envelope.Conflict, "ref "+ref+" has changed meanwhile at "+named(paths), next)
}

func (c *candidate) signed() error {
	if c.rules.RequireSignature && len(c.counted(Sign, "")) == 0 {
		return envelope.Refuse(envelope.SignatureRequired, "ref "+c.ref+" wants the author's signature", "have the author or the issuer run "+c.command(Sign))
	}
	return nil
}

// needs returns how many approvals the layer needs, and why.
func (c *candidate) needs() (int, string) {
	risky := *c.rules.RiskyApprovals
	switch {
	case len(c.layer.Flags) > 0:
		return risky, "is flagged " + envelope.Escape(strings.Join(c.layer.Flags, " and "))
	case !c.sound:
		return risky, "holds the edits of a call that has been revoked since"
	case c.beyondClaim():
		return risky, "lies outside its claim on the ref as it is now"
	case c.tier == policy.Red:
		return risky, "has red ops"
	case len(c.protected) > 0:
		return risky, "changes the protected " + named(c.protected)
	case c.byAuthor && c.rules.Approvals == 0:
		return 1, "would be merged by its own author"
	}
	return c.rules.Approvals, "is for ref " + c.ref
}

func (c *candidate) reviewed() error {
	needed, why := c.needs()
	if given := len(c.counted(Approve, "")); given < needed {
		return envelope.Refuse(envelope.ReviewRequired, fmt.Sprintf("the layer %s, and has %d of the %d approvals that it needs", why, given, needed),
			"have a reviewer run "+c.command(Approve))
	}
	return nil
}

func (c *candidate) command(act Act) string {
	target := ""
	if c.ref != c.layer.Ref {
		target = " --ref " + c.ref
	}
	return fmt.Sprintf("`talos layer %s --key KEY%s %s`", act, target, Short(c.layer.ID))
}
