package policy

import (
	"bytes"
	"cmp"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/talos/talos/envelope"
)

// Changes is what differs between two policies, or two grants.
type Changes struct {
	Widens  []Change `json:"widens"`
	Narrows []Change `json:"narrows"`
	Neutral []Change `json:"neutral"`
}

// A Change is about one key. Its values are quoted, so Text is safe to print.
type Change struct {
	Key  string `json:"key"`
	Text string `json:"text"`
}

// DiffPolicies compares the policies' whole values. A change that no rule shows to be harmless widens.
func DiffPolicies(old, next *Policy) (Changes, error) {
	before, after := old.document, next.document
	before.Profiles, after.Profiles = old.profiles(), next.profiles()
	before.Refs, after.Refs = old.refsBeside(next), next.refsBeside(old)
	return compare(before, after, policyRules(old, next))
}

// DiffOffers compares two grants in the same way.
func DiffOffers(old, next Offer) (Changes, error) {
	return compare(old, next, map[string]rule{
		"allow": granting, "deny": entries(denies, removing),
		"limits.timeout_ms": rising, "limits.memory_bytes": rising, "limits.pids": rising, "limits.output_bytes": rising,
		"ttl_ms": rising, "approvals": falling,
	})
}

func policyRules(old, next *Policy) map[string]rule {
	rules := map[string]rule{
		"version":           func(d difference) { d.note(&d.Neutral, d.String()) },
		"issuers.*":         removable,
		"issuers.*.tenants": entries(lists, adding), "issuers.*.ceiling": entries(allows, adding), "issuers.*.refs": entries(lists, adding),
		"approvals.green": falling, "approvals.yellow": falling, "approvals.red": falling,
		"approvals.approvers": entries(lists, adding), "approvals.allow_streams": rising,
		"envelope.ttl": rising, "envelope.approval_ttl": rising, "envelope.max_lifetime": rising, "envelope.skew": rising,
		"envelope.require_pin": falling,
		"risk.sensitive":       entries(holds, removing), "risk.control_ports": entries(holds, removing),
		"worker.base":    shrinking(lowersTier, "so writing there may no longer be red"),
		"worker.scratch": rising, "worker.require_cgroup": falling, "worker.min_landlock_abi": falling,
		"devices.*.nodes": shrinking(func(d difference, node string) bool { return next.inOtherSet(d.key[1], node) }, "so another set's rules may apply to it"),
		"devices.*.read":  entries(holds, adding), "devices.*.ioctls": entries(holds, adding), "devices.*.exclusive": falling,
		"devices.*": func(d difference) {
			if d.next == nil && !slices.ContainsFunc(old.document.Devices[d.key[1]].Nodes, func(node string) bool { return next.inOtherSet(d.key[1], node) }) {
				removable(d)
			} else if d.old == nil || d.next == nil {
				d.note(&d.Widens, d.String())
			}
		},
		"previous": removable, "previous.until": rising,
		"network.ca": removable,
		"network.close_localhost": func(d difference) {
			if d.next == nil {
				d.note(&d.Widens, "is turned off")
			} else {
				d.note(&d.Narrows, "is turned on")
			}
		},
		"secrets.*": removable,
		"secrets.*.hosts": shrinking(func(d difference, host string) bool { return old.inOtherSecret(d.key[1], host) },
			"so it can now be granted beside another secret for that host"),
		"profiles.*":       removable,
		"profiles.*.allow": granting, "profiles.*.deny": entries(denies, removing), "profiles.*.tools": entries(holds, adding),
	}
	for _, limit := range []string{"timeout", "memory", "pids", "output"} {
		for _, table := range []string{"limits.default.", "limits.max.", "profiles.*.", "refs.*.checks.*."} {
			rules[table+limit] = rising
		}
	}
	maps.Copy(rules, refRules())
	return rules
}

// A difference is a key with two values, in canonical JSON. An absent one is nil.
type difference struct {
	*Changes
	key       []string
	old, next jsontext.Value
}

// A rule notes what a difference does. One that notes nothing has no opinion.
type rule func(difference)

func compare[T document | Offer](old, next T, rules map[string]rule) (Changes, error) {
	before, oldErr := envelope.Canonical(old)
	after, nextErr := envelope.Canonical(next)
	var changes Changes
	difference{&changes, nil, before, after}.judge(rules)
	return changes, cmp.Or(oldErr, nextErr)
}

// judge asks the key's rule, then those of the keys below it. If none answers, the change widens.
func (d difference) judge(rules map[string]rule) {
	if bytes.Equal(d.old, d.next) {
		return
	}
	count := func() int { return len(d.Widens) + len(d.Narrows) + len(d.Neutral) }
	before, pattern := count(), slices.Clone(d.key)
	if len(pattern) > 1 && hasNames(pattern[0]) {
		pattern[1] = wildcard
	}
	if len(pattern) > 3 && pattern[2] == "checks" {
		pattern[3] = wildcard
	}
	if rule := rules[strings.Join(pattern, ".")]; rule != nil {
		rule(d)
	}
	if count() == before {
		old, next := members(d.old), members(d.next)
		for _, name := range asSet(slices.AppendSeq(slices.Collect(maps.Keys(old)), maps.Keys(next))) {
			difference{d.Changes, append(slices.Clip(d.key), name), old[name], next[name]}.judge(rules)
		}
	}
	if count() == before {
		d.note(&d.Widens, d.String()+", and talos cannot show that this is no wider")
	}
}

// members returns those of an object, and nothing for any other value.
func members(value jsontext.Value) (object map[string]jsontext.Value) {
	_ = json.Unmarshal(value, &object)
	return object
}

func (d difference) note(list *[]Change, text string) {
	*list = append(*list, Change{envelope.Escape(strings.Join(d.key, ".")), text})
}

func (d difference) String() string {
	switch {
	case d.old == nil:
		return "is new: " + d.show(d.next)
	case d.next == nil:
		return "is gone"
	}
	return "goes from " + d.show(d.old) + " to " + d.show(d.next)
}

// show writes a value in its unit.
func (d difference) show(value jsontext.Value) string {
	name := d.key[len(d.key)-1]
	switch n, err := strconv.ParseInt(plain(value), 10, 64); {
	case err != nil:
	case strings.HasSuffix(name, "_ms"):
		return formatMillis(n)
	case strings.HasSuffix(name, "_bytes"), name == "memory", name == "output", name == "scratch":
		return formatSize(n)
	}
	return envelope.Escape(string(value))
}

// plain returns a string's content, or the text of any other value.
func plain(value jsontext.Value) string {
	if text, err := jsontext.AppendUnquote(nil, value); err == nil {
		return string(text)
	}
	return string(value)
}

// magnitude orders numbers, sizes, durations, times and, with false first, switches.
func magnitude(value jsontext.Value) (int64, bool) {
	text := plain(value)
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		return n, true
	}
	if d, err := time.ParseDuration(text); err == nil {
		return int64(d), true
	}
	if t, err := time.Parse(time.RFC3339, text); err == nil {
		return t.UnixMilli(), true
	}
	n := slices.Index([]string{"false", "true"}, text)
	return int64(n), n >= 0
}

func rising(d difference)  { d.order(&d.Widens, &d.Narrows) }
func falling(d difference) { d.order(&d.Narrows, &d.Widens) }

func (d difference) order(up, down *[]Change) {
	old, oldOK := magnitude(d.old)
	switch next, nextOK := magnitude(d.next); {
	case !oldOK || !nextOK:
	case next > old:
		d.note(up, d.String())
	case next < old:
		d.note(down, d.String())
	}
}

// removable is for a table that only adds to what is possible.
func removable(d difference) {
	if d.next == nil {
		d.note(&d.Narrows, d.String())
	} else if d.old == nil {
		d.note(&d.Widens, d.String())
	}
}

// Which change to a list widens.
type direction int

const (
	adding direction = iota
	removing
)

func list(value jsontext.Value) (entries []string) {
	var values []jsontext.Value
	_ = json.Unmarshal(value, &values)
	for _, entry := range values {
		entries = append(entries, plain(entry))
	}
	return entries
}

// entries is for a list whose order means nothing.
func entries(covers func(list []string, entry string) bool, widens direction) rule {
	return func(d difference) {
		gained, lost := &d.Widens, &d.Narrows
		if widens == removing {
			gained, lost = lost, gained
		}
		note := func(verb string, from, other []string, to *[]Change) {
			for _, entry := range from {
				switch {
				case slices.Contains(other, entry):
				case covers(other, entry):
					d.note(&d.Neutral, verb+envelope.Quote(entry)+", which another entry covers")
				default:
					d.note(to, verb+envelope.Quote(entry))
				}
			}
		}
		old, next := list(d.old), list(d.next)
		note("adds ", next, old, gained)
		note("drops ", old, next, lost)
	}
}

// shrinking is for a list that widens by adding, and also by dropping an entry that is risky to drop.
func shrinking(risky func(d difference, entry string) bool, why string) rule {
	return func(d difference) {
		entries(holds, adding)(d)
		next := list(d.next)
		for _, entry := range list(d.old) {
			if !holds(next, entry) && risky(d, entry) {
				d.note(&d.Widens, "drops "+envelope.Quote(entry)+", "+why)
			}
		}
	}
}

func holds(list []string, entry string) bool { return slices.Contains(list, entry) }

func allows(list []string, entry string) bool { return anyCovers(list, entry, Capability.Covers) }

// granting is for the allows of a grant. Unlike in a ceiling, some give more by being named.
func granting(d difference) {
	next := list(d.next)
	// Any file may be one that Git runs, and naming it is all that such an entry can be for.
	below := func(wide, c Capability) bool { return c.Name == FSWrite && wide != c && wide.Covers(c) }
	entries(func(list []string, entry string) bool {
		return anyCovers(list, entry, gives) && (!holds(next, entry) || !anyCovers(next, entry, below))
	}, adding)(d)
}

// gives reports whether a run that is allowed wide has all of c. It lacks the host's own and private
// addresses, caches, token files, and the writing of what Git runs, whose paths only their look gives away.
func gives(wide, c Capability) bool {
	if !wide.Covers(c) || wide.Target == c.Target {
		return wide.Covers(c)
	}
	switch c.Name {
	case NetworkFetch:
		host, _ := c.Endpoint()
		_, notAddress := netip.ParseAddr(host)
		return notAddress != nil && host != "localhost"
	case FSRead, FSWrite:
		rest := strings.TrimPrefix(c.Target, strings.TrimSuffix(wide.Target, "/"))
		cache := strings.Contains(c.Target, "/.cache/talos/")
		return !cache && !mayBeToken(c.Target) && (c.Name == FSRead || !strings.Contains(rest, "/.") && !strings.Contains(rest, "hook"))
	}
	return true
}

func denies(list []string, entry string) bool {
	return anyCovers(list, entry, func(deny, c Capability) bool {
		return !Grant{Allow: Capabilities{c}, Deny: Capabilities{deny}}.Permits(c)
	})
}

func anyCovers(list []string, entry string, covers func(a, b Capability) bool) bool {
	c, err := ParseTyped(entry, standIn)
	return err == nil && slices.ContainsFunc(list, func(typed string) bool {
		other, err := ParseTyped(typed, standIn)
		return err == nil && covers(other, c)
	})
}

// lowersTier reports whether a path may be red to write only because it is a base path.
func lowersTier(_ difference, base string) bool {
	meets := func(work string) bool { _, ok := meet(work, base); return ok }
	return Within(base, "/var") || slices.ContainsFunc(workPaths, meets) ||
		!slices.ContainsFunc(systemPaths, func(system string) bool { return Within(base, system) })
}

// inOtherSet reports whether a set other than the named one may match a node that glob does.
func (p *Policy) inOtherSet(name, glob string) bool {
	start := func(glob string) string { return glob[:strings.IndexAny(glob+"*", `*?[\`)] }
	for other, set := range p.document.Devices {
		if other != name && slices.ContainsFunc(set.Nodes, func(node string) bool {
			return path.Dir(node) == path.Dir(glob) && (strings.HasPrefix(start(node), start(glob)) || strings.HasPrefix(start(glob), start(node)))
		}) {
			return true
		}
	}
	return false
}

func (p *Policy) inOtherSecret(name, host string) bool {
	for other, secret := range p.document.Secrets {
		if other != name && holds(secret.Hosts, host) {
			return true
		}
	}
	return false
}
