package policy

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/talos/talos/envelope"
)

// decodeTOML sets the values that text states, and leaves the rest of d.
func decodeTOML(text []byte, d *document) error {
	if err := eachKey(text, checkKey); err != nil {
		return err
	}
	err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(d)
	first, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return err
	}
	line, column := first.Position()
	cause, _, wrongType := strings.Cut(strings.TrimPrefix(first.Error(), "toml: "), " into struct field ")
	if _, unknown := errors.AsType[*toml.StrictMissingError](err); unknown {
		cause = "unknown key " + envelope.Quote(strings.Join(first.Key(), "."))
	} else if wrongType {
		cause = "the key takes no " + strings.TrimPrefix(cause, "cannot decode TOML ")
	} else if rest := bytes.SplitN(text, []byte("\n"), line)[line-1]; column <= len(rest) && rest[column-1] >= utf8.RuneSelf {
		// The decoder would name the first byte of a pasted quote or no-break space, not the character.
		if r, width := utf8.DecodeRune(rest[column-1:]); width > 1 {
			cause = "unexpected character " + envelope.Quote(string(r))
		}
	}
	return fmt.Errorf("line %d: %s", line, cause)
}

// checkKey refuses what the decoder would let through: it folds the case of keys, so "Red" could
// overwrite "red"; it takes a bare number for a size, and a time without a zone as local.
func checkKey(key []string, kind unstable.Kind) error {
	for i, part := range key {
		if i == 1 && (key[0] == "issuers" || key[0] == "devices") {
			continue // a name that the operator chose
		}
		if part != strings.ToLower(part) {
			return fmt.Errorf("unknown key %s: keys are in lower case", envelope.Quote(strings.Join(key, ".")))
		}
		if i < len(key)-1 {
			continue
		}
		switch part {
		case "timeout", "ttl", "approval_ttl", "max_lifetime", "skew", "memory", "output", "scratch":
			if kind != unstable.String {
				return fmt.Errorf(`%s takes a number and its unit in quotes, like "90s" or "512MiB"`, part)
			}
		case "until":
			if kind != unstable.DateTime {
				return errors.New("until takes a time with its zone and no quotes, like 2030-01-31T18:00:00Z")
			}
		}
	}
	return nil
}

// withLine adds to an error about a key the line that sets it.
func withLine(text []byte, err error) error {
	about, ok := errors.AsType[*keyError](err)
	if !ok {
		return err
	}
	located := eachKey(text, func(key []string, _ unstable.Kind) error {
		if strings.Join(key, ".") == about.key {
			return err
		}
		return nil
	})
	if located == nil {
		return err
	}
	return located
}

// eachKey calls visit with the whole key of every table and value, and adds the line to its first
// error. It stops quietly at bad syntax, which the decoder reports.
func eachKey(text []byte, visit func(key []string, kind unstable.Kind) error) error {
	var parser unstable.Parser
	var table []string
	for parser.Reset(text); parser.NextExpression(); {
		node := parser.Expression()
		if node.Kind != unstable.KeyValue {
			table = nil
		}
		key, err := visitNode(&parser, node, table, visit)
		if err != nil {
			return err
		}
		if node.Kind != unstable.KeyValue {
			table = key
		}
	}
	return nil
}

// maxKeyDepth is that of limits.max.timeout, the deepest key.
const maxKeyDepth = 3

func visitNode(parser *unstable.Parser, node *unstable.Node, table []string, visit func([]string, unstable.Kind) error) ([]string, error) {
	key, value := slices.Clip(table), node
	var last unstable.Range
	for parts := node.Key(); parts.Next(); {
		key, last = append(key, string(parts.Node().Data)), parts.Node().Raw
	}
	if node.Kind == unstable.KeyValue {
		value = node.Value()
	}
	err := visit(key, value.Kind)
	if len(key) > maxKeyDepth {
		err = errors.New("unknown key " + envelope.Quote(strings.Join(key, ".")))
	}
	if err != nil {
		return nil, fmt.Errorf("line %d: %w", parser.Shape(last).Start.Line, err)
	}
	for members := value.Children(); err == nil && value.Kind == unstable.InlineTable && members.Next(); {
		_, err = visitNode(parser, members.Node(), key, visit)
	}
	return key, err
}
