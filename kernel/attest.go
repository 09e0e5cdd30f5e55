package kernel

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/worker"
)

// attest turns the end of an execution into its evidence and its result. It is the one place that
// says ALLOW: when every step passed, and the evidence is logged and written.
func (e *execution) attest(failure error) Result {
	if failure == nil && e.outcome == nil {
		failure = errors.New("nothing ran")
	}
	var result Result
	err := safely(func() (err error) {
		reason := envelope.Authorized
		if failure != nil {
			failure = e.orReplay(failure)
			reason = envelope.ReasonOf(failure)
		}
		if e.rules == nil {
			e.rules, _ = e.currentRules()
		}
		key, err := e.rules.key()
		if err != nil {
			return err
		}
		if e.log == nil {
			e.log, _ = e.ledger()
		}
		result.Evidence, result.Bundle, err = enter(e.dir, key, e.log, e.record(reason), e.consumption)
		return err
	})
	if result.Consumed = e.spent || e.consumption != nil; err != nil && e.consumption != nil {
		failure = EvidenceFailure(err)
	}
	conclude(&result, failure, e.outcome, e.dir)
	if result.Reason == envelope.OutsideGrant {
		result.Refused = e.refused
	} else if result.Verdict == envelope.Allow && e.layer != nil {
		result.Layer, result.Flags = e.layer.ID, slices.Concat(result.Flags, e.layer.Flags)
	}
	return result
}

// orReplay answers a retry with the first run's outcome, also when something else would refuse it by
// now: the envelope has expired, or the first run removed its own executable.
func (e *execution) orReplay(failure error) error {
	if !e.finding.bound || e.consumption != nil {
		return failure
	}
	log, err := e.ledger()
	if err != nil {
		return failure
	}
	unavailable := envelope.ReasonOf(failure) == envelope.LedgerUnavailable
	if !unavailable {
		CloseOrphans(e.dir, log)
	}
	if consumed, first, err := log.Outcome(e.finding.payload.Issuer, e.finding.payload.Nonce); err == nil && consumed {
		// A consumption can take hold and still be reported as failed. That is a fault, not a retry.
		if e.spent = true; !unavailable {
			return &ledger.ReplayError{First: first}
		}
	}
	return failure
}

// record says what is known of the execution so far.
func (e *execution) record(reason envelope.Reason) evidence.Execution {
	f := &e.finding
	x := evidence.Execution{
		Version: evidence.Version, Time: e.now.UnixMilli(), Verdict: reason.Verdict(), Reason: reason, Consumed: e.consumption != nil,
		Request: f.request, ApprovalsRequired: f.terms.Approvals, Approvals: f.approvals, Approvers: f.approvers, Run: e.outcome,
	}
	switch reason {
	case envelope.Authorized:
		x.Layer = e.layer
	case envelope.OutsideGrant:
		x.Refused = e.refused
	}
	if e.call.Identity.Check() == nil {
		x.Identity = e.call.Identity
	}
	x.Audience, x.PolicyVersion, x.PolicyDigest = e.rules.host.Audience, e.rules.host.PolicyVersion, e.rules.host.PolicyDigest
	if f.envelope != nil {
		x.EnvelopeDigest, x.Envelope, x.Salt = f.envelope.Digest(), new(f.envelope.DSSE()), f.payload.Nonce
	} else {
		x.EnvelopeDigest, x.Salt = envelope.Sum(e.call.Envelope), envelope.NewID()
	}
	if x.Request == nil {
		if presented, err := e.call.Request.Public(x.Salt); err == nil {
			x.Request = &presented
		}
	}
	if e.worker != nil {
		x.Controls = new(evidence.Controls(e.worker.Controls))
		if found := e.worker.Executable; found.Path != "" {
			x.Executable = &evidence.Executable{Path: envelope.Escape(found.Path), Digest: envelope.DigestOf(found.Sum)}
		}
	}
	return x
}

// enter signs x, logs it and writes its bundle. When the ledger fails, the bundle is still written,
// without a proof.
func enter(dir state.Dir, key *envelope.PrivateKey, log *ledger.Ledger, x evidence.Execution, closes *ledger.Consumption) (file string, bundle []byte, err error) {
	signed, err := evidence.Sign(key, x)
	if err != nil {
		return "", nil, err
	}
	var inclusion ledger.Inclusion
	if err = errors.New("the ledger is not open"); log != nil {
		inclusion, err = log.Record(signed.Leaf, signed.DSSE, closes)
	}
	if err == nil {
		bundle, err = evidence.Bundle(key, signed.DSSE, evidence.Inclusion(inclusion))
		file = dir.Path(state.Evidence, evidence.FileName(inclusion.Index, signed.Leaf))
	}
	if err != nil {
		if x.Verdict == envelope.Allow {
			return "", nil, err
		}
		file, bundle = dir.Path(state.Evidence, "unlogged", signed.Leaf.Bundle.Hex()+".json"), signed.DSSE
	}
	// The file needs no sync: the ledger holds all that it takes to write it again.
	if writeErr := disk.Replace(file, bundle, false); writeErr != nil {
		return "", bundle, cmp.Or(err, writeErr)
	}
	return file, bundle, err
}

// CloseOrphans closes the runs whose supervisor died, as "outcome unknown". One that it cannot close
// stays consumed, and is tried again later.
func CloseOrphans(dir state.Dir, log *ledger.Ledger) {
	orphans, _ := log.Orphans()
	for _, orphan := range orphans {
		key, keyErr := dir.Key(state.EvidenceKey)
		draft, err := envelope.Decode[evidence.Execution](orphan.Draft)
		if keyErr == nil && err == nil && draft.Reason == envelope.OutcomeUnknown {
			_, _, _ = enter(dir, key, log, draft, orphan.Consumption)
		}
		orphan.Release()
	}
}

// EvidenceFailure is the refusal for a run whose evidence could not be written.
func EvidenceFailure(err error) error {
	return envelope.Refuse(envelope.EvidenceFailed, fmt.Sprintf("the envelope is consumed, but its evidence could not be written (%v)", err),
		"treat the operation as possibly done, and check the disk")
}

func runRecord(outcome worker.Outcome, started time.Time, stdin *inputMeter) *evidence.Run {
	stream := func(output worker.Output) evidence.Stream {
		return evidence.Stream{Digest: envelope.DigestOf(output.Sum), Bytes: output.Bytes}
	}
	return &evidence.Run{
		StartedAt: started.UnixMilli(), EndedAt: started.UnixMilli() + time.Since(started).Milliseconds(),
		ExitCode: outcome.ExitCode, EndedBy: outcome.By, CPUMicros: outcome.CPU.Microseconds(), PeakMemoryBytes: outcome.PeakMemory,
		Stdin: stdin.stream(), Stdout: stream(outcome.Stdout), Stderr: stream(outcome.Stderr), Flags: outcome.Flags,
		Network: networkRecord(outcome.Network),
	}
}

// An inputMeter takes the salted digest of what a stream offered the workload.
type inputMeter struct {
	from io.Reader
	mu   sync.Mutex // a read may still be waiting when the run ends
	hash hash.Hash
	size int64
}

func newInputMeter(nonce string, from io.Reader) *inputMeter {
	return &inputMeter{from: cmp.Or(from, io.MultiReader()), hash: envelope.NewSalted(nonce)}
}

func (m *inputMeter) Read(buffer []byte) (int, error) {
	n, err := m.from.Read(buffer)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hash.Write(buffer[:n])
	m.size += int64(n)
	return n, err
}

func (m *inputMeter) stream() *evidence.Stream {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return &evidence.Stream{Digest: envelope.DigestOf([sha256.Size]byte(m.hash.Sum(nil))), Bytes: m.size}
}
