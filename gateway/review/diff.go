package review

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/layer/diff"
	"github.com/talos/talos/layer/model"
	"github.com/talos/talos/layer/report"
	"github.com/talos/talos/policy"
)

// Diff writes a layer's changes to the tree that it was made on.
func (d Desk) Diff(_ context.Context, q wire.Review, to io.Writer) error {
	d.Refs.Models = cmp.Or(d.Refs.Models, new(model.Judge))
	l, status, err := d.open(q)
	if err != nil {
		return err
	} else if !d.readsAll(l) {
		return errNotEntitled("the layer's grant narrows model.read, and its diff could show more")
	}
	base, err := d.Refs.Before(l)
	if err != nil {
		return err
	}
	before := func(c layer.Change) layer.Node { return base.Node(c.Path) }
	if slices.ContainsFunc(l.Changes, func(c layer.Change) bool { return before(c).Entry != c.Before }) {
		return envelope.Refuse(envelope.LayerCorrupt, "the layer does not fit the base that it names", "make it again")
	}
	return diff.Diff{Layer: l, Before: before, Facts: Facts(status), Text: q.Binary, Describe: d.Refs.Models.Describe}.Write(to, cmp.Or(diff.Format(q.Format), diff.Patch))
}

// readsAll reports whether the user may know of every entity. A tenant knows of its layer only what the
// layer's grant could read.
func (d Desk) readsAll(l *layer.Layer) bool {
	allow, allowErr := policy.ParseCapabilities(l.Grant)
	deny, denyErr := policy.ParseCapabilities(l.Denies)
	if cmp.Or(allowErr, denyErr) == nil && (policy.Grant{Allow: allow, Deny: deny}).ReadsAll() {
		return true
	}
	v, err := d.viewer()
	return err == nil && v.serves(l.Ref)
}

// withheld takes out of a status all that could name an entity.
func withheld(s wire.Status) wire.Status {
	for i := range s.Ops {
		s.Ops[i].Change = ""
	}
	for i, lack := range s.Lacks {
		if lack.Reason == envelope.OutsideGrant || lack.Reason == envelope.Conflict {
			s.Lacks[i].Cause = "the details are for the ref's reviewers, since the layer's grant narrows model.read"
		}
	}
	s.Ops = slices.Compact(s.Ops)
	return s
}

// Facts returns what a reviewer reads first.
func Facts(s wire.Status) (facts []diff.Fact) {
	say := func(label string, alarming bool, parts ...string) {
		facts = append(facts, diff.Fact{Label: label, Value: strings.Join(parts, " "), Alarming: alarming})
	}
	list := func(label string, alarming bool, values []string) {
		var quoted []string
		for _, value := range values {
			quoted = append(quoted, envelope.Quote(value))
		}
		if len(quoted) > 0 {
			say(label, alarming, strings.Join(quoted, ", "))
		}
	}
	say("layer", false, string(s.ID))
	say("ref", false, s.Target)
	say("author", false, s.Author.Kind, envelope.Quote(s.Author.Principal))
	say("made", false, time.UnixMilli(s.Time).UTC().Format(time.RFC3339))
	say("intent", false, envelope.Quote(s.Intent))
	list("claim", false, s.ScopeClaim)
	say("flags", len(s.Flags) > 0, cmp.Or(strings.Join(s.Flags, ", "), "none"))
	say("tier", s.Tier == "red", s.Tier)
	list("protected", true, s.Protected)
	list("dropped", false, s.Dropped)
	for _, m := range s.Marks {
		words := append([]string{"by", envelope.Quote(m.By.Name)}, m.Checks...)
		if m.Void != "" {
			words = append(words, "(void: "+m.Void+")")
		}
		say(strings.TrimSuffix(m.Act, "e")+"ed", false, words...)
	}
	for _, check := range s.Checks {
		say("check", check.State == report.Failed, strings.TrimSuffix(fmt.Sprintf("%s: %s (%s)", check.Name, check.State, check.Note), " ()"))
	}
	for _, lack := range s.Lacks {
		say("blocked", true, string(lack.Reason)+":", lack.Cause)
	}
	list("merged", false, s.Merged)
	return facts
}
