package ifcx

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/talos/talos/policy"
)

// The targets of model.mutate that are not properties. Any other attribute, such as usd::xformop,
// is AttributePrefix and its key with "." for "::".
const (
	ClassTarget       = "class"
	ContainmentTarget = "containment"
	InheritsTarget    = "inherits"
	AttributePrefix   = "attribute."
)

const (
	propPrefix = "bsi::ifc::prop::"
	setPrefix  = "bsi::ifc::v5a::"
)

// An Entity is one instance in a model's tree: a node that two parents list is two entities.
// Its strings are the file's own: escape them before showing them.
type Entity struct {
	m *Model
	i int32
}

func (e Entity) at() *instance { return &e.m.instances[e.i] }

// Entities yields every entity, parents first, with types and with parts that have no class.
func (m *Model) Entities() iter.Seq[Entity] {
	return func(yield func(Entity) bool) {
		for i := 1; i < len(m.instances); i++ {
			if !m.instances[i].view.deleted && !yield(Entity{m, int32(i)}) {
				return
			}
		}
	}
}

// Select returns the entities that a selector such as "IfcWall & storey=EG" surely matches. Its
// keys are storey, name and id; any other matches nothing.
func (m *Model) Select(selector string) (found []Entity, err error) {
	c, err := policy.ParseCapability(string(policy.ModelRead) + "@" + cmp.Or(selector, "*"))
	if err != nil {
		return nil, err
	}
	for e := range m.Entities() {
		if e.subject(false).matches(c.Selector, false) {
			found = append(found, e)
		}
	}
	return found, nil
}

// Find returns the entities that a path addresses: a node's ID, or "<id>/My_Storey/Wall".
func (m *Model) Find(path string) (found []Entity) {
	head, tail, inside := strings.Cut(path, "/")
	for e := range m.Entities() {
		if e.ID() != head {
			continue
		}
		if inside {
			for key := range strings.SplitSeq(tail, "/") {
				if e.i = m.child(e.i, key); e.i == 0 {
					break
				}
			}
		}
		if e.i != 0 {
			found = append(found, e)
		}
	}
	return found
}

// ID is the path of the entity's node, which its other instances share.
func (e Entity) ID() string { return e.at().view.node.path }

// Path addresses this instance alone, from its root.
func (e Entity) Path() string {
	var keys []string
	for ; e.i != 0; e.i = e.at().parent {
		keys = append(keys, e.at().key)
	}
	slices.Reverse(keys)
	return strings.Join(keys, "/")
}

// Name is the Name property, or else the key under which the parent lists it, or else its ID.
func (e Entity) Name() string { return cmp.Or(e.m.storeyName(e.i), e.at().key) }

// Class is the IFC class, or "".
func (e Entity) Class() string { return *e.at().view.class }

// Storey names the storey above the entity. It is "" if there is none, if there are two, or if
// another storey has the same name.
func (e Entity) Storey() string { return e.m.storeys[e.at().storey] }

// IsType reports whether e is, or lies in, a node that others inherit from and no parent lists.
func (e Entity) IsType() bool { return e.at().template }

// IsForeign reports whether e inherits from a node that the file lacks, or has a class that cannot
// be read: it may have a class or attributes that e does not show.
func (e Entity) IsForeign() bool { return e.at().view.foreign }

// Parent returns the entity that lists e, unless e is a root.
func (e Entity) Parent() (Entity, bool) { return Entity{e.m, e.at().parent}, e.at().parent != 0 }

// String is "Wall A in EG", escaped and bounded.
func (e Entity) String() string {
	s := word(e.Name())
	if owner := (Entity{e.m, e.at().owner}); owner != e {
		s += " of " + word(owner.Name())
	}
	if e.Storey() != "" {
		s += " in " + word(e.Storey())
	}
	return s
}

// word shows text bare if it cannot be mistaken for more of the sentence around it.
func word(text string) string {
	padded := " " + text + " "
	if quoted := quote(text); len(quoted) != len(text)+2 || strings.ContainsAny(text, ":;") ||
		slices.ContainsFunc([]string{"  ", " in ", " to ", " of "}, func(s string) bool { return strings.Contains(padded, s) }) {
		return quoted
	}
	return text
}

// An Attribute is one composed value.
type Attribute struct {
	Key   string         // as in the file
	Value jsontext.Value // a part of the model, which the caller must not change
	// Of a property: FireRating has no Set, and Pset_FireSafety.Rating has. Both are "" otherwise.
	Set, Property string
	Target        string // as a capability names it
}

func describe(key string) Attribute {
	a := Attribute{Key: key}
	if name, ok := strings.CutPrefix(key, propPrefix); ok {
		a.Property, a.Target = name, name
	} else if name, ok := strings.CutPrefix(key, setPrefix); ok && !strings.HasPrefix(name, "::") {
		a.Set, a.Property, _ = strings.Cut(name, "::")
		a.Target = a.Set + "." + a.Property
	}
	switch {
	case key == classKey:
		return Attribute{Key: key, Target: ClassTarget}
	case a.Property == "", strings.Contains(a.Property, "::"), strings.HasPrefix(a.Target, AttributePrefix),
		a.Target == ClassTarget, a.Target == ContainmentTarget, a.Target == InheritsTarget:
		return Attribute{Key: key, Target: AttributePrefix + strings.ReplaceAll(key, "::", ".")}
	}
	return a
}

// values returns the composed attributes, with the nulls among them.
func (v *view) values() map[string]string {
	values := map[string]string{}
	for _, n := range v.sources {
		for history := range n.histories(attributes) {
			values[history[0].key] = winner(history)
		}
	}
	return values
}

// Cost is the work of Attributes, counted in attributes. Inheritance can make the sum over all
// entities far larger than the file, so a caller that asks each one keeps count.
func (e Entity) Cost() int { return e.at().view.written() }

// Attributes returns every attribute, own or inherited, by key.
func (e Entity) Attributes() []Attribute {
	values := e.at().view.values()
	list := make([]Attribute, 0, len(values))
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if values[key] != null {
			list = append(list, describe(key))
			list[len(list)-1].Value = inPlace(values[key])
		}
	}
	return list
}

// Properties returns those Attributes that are properties, in either spelling.
func (e Entity) Properties() []Attribute {
	return slices.DeleteFunc(e.Attributes(), func(a Attribute) bool { return a.Property == "" })
}

// Attribute returns the value of one attribute by its key in the file, or nil.
func (e Entity) Attribute(key string) jsontext.Value {
	if value, _ := e.at().view.attribute(key); value != absent {
		return inPlace(value)
	}
	return nil
}

// ReadableBy reports whether g lets its holder read a target of e, such as an Attribute's. With ""
// it asks whether the entity may be listed: some of it may be read, and not all of it is denied.
func (e Entity) ReadableBy(g policy.Grant, target string) bool {
	s := e.subject(true)
	covers := func(deny bool) func(policy.Capability) bool {
		return func(c policy.Capability) bool {
			return c.Name == policy.ModelRead && s.matches(c.Selector, deny) &&
				(c.Target == "" || target == "" && !deny || target != "" && fits(c.Target, target, deny))
		}
	}
	return slices.ContainsFunc(g.Allow, covers(false)) && !slices.ContainsFunc(g.Deny, covers(true))
}

// A subject is what a selector sees of an entity. "" is unknown, and the zero subject stands for
// an entity that talos cannot find.
type subject struct {
	class, storey string
	entity        Entity
}

// subject describes e, or with asOwner the entity that it is a part of.
func (e Entity) subject(asOwner bool) subject {
	if asOwner {
		e.i = e.at().owner
	}
	return subject{e.Class(), e.Storey(), e}
}

// matches takes what it does not know as a match for a deny, and as none for an allow.
func (s subject) matches(selector string, deny bool) bool {
	class, conditions, more := strings.Cut(selector, "&")
	if class != "" && class != "*" && !fits(class, s.class, deny) {
		return false
	}
	for more {
		var condition, known string
		condition, conditions, more = strings.Cut(conditions, "&")
		key, value, _ := strings.Cut(condition, "=")
		switch {
		case s.entity.m == nil:
		case key == "storey":
			known = s.storey
		case key == "name":
			known = s.entity.Name()
		case key == "id":
			known = s.entity.ID()
		}
		if !fits(value, known, deny) {
			return false
		}
	}
	return true
}

// fits matches a word that may end in "*". A file's text is never read as a pattern.
func fits(pattern, text string, ifUnknown bool) bool {
	if text == "" {
		return ifUnknown
	}
	prefix, wild := strings.CutSuffix(pattern, "*")
	return text == pattern || wild && strings.HasPrefix(text, prefix)
}
