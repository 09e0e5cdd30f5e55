package ifcx

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/talos/talos/policy"
)

// Compare returns what the change from before to after does, in a fixed order. file is the model's
// path in its ref. After an error the change cannot be judged by entity, and needs file.mutate.
func Compare(file string, before, after *Model) ([]Op, error) {
	d, err := compare(file, before, after)
	if err != nil {
		return nil, err
	}
	ops := make([]Op, len(d.ops))
	for i, op := range d.ops {
		ops[i] = *op
	}
	return ops, nil
}

// A side is one of two models, with what the comparison found about its instances.
type side struct {
	*Model
	fate  []fate
	twin  []int32           // of a kept instance, on the other side
	users map[*node][]int32 // the instances that a changed node is a source of
}

func (s *side) entity(i int32) Entity { return Entity{s.Model, i} }

// A diff compares two models twice over. The trees say which entities come, go and move. The
// records say what else was written: every difference there is an op, unless one of those explains it.
type diff struct {
	before, after side
	budget
	file    string
	ops     []*Op
	changes []change

	grouped map[group]*Op
	arrived map[string]*Op // by node: the move that gives it a new place
	claimed map[claim]bool
	// For a merge:
	destinations map[string]string // of each node that is linked anew
	anchors      []anchor
}

// A group is the entities that share one op.
type group struct {
	name       policy.Name
	id, detail string
}

// An anchor is what an op builds on: it is void if all of these instances of before are gone.
type anchor struct {
	op        *Op
	instances []int32
	byPath    bool // it is void if they move, too
}

func compare(file string, before, after *Model) (*diff, error) {
	newSide := func(m *Model) side {
		return side{m, make([]fate, len(m.instances)), make([]int32, len(m.instances)), map[*node][]int32{}}
	}
	d := &diff{
		before: newSide(before), after: newSide(after), file: file,
		budget:  budget(stepsPerInstance * max(before.maxInstances(), after.maxInstances())),
		grouped: map[group]*Op{}, arrived: map[string]*Op{}, claimed: map[claim]bool{}, destinations: map[string]string{},
	}
	d.findChanges()
	d.compareTrees()
	for i := 0; i < len(d.changes) && d.budget >= 0; i++ {
		d.judge(d.changes[i])
	}
	d.compareMembers()
	if d.budget < 0 {
		return nil, errors.New("the change is too large to be judged by entity")
	}
	return d, nil
}

func (d *diff) add(op Op) *Op {
	if passesDown(op.key) {
		op.reach = d.withContents(op.reach)
	}
	if len(d.ops) == MaxOps {
		d.budget = -1
	} else {
		d.ops = append(d.ops, &op)
	}
	return &op
}

// passesDown reports whether an attribute also acts on all that its entity contains, as a placement does.
func passesDown(key string) bool {
	return strings.HasPrefix(key, "usd::xformop") || strings.HasPrefix(key, "usd::usdgeom::visibility")
}

// withContents adds the entities below those of reach, but for those that are created or deleted.
func (d *diff) withContents(reach []Entity) []Entity {
	for queue := slices.Clone(reach); len(queue) > 0; queue = queue[1:] {
		s, e := &d.after, queue[0]
		if e.m == nil {
			continue
		} else if e.m == d.before.Model {
			s = &d.before
		}
		for k := range e.at().view.edges {
			child := s.entity(e.at().first + int32(k))
			if !d.spend(stepsPerInstance) {
				return reach
			} else if fate := s.fate[child.i]; child.at().view.deleted || fate == created || fate == deleted {
				continue
			}
			if queue = append(queue, child); child.at().owner == child.i { // a part counts as its owner
				reach = append(reach, child)
			}
		}
	}
	return reach
}

// join adds entities to the op of their group.
func (d *diff) join(g group, target, what string, entities ...Entity) *Op {
	op := d.grouped[g]
	if op == nil {
		op = d.add(Op{name: g.name, target: target, what: what})
		d.grouped[g] = op
	}
	op.reach = append(op.reach, entities...)
	return op
}

// addFileOp is for what talos does not understand.
func (d *diff) addFileOp(what string) {
	d.add(Op{name: policy.FileMutate, target: policy.GlobFor(d.file), what: what})
}

// differing returns the keys whose values are not the same, in order.
func differing(a, b map[string]string) []string {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(keys)
	return slices.DeleteFunc(slices.Compact(keys), func(key string) bool { return same(a[key], b[key]) })
}

const (
	maxTimestamp = 64
	maxSchema    = 16 << 10
)

// newKeys returns the attributes that the change sets and no node had. Only their schemas come for
// free: any other would override an import's, and so say what other entities' values mean.
func (d *diff) newKeys() map[string]bool {
	keys := map[string]bool{}
	for _, c := range d.changes {
		if c.in == attributes && !isRemoval(c.next) {
			keys[c.key] = true
		}
	}
	for _, n := range d.before.nodes {
		for history := range n.histories(attributes) {
			delete(keys, history[0].key)
		}
	}
	return keys
}

// compareMembers judges all of the file but its data.
func (d *diff) compareMembers() {
	newKeys := sync.OnceValue(d.newKeys)
	for _, name := range differing(d.before.top, d.after.top) {
		was, is := d.before.top[name], d.after.top[name]
		if name == "imports" && same(cmp.Or(was, "[]"), cmp.Or(is, "[]")) {
			continue
		}
		old, wasObject := members(was)
		next, isObject := members(is)
		if name != "header" && name != "schemas" || !wasObject || !isObject {
			d.addFileOp("The file: " + transition(word(name), was, is))
			continue
		}
		for _, key := range differing(old, next) {
			switch value := next[key]; {
			case name == "header" && key == "timestamp" && unquote(value) != "" && len(value) <= maxTimestamp:
				d.add(Op{what: "The header: " + transition(key, old[key], value)})
			case name == "schemas" && old[key] == absent && newKeys()[key] && value[0] == '{' && len(value) <= maxSchema:
				d.add(Op{what: "The schemas: " + quote(key) + " added, for a value that the change sets"})
			default:
				d.addFileOp("The " + name + ": " + transition(word(key), old[key], value))
			}
		}
	}
}
