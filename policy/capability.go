package policy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/talos/talos/envelope"
)

const (
	maxCapabilitySize = 4200 // a name and the longest path
	maxAlternations   = 4    // matching time is exponential in the number of {a,b}
	spaces            = " \t"
	wildcard          = "*"
)

// A Capability is one piece of authority. Two parsed ones that are spelled alike are ==.
type Capability struct {
	Name     Name
	Target   string // empty for a model capability over every target
	Selector string // empty, or "Class&key=value..." with its keys sorted
}

// String returns the one spelling that envelopes carry.
func (c Capability) String() string {
	s := string(c.Name)
	if c.Target != "" {
		s += ":" + c.Target
	}
	if c.Selector != "" {
		s += "@" + c.Selector
	}
	return s
}

// MarshalText is String.
func (c Capability) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

// ParseCapability reads a capability whose path, if it has one, is canonical. A path runs to the end
// of s, trailing spaces included: dropping them would name another file.
func ParseCapability(s string) (Capability, error) {
	return ParseTyped(s, func(p string) (string, error) { return p, nil })
}

// ParseTyped reads a capability as a person typed it: a host path goes through resolvePath first.
func ParseTyped(s string, resolvePath func(string) (string, error)) (Capability, error) {
	if len(s) > maxCapabilitySize {
		return Capability{}, envelope.Refuse(envelope.MalformedCapability, fmt.Sprintf("a capability is longer than %d bytes", maxCapabilitySize), "shorten it")
	}
	name, rest := s, ""
	if i := strings.IndexAny(s, ":@"); i >= 0 {
		name, rest = s[:i], strings.TrimLeft(strings.TrimPrefix(s[i:], ":"), spaces)
	}
	c := Capability{Name: Name(trim(name))}
	entry := c.Name.entry()
	if entry.form == 0 {
		near := c.Name.nearest()
		return Capability{}, envelope.Refuse(envelope.MalformedCapability, "there is no capability named "+envelope.Quote(string(c.Name)),
			fmt.Sprintf("the nearest is %s, as in %s", near.Name, near.Example))
	}
	var err error
	switch {
	case entry.form == formModel:
		c.Target, c.Selector, err = parseModel(c.Name, rest)
	case rest == "" || s[len(name)] != ':':
		err = errors.New(`it needs ":" and a target`)
	default:
		c.Target, err = parseTarget(entry.form, rest, resolvePath)
	}
	if err != nil {
		return Capability{}, envelope.Refuse(envelope.MalformedCapability,
			fmt.Sprintf("capability %s is malformed: %s", envelope.Quote(s), envelope.Escape(err.Error())), "write it like "+entry.Example)
	}
	return c, nil
}

func trim(s string) string { return strings.Trim(s, spaces) }

func parseTarget(f form, target string, resolvePath func(string) (string, error)) (string, error) {
	switch {
	case f == formPath, f == formDevice && strings.Contains(target, "/"):
		resolved, err := resolvePath(target)
		if err != nil {
			return "", err
		}
		if f == formDevice && !strings.HasPrefix(resolved, "/dev/") {
			return "", errors.New("a device node lies below /dev")
		}
		return resolved, envelope.CheckPath("path", resolved)
	case f == formGlob:
		return target, checkGlob(target)
	case f == formHost:
		return parseEndpoint(target)
	case trim(target) == wildcard:
		return wildcard, nil
	default:
		return trim(target), checkLabel(trim(target))
	}
}

// checkLabel checks the name of a device set or a secret, or one part of a host's.
func checkLabel(s string) error {
	if s == "" || strings.Trim(s, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.") != "" {
		return fmt.Errorf(`the name %s must be ASCII letters, digits, "-", "_" and "."`, envelope.Quote(s))
	}
	return nil
}

func checkGlob(glob string) error {
	switch {
	case path.IsAbs(glob) || envelope.CheckPath("glob", "/"+glob) != nil:
		return errors.New(`the glob must be a path inside the ref, without ".", ".." or a spare "/"`)
	case !doublestar.ValidatePattern(glob):
		return errors.New(`the glob has a "[", "{" or "\" that is not completed`)
	case strings.Count(glob, "{") > maxAlternations:
		return fmt.Errorf(`the glob has more than %d "{"`, maxAlternations)
	}
	return nil
}

func parseModel(name Name, s string) (target, selector string, err error) {
	target, selector, selects := strings.Cut(s, "@")
	if target = trim(target); name != ModelMutate && cmp.Or(target, wildcard) == wildcard {
		target = ""
	} else if err := checkWord("target", target); err != nil {
		return "", "", err
	}
	if selects {
		selector, err = parseSelector(selector)
	}
	return target, selector, err
}

func parseSelector(s string) (string, error) {
	parts := strings.Split(s, "&")
	selector := trim(parts[0])
	if err := checkWord("class", selector); err != nil {
		return "", err
	}
	conditions := map[string]string{}
	for _, part := range parts[1:] {
		key, value, _ := strings.Cut(part, "=")
		key, value = trim(key), trim(value)
		if err := cmp.Or(checkLabel(key), checkWord("value of "+key, value)); err != nil {
			return "", err
		}
		if conditions[key] != "" {
			return "", fmt.Errorf("the key %s appears twice", key)
		}
		conditions[key] = value
	}
	for _, key := range slices.Sorted(maps.Keys(conditions)) {
		selector += "&" + key + "=" + conditions[key]
	}
	if selector == wildcard {
		return "", nil
	}
	return selector, nil
}

// checkWord checks a model's target, class or value, which may end in a wildcard.
func checkWord(what, word string) error {
	switch {
	case word == "":
		return fmt.Errorf("the %s is missing", what)
	case strings.ContainsAny(strings.TrimSuffix(word, wildcard), ":@&=*"):
		return fmt.Errorf(`the %s may not hold ":", "@", "&" or "=", and "*" only at its end`, what)
	}
	return envelope.CheckName(what, word)
}

// Capabilities is a ceiling, a grant's allows or denies, or a claim.
type Capabilities []Capability

// ParseCapabilities is ParseCapability for each of list.
func ParseCapabilities(list []string) (Capabilities, error) {
	parsed := make(Capabilities, len(list))
	for i, s := range list {
		var err error
		if parsed[i], err = ParseCapability(s); err != nil {
			return nil, err
		}
	}
	return parsed, nil
}

// Strings returns the spelling of each capability.
func (list Capabilities) Strings() []string {
	spelled := make([]string, len(list))
	for i, c := range list {
		spelled[i] = c.String()
	}
	return spelled
}

// sorted returns list as a set, in one order.
func (list Capabilities) sorted() Capabilities {
	return slices.Compact(slices.SortedFunc(slices.Values(list), func(a, b Capability) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Target, b.Target), cmp.Compare(a.Selector, b.Selector))
	}))
}
