package envelope

// Exit codes of talos's own.
const (
	ExitUnattested    = 123 // the envelope is consumed, and the run failed or has no evidence
	ExitRefused       = 125 // the workload never started
	ExitNotExecutable = 126
	ExitNotFound      = 127
)

// Result is what a gateway acts on. A workload can print or exit with anything, but cannot write this.
type Result struct {
	Verdict   Verdict     `json:"verdict"`
	Reason    Reason      `json:"reason"`
	Message   string      `json:"message"`
	Consumed  bool        `json:"consumed"`  // the envelope is used up
	ExitCode  int         `json:"exit_code"` // for a replay, this and EndedBy are the first run's
	EndedBy   string      `json:"ended_by"`
	Evidence  string      `json:"evidence"` // the bundle's path
	Flags     []string    `json:"flags"`
	First     *First      `json:"first,omitzero"` // for a replay; absent while the first run lasts
	Unreached []Unreached `json:"unreached,omitempty"`
	Layer     Digest      `json:"layer,omitzero"` // the one that was published; its flags are among Flags
	Refused   *RefusedOp  `json:"refused,omitzero"`
	Bundle    []byte      `json:"-"`
}

// A RefusedOp is what a write or a delete would have done to a ref, had the grant allowed it.
type RefusedOp struct {
	Op      string `json:"op"`      // create, mutate or delete; for an entity, the name of a model capability
	Path    string `json:"path"`    // in the ref
	Lacking string `json:"lacking"` // the capability
}

// Unreached is a destination that the relay refused, or could not reach.
type Unreached struct {
	Endpoint string `json:"endpoint"` // as network.fetch names it
	Cause    string `json:"cause"`
}

// First is the verdict of the run that consumed a replayed envelope.
type First struct {
	Verdict  Verdict `json:"verdict"`
	Reason   Reason  `json:"reason"`
	ExitCode *int    `json:"exit_code"`
	EndedBy  string  `json:"ended_by"`
	Evidence string  `json:"evidence"`      // empty if it lies on another host
	Host     string  `json:"host,omitzero"` // that host
}

// Status returns the exit status of `talos exec`.
func (r *Result) Status() int {
	switch {
	case r.Verdict == Allow:
		return r.ExitCode
	case r.Reason == CommandNotFound:
		return ExitNotFound
	case r.Reason == NotExecutable:
		return ExitNotExecutable
	case r.Consumed && r.Reason != Replayed:
		return ExitUnattested
	}
	return ExitRefused
}

// LoseOutput keeps a run that finished from passing for a success, when the caller did not get all that it wrote.
func (r *Result) LoseOutput(cause, next string) {
	if r.Verdict == Allow && r.EndedBy == "exit" {
		r.Fail(Refuse(EvidenceFailed, "the run finished, but its output is lost: "+cause, next))
	}
}

// Fail makes r the result of a failure.
func (r *Result) Fail(failure error) {
	r.Reason = ReasonOf(failure)
	r.Verdict, r.Message = r.Reason.Verdict(), Escape(failure.Error())
	if r.EndedBy == "" {
		r.ExitCode = r.Status()
	}
}
