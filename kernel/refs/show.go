package refs

import (
	"errors"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer/report"
)

func lackOf(err error) report.Lack {
	if refusal, ok := errors.AsType[*envelope.Refusal](err); ok {
		return report.Lack(*refusal)
	}
	return report.Lack{Reason: envelope.InternalError, Cause: err.Error()}
}

func checkOf(checked envelope.Leaf) report.Check {
	state := map[envelope.Reason]string{"": report.Passed, envelope.CheckFailed: report.Failed, envelope.CheckNotRun: report.NotRun}[checked.Reason]
	return report.Check{Name: checked.Check, State: state, Note: checked.Note}
}

func (c *candidate) checkStates() (checks []report.Check) {
	for _, name := range c.rules.CheckNames() {
		check := report.Check{Name: name, State: report.Pending}
		for _, m := range c.mentions {
			if m.Leaf.Type == envelope.LeafChecked && m.Leaf.Ref == c.ref && m.Leaf.Check == name {
				check = checkOf(m.Leaf)
			}
		}
		if waivers := c.counted(Waive, name); len(waivers) > 0 {
			check.State, check.Note = report.Waived, "by "+envelope.Quote(waivers[0].By.Name)
		}
		checks = append(checks, check)
	}
	return checks
}

// Show says how a layer stands with a ref, by default its manifest's. It runs and logs nothing.
func (r Refs) Show(prefix, ref string) (report.Status, error) {
	c, err := r.candidate(prefix, ref)
	if err != nil {
		return report.Status{}, err
	}
	l := c.layer
	s := report.Status{
		Summary: summarise(l, c.mentions), Base: l.Base, Envelope: l.Envelope, InstructionsDigest: l.InstructionsDigest,
		Grant: l.Grant, Denies: l.Denies, ScopeClaim: l.ScopeClaim, Dropped: l.Dropped,
		Target: c.ref, Tier: c.tier.String(), Protected: c.protected, Approvals: len(c.counted(Approve, "")), Checks: c.checkStates(),
	}
	for _, m := range c.marks {
		s.Marks = append(s.Marks, m.Mark)
	}
	s.Needed, _ = c.needs()
	for _, op := range c.ops {
		s.Ops = append(s.Ops, report.Op{Name: string(op.Needs.Name), Path: op.Path, Tier: op.Tier(c.host.Policy).String(), Change: op.Sentence()})
	}
	if c.notMerged() != nil {
		return s, c.whole()
	}
	for _, holds := range conditions {
		if err := holds(c); err != nil {
			s.Lacks = append(s.Lacks, lackOf(err))
		}
	}
	return s, nil
}
