// Package refs decides what moves a ref, for the command line and the server alike. It trusts the
// state folder's policy and trust roots, and the order of the ledger's log. It believes a manifest only
// as far as the log attests it, and verifies every signature again whenever it counts one.
package refs

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/layer/model"
	"github.com/talos/talos/layer/report"
	"github.com/talos/talos/ledger"
)

// Refs are those of one state folder. Many goroutines and processes may use them at once.
type Refs struct {
	Dir state.Dir
	Log *ledger.Ledger

	// Visible, if set, says which layers the caller may know of. Any other is as unknown as one that does not exist.
	Visible func(envelope.Digest) bool

	// Dotenv has Create and Import take in .env files that the ref does not have yet.
	Dotenv bool

	// Models, if set, spares the calls of one command from parsing a model again. It is for one goroutine.
	Models *model.Judge

	kernel *kernel.Kernel // without one, no check can run
}

// Of returns the refs of a kernel's state folder, whose checks run in its workers.
func Of(k *kernel.Kernel) (Refs, error) {
	dir, log, err := k.State()
	return Refs{Dir: dir, Log: log, kernel: k}, err
}

// Store returns where the layers lie.
func (r Refs) Store() layer.Store { return layer.Store(r.Dir.Path(state.Layers)) }

func (r Refs) layers(prefix string) ([]envelope.Digest, error) {
	ids, err := r.Log.Layers(prefix)
	return slices.DeleteFunc(ids, func(id envelope.Digest) bool { return r.Visible != nil && !r.Visible(id) }), err
}

const minPrefix = 4

// Resolve returns the one id that begins with prefix, which may leave out "sha256:".
func (r Refs) Resolve(prefix string) (envelope.Digest, error) {
	digits := strings.TrimPrefix(prefix, "sha256:")
	if len(digits) < minPrefix || strings.Trim(digits, "0123456789abcdef") != "" {
		return "", envelope.Refuse(envelope.UnknownLayer, envelope.Quote(prefix)+" is not the start of a layer's id", "give at least 4 of its hex digits")
	}
	ids, err := r.layers("sha256:" + digits)
	if err == nil && len(ids) == 0 && (r.Visible == nil || envelope.Digest("sha256:"+digits).Valid()) { // a tenant may not search by prefix
		err = r.Log.Elsewhere("sha256:" + digits)
	}
	switch {
	case err != nil:
		return "", err
	case len(ids) == 0:
		return "", envelope.Refuse(envelope.UnknownLayer, "the log has no layer "+digits, "see `talos layer list`")
	case len(ids) > 1:
		return "", envelope.Refuse(envelope.UnknownLayer, fmt.Sprintf("%d layers begin with %s", len(ids), digits), "give more of the id")
	}
	return ids[0], nil
}

// Open returns the layer whose id begins with prefix.
func (r Refs) Open(prefix string) (*layer.Layer, error) {
	id, err := r.Resolve(prefix)
	if err != nil {
		return nil, err
	}
	return r.Store().Open(id)
}

// Short returns as much of an id as people need.
func Short(id envelope.Digest) string { return fmt.Sprintf("%.12s", id.Hex()) }

// A position is where a ref stands.
type position struct {
	tip   ledger.Tip
	stack layer.Stack
}

func (r Refs) position(ref string) (p position, err error) {
	if p.tip, err = r.Log.Tip(ref); err == nil {
		p.stack, err = r.Log.Stack(ref, p.tip)
	}
	return p, err
}

func (r Refs) compose(ref string) (position, *layer.Tree, error) {
	p, err := r.position(ref)
	if err != nil {
		return p, nil, err
	}
	tree, err := r.Store().Compose(p.stack)
	return p, tree, err
}

// Tree returns what a ref holds.
func (r Refs) Tree(ref string) (*layer.Tree, error) {
	_, tree, err := r.compose(ref)
	return tree, err
}

// base returns the stack that l was made on.
func (r Refs) base(l *layer.Layer) (layer.Stack, error) {
	p, err := r.position(l.Ref)
	for height, hash := 0, layer.Stack(nil).Hash(); err == nil; height++ {
		if hash == l.Base {
			return p.stack[:height], nil
		}
		if height == len(p.stack) {
			return nil, errForged("ref " + envelope.Quote(l.Ref) + " never stood at its base")
		}
		hash = envelope.Stacked(hash, p.stack[height])
	}
	return nil, err
}

// Before returns the tree that l was made on.
func (r Refs) Before(l *layer.Layer) (*layer.Tree, error) {
	stack, err := r.base(l)
	if err != nil {
		return nil, err
	}
	return r.Store().Compose(stack)
}

func (r Refs) summary(id envelope.Digest) (report.Summary, error) {
	mentions, err := r.Log.Mentions(id)
	if err != nil || len(mentions) == 0 {
		return report.Summary{ID: id}, err
	}
	l, damage := r.Store().Open(id)
	if damage == nil {
		return summarise(l, mentions), nil
	}
	first := mentions[0].Leaf
	return report.Summary{ID: id, Ref: first.Ref, Tenant: first.Tenant, Time: first.Time, Merged: mergedInto(mentions), Damage: damage.Error()}, nil
}

// summarise takes a layer that the log mentions. Its author is as the manifest says; Show checks that.
func summarise(l *layer.Layer, mentions []ledger.Mention) report.Summary {
	return report.Summary{
		ID: l.ID, Ref: l.Ref, Tenant: mentions[0].Leaf.Tenant, Author: l.Author, Time: l.Time, Intent: l.Intent,
		Changes: len(l.Changes), Flags: l.Flags, Merged: mergedInto(mentions),
	}
}

func mergedInto(mentions []ledger.Mention) (refs []string) {
	for _, m := range mentions {
		if m.Leaf.Type == envelope.LeafMerged {
			refs = append(refs, m.Leaf.Ref)
		}
	}
	return refs
}

func (r Refs) summaries(ids []envelope.Digest, err error) (list []report.Summary, _ error) {
	for i := 0; err == nil && i < len(ids); i++ {
		var s report.Summary
		s, err = r.summary(ids[i])
		list = append(list, s)
	}
	return list, err
}

// List returns the layers that were made for a ref or merged into it, the oldest first. Without a
// name it returns all.
func (r Refs) List(ref string) ([]report.Summary, error) {
	var unknown error
	if ref != "" {
		_, unknown = r.Log.Tip(ref)
	}
	ids, err := r.layers("")
	list, err := r.summaries(ids, cmp.Or(unknown, err))
	return slices.DeleteFunc(list, func(s report.Summary) bool { return ref != "" && s.Ref != ref && !slices.Contains(s.Merged, ref) }), err
}

// History returns a ref's layers, the oldest first, once it has checked all of them and their content.
func (r Refs) History(ref string) ([]report.Summary, error) {
	p, _, err := r.compose(ref)
	for i := 0; err == nil && i < len(p.stack); i++ {
		var l *layer.Layer
		if l, err = r.Store().Open(p.stack[i]); err == nil {
			p.stack[i], err = cmp.Or(l.RebaseOf, l.ID), l.Verify() // the log knows the reviewed one
		}
	}
	return r.summaries(p.stack, err)
}

// leaf begins the record of a step that l takes towards a ref.
func leaf(kind envelope.LeafType, l *layer.Layer, ref string, by envelope.Signer) envelope.Leaf {
	return envelope.Leaf{
		Version: envelope.LeafVersion, Type: kind, Time: time.Now().UnixMilli(),
		Ref: ref, Layer: l.ID, Flags: l.Flags, Author: l.Author.Principal, Principal: by.Name, Key: by.Key,
	}
}

// leaf also names the tenant of an agent's layer, so that an audit of the tenant finds the step.
func (c *candidate) leaf(kind envelope.LeafType, by envelope.Signer) envelope.Leaf {
	step := leaf(kind, c.layer, c.ref, by)
	step.Tenant = c.origin.Leaf.Tenant
	return step
}

// decline logs that a step was refused, and returns the refusal, which stands even if that fails.
func (c *candidate) decline(act Act, by envelope.Signer, refusal error) error {
	declined := c.leaf(envelope.LeafDeclined, by)
	declined.Reason, declined.Note = envelope.ReasonOf(refusal), string(act)
	declined.Verdict = declined.Reason.Verdict()
	_ = c.Log.Note(declined)
	return refusal
}

const maxNamed = 20

// named lists paths in a refusal.
func named(paths []string) string {
	quoted := slices.Clone(paths)
	for i := range min(len(paths), maxNamed) {
		quoted[i] = envelope.Quote(paths[i])
	}
	return few(quoted)
}

// few lists the first of some texts that are fit to show.
func few(texts []string) string {
	if len(texts) > maxNamed {
		texts = append(texts[:maxNamed:maxNamed], fmt.Sprintf("and %d more", len(texts)-maxNamed))
	}
	return strings.Join(texts, ", ")
}
