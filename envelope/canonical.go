package envelope

import (
	"bytes"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// Canonical returns the RFC 8785 encoding of value, which must hold no raw JSON and no integer
// beyond ±2^53.
//
// json.Marshal already writes strings and numbers as the RFC does, so only the members need sorting.
// jsontext's Canonicalize parses the text twice more, which takes a verifier past twice the cost of
// its signature checks.
func Canonical[T any](value T) ([]byte, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	sortMembers(data, make([]byte, 0, len(data)))
	return data, nil
}

// sortMembers sorts, in place, every object in the value at the start of data, and returns that
// value's length. data comes from json.Marshal, never from outside: it is valid and has no spaces.
func sortMembers(data, scratch []byte) int {
	switch data[0] {
	case '"':
		return stringLength(data)
	case '[':
		n := 1
		for data[n] != ']' {
			if n += sortMembers(data[n:], scratch); data[n] == ',' {
				n++
			}
		}
		return n + 1
	case '{':
		return sortObject(data, scratch)
	}
	n := 1
	for n < len(data) && data[n] != ',' && data[n] != ']' && data[n] != '}' {
		n++
	}
	return n
}

func sortObject(data, scratch []byte) int {
	type member struct{ name, text []byte }
	members, n := make([]member, 0, 32), 1
	for data[n] != '}' {
		colon := n + stringLength(data[n:])
		end := colon + 1 + sortMembers(data[colon+1:], scratch)
		members = append(members, member{sortKey(data[n:colon]), data[n:end]})
		if n = end; data[n] == ',' {
			n++
		}
	}
	slices.SortFunc(members, func(a, b member) int { return bytes.Compare(a.name, b.name) })
	for _, m := range members {
		scratch = append(append(scratch, m.text...), ',')
	}
	copy(data[1:n], scratch)
	return n + 1
}

func stringLength(data []byte) int {
	for n := 1; ; n++ {
		switch data[n] {
		case '"':
			return n + 1
		case '\\':
			n++
		}
	}
}

// sortKey returns bytes that sort as the UTF-16 form of a quoted name does. That is the order of
// UTF-8, except that U+E000 to U+FFFF, which start with 0xEE or 0xEF, come after all else.
func sortKey(quoted []byte) []byte {
	if !slices.ContainsFunc(quoted, func(b byte) bool { return b == '\\' || b >= 0xee }) {
		return quoted[1 : len(quoted)-1]
	}
	key, _ := jsontext.AppendUnquote(nil, quoted)
	for i, b := range key {
		if b == 0xee || b == 0xef {
			key[i] = b + 0x10
		}
	}
	return key
}
