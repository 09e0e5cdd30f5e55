package layer

import (
	"path"

	"github.com/talos/talos/policy"
)

// An Op is one thing that a layer does, as a grant sees it.
type Op struct {
	Path  string
	Needs policy.Capability // of a part's, the first
	Part  Part              // nil if the op is on the whole file

	empties bool // the file, which loses as much as by a delete
}

// A Part is a change inside a file that is judged more finely, as package model gives it.
type Part interface {
	String() string // a sentence, escaped
	Needs() policy.Capabilities
	Lacks(policy.Grant) (policy.Capability, bool)
}

// Lacks returns a capability that op needs and the grant does not give, if there is one.
func (op Op) Lacks(g policy.Grant) (policy.Capability, bool) {
	if op.Part != nil {
		return op.Part.Lacks(g)
	}
	return op.Needs, !g.Allow.Covers(op.Needs) || Denies(g, op.Needs.Name, op.Path)
}

// Denies reports whether a grant denies a file capability for a path, or for a folder above it.
func Denies(g policy.Grant, capability policy.Name, name string) bool {
	for ; len(g.Deny) > 0 && name != "." && name != "/"; name = path.Dir(name) {
		if g.Deny.Covers(policy.Capability{Name: capability, Target: policy.GlobFor(name)}) {
			return true
		}
	}
	return false
}

// Tier returns the risk of op.
func (op Op) Tier(p *policy.Policy) policy.Tier {
	if op.empties {
		return policy.Red
	}
	tier := p.Risk(op.Needs, "")
	if op.Part != nil {
		for _, c := range op.Part.Needs() {
			tier = max(tier, p.Risk(c, ""))
		}
	}
	return tier
}

// Sentence says what op does inside its file, where that is known.
func (op Op) Sentence() string {
	switch {
	case op.Part != nil:
		return op.Part.String()
	case op.empties:
		return "emptied"
	}
	return ""
}

// PermittedBy reports whether a grant lets an agent do op.
func (op Op) PermittedBy(g policy.Grant) bool {
	_, lacks := op.Lacks(g)
	return !lacks
}

// Ops derives what changes do to whole files. A rename is a delete and a create. A folder that comes or goes with
// something in it needs no capability of its own.
func Ops(changes []Change) []Op { return OpsAmong(changes, changes) }

// OpsAmong is Ops for some of a layer's changes.
func OpsAmong(changes, all []Change) []Op {
	filled := map[string]bool{}
	for _, c := range all {
		filled[path.Dir(c.Path)] = true
	}
	var ops []Op
	for _, c := range changes {
		add := func(name policy.Name, e Entry) {
			if e.Type != Absent && (e.Type != Folder || name == policy.FileMutate || !filled[c.Path]) {
				empties := name == policy.FileMutate && c.Before.Size > 0 && c.After.Size == 0
				ops = append(ops, Op{Path: c.Path, Needs: policy.Capability{Name: name, Target: policy.GlobFor(c.Path)}, empties: empties})
			}
		}
		if c.Before.Type == c.After.Type {
			add(policy.FileMutate, c.After)
		} else {
			add(policy.FileDelete, c.Before)
			add(policy.FileCreate, c.After)
		}
	}
	return ops
}

// Flags returns the flags that ops earn under a grant and a claim.
func Flags(ops []Op, grant policy.Grant, claim policy.Capabilities) (flags []string) {
	var outsideGrant, outsideClaim bool
	for _, op := range ops {
		granted := op.PermittedBy(grant)
		outsideGrant = outsideGrant || !granted
		outsideClaim = outsideClaim || granted && !op.PermittedBy(policy.Grant{Allow: claim})
	}
	if outsideGrant {
		flags = append(flags, OutsideGrant)
	}
	if outsideClaim {
		flags = append(flags, OutsideClaim)
	}
	return flags
}
