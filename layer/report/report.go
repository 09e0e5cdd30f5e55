// Package report holds what talos says about layers, from the kernel to the Go client. It is data only,
// and builds for any system.
package report

import "github.com/talos/talos/envelope"

// A Summary is a layer in a list. Nothing in it is escaped, and its author is as the manifest says.
type Summary struct {
	ID      envelope.Digest `json:"id"`
	Ref     string          `json:"ref"`
	Tenant  string          `json:"tenant"`
	Author  Author          `json:"author"`
	Time    int64           `json:"time"`
	Intent  string          `json:"intent"`
	Changes int             `json:"changes"`
	Flags   []string        `json:"flags"`
	Merged  []string        `json:"merged"`          // the refs that have it
	Damage  string          `json:"damage,omitzero"` // why its file cannot be read
}

// An Author is an agent or a human.
type Author struct {
	Kind      string `json:"kind"`
	Principal string `json:"principal"`
}

// A Status is a layer's manifest, and how the layer stands with the target ref.
type Status struct {
	Summary
	Base               envelope.Digest `json:"base"`
	Envelope           envelope.Digest `json:"envelope,omitzero"`
	InstructionsDigest envelope.Digest `json:"instructions_digest,omitzero"`
	Grant              []string        `json:"grant"`
	Denies             []string        `json:"denies"`
	ScopeClaim         []string        `json:"scope_claim"`
	Dropped            []string        `json:"dropped"`

	Target    string   `json:"target"`
	Tier      string   `json:"tier"`
	Ops       []Op     `json:"ops"`
	Protected []string `json:"protected"`
	Marks     []Mark   `json:"marks"`
	Approvals int      `json:"approvals"`
	Needed    int      `json:"approvals_needed"`
	Checks    []Check  `json:"checks"`
	Lacks     []Lack   `json:"lacks"` // what would refuse a merge before the checks run
}

// An Op is one thing that a layer does.
type Op struct {
	Name   string `json:"op"`
	Path   string `json:"path"`
	Tier   string `json:"tier"`
	Change string `json:"change,omitzero"` // what it does in the file, as a sentence
}

// A Mark is a logged signature, approval or waiver, judged as of now.
type Mark struct {
	Act    string          `json:"act"`
	By     envelope.Signer `json:"by"`
	Time   int64           `json:"time"`
	Checks []string        `json:"checks,omitempty"`
	Void   string          `json:"void,omitzero"` // why it does not count
}

// The states of a check. A merge runs it again unless it is waived.
const (
	Pending = "pending"
	Passed  = "passed"
	Failed  = "failed"
	NotRun  = "NOT_RUN"
	Waived  = "waived"
)

// A Check is one that the ref requires, and what last came of it.
type Check struct {
	Name  string `json:"name"`
	State string `json:"state"`
	Note  string `json:"note,omitzero"`
}

// A Lack is a refusal of a merge.
type Lack struct {
	Reason envelope.Reason `json:"reason"`
	Cause  string          `json:"cause"`
	Next   string          `json:"next"`
}

// A Merge says where the ref now stands, or why it has not moved.
type Merge struct {
	Ref     string          `json:"ref,omitzero"`
	Layer   envelope.Digest `json:"layer,omitzero"`
	Height  int64           `json:"height,omitzero"`
	Stack   envelope.Digest `json:"stack,omitzero"`
	Checks  []Check         `json:"checks,omitempty"`
	Output  envelope.Base64 `json:"output,omitempty"` // the end of what the checks printed
	Refused *Lack           `json:"refused,omitzero"`
}
