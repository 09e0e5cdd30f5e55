// Package evidence builds and verifies bundles, the signed record of each verdict. Verifying trusts
// only the keys of a trust file: it needs no ledger, no worker and no cgo, and it writes nothing.
//
// A bundle is an in-toto Statement about an Execution, in DSSE, with a proof that the host's log
// holds it. Sign makes the DSSE and the leaf for the log; Bundle adds the proof; a Verifier is the
// only way to read the result. docs/formats.md is the specification.
package evidence

import (
	"slices"

	"github.com/talos/talos/envelope"
)

// Execution is the predicate: what was asked, what talos decided, and what then happened. Times are
// Unix milliseconds. Every member but Layer, Refused and Run.Network is always present.
type Execution struct {
	Version  int               `json:"version"`
	Time     int64             `json:"time"` // of the judgement, or of the consumption if there was one
	Audience string            `json:"audience"`
	Verdict  envelope.Verdict  `json:"verdict"`
	Reason   envelope.Reason   `json:"reason"`
	Consumed bool              `json:"consumed"`
	Identity envelope.Identity `json:"identity"` // as the caller gave it

	// The policy in force, which may be the successor of the envelope's. Empty if it did not load.
	PolicyVersion int64           `json:"policy_version"`
	PolicyDigest  envelope.Digest `json:"policy_digest"`

	EnvelopeDigest envelope.Digest         `json:"envelope_digest"` // the payload's if it opened, else of the bytes presented
	Envelope       *envelope.DSSE          `json:"envelope"`        // only if it opened
	Salt           string                  `json:"salt"`            // the nonce, or random if no envelope opened
	Request        *envelope.PublicRequest `json:"request"`         // as presented; nil if malformed

	ApprovalsRequired int               `json:"approvals_required"`
	Approvals         []string          `json:"approvals"` // armoured, only valid ones
	Approvers         []envelope.Signer `json:"approvers"`

	Executable *Executable `json:"executable"`
	Controls   *Controls   `json:"controls"` // nil for a request that takes no worker
	Run        *Run        `json:"run"`

	Layer   *Layer              `json:"layer,omitzero"`
	Refused *envelope.RefusedOp `json:"refused,omitzero"`
}

// Layer is the layer that a call published.
type Layer struct {
	ID    envelope.Digest `json:"id"`
	Ref   string          `json:"ref"`
	Flags []string        `json:"flags"`
}

// Executable is the file that a command resolved to inside the worker.
type Executable struct {
	Path   string          `json:"path"`
	Digest envelope.Digest `json:"digest"`
}

// Run is what a worker did.
type Run struct {
	StartedAt       int64    `json:"started_at"`
	EndedAt         int64    `json:"ended_at"`
	ExitCode        int      `json:"exit_code"`
	EndedBy         string   `json:"ended_by"` // exit, signal, timeout, memory, output, disk, revoked, ledger, cancelled or tampered
	CPUMicros       int64    `json:"cpu_micros"`
	PeakMemoryBytes int64    `json:"peak_memory_bytes"`
	Stdin           *Stream  `json:"stdin"` // only for a stream, salted with the nonce
	Stdout          Stream   `json:"stdout"`
	Stderr          Stream   `json:"stderr"`
	Flags           []string `json:"flags"`
	Network         *Network `json:"network,omitzero"` // only with a relay
}

// Stream stands for bytes that the evidence does not hold.
type Stream struct {
	Digest envelope.Digest `json:"digest"`
	Bytes  int64           `json:"bytes"`
}

// Controls is the confinement that was measured on a worker before it got its request.
type Controls struct {
	Kernel             string   `json:"kernel"`
	Namespaces         []string `json:"namespaces"` // those that are new
	HostUID            int64    `json:"host_uid"`
	Capabilities       string   `json:"capabilities"` // the union of the five sets, in 16 hex digits
	NoNewPrivs         bool     `json:"no_new_privs"`
	SeccompFilters     int      `json:"seccomp_filters"` // beyond the supervisor's
	SeccompDigest      string   `json:"seccomp_digest"`
	LandlockABI        int      `json:"landlock_abi"` // 0 unless a probe showed it enforced
	HostSocketsBlocked bool     `json:"host_sockets_blocked"`
	Limits             string   `json:"limits"` // cgroup2, cgroup1 or watchdog
}

// Missing names the required controls that are absent. Nothing may be consumed unless it is empty.
func (c Controls) Missing() []string {
	var missing []string
	need := func(present bool, name string) {
		if !present {
			missing = append(missing, name)
		}
	}
	for _, name := range []string{"cgroup", "ipc", "mnt", "net", "pid", "user", "uts"} {
		if !slices.Contains(c.Namespaces, name) {
			missing = append(missing, name+" namespace")
		}
	}
	need(c.HostUID > 0, "unprivileged host uid")
	need(c.Capabilities == "0000000000000000", "empty capability sets")
	need(c.NoNewPrivs, "no_new_privs")
	need(c.SeccompFilters > 0, "seccomp filter")
	need(c.LandlockABI >= 2, "Landlock ABI 2 or later")
	need(c.Limits == "cgroup2" || c.Limits == "cgroup1" || c.Limits == "watchdog", "resource limits")
	return missing
}
