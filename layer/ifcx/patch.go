package ifcx

import (
	"maps"
	"slices"
	"strings"
)

// A patch rewrites some keys of a model's file, and keeps the rest byte for byte.
type patch struct {
	*Model
	replaced map[*node]map[field]string // the new value of the winning field; absent removes the key
	dropped  map[*node]bool             // its records go if nothing is left in them
	added    []record
	top      map[string]string
}

type record struct {
	path   string
	fields []field
}

func (m *Model) patch() *patch {
	return &patch{Model: m, replaced: map[*node]map[field]string{}, dropped: map[*node]bool{}, top: map[string]string{}}
}

// set writes one key where it is, or else in a new record at the end. An absent value removes it.
func (p *patch) set(path string, in section, key, value string) {
	if n := p.node(path); len(n.history(in, key)) > 0 {
		if p.replaced[n] == nil {
			p.replaced[n] = map[field]string{}
		}
		p.replaced[n][field{in: in, key: key}] = value
	} else if value != absent {
		p.add(path, field{in: in, key: key, value: value})
	}
}

// add appends a field, to the last new record if it fits there.
func (p *patch) add(path string, f field) {
	const recordSize = 64
	last := len(p.added) - 1
	if last < 0 || p.added[last].path != path || len(p.added[last].fields) == recordSize || slices.ContainsFunc(p.added[last].fields, func(g field) bool {
		return byKey(f, g) == 0 || f.in == unknown && slices.Contains(sectionNames[:], f.key) || g.in == unknown
	}) {
		p.added, last = append(p.added, record{path: path}), last+1
	}
	p.added[last].fields = append(p.added[last].fields, f)
}

func (p *patch) drop(n *node) {
	p.dropped[n] = true
	for _, f := range n.fields {
		p.set(n.path, f.in, f.key, absent)
	}
}

func (r record) String() string {
	var sections [unknown + 1][]string
	for _, f := range r.fields {
		sections[f.in] = append(sections[f.in], jsonString(f.key)+": "+f.value)
	}
	members := []string{`"path": ` + jsonString(r.path)}
	for in, name := range sectionNames {
		if sections[in] != nil {
			members = append(members, `"`+name+`": {`+strings.Join(sections[in], ", ")+"}")
		}
	}
	return "{" + strings.Join(append(members, sections[unknown]...), ", ") + "}"
}

// rewrite maps the values of an object or an array, leaving out those that become absent, and
// appends more, indented like the last.
func rewrite(container string, each func(item) string, more ...string) string {
	list, tail := items(container)
	return container[:1] + strings.Join(rewriteItems(list, each, more), "") + tail
}

// rewriteItems returns the pieces that rewrite puts between the brackets.
func rewriteItems(list []item, each func(item) string, more []string) []string {
	parts, indent := make([]string, 0, 2*len(list)+3*len(more)), ""
	for _, it := range list {
		lead := it.lead
		if before, after, found := strings.Cut(lead, ","); found && strings.Trim(before, blanks) == "" {
			if indent = after; len(parts) == 0 {
				lead = after
			}
		} else {
			indent = lead
		}
		if value := each(it); value != absent {
			parts = append(parts, lead, value)
		}
	}
	indent = indent[:len(indent)-len(strings.TrimLeft(indent, blanks))]
	for _, text := range more {
		if len(parts) > 0 {
			parts = append(parts, ",")
		}
		parts = append(parts, indent[max(0, len(indent)-wordSize):], text)
	}
	return parts
}

// update sets members of an object, which may be absent.
func update(object string, values map[string]string) string {
	if object == absent {
		object = "{}"
	}
	var more []string
	present, _ := members(object)
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if present[key] == absent && values[key] != absent {
			more = append(more, jsonString(key)+": "+values[key])
		}
	}
	return rewrite(object, func(it item) string {
		if value, ok := values[it.key]; ok {
			return value
		}
		return it.value
	}, more...)
}

// bytes returns the new file. It reads no record again but those that change.
func (p *patch) bytes() []byte {
	var more []string
	for _, r := range p.added {
		more = append(more, r.String())
	}
	list, at := make([]item, len(p.records)), int(p.data)
	for i, r := range p.records {
		start := at + strings.IndexByte(p.text[at:], '{')
		list[i], at = item{lead: p.text[at:start], value: p.text[start:r.end]}, int(r.end)
	}
	records, seen := p.records, map[*node]map[field]int{}
	parts := rewriteItems(list, func(it item) string {
		n := p.nodes[records[0].node]
		if records = records[1:]; p.replaced[n] == nil && !p.dropped[n] {
			return it.value
		}
		if seen[n] == nil {
			seen[n] = map[field]int{}
		}
		return p.record(n, it.value, seen[n])
	}, more)
	file := strings.Join(slices.Concat([]string{p.text[:p.data]}, parts, []string{p.text[at:]}), "")
	if len(p.top) > 0 {
		start, end := strings.IndexByte(file, '{'), strings.LastIndexByte(file, '}')+1
		file = file[:start] + update(file[start:end], p.top) + file[end:]
	}
	return inPlace(file)
}

// record rewrites one record of n. seen counts each key in its earlier ones.
func (p *patch) record(n *node, text string, seen map[field]int) string {
	left := 0
	value := func(in section, it item) string {
		key := field{in: in, key: it.key}
		next, replaced := p.replaced[n][key]
		if seen[key]++; !replaced || next != absent && seen[key] < len(n.history(in, it.key)) {
			next = it.value
		}
		if next != absent {
			left++
		}
		return next
	}
	text = rewrite(text, func(member item) string {
		if member.key == "path" {
			return member.value
		}
		if in := slices.Index(sectionNames[:], member.key); in >= 0 && member.value != null {
			return rewrite(member.value, func(it item) string { return value(section(in), it) })
		}
		return value(unknown, member)
	})
	if p.dropped[n] && left == 0 {
		return absent
	}
	return text
}
