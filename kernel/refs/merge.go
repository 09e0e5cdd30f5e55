package refs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/layer/model"
	"github.com/talos/talos/layer/report"
	"github.com/talos/talos/ledger"
)

// An Ask is a request for a merge.
type Ask struct {
	Layer     string    // its id, or the start of it
	Ref       string    // by default the manifest's
	Owner     bool      // the caller owns the state folder
	Signature []byte    // over the text of the Merge step; the owner needs none
	Output    io.Writer // takes what the checks print, which is the layer's to choose: escape it
	Hide      []string  // the caller's own paths, such as its socket
}

// A merge is one Ask, which may take several attempts.
type merge struct {
	Ask
	*candidate
	by      envelope.Signer
	armored string
	passed  map[pass]bool
	result  *layer.Layer // what goes on the stack: the layer, or its rebase
}

// A pass holds only for the tree and the policy that the check ran with.
type pass struct {
	check  string
	tip    ledger.Tip
	policy envelope.Digest
}

var errAgain = errors.New("judge again")

// Merge puts a layer on a ref if the ref's policy lets it. It judges afresh after the checks, which
// take long, and whenever another merge has got in first.
func (r Refs) Merge(ctx context.Context, ask Ask) (report.Merge, error) {
	m := &merge{Ask: ask, passed: map[pass]bool{}}
	r.Models = cmp.Or(r.Models, new(model.Judge))
	for {
		c, err := r.candidate(m.Layer, m.Ref)
		if err != nil {
			return report.Merge{}, err
		}
		m.candidate, m.Layer = c, string(c.layer.ID)
		merged, err := m.attempt(ctx)
		switch {
		case err == nil:
			r.moved(ctx, c.ref)
			return merged, nil
		case !errors.Is(err, errAgain) && envelope.ReasonOf(err) != envelope.RefMoved:
			return report.Merge{}, c.decline(Merge, m.by, err)
		}
	}
}

func (m *merge) attempt(ctx context.Context) (report.Merge, error) {
	if err := m.identify(); err != nil {
		return report.Merge{}, err
	}
	for _, holds := range conditions {
		if err := holds(m.candidate); err != nil {
			return report.Merge{}, err
		}
	}
	var rebased *layer.Builder
	if m.result = m.layer; len(m.rebase.merged) > 0 {
		var err error
		if rebased, m.result, err = m.build(); err != nil {
			return report.Merge{}, err
		}
		defer rebased.Close()
	}
	if err := m.check(ctx); err != nil {
		return report.Merge{}, err
	}
	if ctx.Err() != nil {
		return report.Merge{}, errCancelled()
	}
	if rebased != nil {
		if _, err := rebased.Finish(m.result.Manifest); err != nil {
			return report.Merge{}, err
		}
	}
	return m.move()
}

func errCancelled() error {
	return envelope.Refuse(envelope.Cancelled, "the merge was cancelled", "the ref is as it was; merge again")
}

func (m *merge) identify() (err error) {
	switch {
	case len(m.Signature) > 0:
		m.by, m.armored, err = m.entitled(Merge, nil, m.Signature)
		m.byAuthor = !m.Owner && m.isAuthor(m.by.Name)
	case m.Owner:
		m.by.Name = state.LocalName
	default:
		err = envelope.Refuse(envelope.NotEntitled, "only the state's owner may ask for a merge without a signature", "pass --key with the key of one of the ref's mergers")
	}
	return err
}

// check runs each check that is not waived and has not passed on this very result.
func (m *merge) check(ctx context.Context) error {
	var outcome error
	var red []string
	reason := envelope.CheckNotRun
	for _, check := range m.checkStates() {
		key := pass{check.Name, m.tip, m.host.PolicyDigest}
		if check.State == report.Waived || m.passed[key] {
			continue
		}
		checked := m.run(ctx, check.Name)
		if ctx.Err() != nil {
			return errCancelled()
		}
		if err := m.Log.Note(checked); err != nil {
			return err
		}
		if outcome, m.passed[key] = errAgain, checked.Reason == ""; !m.passed[key] {
			red = append(red, fmt.Sprintf("check %s: %s (%s)", check.Name, checkOf(checked).State, checked.Note))
		}
		if checked.Reason == envelope.CheckFailed {
			reason = checked.Reason
		}
	}
	if len(red) > 0 {
		return envelope.Refuse(reason, strings.Join(red, ", "), "put that right, or have one of the ref's waivers run "+m.command(Waive))
	}
	return outcome
}

// exitNotRun is how `talos check` says that it could not evaluate something.
const exitNotRun = 3

// run returns the leaf that says what came of a check.
func (m *merge) run(ctx context.Context, name string) envelope.Leaf {
	ending, err := m.kernel.RunCheck(ctx, kernel.CheckCall{
		Policy: m.host.PolicyDigest, Check: name, Ref: m.ref, Tip: m.tip, Layer: m.result, Output: &serial{to: cmp.Or(m.Output, io.Discard)}, Hide: m.Hide,
	})
	checked := m.leaf(envelope.LeafChecked, m.by)
	checked.Check, checked.Stack = name, envelope.Stacked(m.tip.Hash, m.result.ID)
	if err != nil {
		checked.Reason, checked.Note = envelope.CheckNotRun, envelope.Escape(lackOf(err).Cause)
		return checked
	}
	checked.ExitCode, checked.EndedBy, checked.Note = &ending.ExitCode, ending.By, fmt.Sprint("exit status ", ending.ExitCode)
	if ending.By != "exit" {
		checked.Note = ending.Error()
	}
	switch {
	case ending.By == "exit" && ending.ExitCode == exitNotRun && isTalosCheck(m.rules.Checks[name].Argv):
		checked.Reason = envelope.CheckNotRun
	case ending.By != "exit" || ending.ExitCode != 0:
		checked.Reason = envelope.CheckFailed
	}
	return checked
}

// serial joins a check's two streams. A caller who stops reading does not decide the check.
type serial struct {
	mu sync.Mutex
	to io.Writer
}

func (s *serial) Write(data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, _ = s.to.Write(data)
	return len(data), nil
}

// move is the compare-and-swap. The ledger refuses it if anything that was counted is revoked by then.
func (m *merge) move() (report.Merge, error) {
	merged, restsOn := m.leaf(envelope.LeafMerged, m.by), append([]ledger.Entry{m.origin}, m.calls...)
	if merged.Signature = m.armored; m.result != m.layer {
		merged.Rebased = m.result.ID
	}
	for _, approval := range m.counted(Approve, "") {
		merged.Approvers = append(merged.Approvers, approval.By)
	}
	for _, mark := range m.marks {
		if mark.Void == "" {
			restsOn = append(restsOn, mark.entry)
		}
	}
	checks := m.checkStates()
	var waived []string
	for _, check := range checks {
		if check.State == report.Waived {
			waived = append(waived, check.Name)
		}
	}
	merged.Check = strings.Join(waived, " ")
	tip, err := m.Log.Move(merged, m.tip, restsOn)
	return report.Merge{Ref: m.ref, Layer: m.layer.ID, Height: tip.Height, Stack: tip.Hash, Checks: checks}, err
}
