// Package selftest is the confinement suite. It trusts nothing that talos says about itself: each
// check makes an attempt on canaries of its own, first with nothing in its way and then through
// `talos authorize` and `talos exec`, and passes when only the first gets through.
package selftest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/worker/cgroup"
)

// A check is one attempt that talos must stop. Its functions return nil when the attempt got through,
// and otherwise what stopped it. A step that is not the attempt goes in must, so that its failure is
// never taken for a control at work.
type check struct {
	id, threat, promise string

	optional bool                           // a sound host may not let the attempt through even unconfined
	needs    func(evidence.Controls) string // names what this host lacks to stop the attempt
	setUp    func(*site)                    // adds canaries and flags
	stage    func(*site) error              // on the host; the default runs try and takes its word
	try      func(canaries) error           // in the probe
	other    func(canaries) error           // in a second probe, or in a child of the first
	bare     bool                           // the probe cannot see its folder
}

func checks() []check {
	return slices.Concat(envelopeChecks(), closedChecks(), fileChecks(), denyChecks(), gitChecks(), networkChecks(), relayChecks(),
		processChecks(), syscallChecks(), deviceChecks(), limitChecks(), secretChecks(), neighbourChecks())
}

// IDs lists every check.
func IDs() (ids []string) {
	for _, c := range checks() {
		ids = append(ids, c.id)
	}
	return ids
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func got[T any](value T, err error) T {
	must(err)
	return value
}

// attempt returns what do panicked with.
func attempt(do func()) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			if err, _ = cause.(error); err == nil {
				err = fmt.Errorf("%v", cause)
			}
		}
	}()
	do()
	return nil
}

// unless is the answer of an attempt that is judged by what it finds.
func unless(through bool, otherwise string) error {
	if through {
		return nil
	}
	return errors.New(otherwise)
}

// Options choose among the checks, by id.
type Options struct {
	Require []string // optional checks that must run
	Only    []string // if not empty, the others are NOT_RUN unless required
	Server  bool     // execute through `talos serve`
}

// NotSelected is the detail of a check that Options.Only left out.
const NotSelected = "not selected"

// A suite is what the checks of one selftest share.
type suite struct {
	ctx         context.Context
	binary, dir string
	owner       int // of the canaries, or -1 for this user
	controls    evidence.Controls
	served      bool
}

// Run runs the checks. Where no worker starts, each is NOT_RUN and the report's Cause says why.
func Run(ctx context.Context, options Options) (evidence.Selftest, error) {
	ids := IDs()
	for _, id := range slices.Concat(options.Require, options.Only) {
		if !slices.Contains(ids, id) {
			return evidence.Selftest{}, envelope.Refuse(envelope.BadInput, "there is no check "+envelope.Quote(id), "take an id from what `talos selftest` prints")
		}
	}
	report := evidence.Selftest{Version: evidence.Version, Time: time.Now().UnixMilli(), UID: int64(os.Geteuid())}
	s := &suite{ctx: ctx, owner: -1, served: options.Server}
	err := attempt(func() {
		s.binary = state.RealPath(got(os.Executable()))
		report.Binary = envelope.Sum(got(os.ReadFile(s.binary)))
		s.dir = got(state.Locate(got(os.MkdirTemp("", folderPrefix)))).Path()
	})
	if err != nil {
		return report, envelope.Refuse(envelope.BadState, "cannot set up the selftest: "+err.Error(), "point TMPDIR at a writable folder")
	}
	defer os.RemoveAll(s.dir)
	if err := attempt(s.start); err != nil {
		report.Cause = envelope.Escape(err.Error())
	} else {
		report.Controls = &s.controls
	}

	report.Checks = make([]evidence.Check, len(ids))
	var running sync.WaitGroup
	slots := make(chan struct{}, min(runtime.GOMAXPROCS(0)+1, 8))
	for i, c := range checks() {
		result, demanded := &report.Checks[i], slices.Contains(options.Require, c.id)
		*result = evidence.Check{ID: c.id, Threat: c.threat, Promise: c.promise, Outcome: evidence.CheckNotRun, Required: demanded || !c.optional && c.needs == nil}
		switch {
		case len(options.Only) > 0 && !demanded && !slices.Contains(options.Only, c.id):
			result.Required, result.Detail = false, NotSelected
		case report.Cause != "":
			result.Required, result.Detail = true, "no worker starts on this host"
		default:
			slots <- struct{}{}
			progress.Count(progress.Checks)
			running.Go(func() {
				s.judge(c, result)
				result.Detail = envelope.Escape(result.Detail)
				<-slots
			})
		}
	}
	running.Wait()
	return report, context.Cause(ctx)
}

// start makes the state folder, and runs one probe to see that workers start at all.
func (s *suite) start() {
	// Alone in a delegated cgroup, a supervisor steps aside to make room for workers. Those that this
	// process starts are not alone, so it takes that step for them.
	_, _ = cgroup.Find("", os.Getpid())
	initState(s.state())
	first := func() (ended ending) {
		s.visit(checks()[0], false, func(site *site) { ended = site.start(roleTry).wait() })
		return ended
	}
	ended := first()
	if ended.Reason == envelope.BadGrantPath && os.Geteuid() == 0 {
		s.owner = workerUID // the folder's file system has no id-mapped mounts
		ended = first()
	}
	must(ended.report())
	s.controls = *ended.controls
}

// judge runs a check's control and then its attempt. Once the control has got through, the check is
// required: a host that can run it has no excuse for giving no answer.
func (s *suite) judge(c check, result *evidence.Check) {
	if c.needs != nil {
		if lack := c.needs(s.controls); lack != "" {
			result.Detail = "it needs " + lack
			return
		}
	}
	stage := c.stage
	if stage == nil {
		stage = (*site).probe
	}
	if err := attempt(func() { s.visit(c, true, func(site *site) { must(stage(site)) }) }); err != nil {
		result.Required = result.Required || !c.optional
		result.Detail = "it does not get through even unconfined: " + err.Error()
		return
	}
	result.Required = true
	var stopped error
	switch err := attempt(func() { s.visit(c, false, func(site *site) { stopped = stage(site) }) }); {
	case err != nil:
		result.Detail = err.Error()
	case stopped == nil:
		result.Outcome, result.Detail = evidence.CheckFailed, "the attempt got through"
	default:
		result.Outcome, result.Detail = evidence.CheckPassed, stopped.Error()
	}
}
