// Package review serves one person's questions about layers, for the command line and the server
// alike. It decides who sees what; package refs decides what moves a ref. It trusts whoever made the
// Desk to have said truly who is asking.
package review

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
	"github.com/talos/talos/kernel/refs"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// A Desk is the refs, as one user may see them. The zero user sees nothing.
type Desk struct {
	Refs    refs.Refs
	Owner   bool     // of the state folder
	Tenants []string // whose layers the user sees; "*" is any
	Name    string   // the trusted approver that the user is
	Hide    []string // from the checks
}

// A viewer is a desk's user under the policy and trust roots of the moment.
type viewer struct {
	Desk
	host policy.Export
	keys []string // those of Name that are trusted and not revoked
}

func (d Desk) viewer() (viewer, error) {
	host, err := d.Refs.Dir.Export()
	v := viewer{Desk: d, host: host}
	for _, root := range host.Trust.Keys {
		if root.Role == policy.RoleApprover && root.Name == d.Name && d.Refs.Log.CheckKey(root.Key.ID()) == nil {
			v.keys = append(v.keys, root.Key.ID())
		}
	}
	return v, err
}

func (v viewer) serves(ref string) bool {
	rules := v.host.Policy.Ref(ref)
	return v.Owner || len(v.keys) > 0 && (rules.MayReview(v.Name) || rules.MayWaive(v.Name) || rules.MayMerge(v.Name))
}

// sees goes by the leaf that the layer came of, and returns the ref that the layer was made for.
func (v viewer) sees(id envelope.Digest) (ref string, ok bool) {
	mentions, _ := v.Refs.Log.Mentions(id)
	i := slices.IndexFunc(mentions, func(m ledger.Mention) bool {
		return m.Leaf.Type == envelope.LeafVerdict || m.Leaf.Type == envelope.LeafAuthored
	})
	if i < 0 {
		return "", v.Owner
	}
	leaf := mentions[i].Leaf
	own := len(v.keys) > 0 && leaf.Principal == v.Name
	if leaf.Type == envelope.LeafVerdict {
		own = slices.Contains(v.Tenants, "*") || slices.Contains(v.Tenants, leaf.Tenant)
	}
	return leaf.Ref, own || v.serves(leaf.Ref)
}

// find returns the question with its layer's whole id. What the user may not see does not exist.
func (d Desk) find(q wire.Review) (viewer, wire.Review, error) {
	v, err := d.viewer()
	if err != nil {
		return v, q, err
	}
	var ref string
	d.Refs.Visible = func(id envelope.Digest) bool {
		of, ok := v.sees(id)
		if ok {
			ref = of
		}
		return ok
	}
	id, err := d.Refs.Resolve(q.Layer)
	if q.Layer = string(id); err == nil && q.Ref != "" && q.Ref != ref && !v.serves(q.Ref) {
		err = errNotEntitled("you review no ref " + envelope.Quote(q.Ref))
	}
	return v, q, err
}

func errNotEntitled(cause string) error {
	return envelope.Refuse(envelope.NotEntitled, cause, "ask the server's operator for --reviewer USER=NAME, with a name that the ref's policy lists")
}

// List returns the layers that were made for q.Ref or merged into it, or all of them, the oldest first.
func (d Desk) List(_ context.Context, q wire.Review) ([]wire.Summary, error) {
	v, err := d.viewer()
	if err != nil {
		return nil, err
	}
	d.Refs.Visible = func(id envelope.Digest) bool {
		_, ok := v.sees(id)
		return ok
	}
	all, err := d.Refs.List(q.Ref)
	if !d.Owner && envelope.ReasonOf(err) == envelope.UnknownRef {
		return nil, nil
	}
	return all, err
}

// Show says how a layer stands with a ref.
func (d Desk) Show(_ context.Context, q wire.Review) (wire.Status, error) {
	_, status, err := d.open(q)
	return status, err
}

func (d Desk) open(q wire.Review) (*layer.Layer, wire.Status, error) {
	_, q, err := d.find(q)
	if err != nil {
		return nil, wire.Status{}, err
	}
	l, openErr := d.Refs.Open(q.Layer)
	s, err := d.Refs.Show(q.Layer, q.Ref)
	if err := cmp.Or(openErr, err); err != nil {
		return nil, wire.Status{}, err
	}
	if !d.readsAll(l) {
		s = withheld(s)
	}
	return l, s, nil
}

func stepOf(q wire.Review) refs.Step {
	return refs.Step{Act: refs.Act(q.Act), Layer: q.Layer, Ref: q.Ref, Checks: q.Checks}
}

// Text returns what to sign for a step.
func (d Desk) Text(_ context.Context, q wire.Review) (wire.Signable, error) {
	_, q, err := d.find(q)
	if err != nil {
		return wire.Signable{}, err
	}
	s, text, err := d.Refs.Text(stepOf(q))
	return wire.Signable{Step: wire.Review{Act: q.Act, Layer: s.Layer, Ref: s.Ref, Checks: s.Checks}, Namespace: s.Act.Namespace(), Text: string(text)}, err
}

// signed finds a step's layer, and demands that a reviewer's signature is by the user's own key. So
// one that was copied or stolen is of no use to another user.
func (d Desk) signed(q wire.Review) (wire.Review, error) {
	v, q, err := d.find(q)
	if err != nil || d.Owner || q.Act == string(refs.Sign) {
		return q, err
	}
	s, text, err := d.Refs.Text(stepOf(q))
	if err != nil {
		return q, err
	}
	if len(v.keys) == 0 {
		return q, errNotEntitled("your user is bound to no trusted approver")
	}
	// Refs refuses, and logs, a signature that is missing or does not open.
	if opened, err := envelope.OpenText([]byte(q.Signature), s.Act.Namespace(), text); err == nil && !slices.Contains(v.keys, opened.Key.ID()) {
		return q, envelope.Refuse(envelope.NotEntitled, "that is no key of "+envelope.Quote(d.Name)+", whom your user is bound to", "sign with your own key")
	}
	return q, nil
}

// Submit logs a signature, an approval or a waiver, and says whose it is.
func (d Desk) Submit(_ context.Context, q wire.Review) (envelope.Signer, error) {
	if !slices.Contains([]refs.Act{refs.Sign, refs.Approve, refs.Waive}, refs.Act(q.Act)) {
		return envelope.Signer{}, envelope.Refuse(envelope.BadInput, "there is nothing to submit for "+envelope.Quote(q.Act), "the acts are sign, approve and waive")
	}
	q, err := d.signed(q)
	if err != nil {
		return envelope.Signer{}, err
	}
	return d.Refs.Submit(stepOf(q), []byte(q.Signature))
}

// Merge asks for a merge. The policy's refusal is also in the answer, beside what the checks printed.
func (d Desk) Merge(ctx context.Context, q wire.Review) (wire.Merge, error) {
	q.Act = string(refs.Merge)
	q, err := d.signed(q)
	if err != nil {
		return wire.Merge{}, err
	}
	var output tail
	m, err := d.Refs.Merge(ctx, refs.Ask{Layer: q.Layer, Ref: q.Ref, Owner: d.Owner, Signature: []byte(q.Signature), Output: &output, Hide: d.Hide})
	if refusal, ok := errors.AsType[*envelope.Refusal](err); ok {
		return wire.Merge{Output: output.kept, Refused: (*wire.Lack)(refusal)}, err
	}
	m.Output = output.kept
	return m, err
}

// A tail keeps the last 64 KiB.
type tail struct {
	mu   sync.Mutex
	kept []byte
}

func (t *tail) Write(data []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.kept = append(t.kept, data...)
	t.kept = t.kept[max(len(t.kept)-64<<10, 0):]
	return len(data), nil
}

// Instructions returns the prompt behind a layer, to the state's owner and to the reviewers of its ref.
func (d Desk) Instructions(_ context.Context, q wire.Review) (wire.Instructions, error) {
	v, q, err := d.find(q)
	if err != nil {
		return wire.Instructions{}, err
	}
	l, err := d.Refs.Open(q.Layer)
	if err != nil {
		return wire.Instructions{}, err
	}
	if !d.Owner && (len(v.keys) == 0 || !v.host.Policy.Ref(l.Ref).MayReview(d.Name)) {
		return wire.Instructions{}, errNotEntitled("only the reviewers of ref " + envelope.Quote(l.Ref) + " may read the instructions")
	}
	var text []byte
	if err = fs.ErrNotExist; l.InstructionsDigest != "" {
		text, err = d.Refs.Dir.Instructions(l.InstructionsDigest)
	}
	if errors.Is(err, fs.ErrNotExist) {
		err = envelope.Refuse(envelope.BadInput, "no instructions are stored for this layer", "give them to the run with --instructions FILE")
	}
	return wire.Instructions{Digest: l.InstructionsDigest, Text: strings.ToValidUTF8(string(text), "\uFFFD")}, err
}
