// Package model is all that the rest of talos knows of building models: the ops of a change, the merge
// of two, and the requests about entities. It trusts no content. A file that it cannot read as a model
// counts as holding none, so that breaking one deletes it and mending one creates it, unless a viewer may
// still read it.
package model

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/layer/ifcx"
	"github.com/talos/talos/policy"
)

// maxEditedSize bounds the models that a layer's ops keep in memory, and what all of its models expand to.
const maxEditedSize = 2 * ifcx.MaxSize

// Is reports whether a file of this name is judged by entity.
func Is(name string) bool { return strings.HasSuffix(strings.ToLower(name), ".ifcx") }

// Touches reports whether a layer changes a path that is judged by entity.
func Touches(l *layer.Layer) bool {
	return slices.ContainsFunc(l.Changes, func(c layer.Change) bool { return Is(c.Path) })
}

// A Version is what lies at a path at one time. The zero Version is absent.
type Version struct {
	layer.Entry
	CopyTo func(io.Writer) error

	held []byte
}

// Of returns the version that a node is.
func Of(n layer.Node) Version { return Version{Entry: n.Entry, CopyTo: n.CopyTo} }

// Holding returns a file with this content, which must not change afterwards.
func Holding(content []byte, perm fs.FileMode) Version {
	return Version{
		layer.Entry{Type: layer.File, Perm: perm, Size: int64(len(content)), Sum: sha256.Sum256(content)},
		func(w io.Writer) error { _, err := w.Write(content); return err }, content,
	}
}

type sum = [sha256.Size]byte

// A Judge remembers what it has worked out about the last file that it was asked about, by the digests
// of the content. So one command parses each version once. The zero Judge is ready, for one goroutine.
type Judge struct {
	name     string
	parsed   map[sum]parsed
	compared map[[2]sum]comparison
	merged   map[[3]sum]merger
}

type parsed struct {
	model  *ifcx.Model // nil if there is none
	fault  error       // and why
	shown  bool        // some viewer may show it as a model
	excess int64       // as ifcx.Weigh gives it
}

func (j *Judge) turnTo(name string) {
	if j.name != name || j.parsed == nil {
		*j = Judge{name, map[sum]parsed{}, map[[2]sum]comparison{}, map[[3]sum]merger{}}
	}
}

// parse fails only if the content cannot be read from its layer.
func (j *Judge) parse(v Version) (parsed, error) {
	if v.Type != layer.File {
		// A link shows a model to whoever opens it, and what it leads to is not judged as one.
		return parsed{shown: v.Type == layer.Link}, nil
	} else if v.Size > ifcx.MaxSize {
		return parsed{fault: errTooLarge(), shown: true}, nil
	}
	p, known := j.parsed[v.Sum]
	if known {
		return p, nil
	}
	content := v.held
	if content == nil {
		buffer := bytes.NewBuffer(make([]byte, 0, v.Size))
		if err := v.CopyTo(buffer); err != nil {
			return p, err
		}
		content = buffer.Bytes()
	}
	p.model, p.excess, p.fault = ifcx.Weigh(content)
	p.shown = p.model != nil || resemblesModel(content)
	j.parsed[v.Sum] = p
	return p, nil
}

// keep returns the version that m is, and spares it another parse.
func (j *Judge) keep(m *ifcx.Model) Version {
	v := Holding(m.Bytes(), 0)
	j.parsed[v.Sum] = parsed{model: m, shown: true}
	return v
}

// resemblesModel reports whether a browser would read content as an object with "data". It takes
// duplicate keys, bad UTF-8 and any depth, and has none of talos's limits.
func resemblesModel(content []byte) (hasData bool) {
	const maxDepth = 10_000 // the decoder's
	text, err := envelope.Text(content)
	if err != nil {
		return true
	}
	d := jsontext.NewDecoder(bytes.NewBuffer(text), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	if open, err := d.ReadToken(); err != nil || open.Kind() != '{' {
		return false
	}
	for d.StackDepth() > 0 {
		token, err := d.ReadToken()
		if err != nil {
			return d.StackDepth() >= maxDepth
		}
		hasData = hasData || d.StackDepth() == 1 && token.Kind() == '"' && token.String() == "data"
	}
	_, err = d.ReadToken()
	return hasData && errors.Is(err, io.EOF)
}

// Layer derives the ops of a layer, given what each path held before it.
func (j *Judge) Layer(l *layer.Layer, before func(name string) (layer.Node, error)) ([]layer.Op, error) {
	var byFile []layer.Change
	var ops []layer.Op
	var held int64
	for _, c := range l.Changes {
		if !Is(c.Path) {
			byFile = append(byFile, c)
			continue
		}
		was, err := before(c.Path)
		if err != nil {
			return nil, err
		} else if was.Entry != c.Before {
			return nil, layer.Misfit(l.ID, c.Path)
		}
		parts, enough, err := j.parts(c.Path, Of(was), Of(l.Node(c)))
		if err != nil {
			return nil, err
		}
		if j.byEntity(was.Entry, c.After) { // its ops keep both models in memory
			held += was.Size + c.After.Size
		}
		if held += j.parsed[was.Sum].excess + j.parsed[c.After.Sum].excess; held > maxEditedSize {
			return nil, envelope.Refuse(envelope.LayerTooLarge, "the models that the layer changes come to more than 1 GiB, before and after together and with what they expand to", "change fewer of them in one layer")
		}
		if ops = append(ops, opsOf(c.Path, parts)...); !enough {
			byFile = append(byFile, c)
		}
	}
	ops = append(layer.OpsAmong(byFile, l.Changes), ops...)
	slices.SortStableFunc(ops, func(a, b layer.Op) int { return strings.Compare(a.Path, b.Path) })
	return ops, nil
}

// Change derives the ops of one path's change, as Layer does.
func (j *Judge) Change(name string, before, after Version) ([]layer.Op, error) {
	parts, enough, err := j.parts(name, before, after)
	var ops []layer.Op
	if !enough && before.Entry != after.Entry {
		ops = layer.Ops([]layer.Change{{Path: name, Before: before.Entry, After: after.Entry}})
	}
	return append(ops, opsOf(name, parts)...), err
}

// opsOf leaves out the parts that need nothing, such as a new timestamp.
func opsOf(name string, parts []layer.Part) (ops []layer.Op) {
	for _, part := range parts {
		if needs := part.Needs(); len(needs) > 0 {
			ops = append(ops, layer.Op{Path: name, Needs: needs[0], Part: part})
		}
	}
	return ops
}

// Hint returns the end of a refusal of op, for one who took a grant on the file to be enough.
func Hint(op layer.Op, g policy.Grant) string {
	if lacking, _ := op.Lacks(g); op.Part == nil || lacking.Name == policy.FileMutate || !g.Allow.Has(policy.FileMutate) {
		return ""
	}
	return " (a building model is judged by entity, so file.mutate is not enough)"
}

// Describe says a change in sentences, and reports whether they say all of it.
func (j *Judge) Describe(name string, before, after layer.Node) (sentences []string, complete bool, err error) {
	parts, _, err := j.parts(name, Of(before), Of(after))
	complete = Is(name) && j.byEntity(before.Entry, after.Entry)
	for _, part := range parts {
		sentences, complete = append(sentences, part.String()), complete && !part.Needs().Has(policy.FileMutate)
	}
	if complete && len(parts) == 0 {
		sentences = []string{"reformatted: no entity changes"}
	}
	return sentences, complete, err
}

type comparison struct {
	parts    []layer.Part
	byEntity bool
}

// byEntity reports whether parts has just compared the two as models.
func (j *Judge) byEntity(before, after layer.Entry) bool {
	return before.Type == layer.File && after.Type == layer.File && j.compared[[2]sum{before.Sum, after.Sum}].byEntity
}

// parts returns what a change does inside a model, and whether that is enough without the file's own op.
func (j *Judge) parts(name string, before, after Version) (parts []layer.Part, enough bool, err error) {
	if !Is(name) || before.Type == after.Type && before.Sum == after.Sum {
		return nil, false, nil
	}
	j.turnTo(name)
	key, files := [2]sum{before.Sum, after.Sum}, before.Type == layer.File && after.Type == layer.File
	c, known := j.compared[key]
	if !known || !files {
		if c, err = j.compare(before, after); err == nil && files {
			j.compared[key] = c
		}
	}
	return c.parts, c.byEntity && before.Perm == after.Perm, err
}

func (j *Judge) compare(before, after Version) (c comparison, err error) {
	was, wasErr := j.parse(before)
	is, isErr := j.parse(after)
	if err := cmp.Or(wasErr, isErr); err != nil {
		return c, err
	}
	cause := cmp.Or(is.fault, was.fault)
	if was.model != nil && is.model != nil {
		var ops []ifcx.Op
		if ops, cause = ifcx.Compare(j.name, was.model, is.model); cause == nil {
			for _, op := range ops {
				c.parts = append(c.parts, edit{op, j.name})
			}
			return comparison{c.parts, true}, nil
		}
	}
	why := ""
	if cause != nil {
		why = " (it cannot be judged by entity: " + cause.Error() + ")"
	}
	if was.shown {
		c.parts = append(c.parts, whole{policy.ModelDelete, "the whole model goes" + why})
	}
	if is.shown {
		c.parts = append(c.parts, whole{policy.ModelCreate, "a whole model comes" + why})
	}
	return c, nil
}

// An edit is an op on entities. Only a model capability allows it, but a deny of its file holds too.
type edit struct {
	ifcx.Op
	file string
}

func (e edit) Lacks(g policy.Grant) (policy.Capability, bool) {
	if layer.Denies(g, policy.FileMutate, e.file) {
		return policy.Capability{Name: policy.FileMutate, Target: policy.GlobFor(e.file)}, true
	}
	return e.Op.Lacks(g)
}

// A whole is the coming or going of all entities at once. It takes the capability without a class or a
// selector, and any deny of that name refuses it.
type whole struct {
	name     policy.Name
	sentence string
}

func (w whole) String() string             { return w.sentence }
func (w whole) Needs() policy.Capabilities { return policy.Capabilities{{Name: w.name}} }

func (w whole) Lacks(g policy.Grant) (policy.Capability, bool) {
	needs := w.Needs()[0]
	return needs, !g.Allow.Covers(needs) || g.Deny.Has(w.name) || w.name == policy.ModelCreate && g.Deny.Has(policy.ModelMutate)
}
