package ifcx

import (
	"cmp"
	"slices"

	"github.com/talos/talos/policy"
)

// A fate is what a change does to an instance's place in the tree.
type fate uint8

const (
	unlinked fate = iota // it is marked deleted, or is what remains when its last link is removed
	kept
	created
	deleted
	moved // a containment op covers its place, and nothing else about it
)

// compareTrees pairs the instances that keep their place, and makes ops for the others.
func (d *diff) compareTrees() {
	b, a := &d.before, &d.after
	b.fate[0], a.fate[0] = kept, kept
	// Parents come before their children, so each loop sees the fate of a parent first.
	covering := map[int32]*Op{}
	for j := int32(1); int(j) < len(a.instances) && d.budget >= 0; j++ {
		at := a.instances[j]
		if at.view.deleted || a.fate[at.parent] == unlinked {
			continue
		}
		if a.fate[at.parent] == kept {
			if i := b.child(a.twin[at.parent], at.key); i != 0 && b.entity(i).ID() == at.view.node.path {
				b.fate[i], a.fate[j], b.twin[i], a.twin[j] = kept, kept, j, i
				d.compareKept(b.entity(i), a.entity(j))
				continue
			}
		}
		d.come(a.entity(j), covering)
	}
	for i := int32(1); int(i) < len(b.instances) && d.budget >= 0; i++ {
		e := b.entity(i)
		switch at, move := e.at(), d.arrived[e.ID()]; {
		case at.view.deleted:
		case move != nil:
			// Where else it stands counts too: a link from EG must not adopt a wall upstairs.
			move.reach, b.fate[i] = append(move.reach, e), cmp.Or(b.fate[i], moved)
			if move.reach[0].m != b.Model {
				last := len(move.reach) - 1
				move.reach[0], move.reach[last] = e, move.reach[0] // it is named by where it was
			}
			d.anchors = append(d.anchors, anchor{op: move, instances: []int32{i}})
		case b.fate[i] == kept:
		case at.owner == i:
			b.fate[i] = deleted
			d.join(group{policy.ModelDelete, e.ID(), e.Class()}, e.Class(), className(e)+" deleted", e)
		case b.fate[at.owner] == deleted:
			b.fate[i] = deleted
		default:
			b.fate[i] = moved
			d.join(group{policy.ModelMutate, e.ID(), "removed"}, ContainmentTarget, "removed", e)
		}
	}
}

func className(e Entity) string { return word(cmp.Or(e.Class(), "classless node")) }

// come judges an instance that only after has. covering holds the ops of those above it.
func (d *diff) come(e Entity, covering map[int32]*Op) {
	a, at := &d.after, e.at()
	was := d.before.node(e.ID())
	existed := was != nil && was.instances > 0
	if was == nil && d.isImported(e) {
		d.join(group{policy.FileMutate, e.ID(), ""}, policy.GlobFor(d.file), "Node "+quote(e.ID())+": it takes the id of a node in another file")
	}
	var op *Op
	switch {
	case existed && at.parent == 0:
		return // its last link was removed, which deletes it
	case existed && a.fate[at.parent] == moved && !d.linkChanged(at.edge):
		op, a.fate[e.i] = covering[at.parent], moved
		op.reach, d.arrived[e.ID()] = append(op.reach, e), cmp.Or(d.arrived[e.ID()], op)
	case existed && d.linkChanged(at.edge):
		parent := a.entity(at.parent)
		op = d.join(group{policy.ModelMutate, e.ID(), "below " + parent.ID()}, ContainmentTarget, "placed below "+parent.String()+" as "+word(at.key), e)
		a.fate[e.i], d.arrived[e.ID()] = moved, cmp.Or(d.arrived[e.ID()], op)
		d.destinations[e.ID()] = at.via.path + "/" + at.key
	case at.owner == e.i:
		op, a.fate[e.i] = d.join(group{policy.ModelCreate, e.ID(), e.Class()}, e.Class(), className(e)+" created", e), created
	case a.fate[at.owner] == created:
		op, a.fate[e.i] = covering[at.owner], created
		op.parts = append(op.parts, e)
	default:
		op, a.fate[e.i] = d.join(group{policy.ModelMutate, e.ID(), "added"}, ContainmentTarget, "added", e), moved
	}
	if d.spend(at.view.written()); len(at.view.edges) > 0 {
		covering[e.i] = op
	}
	if at.parent != 0 && a.fate[at.parent] == kept && d.linkChanged(at.edge) {
		d.anchors = append(d.anchors, anchor{op, []int32{a.twin[at.parent]}, at.via.view == nil})
	}
}

// isImported reports whether before, which lacks e's node, links to it or addresses a part of it.
func (d *diff) isImported(e Entity) bool {
	at := e.at()
	return d.before.paths[e.ID()] != nil || at.parent != 0 && unquote(winner(d.before.node(at.via.path).history(children, at.key))) == e.ID()
}

func (d *diff) linkChanged(e *edge) bool {
	return !same(winner(d.before.node(e.via.path).history(children, e.key)), winner(e.via.history(children, e.key)))
}

// written counts the fields behind v.
func (v *view) written() (count int) {
	for _, n := range v.sources {
		count += int(n.weight)
	}
	return count
}

// compareKept finds what changes for an entity though nobody wrote to it.
func (d *diff) compareKept(was, is Entity) {
	// So renaming a storey needs as much as moving all that is in it.
	if was.Storey() != is.Storey() {
		what := "storey " + word(cmp.Or(was.Storey(), "unknown")) + " to " + word(cmp.Or(is.Storey(), "unknown"))
		d.join(group{policy.ModelMutate, "/" + was.Storey(), is.Storey()}, ContainmentTarget, what, was, is)
	}
	// A type is judged by its inheritors, so its first one must not come for free.
	if is.at().parent == 0 && is.IsType() && !was.IsType() {
		d.add(Op{name: policy.ModelMutate, target: InheritsTarget, what: "gets its first inheritor", reach: []Entity{was}})
	}
	old, next := was.at().view, is.at().view
	if slices.EqualFunc(old.sources, next.sources, func(a, b *node) bool { return a.path == b.path }) ||
		!d.spend((old.written()+next.written())*(1+max(len(old.sources), len(next.sources))/stepsPerInstance)) {
		return
	}
	// It inherits from other nodes now: each value that this changes is an op as well.
	oldValues, nextValues := old.values(), next.values()
	for _, values := range []map[string]string{oldValues, nextValues} {
		for key, value := range values {
			_, from := old.attribute(key)
			_, to := next.attribute(key)
			if from != nil && to != nil && from.path == to.path || value == null || d.rewritten(to, key) || d.rewritten(from, key) {
				delete(values, key)
			} else if !d.spend(len(value) / 256) {
				return
			}
		}
	}
	for _, key := range differing(oldValues, nextValues) {
		a := describe(key)
		d.add(Op{
			name: policy.ModelMutate, target: a.Target, key: key, property: a.Property != "", reach: []Entity{was, is},
			what: a.transition(oldValues[key], nextValues[key]) + ", by inheritance",
		})
	}
}

// rewritten reports whether the change writes to this attribute of n, which has its own op then.
func (d *diff) rewritten(n *node, key string) bool {
	if n == nil {
		return false
	}
	old, next := winner(d.before.node(n.path).history(attributes, key)), winner(d.after.node(n.path).history(attributes, key))
	return d.spend(min(len(old), len(next))/256) && !same(old, next)
}
