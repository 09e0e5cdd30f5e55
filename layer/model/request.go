package model

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf16"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer/ifcx"
	"github.com/talos/talos/policy"
)

// The bounds on a query's output. A page fits whole in an MCP answer.
const (
	maxPageSize       = 24 << 10
	maxPropertiesSize = 8 << 10 // of one entity
	maxPageCost       = 1 << 20 // attributes looked at
	maxWordSize       = 512     // a longer name, class or storey is cut
)

func errTooLarge() error { return fmt.Errorf("it is larger than %d MiB", ifcx.MaxSize>>20) }

// A Reader is one model as the holder of a grant may know it. To that holder an entity outside
// model.read is like one that does not exist.
type Reader struct {
	judge *Judge
	name  string
	model *ifcx.Model
	grant policy.Grant
}

// Read parses an open file.
func (j *Judge) Read(name string, file *os.File, grant policy.Grant) (Reader, error) {
	r := Reader{judge: j, name: name, grant: grant.Reading()}
	info, err := file.Stat()
	if err != nil {
		return r, err
	} else if info.Size() > ifcx.MaxSize {
		return r, r.fail("read", errTooLarge())
	}
	content := make([]byte, info.Size())
	if _, err := io.ReadFull(file, content); err != nil {
		return r, err
	}
	j.turnTo(name)
	p, err := j.parse(Holding(content, 0))
	r.model = p.model
	return r, cmp.Or(err, r.fail("read", p.fault))
}

// fail keeps the cause from a reader whom it could tell of other entities.
func (r Reader) fail(what string, cause error) error {
	if cause == nil {
		return nil
	}
	text := "cannot " + what + " the model " + envelope.Quote(r.name)
	if r.grant.ReadsAll() {
		text += ": " + envelope.Escape(cause.Error())
	}
	return envelope.Refuse(envelope.BadInput, text, "correct the request or the model")
}

// Query returns one page of entities, a JSON object a line. If there are more, the last line is
// {"next_offset": N}.
func (r Reader) Query(q envelope.ModelRequest) (page []byte, err error) {
	found, err := r.model.Select(q.Select)
	if err != nil {
		return nil, err
	}
	found = slices.DeleteFunc(found, func(e ifcx.Entity) bool { return !e.ReadableBy(r.grant, "") })
	more := func(i int) ([]byte, error) { return fmt.Appendf(page, `{"next_offset":%d}`+"\n", i), nil }
	for i, cost := q.Offset, 0; i < len(found); i++ {
		if cost > maxPageCost {
			return more(i)
		}
		shown := r.entity(found[i], q.Property)
		if cost += 1 + found[i].Cost(); shown.Class == "" && len(shown.Properties) == 0 {
			continue
		}
		line, err := json.Marshal(shown, json.Deterministic(true))
		if err != nil {
			return nil, err
		}
		if envelope.Escape(string(line)) != string(line) { // then with JSON's own escapes, for a terminal's sake
			line = asciiJSON(line)
		}
		if len(page) > 0 && len(page)+len(line) > maxPageSize {
			return more(i)
		}
		page = append(append(page, line...), '\n')
	}
	return page, nil
}

func asciiJSON(line []byte) (ascii []byte) {
	for _, unit := range utf16.Encode([]rune(string(line))) {
		if unit < 0x7f {
			ascii = append(ascii, byte(unit))
		} else {
			ascii = fmt.Appendf(ascii, `\u%04x`, unit)
		}
	}
	return ascii
}

func (r Reader) entity(e ifcx.Entity, wanted string) envelope.Entity {
	cut := func(word string) string { return strings.ToValidUTF8(word[:min(len(word), maxWordSize)], "") }
	shown := envelope.Entity{ID: e.ID(), Name: cut(e.Name()), Class: cut(e.Class()), Storey: cut(e.Storey()), IsType: e.IsType(), Properties: map[string]jsontext.Value{}}
	if path := e.Path(); r.grant.ReadsAll() && len(path) <= ifcx.MaxPath { // it names all that lies above
		shown.Path = path
	}
	filter, room := policy.Capability{Name: policy.ModelRead, Target: wanted}, maxPropertiesSize
	for _, a := range e.Attributes() {
		switch size := len(a.Target) + len(a.Value) + 4; {
		case wanted == "" && a.Property == "", !filter.Covers(policy.Capability{Name: policy.ModelRead, Target: a.Target}), !e.ReadableBy(r.grant, a.Target):
		case size > room:
			shown.Omitted++
		default:
			shown.Properties[a.Target], room = a.Value, room-size
		}
	}
	return shown
}

// Edit returns the model's content after a request that edits it.
func (r Reader) Edit(kind envelope.Kind, q envelope.ModelRequest) (content []byte, err error) {
	found := slices.DeleteFunc(r.model.Find(q.Entity), func(e ifcx.Entity) bool { return !e.ReadableBy(r.grant, "") })
	if len(found) == 0 || !r.grant.ReadsAll() && strings.Contains(q.Entity, "/") {
		return nil, envelope.Refuse(envelope.BadInput, "the model has no entity "+envelope.Quote(q.Entity)+" that the grant may read", "take an id from query_model")
	}
	var edited *ifcx.Model
	switch kind {
	case envelope.KindSetProperty:
		// Setting the value that it has is no op, so success would tell that value.
		if slices.ContainsFunc(found, func(e ifcx.Entity) bool { return !e.ReadableBy(r.grant, q.Property) }) {
			return nil, Unreadable{policy.Capability{Name: policy.ModelRead, Target: q.Property}}
		}
		var value jsontext.Value
		if q.Value.Kind() != 'n' {
			value, _ = q.CanonicalValue() // the request was checked
		}
		edited, err = r.model.Set(q.Entity, q.Property, value)
	case envelope.KindCreateEntity:
		edited, err = r.model.Create(q.Entity, q.Class, q.Name)
	default:
		edited, err = r.model.Delete(q.Entity)
	}
	if err != nil {
		return nil, r.fail("change", err)
	}
	return r.judge.keep(edited).held, nil
}

// Unreadable is the error of an edit to a property that the grant may not read.
type Unreadable struct{ Lacking policy.Capability }

func (u Unreadable) Error() string { return "the grant lacks " + u.Lacking.String() }
