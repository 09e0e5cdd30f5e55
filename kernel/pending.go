package kernel

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/layer/model"
	"github.com/talos/talos/ledger"
)

// A pending layer is what publishing a draft would store. The caller must close it.
type pending struct {
	*layer.Builder
	unsigned *layer.Layer
	base     envelope.Digest
	dropped  []string
	before   map[string]layer.Node // of its models, if its base is not the draft's
}

// build returns the pending layer that fill makes.
func (d *draft) build(base envelope.Digest, fill func(*pending) error) (*pending, error) {
	b, err := d.site.Store.New()
	if err != nil {
		return nil, err
	}
	p := &pending{Builder: b, base: base, before: map[string]layer.Node{}}
	if err = fill(p); err == nil {
		p.unsigned, err = b.Unsigned()
	}
	if err != nil {
		b.Close()
		return nil, err
	}
	return p, nil
}

// pending returns the draft's changes, less those that have been merged as its earlier layers.
func (d *draft) pending(ctx context.Context) (*pending, error) {
	whole, err := d.build(d.Base.Tip.Hash, func(p *pending) (err error) {
		p.dropped, err = d.Capture(p.Builder, d.scratch)
		return err
	})
	if merged := d.merged(); err == nil && len(merged) > 0 {
		// Failing that, as when others have changed the same paths, the merge will name the conflicts.
		if rest, err := d.rest(ctx, whole, merged); err == nil {
			whole.Close()
			return rest, nil
		}
	}
	return whole, err
}

// ops derives those of a pending layer.
func (d *draft) ops(p *pending) ([]layer.Op, error) {
	return d.models.Layer(p.unsigned, func(name string) (layer.Node, error) {
		if n, known := p.before[name]; known {
			return n, nil
		}
		return d.Base.Node(name)
	})
}

// rest puts what has changed since the draft's merged layers on the ref's tip.
func (d *draft) rest(ctx context.Context, whole *pending, merged map[string]layer.Node) (*pending, error) {
	tip, err := d.log.Tip(d.ref)
	if err != nil {
		return nil, err
	}
	head, err := d.site.Head(ctx, d.ref, tip)
	if err != nil {
		return nil, err
	}
	defer head.Close()
	add := func(p *pending, name string, was, edited layer.Node) error {
		now := model.Of(edited)
		if now.Entry == was.Entry {
			return nil
		}
		at, err := head.Node(name)
		switch {
		case err != nil:
			return err
		case model.Diverged(name, was.Entry, at.Entry, now.Entry):
			var conflicts []string
			if now, conflicts, err = d.models.Merge(name, model.Of(was), model.Of(at), now); err != nil || len(conflicts) > 0 {
				return cmp.Or(err, errors.New("others have changed the same entities"))
			}
		case at.Entry != was.Entry && at.Entry != now.Entry:
			return errors.New("others have changed the same path")
		}
		if model.Is(name) {
			p.before[name] = at
		}
		return p.Add(name, at.Entry, now.Type, now.Perm, now.CopyTo)
	}
	return d.build(tip.Hash, func(p *pending) error {
		p.dropped = whole.dropped
		for _, c := range whole.unsigned.Changes {
			was, known := merged[c.Path]
			if delete(merged, c.Path); !known {
				if was, err = d.Base.Node(c.Path); err != nil {
					return err
				}
			}
			if err := add(p, c.Path, was, whole.unsigned.Node(c)); err != nil {
				return err
			}
		}
		for name, was := range merged { // the draft has put these back as its base has them
			now, err := d.Base.Node(name)
			if err == nil {
				err = add(p, name, was, now)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// published returns the layers that a lasting draft has become, the oldest first. Its notes list them,
// and losing those costs only a layer twice, or a conflict.
func (d *draft) published() []string {
	notes, _ := state.ReadFile(d.Notes(), 1<<20)
	return strings.Fields(string(notes))
}

func (d *draft) noteLayer(id envelope.Digest) {
	_ = disk.Replace(d.Notes(), []byte(strings.Join(append(d.published(), string(id)), "\n")), false)
}

// merged returns what the draft's merged layers left at each of their paths.
func (d *draft) merged() map[string]layer.Node {
	left := map[string]layer.Node{}
	for _, id := range d.published() {
		mentions, _ := d.log.Mentions(envelope.Digest(id))
		if !slices.ContainsFunc(mentions, func(m ledger.Mention) bool { return m.Leaf.Type == envelope.LeafMerged && m.Leaf.Ref == d.ref }) {
			continue
		}
		if l, err := d.site.Store.Open(envelope.Digest(id)); err == nil {
			for _, c := range l.Changes {
				left[c.Path] = l.Node(c)
			}
		}
	}
	return left
}

// isNew reports whether p has changes, and other ones than the draft's last layer, if that still counts.
func (d *draft) isNew(p *pending) bool {
	ids, changes := d.published(), p.unsigned.Changes
	if len(ids) == 0 || len(changes) == 0 {
		return len(changes) > 0
	}
	id := envelope.Digest(ids[len(ids)-1])
	last, err := d.site.Store.Open(id)
	mentions, _ := d.log.Mentions(id)
	return err != nil || len(mentions) == 0 || mentions[0].Revoked != nil || !slices.EqualFunc(last.Changes, changes, func(a, b layer.Change) bool {
		return a.Path == b.Path && a.Before == b.Before && a.After == b.After
	})
}

// settled reports whether the draft holds nothing that its ref lacks, and so can begin again at the tip.
func (d *draft) settled(ctx context.Context) bool {
	p, err := d.pending(ctx)
	if err != nil {
		return false
	}
	defer p.Close()
	return len(p.unsigned.Changes) == 0
}
