package kernel

import (
	"errors"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
)

// Exit codes of talos's own.
const (
	ExitUnattested    = 123 // the envelope is consumed, and the run failed or has no evidence
	ExitRefused       = 125 // the workload never started
	ExitNotExecutable = 126
	ExitNotFound      = 127
)

// Result is what a gateway acts on. A workload can print or exit with anything, but cannot write this.
type Result struct {
	Verdict  envelope.Verdict `json:"verdict"`
	Reason   envelope.Reason  `json:"reason"`
	Message  string           `json:"message"`
	Consumed bool             `json:"consumed"`  // the envelope is used up
	ExitCode int              `json:"exit_code"` // for a replay, this and EndedBy are the first run's
	EndedBy  string           `json:"ended_by"`
	Evidence string           `json:"evidence"` // the bundle's path
	Flags    []string         `json:"flags"`
	First    *First           `json:"first,omitzero"` // for a replay; absent while the first run lasts
	Bundle   []byte           `json:"-"`
}

// First is the verdict of the run that consumed a replayed envelope.
type First struct {
	Verdict  envelope.Verdict `json:"verdict"`
	Reason   envelope.Reason  `json:"reason"`
	ExitCode *int             `json:"exit_code"`
	EndedBy  string           `json:"ended_by"`
	Evidence string           `json:"evidence"`
}

// Status returns the exit status of `talos exec`.
func (r *Result) Status() int {
	switch {
	case r.Verdict == envelope.Allow:
		return r.ExitCode
	case r.Reason == envelope.CommandNotFound:
		return ExitNotFound
	case r.Reason == envelope.NotExecutable:
		return ExitNotExecutable
	case r.Consumed && r.Reason != envelope.Replayed:
		return ExitUnattested
	}
	return ExitRefused
}

// Fail makes r the result of a failure.
func (r *Result) Fail(failure error) {
	r.Reason = envelope.ReasonOf(failure)
	r.Verdict, r.Message = r.Reason.Verdict(), envelope.Escape(failure.Error())
	if r.EndedBy == "" {
		r.ExitCode = r.Status()
	}
}

func (r *Result) conclude(failure error, run *evidence.Run, dir state.Dir) {
	if run != nil {
		r.ExitCode, r.EndedBy, r.Flags = run.ExitCode, run.EndedBy, run.Flags
	}
	if failure == nil {
		r.Verdict, r.Reason = envelope.Allow, envelope.Authorized
		return
	}
	if replay, ok := errors.AsType[*ledger.ReplayError](failure); ok {
		if r.Consumed = true; replay.First != nil {
			if r.First = firstRun(dir, replay.First); r.First.ExitCode != nil {
				r.ExitCode, r.EndedBy = *r.First.ExitCode, r.First.EndedBy
			}
		}
	}
	r.Fail(failure)
}

func firstRun(dir state.Dir, entry *ledger.Entry) *First {
	leaf := entry.Leaf
	return &First{leaf.Verdict, leaf.Reason, leaf.ExitCode, leaf.EndedBy, dir.Path(state.Evidence, evidence.FileName(entry.Index, leaf))}
}
