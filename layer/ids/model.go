package ids

import (
	"fmt"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer/ifcx"
)

// Inheritance lets a small model give very many entities very many properties.
const (
	maxFields     = 16 << 20
	maxFieldBytes = 1 << 30
)

type entity struct {
	ifcx.Entity
	fields []field
}

func (e *entity) attribute(name string) *field {
	if i := slices.IndexFunc(e.fields, func(f field) bool { return f.set == "" && f.name == name }); i >= 0 {
		return &e.fields[i]
	}
	return nil
}

// readModel visits what stands in the building, and says why that may not be all of it.
func readModel(file []byte, visit func(*entity)) (notRun []string, err error) {
	if len(file) <= ifcx.MaxSize { // or it may have been cut short, and must not shrink to fit
		if file, err = envelope.Text(file); err != nil {
			return nil, err
		}
	}
	model, err := ifcx.Parse(file)
	if err != nil {
		return nil, err
	}
	placed := map[string]bool{}
	for e := range model.Entities() {
		if e.Class() != "" && !e.IsType() {
			placed[e.ID()] = true
		}
	}
	visited, fields, size, strangers := 0, 0, 0, 0
	for e := range model.Entities() {
		// A type shows through its inheritors. A part of it that none of them has is checked where it is.
		if _, part := e.Parent(); e.IsType() && (!part || placed[e.ID()]) {
			continue
		}
		if why := strange(e); why != "" {
			if strangers++; strangers == 1 {
				notRun = []string{show(e.Name()) + ", at " + envelope.Escape(clip(e.Path(), 200)) + ", " + why}
			}
		}
		if e.Class() == "" {
			continue
		}
		if fields += 1 + e.Cost(); fields > maxFields || size > maxFieldBytes {
			return nil, fmt.Errorf("with those they inherit, its entities have more than %d attributes, or %d GiB of properties", maxFields, maxFieldBytes>>30)
		}
		properties := e.Properties()
		next := entity{e, make([]field, 0, len(properties)+1)}
		for _, p := range properties {
			next.fields, size = append(next.fields, field{set: p.Set, name: p.Property, value: p.Value}), size+len(p.Key)+len(p.Value)
		}
		if _, listed := e.Parent(); listed && next.attribute("Name") == nil {
			key, _ := json.Marshal(e.Name()) // the model's text is UTF-8
			next.fields, size = append(next.fields, field{name: "Name", value: key, implied: true}), size+len(key)
		}
		visited++
		visit(&next)
	}
	if strangers > 1 {
		notRun[0] += fmt.Sprintf(" (and %d more like it)", strangers-1)
	}
	if visited == 0 {
		notRun = append(notRun, "the model has no entity with a class")
	}
	return notRun, nil
}

// strange says why nobody can tell which specifications apply to e, if so.
func strange(e ifcx.Entity) string {
	if _, listed := e.Parent(); e.Attribute("bsi::ifc::class") != nil && !isClass(strings.ToUpper(e.Class()), !listed) {
		return "has the class " + show(e.Class()) + ", which is no class of object in IFC, such as IfcWall"
	}
	if e.IsForeign() {
		return "inherits from a node that this file lacks, which may give it a class or properties"
	}
	return ""
}
