package kernel

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
)

// State returns the kernel's folder and its open ledger.
func (k *Kernel) State() (state.Dir, *ledger.Ledger, error) {
	k.dropFailedLedger()
	log, err := k.ledger()
	return k.dir, log, err
}

// A CheckCall asks for one of a ref's checks to run on what merging a layer would give. It needs no
// envelope: it only names the check, whose command and grant are the policy's.
type CheckCall struct {
	Ref, Check string
	Policy     envelope.Digest // that the caller judges by
	Tip        ledger.Tip
	Layer      *layer.Layer // it fits on Tip
	Output     io.Writer    // takes both streams, from two goroutines
	Hide       []string
}

// RunCheck runs a check in a worker that is confined and measured like any other. Whatever the check
// writes is thrown away. An error means that it did not run.
func (k *Kernel) RunCheck(ctx context.Context, call CheckCall) (ending worker.Ending, err error) {
	if k == nil {
		return ending, errors.New("there is no kernel to run it")
	}
	defer k.refillLater()()
	var merged *layer.Draft
	defer func() {
		if merged != nil {
			merged.Close()
		}
	}()
	merge := func(e *execution, ctx context.Context) (err error) {
		if e.log, err = e.ledger(); err != nil {
			return err
		}
		if merged, err = SiteOf(e.dir, e.log, e.rules.host.Policy).Fresh(ctx, call.Ref, call.Tip); err != nil {
			return err
		}
		return merged.Apply(call.Layer)
	}
	confine := func(e *execution, _ context.Context) error {
		spec, err := checkSpec(e.dir, e.rules.host.Policy, call)
		if err != nil {
			return err
		}
		if err := keepCachesApart(&spec, e.rules.host, ""); err != nil {
			return err
		}
		spec.Overlay, spec.Hide = (*worker.Overlay)(merged.View()), append(spec.Hide, call.Hide...)
		return e.start(spec)
	}
	run := func(e *execution, ctx context.Context) error {
		ctx, end := context.WithCancelCause(ctx)
		defer end(nil)
		watchRoom(ctx, merged, end)
		progress.Count(progress.Checks)
		outcome, err := e.worker.Run(ctx, worker.Streams{Stdout: call.Output, Stderr: call.Output})
		ending = outcome.Ending
		return workerRefusal(err)
	}
	err = (&execution{Kernel: k}).through(ctx, []step{(*execution).load, merge, confine, (*execution).checkControls, run})
	return ending, err
}

func checkSpec(dir state.Dir, p *policy.Policy, call CheckCall) (worker.Spec, error) {
	gate, known := p.Ref(call.Ref).Checks[call.Check]
	if !known || p.Digest() != call.Policy {
		return worker.Spec{}, errors.New("the policy has just changed")
	}
	argv, read := slices.Clone(gate.Argv), slices.Clone(gate.Read)
	if argv[0] == "talos" {
		self, err := os.Executable()
		if err != nil {
			return worker.Spec{}, err
		}
		argv[0], read = self, append(read, self)
	}
	var grant policy.Grant
	for _, name := range read {
		grant.Allow = append(grant.Allow, policy.Capability{Name: policy.FSRead, Target: name})
	}
	return specFor(dir, p, grant, envelope.Request{Kind: envelope.KindArgv, Argv: argv}, p.LimitsOf(gate))
}
