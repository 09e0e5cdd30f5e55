// Package kernel is the only road from an envelope to a worker. Verify decides, purely; Execute
// confines, consumes, runs and attests. It trusts the state folder, the clock within the ledger's
// bounds, and the host's kernel. It trusts nothing in a Call.
package kernel

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/worker"
	"github.com/talos/talos/worker/egress"
	"github.com/talos/talos/worker/egress/inject"
)

// A Call asks for one operation.
type Call struct {
	Envelope     []byte
	Approvals    [][]byte
	Identity     envelope.Identity
	Request      envelope.Request
	Instructions []byte         // the text whose digest the envelope holds, or nothing
	Streams      worker.Streams // Stdin counts only if the request declares a stream
	Protect      []string       // files that the caller will write, and the workload must not
	Ready        func()         // if set, returns when the caller is ready for the envelope to be consumed
	Hide         []string       // the caller's own paths, such as its socket

	// MayProtect, if set, can refuse each file of Protect that the grant lets the workload write.
	MayProtect func(name string) error

	Observer Observer // if set, the run is flagged as observed
}

// An Observer watches a run from outside the worker. It decides nothing.
type Observer interface {
	Attach(pid int) error // to the process that will become the workload
	Ended(worker.Outcome)
}

// An execution is one call on its way through the steps.
type execution struct {
	*Kernel
	call             Call
	rules            *rules
	now              time.Time
	finding          Finding
	worker           *worker.Worker
	injector         *inject.Injector // nil without a secret
	log              *ledger.Ledger
	prepared         bool
	pinned, measured bool
	protected        []string // those of Call.Protect that take effect
	consumption      *ledger.Consumption
	spent            bool // the ledger has the envelope as consumed, though this call holds no consumption
	outcome          *evidence.Run
	draft            *draft           // nil without a ref
	action           envelope.Request // what the worker does: the request, or for an edit of a model the write of its result
	answer           []byte           // to a query of a model
	refused          *envelope.RefusedOp
	layer            *evidence.Layer
}

type step func(*execution, context.Context) error

// steps are the main path. Everything that can refuse comes before consume, so a refusal uses up
// nothing; and the worker gets the request only after it, so nothing runs twice.
var steps = []step{
	(*execution).load,
	(*execution).verify,
	(*execution).prepare, // with a ref: open the draft, and match a write against the grant
	(*execution).confine,
	(*execution).checkPin,
	(*execution).checkControls,
	(*execution).consume,
	(*execution).run, // with a ref: and publish
}

// draftSteps are those of a request about a whole draft, or of a query, which runs nothing of the caller's.
var draftSteps = []step{
	(*execution).load,
	(*execution).verify,
	(*execution).prepare,
	(*execution).consume,
	(*execution).actOnDraft,
}

// Execute runs the call at most once, and attests whatever came of it. Cancelling ctx ends the run;
// a worker.Ending as the cause says how that is recorded.
func (k *Kernel) Execute(ctx context.Context, call Call) Result {
	if call.Request.Kind.Workerless() {
		return k.execute(ctx, call, draftSteps)
	}
	return k.execute(ctx, call, steps)
}

// Refuse attests a refusal that came before there was a whole call to execute.
func (k *Kernel) Refuse(ctx context.Context, call Call, refusal error) Result {
	return k.execute(ctx, call, []step{func(e *execution, ctx context.Context) error {
		_ = e.load(ctx) // the refusal stands, whatever else is wrong
		return refusal
	}})
}

// Rehearse reports what would refuse a call up to the building of its worker. It consumes, runs and
// records nothing.
func (k *Kernel) Rehearse(ctx context.Context, call Call) error {
	e := &execution{Kernel: k, call: call, now: time.Now()}
	defer e.closeDraft(new(Result))
	first := []step{(*execution).load, (*execution).verify, (*execution).prepare}
	if !call.Request.Kind.Workerless() {
		first = append(first, (*execution).confine)
	}
	return e.through(ctx, first)
}

func (k *Kernel) execute(ctx context.Context, call Call, steps []step) (result Result) {
	e := &execution{Kernel: k, call: call, now: time.Now()}
	defer k.refillLater()()
	defer func() { e.consumption.Release() }()
	defer e.closeDraft(&result)
	return e.attest(e.through(ctx, steps))
}

// through takes the steps up to the first that fails, and leaves no worker.
func (e *execution) through(ctx context.Context, steps []step) error {
	err := safely(func() error {
		for _, step := range steps {
			if err := step(e, ctx); err != nil {
				return err
			}
		}
		return nil
	})
	if e.worker != nil {
		e.worker.Close()
	}
	return err
}

// safely turns a panic into an error.
func safely(do func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	return do()
}

func (e *execution) load(context.Context) (err error) {
	e.rules, err = e.currentRules()
	return err
}

func (e *execution) verify(context.Context) (err error) {
	e.finding, err = Verify(Input{
		Envelope: e.call.Envelope, Approvals: e.call.Approvals, Identity: e.call.Identity, Request: e.call.Request,
		Host: e.rules.host, PastPolicy: e.dir.PastPolicy, Now: e.now,
	})
	return err
}

func (e *execution) confine(context.Context) error {
	if !e.prepared {
		return errors.New("the call was not prepared")
	}
	spec, err := specFor(e.dir, e.rules.host.Policy, e.finding.terms.Grant, e.action, e.finding.payload.Limits)
	if err != nil {
		return err
	}
	if e.draft != nil {
		spec.Overlay = (*worker.Overlay)(e.draft.View())
	}
	if err := keepCachesApart(&spec, e.rules.host, e.finding.payload.Tenant); err != nil {
		return err
	}
	if e.injector, err = lendSecrets(&spec, e.dir, e.rules.host.Policy, e.finding.terms.Grant); err != nil {
		return err
	}
	spec.Hide = append(spec.Hide, e.call.Hide...)
	if e.call.Observer != nil && spec.Network == nil {
		spec.Network = &egress.Config{} // it allows nothing, and learns the names that are tried
	}
	for _, name := range e.call.Protect {
		if !withinAny(name, spec.Write) || withinAny(name, spec.Hide) {
			continue // without a lookup, which would tell the caller about a path outside its grant
		}
		if e.call.MayProtect != nil {
			if err := e.call.MayProtect(name); err != nil {
				return err
			}
		}
		e.protected = append(e.protected, name)
	}
	spec.ReadOnly = append(spec.ReadOnly, e.protected...)
	return e.start(spec)
}

// start is the last of confining any worker, a check's too.
func (e *execution) start(spec worker.Spec) (err error) {
	if err := hideTokens(&spec, e.rules.host.Home); err != nil {
		return err
	}
	e.worker, err = e.rules.pool.Start(spec)
	return workerRefusal(err)
}

func (e *execution) checkPin(context.Context) error {
	if pin, found := e.finding.payload.ExecutableDigest, e.worker.Executable; pin != "" && (found.Path == "" || pin != envelope.DigestOf(found.Sum)) {
		return envelope.Refuse(envelope.ExecutableMismatch, "the executable "+envelope.Quote(found.Path)+" is not the one that the envelope pins", "authorize the operation again")
	}
	e.pinned = true
	return nil
}

func (e *execution) checkControls(context.Context) error {
	if missing := evidence.Controls(e.worker.Controls).Missing(); len(missing) > 0 {
		return envelope.Refuse(envelope.ControlMissing, "the worker lacks: "+strings.Join(missing, ", "), "run `talos doctor`")
	}
	e.measured = true
	if e.call.Observer != nil {
		return workerRefusal(e.worker.Observe(e.call.Observer.Attach))
	}
	return nil
}

func (e *execution) consume(ctx context.Context) error {
	if !e.prepared || (!e.pinned || !e.measured) && !e.finding.request.Kind.Workerless() {
		return errors.New("the worker was not checked")
	}
	var err error
	if e.log, err = e.ledger(); err != nil {
		return err
	}
	if err := e.checkKey(e.rules); err != nil {
		return err // a run that could not be attested does not start
	}
	if e.call.Ready != nil {
		e.call.Ready()
	}
	if ctx.Err() != nil {
		return errCancelled()
	}
	// If this process dies, whoever finds the consumption open signs this record.
	e.now = time.Now()
	unknown := e.record(envelope.OutcomeUnknown)
	unknown.Consumed = true
	record, err := envelope.Canonical(unknown)
	if err != nil {
		return err
	}
	e.consumption, err = e.log.Consume(ledger.Claim{
		Envelope: e.finding.envelope, Approvers: e.finding.approvers, Now: e.now, Skew: e.rules.host.Policy.Skew(), Draft: record,
	})
	return err
}

func errCancelled() error {
	return envelope.Refuse(envelope.Cancelled, "the call was cancelled before it started", "this call consumed nothing; send the same envelope again")
}

func (e *execution) run(ctx context.Context) error {
	if e.consumption == nil {
		return errors.New("the envelope was not consumed")
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	go e.watchRevocation(ctx, end)
	if err := e.beginDraft(ctx, end); err != nil {
		return err
	}

	streams := e.call.Streams
	var stream *inputMeter
	switch e.finding.request.Stdin {
	case envelope.StdinPinned:
		streams.Stdin = bytes.NewReader(e.call.Request.Input)
	case envelope.StdinStream:
		stream = newInputMeter(e.finding.payload.Nonce, streams.Stdin)
		streams.Stdin = stream
	default:
		streams.Stdin = nil
	}
	started := time.Now()
	outcome, err := e.worker.Run(ctx, streams)
	if len(e.protected) > 0 {
		outcome.Flags = append(outcome.Flags, "protected_files")
	}
	if e.call.Observer != nil {
		outcome.Flags = append(outcome.Flags, "observed")
		e.call.Observer.Ended(outcome)
	}
	if outcome.By != "" {
		e.outcome = runRecord(outcome, started, stream)
		noteSecrets(e.outcome.Network, e.injector)
	}
	if err != nil {
		return workerRefusal(err)
	}
	return e.publishRun(ctx)
}

const revocationInterval = 200 * time.Millisecond

// watchRevocation ends the run when what it rests on is revoked, or the ledger cannot say.
func (e *execution) watchRevocation(ctx context.Context, end func(error)) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(revocationInterval):
			if revoked, err := e.log.Revoked(e.consumption); err != nil {
				end(worker.Ending{By: "ledger", ExitCode: worker.ExitLimit})
			} else if revoked {
				end(worker.Ending{By: "revoked", ExitCode: worker.ExitLimit})
			}
		}
	}
}
