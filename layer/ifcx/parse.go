// Package ifcx reads building models (IFC 5, JSON), says what a change does to their entities and
// whether a grant permits it, merges two changes, and makes edits. It is pure, never fetches an
// import, and trusts nothing in a file: what it cannot place needs the widest capability.
//
// A file is a list of records. Those with one path make a node, and the later value wins per key.
// Composing the nodes along children and inherits gives a tree of instances, which are the entities.
package ifcx

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
	"unsafe"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/talos/talos/envelope"
)

// The bounds on one model, and on one change.
const (
	MaxSize      = 512 << 20   // bytes
	MaxNodes     = 4 << 20     // records, and paths
	MaxValues    = 16 << 20    // links and attributes as written
	MaxPath      = 4096        // bytes in a path, a link or a child's key
	maxWholePath = 2 * MaxPath // bytes in the keys from a root down to an instance
	MaxDepth     = 128         // levels of children and inherits
	MaxSources   = 1024        // nodes that one entity inherits from, directly or not
	MaxInstances = 2 << 20     // and one more for each 64 bytes of the file
	MaxOps       = 1 << 20

	stepsPerInstance = 8 // the work that composing or comparing may take
)

// A section is the member of a record that a field is written in.
type section uint8

const (
	children section = iota
	inherits
	attributes
	unknown // a member of the record itself
)

var sectionNames = [...]string{"children", "inherits", "attributes"}

const (
	null   = "null"
	absent = ""
)

// A field is one key of one record. Its value is JSON.
type field struct {
	key, value string
	seq        int32 // its place in the file
	in         section
}

func byKey(a, b field) int { return cmp.Or(cmp.Compare(a.in, b.in), strings.Compare(a.key, b.key)) }

// A node is all that the records of one path say. It fills 64 bytes, as a view fills 80: a model has millions.
type node struct {
	path      string
	fields    []field // by key, then as written: overridden values are kept
	view      *view   // nil for the path of an instance
	id        int32
	instances int32 // how often it is placed
	weight    int32 // of its fields: a long key counts as several
	declared  bool  // it has a record, and is not just the start of a longer path
	extended  bool  // a longer path starts with it
	listed    bool  // it is some node's child
	used      bool  // it is inherited from
}

// history returns the values written for one key. The last wins.
func (n *node) history(in section, key string) []field {
	if n == nil {
		return nil
	}
	start, _ := slices.BinarySearchFunc(n.fields, field{in: in, key: key}, byKey)
	end, _ := slices.BinarySearchFunc(n.fields[start:], field{in: in, key: key}, func(a, b field) int { return cmp.Or(byKey(a, b), -1) })
	return n.fields[start : start+end]
}

func winner(history []field) string {
	if len(history) == 0 {
		return absent
	}
	return history[len(history)-1].value
}

// histories yields the history of each key of one section.
func (n *node) histories(in section) iter.Seq[[]field] {
	return func(yield func([]field) bool) {
		for rest := n.fields; len(rest) > 0 && rest[0].in <= in; {
			size := leading(rest)
			if rest[0].in == in && !yield(rest[:size]) {
				return
			}
			rest = rest[size:]
		}
	}
}

// leading counts the fields at the start of a list that share a key.
func leading(fields []field) int {
	size := 1
	for size < len(fields) && fields[size].in == fields[0].in && fields[size].key == fields[0].key {
		size++
	}
	return size
}

// An extent is a record's node, and where the record ends in the text.
type extent struct{ node, end int32 }

// A Model is a composed file. It never changes, and is safe for concurrent use.
type Model struct {
	text      string
	data      int32             // where in text the array of records begins, after its bracket
	top       map[string]string // the file's members, but for data
	records   []extent
	nodes     []*node
	paths     map[string]*node
	instances []instance // the first stands above the roots
	storeys   []string   // by instance.storey; "" if unknown or ambiguous
}

// Parse reads and composes a file. The model refers to file, which must not change afterwards.
func Parse(file []byte) (*Model, error) {
	m, _, err := Weigh(file)
	return m, err
}

// Weigh is Parse, and says by how many bytes the cost of composing, even in vain, is out of
// proportion to the file. A few lines can expand to millions of entities.
func Weigh(file []byte) (_ *Model, excess int64, err error) {
	if len(file) > MaxSize {
		return nil, 0, fmt.Errorf("it is larger than %d MiB", MaxSize>>20)
	}
	m := &Model{text: unsafe.String(unsafe.SliceData(file), len(file)), top: map[string]string{}}
	records := min(strings.Count(m.text, `path"`), MaxNodes) // a guess, to save growing; a search that begins with a quote is slow
	m.records, m.nodes, m.paths = make([]extent, 0, records), make([]*node, 0, records/2), make(map[string]*node, records/2)
	p := parser{Model: m, scanner: scan(strings.TrimPrefix(m.text, "\ufeff")), outgrown: map[int][]field{}}
	if err := p.file(); err != nil {
		return nil, 0, p.explain(err)
	}
	for _, n := range m.nodes {
		slices.SortFunc(n.fields, func(a, b field) int { return cmp.Or(byKey(a, b), cmp.Compare(a.seq, b.seq)) })
	}
	steps, err := m.compose()
	excess = max(0, 8*int64(steps)+32*int64(cap(m.instances))-4*int64(len(file)))
	if err != nil {
		return nil, excess, err
	}
	return m, excess, nil
}

// Bytes returns the file, which the caller must not change.
func (m *Model) Bytes() []byte { return inPlace(m.text) }

func inPlace(s string) []byte { return unsafe.Slice(unsafe.StringData(s), len(s)) }

// node returns the node that has a record with this path, or nil.
func (m *Model) node(path string) *node {
	if n := m.paths[path]; n != nil && n.declared {
		return n
	}
	return nil
}

// A scanner hands out JSON as parts of its source. The decoder refuses duplicate keys and bad UTF-8.
type scanner struct {
	*jsontext.Decoder
	source string
}

func scan(source string) scanner {
	// The decoder reads a bytes.Buffer in place, and does not write to it.
	return scanner{jsontext.NewDecoder(bytes.NewBuffer(inPlace(source))), source}
}

func (s scanner) value() (string, error) {
	value, err := s.ReadValue()
	end := int(s.InputOffset())
	return s.source[end-len(value) : end], err
}

// each calls visit before every value of an object, with its key, or of an array.
func (s scanner) each(open jsontext.Kind, what string, visit func(key string) error) error {
	if token, err := s.ReadToken(); err != nil {
		return err
	} else if token.Kind() != open {
		return fmt.Errorf("%s must start with %c", what, open)
	}
	for kind := s.PeekKind(); kind != '}' && kind != ']'; kind = s.PeekKind() {
		var key string
		var err error
		if open == '{' {
			key, err = s.value()
		}
		if err == nil {
			err = visit(unquote(key))
		}
		if err != nil {
			return err
		}
	}
	_, err := s.ReadToken()
	return err
}

type parser struct {
	*Model
	scanner
	fields   []field // of the record at hand
	values   int32
	outgrown map[int][]field // by capacity
}

func (p *parser) explain(err error) error {
	switch {
	case errors.Is(err, io.EOF):
		return errors.New("it is empty")
	case errors.Is(err, io.ErrUnexpectedEOF):
		err = errors.New("it ends too early")
	}
	return fmt.Errorf("line %d: %s", 1+strings.Count(p.source[:p.InputOffset()], "\n"), clip(strings.TrimPrefix(err.Error(), "jsontext: "), 200))
}

// offset counts in the text, which may begin with a byte order mark that the source lacks.
func (p *parser) offset() int32 { return int32(len(p.text)-len(p.source)) + int32(p.InputOffset()) }

func (p *parser) file() error {
	err := p.each('{', "a model", func(key string) (err error) {
		if key == "data" {
			p.data = p.offset() + int32(strings.IndexByte(p.text[p.offset():], '[')) + 1
			return p.each('[', "data", p.record)
		}
		if len(p.top) == MaxPath {
			return errors.New("the file has too many members")
		}
		p.top[key], err = p.value()
		return err
	})
	if err != nil {
		return err
	}
	if _, err := p.ReadToken(); !errors.Is(err, io.EOF) {
		return errors.New("something follows the model")
	}
	if p.data == 0 {
		return errors.New(`it has no "data"`)
	}
	return nil
}

func (p *parser) record(string) error {
	var path string
	p.fields = p.fields[:0]
	err := p.each('{', "a node", func(member string) (err error) {
		if member == "path" {
			path, err = p.value()
			return err
		}
		if in := slices.Index(sectionNames[:], member); in >= 0 && p.PeekKind() != 'n' {
			return p.each('{', member, func(key string) error { return p.field(section(in), key) })
		}
		return p.field(unknown, member)
	})
	if err != nil {
		return err
	}
	if path = unquote(path); path == "" || len(path) > MaxPath || strings.Count(path, "/") > MaxDepth {
		return fmt.Errorf("a node needs a path of 1 to %d bytes and at most %d levels", MaxPath, MaxDepth)
	}
	n := p.intern(path)
	if len(n.fields)+len(p.fields) > cap(n.fields) {
		n.fields = p.grow(n.fields, len(n.fields)+max(len(n.fields), len(p.fields)))
	}
	for _, f := range p.fields {
		n.weight += 1 + int32(len(f.key)/128)
	}
	n.declared, n.fields = true, append(n.fields, p.fields...)
	if p.records = append(p.records, extent{n.id, p.offset()}); max(len(p.records), len(p.nodes)) > MaxNodes {
		return fmt.Errorf("it has more than %d nodes", MaxNodes)
	}
	return nil
}

// grow moves fields into room for size, which another node may have outgrown. A writer that gives each
// child a record of its own would else leave as much garbage as it has links.
func (p *parser) grow(fields []field, size int) []field {
	room := p.outgrown[size]
	if delete(p.outgrown, size); room == nil {
		room = make([]field, 0, size)
	}
	if fields != nil {
		p.outgrown[cap(fields)] = fields[:0]
	}
	return append(room, fields...)
}

func (p *parser) intern(path string) *node {
	n := p.paths[path]
	if n == nil {
		n = &node{path: path, id: int32(len(p.nodes))}
		p.paths[path], p.nodes = n, append(p.nodes, n)
		if i := strings.LastIndexByte(path, '/'); i >= 0 {
			p.intern(path[:i]).extended = true
		}
	}
	return n
}

func (p *parser) field(in section, key string) error {
	value, err := p.value()
	switch p.values++; {
	case err != nil:
		return err
	case p.values > MaxValues:
		return fmt.Errorf("it has more than %d values", MaxValues)
	case in <= inherits && (value[0] != '"' && value != null || max(len(key), len(unquote(value))) > MaxPath):
		return fmt.Errorf("the link %s must be null or a path of at most %d bytes", quote(key), MaxPath)
	case in == attributes && key == deletedKey && value != "true" && value != "false" && value != null:
		return errors.New(deletedKey + " must be true or false") // readers differ on what else is true
	}
	p.fields = append(p.fields, field{key, value, p.values, in})
	return nil
}

// clip makes a model's text fit for one line of a terminal.
func clip(s string, size int) string {
	if len(s) > size {
		s = strings.ToValidUTF8(s[:size], "") + "..."
	}
	return envelope.Escape(s)
}

const wordSize = 80

func quote(s string) string {
	if len(s) > wordSize {
		return envelope.Quote(strings.ToValidUTF8(s[:wordSize], "")) + "..."
	}
	return envelope.Quote(s)
}
