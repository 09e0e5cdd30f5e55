package ifcx

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
)

const (
	classKey    = "bsi::ifc::class"
	nameKey     = "bsi::ifc::prop::Name"
	deletedKey  = "ifclite::deleted"
	storeyClass = "IfcBuildingStorey"
)

// A view is a composed node. Instances share it unless a path addresses them.
type view struct {
	node    *node
	sources []*node // whose attributes it has, the weakest first
	edges   []edge  // by key
	class   *string // never nil
	size    int32   // of the tree below it, itself included; what costs more than a plain entity counts more
	longest uint16  // of the paths below it, in bytes
	depth   uint8
	deleted bool
	foreign bool // it inherits from a node that the file lacks, which may give it a class
}

// An edge leads to a child.
type edge struct {
	key  string
	view *view
	via  *node // which wrote the link
}

func (v *view) edge(key string) (int, bool) {
	return slices.BinarySearchFunc(v.edges, key, func(e edge, key string) int { return strings.Compare(e.key, key) })
}

// attribute returns a composed value and the node that wrote it. A null is absent.
func (v *view) attribute(key string) (string, *node) {
	for _, n := range slices.Backward(v.sources) {
		if value := winner(n.history(attributes, key)); value == null {
			return absent, n
		} else if value != absent {
			return value, n
		}
	}
	return absent, nil
}

// bases returns the links that n inherits by, the weakest first. A key keeps its place when it is
// written again, unless a null came between.
func (n *node) bases() (links []field) {
	if n == nil {
		return nil
	}
	for history := range n.histories(inherits) {
		link := history[len(history)-1]
		for i := len(history) - 1; i >= 0 && history[i].value != null; i-- {
			link.seq = history[i].seq
		}
		if link.value != null {
			links = append(links, link)
		}
	}
	slices.SortFunc(links, func(a, b field) int { return cmp.Compare(a.seq, b.seq) })
	return links
}

// A budget is the work that is left. It keeps a small file from costing much.
type budget int

func (b *budget) spend(steps int) bool {
	*b -= budget(steps)
	return *b >= 0
}

func (m *Model) maxInstances() int { return MaxInstances + len(m.text)/64 }

type composer struct {
	*Model
	budget
	classes map[string]*string // by the attribute's JSON
	begun   []bool             // by node
	err     error
}

func (c *composer) fail(format string, at *node) *view {
	if c.err == nil {
		c.err = fmt.Errorf(format, quote(at.path))
	}
	return nil
}

func (m *Model) compose() (steps budget, err error) {
	steps = budget(m.maxInstances() * stepsPerInstance)
	c := composer{Model: m, budget: steps, classes: map[string]*string{}, begun: make([]bool, len(m.nodes))}
	for _, n := range m.nodes {
		if n.declared && !strings.Contains(n.path, "/") {
			c.head(n, 0)
		}
	}
	if steps -= c.budget; c.err != nil {
		return steps, c.err
	}
	top, size := &view{node: &node{}, class: new("")}, 1
	for _, n := range m.nodes {
		if n.view != nil && !n.listed {
			top.edges, size = append(top.edges, edge{key: n.path, view: n.view}), size+int(n.view.size)
		}
	}
	if size > m.maxInstances() {
		return steps, fmt.Errorf("it expands to more than %d entities", m.maxInstances())
	}
	slices.SortFunc(top.edges, func(a, b edge) int { return strings.Compare(a.key, b.key) })
	m.place(top, size)
	return steps, nil
}

const (
	edgeSteps = 4 // to copy one

	tooDeep  = "children and inherits are nested too deeply at %s"
	tooLarge = "children and inherits expand too far at %s"
)

// head composes a node whose path has no "/".
func (c *composer) head(n *node, depth int) *view {
	switch {
	case n.view != nil || c.err != nil:
	case c.begun[n.id]:
		c.fail("%s contains or inherits from itself", n)
	case depth > MaxDepth:
		c.fail(tooDeep, n)
	default:
		c.begun[n.id] = true
		n.view = c.apply(view{node: n}, n, depth)
	}
	return n.view
}

// follow returns what a link addresses, or nil if the file lacks it.
func (c *composer) follow(link field, depth int) *view {
	head, tail, inside := strings.Cut(unquote(link.value), "/")
	n := c.node(head)
	if n == nil || link.value == null {
		return nil
	}
	switch {
	case inside: // a root stays one, though a link leads into it
	case link.in == inherits:
		n.used = true
	default:
		n.listed = true
	}
	v := c.head(n, depth+1)
	for v != nil && inside {
		head, tail, inside = strings.Cut(tail, "/")
		i, found := v.edge(head)
		if !found {
			return nil
		}
		v = v.edges[i].view
	}
	return v
}

// apply returns v with n's records on top, and those of the paths below n's on its children.
func (c *composer) apply(v view, n *node, depth int) *view {
	if !c.spend(1 + len(v.sources) + edgeSteps*len(v.edges) + len(n.fields)/4) {
		return c.fail(tooLarge, n)
	}
	v.sources, v.edges = slices.Clone(v.sources), slices.Clone(v.edges)
	deepest, longest := int(v.depth), 0
	for _, link := range n.bases() {
		base := c.follow(link, depth)
		if v.foreign = v.foreign || base == nil || base.foreign; base == nil {
			continue
		}
		if len(v.sources)+len(base.sources) > MaxSources || !c.spend(len(base.sources)+edgeSteps*len(base.edges)) {
			return c.fail(tooLarge, n)
		}
		v.sources, v.edges = append(v.sources, base.sources...), append(v.edges, base.edges...)
		deepest = max(deepest, int(base.depth)+1)
	}
	if n.declared {
		v.sources = append(v.sources, n)
	}
	links, _ := slices.BinarySearchFunc(n.fields, field{in: inherits}, byKey)
	v.edges = slices.Grow(v.edges, links)
	for history := range n.histories(children) {
		link := history[len(history)-1]
		v.edges = append(v.edges, edge{link.key, c.follow(link, depth), n})
	}
	v.edges = strongest(v.edges)
	size := 1 + len(v.sources)/stepsPerInstance + v.written()/64
	for i := range v.edges {
		e := &v.edges[i]
		if n.extended && c.spend((len(n.path)+len(e.key))/64) {
			if below := c.paths[n.path+"/"+e.key]; below != nil {
				e.view = c.apply(*e.view, below, depth+1)
			}
		}
		if c.err != nil {
			return nil
		}
		size, deepest = size+int(e.view.size), max(deepest, int(e.view.depth)+1)
		longest = max(longest, 1+len(e.key)+int(e.view.longest))
	}
	if deepest > MaxDepth || longest > maxWholePath {
		return c.fail(tooDeep, n)
	}
	deleted, _ := v.attribute(deletedKey)
	if v.class = c.class(&v); *v.class == storeyClass {
		size += MaxPath / 64 // its name
	}
	v.deleted, v.size, v.depth, v.longest = deleted == "true", int32(size), uint8(deepest), uint16(longest)
	if size > c.maxInstances() || c.budget < 0 {
		return c.fail(tooLarge, n)
	}
	return &v
}

// strongest keeps the last edge of each key, unless it leads nowhere.
func strongest(edges []edge) []edge {
	slices.SortStableFunc(edges, func(a, b edge) int { return strings.Compare(a.key, b.key) })
	kept := edges[:0]
	for i, e := range edges {
		if e.view != nil && (i+1 == len(edges) || edges[i+1].key != e.key) {
			kept = append(kept, e)
		}
	}
	return kept
}

func (c *composer) class(v *view) *string {
	value, _ := v.attribute(classKey)
	c.spend(len(value) / 256)
	class, known := c.classes[value]
	if !known {
		class = new("")
		object, _ := members(value)
		if code := object["code"]; len(code) <= envelope.MaxNameSize {
			*class = unquote(code)
		}
		c.classes[value] = class
	}
	// A class that is written but cannot be read is still some class.
	v.foreign = v.foreign || value != absent && *class == ""
	return class
}

// An instance is a view in one place of the tree.
type instance struct {
	*edge
	parent int32
	first  int32 // its children follow one another from here, in the order of its edges
	owner  int32 // the instance that it is a part of, such as a wall for its Body; else itself
	storey int32 // an index of Model.storeys; 0 outside any
	// It lies in a type, which stands nowhere in the building and shows through its inheritors.
	template bool
}

func (m *Model) place(top *view, size int) {
	m.instances, m.storeys = append(make([]instance, 0, size), instance{edge: &edge{view: top}}), []string{""}
	named, ambiguous := map[string]*node{}, map[string]bool{"": true}
	for i := int32(0); int(i) < len(m.instances); i++ {
		at := &m.instances[i] // the slice never moves
		if at.view.deleted {
			continue
		}
		at.view.node.instances++
		at.first = int32(len(m.instances))
		storey, template := at.storey, at.template
		if *at.view.class == storeyClass {
			name := m.storeyName(i)
			if other := named[name]; other != nil && other != at.view.node {
				ambiguous[name] = true
			}
			if named[name] = at.view.node; storey != 0 {
				name = "" // a storey in a storey
			}
			m.storeys, storey, template = append(m.storeys, name), int32(len(m.storeys)), false
		}
		for k := range at.view.edges {
			e := &at.view.edges[k]
			child := instance{edge: e, parent: i, owner: int32(len(m.instances)), storey: storey, template: template || i == 0 && e.view.node.used}
			if *e.view.class == "" && !e.view.foreign && *m.instances[at.owner].view.class != "" {
				child.owner = at.owner
			}
			m.instances = append(m.instances, child)
		}
	}
	for i, name := range m.storeys {
		if ambiguous[name] {
			m.storeys[i] = ""
		}
	}
}

// storeyName is the Name of an instance, or else the key that lists it.
func (m *Model) storeyName(i int32) string {
	at := m.instances[i]
	if name, _ := at.view.attribute(nameKey); name != absent || at.parent == 0 {
		if len(name) > MaxPath {
			return ""
		}
		return unquote(name)
	}
	return at.key
}

// child returns the child of instance i that has this key, or 0.
func (m *Model) child(i int32, key string) int32 {
	at := m.instances[i]
	if k, found := at.view.edge(key); found && !at.view.edges[k].view.deleted {
		return at.first + int32(k)
	}
	return 0
}
