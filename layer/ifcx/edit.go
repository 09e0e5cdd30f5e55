package ifcx

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
)

// The edits return the new model and judge nothing: Compare says what they need. Each takes a path as
// Find does, so an ID edits every instance of its node.

func (m *Model) find(path string) ([]Entity, error) {
	found := m.Find(path)
	if len(found) == 0 {
		return nil, fmt.Errorf("the model has no entity %s", quote(path))
	}
	return found, nil
}

// propertyKey returns the attribute that holds a target such as FireRating or Pset_FireSafety.Rating.
func propertyKey(target string, value jsontext.Value) (string, error) {
	key := propPrefix + target
	if set, property, found := strings.Cut(target, "."); found {
		key = setPrefix + set + "::" + property
	}
	if a := describe(key); a.Property == "" || a.Target != target || !utf8.ValidString(key) {
		return "", fmt.Errorf("%s is not a property such as FireRating or Pset_FireSafety.Rating", quote(target))
	}
	if value != nil && !value.IsValid() {
		return "", fmt.Errorf("the value of %s is not JSON", quote(target))
	}
	return key, nil
}

func trimmed(value jsontext.Value) string { return strings.Trim(string(value), blanks) }

// Set sets one property, named by its target. A value that is nil or null removes it.
func (m *Model) Set(path, target string, value jsontext.Value) (*Model, error) {
	found, err := m.find(path)
	if err != nil {
		return nil, err
	}
	key, err := propertyKey(target, value)
	if err != nil {
		return nil, err
	}
	e, where, next := found[0], path, trimmed(value)
	if own := propPrefix + target; e.Attribute(key) == nil && e.Attribute(own) != nil {
		key = own // a name with a dot in it
	}
	_, source := e.at().view.attribute(key)
	if n := e.at().view.node; len(found) == 1 && source != nil && source.path == e.Path() {
		where = source.path
	} else if n.instances == 1 && !n.used && (source == nil || source.view != nil) {
		where = n.path
	}
	if isRemoval(next) {
		next = absent
		for _, e := range found {
			if slices.ContainsFunc(e.at().view.sources, func(n *node) bool { return n.path != where && len(n.history(attributes, key)) > 0 }) {
				next = null
			}
		}
	}
	p := m.patch()
	p.set(where, attributes, key, next)
	return p.checked(func(after *Model) bool {
		return !slices.ContainsFunc(after.Find(path), func(e Entity) bool {
			got, source := e.at().view.attribute(key)
			if isRemoval(next) {
				return got != absent
			}
			return source != after.node(where) && !same(got, next)
		})
	})
}

// checked returns the new model if it parses, and the edit took effect.
func (p *patch) checked(done func(*Model) bool) (*Model, error) {
	after, err := Parse(p.bytes())
	if err != nil {
		return nil, fmt.Errorf("the model would not parse: %w", err)
	}
	if !done(after) {
		return nil, errors.New("another node overrides the edit: address the entity by its whole path, and a type through its inheritors")
	}
	return after, nil
}

const classURI = "https://identifier.buildingsmart.org/uri/buildingsmart/ifc/4.3/class/"

// Create adds an entity, which its parent lists under name. Its ID is derived from the arguments and the file.
func (m *Model) Create(parent, class, name string) (*Model, error) {
	found, err := m.find(parent)
	if err != nil {
		return nil, err
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %d", parent, name, class, len(m.text)))
	sum[6], sum[8] = sum[6]&0x0f|0x80, sum[8]&0x3f|0x80 // a UUID of version 8
	id := fmt.Sprintf("%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:16])
	for _, text := range []string{name, class} {
		if text == "" || strings.Contains(text, "/") || !utf8.ValidString(text) {
			return nil, errors.New(`a new entity needs a name and a class, in UTF-8 and without "/"`)
		}
	}
	if m.paths[id] != nil {
		return nil, fmt.Errorf("the ID %s is taken", quote(id))
	}
	for _, e := range found {
		if m.child(e.i, name) != 0 {
			return nil, fmt.Errorf("%s already has a child %s", e, quote(name))
		}
	}
	where := parent
	if node := found[0].at().view.node; node.instances == 1 && !node.used {
		where = node.path
	}
	p := m.patch()
	p.set(where, children, name, jsonString(id))
	p.set(id, attributes, classKey, `{"code": `+jsonString(class)+`, "uri": `+jsonString(classURI+class)+"}")
	return p.checked(func(after *Model) bool { return len(after.Find(parent+"/"+name)) > 0 })
}

const maxNewPaths = 16 << 20 // bytes

// Delete removes an entity's link, and the records of all below it that nothing else uses.
func (m *Model) Delete(path string) (*Model, error) {
	found, err := m.find(path)
	if err != nil {
		return nil, err
	}
	type link struct {
		via *node
		key string
	}
	gone := make([]bool, len(m.instances))
	for _, e := range found {
		gone[e.i] = true
	}
	needed, neededLinks := map[*node]bool{}, map[link]bool{} // by what stays
	for e := range m.Entities() {
		at := e.at()
		if gone[e.i] = gone[e.i] || gone[at.parent]; !gone[e.i] {
			neededLinks[link{at.via, at.key}] = true
			for _, n := range at.view.sources {
				needed[n] = true
			}
		}
	}
	p, room := m.patch(), budget(maxNewPaths)
	for e := range m.Entities() {
		at := e.at()
		if !gone[e.i] {
			continue
		}
		for _, n := range at.view.sources {
			if !needed[n] && !p.dropped[n] {
				p.drop(n)
			}
		}
		parent, listed := e.Parent()
		if !listed || gone[parent.i] {
			continue
		}
		if neededLinks[link{at.via, at.key}] || slices.ContainsFunc(parent.at().view.sources, func(n *node) bool { return n != at.via && len(n.history(children, at.key)) > 0 }) {
			where := parent.Path()
			if p.set(where, children, at.key, null); !room.spend(len(where) + len(at.key) + 64) {
				return nil, fmt.Errorf("%s has too many instances to unlink one by one", quote(path))
			}
		} else {
			p.set(at.via.path, children, at.key, absent)
		}
	}
	return p.checked(func(after *Model) bool {
		return !slices.ContainsFunc(after.Find(path), func(e Entity) bool { return e.at().parent != 0 || found[0].at().parent == 0 })
	})
}
