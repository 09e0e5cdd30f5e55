package refs

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/layer/report"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// An Act is something that a person signs about a layer.
type Act string

// The acts.
const (
	Sign    Act = "sign"
	Approve Act = "approve"
	Waive   Act = "waive"
	Merge   Act = "merge" // asks for one
)

// Namespace returns that of the act's SSH signatures, so that none counts for anything else.
func (a Act) Namespace() string { return envelope.LayerNamespace + string(a) }

func (a Act) sentence() string {
	switch a {
	case Sign:
		return "I am the author of this layer."
	case Approve:
		return "I approve this layer for this ref."
	case Waive:
		return "This layer may be merged into this ref without passing these checks."
	case Merge:
		return "I ask for this layer to be merged into this ref."
	}
	return ""
}

// actOf returns what the signature in a leaf is for.
func actOf(kind envelope.LeafType) Act {
	switch kind {
	case envelope.LeafAuthored, envelope.LeafSigned:
		return Sign
	case envelope.LeafApproved:
		return Approve
	case envelope.LeafWaived:
		return Waive
	}
	return ""
}

// A Step is an act, and what it is about.
type Step struct {
	Act    Act      `json:"act"`
	Layer  string   `json:"layer"`            // its id, or the start of it
	Ref    string   `json:"ref,omitzero"`     // by default the manifest's
	Checks []string `json:"checks,omitempty"` // of a waiver; by default those that last failed
}

// text is what a person reads and signs. All but the target and the checks follows from the id.
func text(act Act, l *layer.Layer, ref string, checks []string, audience string) []byte {
	var out bytes.Buffer
	line := func(label string, values ...string) {
		for _, value := range values {
			fmt.Fprintf(&out, "%-12s%s\n", label+":", value)
		}
	}
	fmt.Fprintf(&out, "talos layer %s, version 1\n%s\n\n", act, act.sentence())
	line("ref", envelope.Quote(ref))
	line("check", checks...)
	line("author", envelope.Escape(l.Author.Kind)+" "+envelope.Quote(l.Author.Principal))
	line("made", time.UnixMilli(l.Time).UTC().Format(time.RFC3339))
	line("intent", envelope.Quote(l.Intent))
	line("changes", fmt.Sprint(len(l.Changes)))
	for _, flag := range l.Flags {
		line("flag", envelope.Escape(flag))
	}
	line("audience", audience)
	line("layer", string(l.ID))
	return out.Bytes()
}

// Text fills in a step's defaults, and returns the text to sign for it.
func (r Refs) Text(s Step) (Step, []byte, error) {
	c, s, err := r.step(s)
	if err != nil {
		return s, nil, err
	}
	return s, text(s.Act, c.layer, c.ref, s.Checks, c.host.Audience), nil
}

func (r Refs) step(s Step) (*candidate, Step, error) {
	if s.Act.sentence() == "" || s.Act != Waive && len(s.Checks) > 0 {
		return nil, s, envelope.Refuse(envelope.BadInput, "that is no step of a layer", "the acts are sign, approve, waive and merge, and only a waiver names checks")
	}
	c, err := r.candidate(s.Layer, s.Ref)
	if err != nil {
		return nil, s, err
	}
	if s.Act == Waive && len(s.Checks) == 0 {
		for _, check := range c.checkStates() {
			if check.State == report.Failed || check.State == report.NotRun {
				s.Checks = append(s.Checks, check.Name)
			}
		}
		if len(s.Checks) == 0 {
			return nil, s, envelope.Refuse(envelope.BadInput, "no check that is not waived has failed for this layer", "try the merge first, or name the check")
		}
	}
	for _, name := range s.Checks {
		if _, known := c.rules.Checks[name]; !known {
			return nil, s, envelope.Refuse(envelope.BadInput, fmt.Sprintf("ref %s has no check %s", c.ref, envelope.Quote(name)), "see `talos layer show "+Short(c.layer.ID)+"`")
		}
	}
	return c, Step{s.Act, string(c.layer.ID), c.ref, slices.Compact(slices.Sorted(slices.Values(s.Checks)))}, nil
}

// Submit logs a signature, an approval or a waiver, given the signature over its text, and says whose it is.
func (r Refs) Submit(s Step, signature []byte) (envelope.Signer, error) {
	kind := map[Act]envelope.LeafType{Sign: envelope.LeafSigned, Approve: envelope.LeafApproved, Waive: envelope.LeafWaived}[s.Act]
	if kind == "" {
		return envelope.Signer{}, envelope.Refuse(envelope.BadInput, "only sign, approve and waive are submitted", "send the signature for a merge with the merge")
	}
	c, s, err := r.step(s)
	if err != nil {
		return envelope.Signer{}, err
	}
	by, armored, err := c.entitled(s.Act, s.Checks, signature)
	if err := cmp.Or(err, c.unattested); err != nil {
		return by, c.decline(s.Act, by, err)
	}
	signed := c.leaf(kind, by)
	signed.Check, signed.Signature = strings.Join(s.Checks, " "), armored
	if s.Act != Sign { // an auditor has no manifest to make it of
		signed.Text = string(text(s.Act, c.layer, c.ref, s.Checks, c.host.Audience))
	}
	return by, r.Log.Note(signed)
}

// signer returns the trusted key, of an approver or an issuer, with this fingerprint.
func signer(trust policy.Trust, keyID string) (policy.Root, error) {
	for _, role := range []policy.Role{policy.RoleApprover, policy.RoleIssuer} {
		if root, ok := trust.Find(role, keyID); ok {
			return root, nil
		}
	}
	return policy.Root{}, envelope.Refuse(envelope.NotEntitled, "key "+keyID+" is not trusted", "add its public key with `talos trust add --role approver`")
}

// entitled checks a signature, and that its key may do the act today. With a refusal it still says who
// signed, as far as that is proved.
func (c *candidate) entitled(act Act, checks []string, signature []byte) (by envelope.Signer, armored string, err error) {
	opened, err := envelope.OpenText(signature, act.Namespace(), text(act, c.layer, c.ref, checks, c.host.Audience))
	if err != nil {
		return by, "", envelope.Refuse(envelope.BadSignature, "the signature is not valid: "+err.Error(), "sign the text for this layer and ref again")
	}
	root, err := signer(c.host.Trust, opened.Key.ID())
	by = envelope.Signer{Name: root.Name, Key: opened.Key.ID()}
	return by, opened.Armored, cmp.Or(err, c.Log.CheckKey(by.Key), c.may(act, root))
}

func (c *candidate) isAuthor(name string) bool {
	return name == c.layer.Author.Principal || name == c.origin.Leaf.Issuer
}

func (c *candidate) may(act Act, root policy.Root) error {
	name, list, listed := envelope.Quote(root.Name), "reviewers", c.rules.MayReview(root.Name)
	switch author := c.isAuthor(root.Name) || root.Key.ID() == c.origin.Leaf.Key; {
	case act == Sign && author:
		return nil
	case act == Sign:
		return envelope.Refuse(envelope.NotEntitled, name+" is not the layer's author or issuer", "approve it instead")
	case author && (act == Approve || act == Waive):
		return envelope.Refuse(envelope.SelfApproval, name+" is the layer's author or issuer", "have someone else "+string(act))
	case act == Waive:
		list, listed = "waivers", c.rules.MayWaive(root.Name)
	case act == Merge:
		list, listed = "mergers", c.rules.MayMerge(root.Name)
	}
	if !listed || root.Role != policy.RoleApprover {
		return envelope.Refuse(envelope.NotEntitled, fmt.Sprintf("%s is no approver among the %s of ref %s", name, list, c.ref),
			"have one of them "+string(act)+", or change the ref's "+list+" in policy.toml")
	}
	return nil
}

// A mark is a step that the log holds, and its leaf.
type mark struct {
	report.Mark
	entry ledger.Entry
}

// judgeMarks verifies again what the log holds for the target ref.
func (c *candidate) judgeMarks() {
	for _, m := range c.mentions {
		act := actOf(m.Leaf.Type)
		if act == "" || m.Leaf.Ref != c.ref {
			continue
		}
		judged := report.Mark{Act: string(act), By: envelope.Signer{Name: m.Leaf.Principal, Key: m.Leaf.Key}, Time: m.Leaf.Time, Checks: strings.Fields(m.Leaf.Check)}
		by, _, err := c.entitled(act, judged.Checks, []byte(m.Leaf.Signature))
		if err = cmp.Or(m.Revoked, err); err != nil {
			judged.Void = lackOf(err).Cause
		} else if by != judged.By {
			judged.Void = "its key is now trusted under another name"
		}
		c.marks = append(c.marks, mark{judged, m.Entry})
	}
}

// counted returns one mark for each person who did the act, about the check if there is one.
func (c *candidate) counted(act Act, check string) (marks []mark) {
	for _, m := range c.marks {
		again := slices.ContainsFunc(marks, func(other mark) bool { return other.By.Name == m.By.Name })
		if m.Act == string(act) && m.Void == "" && !again && (check == "" || slices.Contains(m.Checks, check)) {
			marks = append(marks, m)
		}
	}
	return marks
}
