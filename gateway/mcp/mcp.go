// Package mcp offers a kernel to a model as tools of the Model Context Protocol. It issues one
// envelope for each call, under a grant that is fixed at the start. It trusts its Config, and nothing
// that the client sends: a call supplies the request and at most an intent, and no other part of the envelope.
package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
)

const (
	blankWorkers = 4
	maxRunning   = 8
	maxWaiting   = 64
	answerGrace  = time.Second // for the last answers, which nobody may be reading
)

// Config is what the user fixed at the start.
type Config struct {
	State    state.Dir
	Proposal policy.Proposal   // without a request
	Cwd      string            // the default cwd and the base of relative paths; may be empty
	Env      map[string]string // variables that a command has unless the call sets them
	Notices  map[string]string // what to say for a result's flags and ending
	Version  string

	Published func(kernel.Result) // tells the user of the result's layer, if it has one
	Warn      func(error)
}

type server struct {
	Config
	kernel   *kernel.Kernel
	draft    string   // with a ref, the one that all calls work on
	models   []string // some of those in the ref
	running  chan struct{}
	admitted atomic.Int64
	open     sync.RWMutex // calls share it, and the end takes it for good
	watch    settingsWatch
}

// Serve answers on standard input and output until the input closes or ctx ends. Either ends the
// runs that are under way, and Serve returns when they are attested and the draft is published.
func Serve(ctx context.Context, k *kernel.Kernel, config Config) error {
	s := &server{Config: config, kernel: k, running: make(chan struct{}, maxRunning)}
	limits, err := s.rehearse(ctx, "")
	if err != nil {
		return err
	}
	current, _ := syscall.Getwd() // its real path; if it is gone, it holds no settings
	s.watch.places = settingsPlaces(s.Proposal.Grant, current)
	if _, linked := s.settings(); len(linked) > 0 {
		return envelope.Refuse(envelope.BadInput, "the client's settings "+envelope.Quote(linked[0])+" pass through a link, which the model could replace",
			"put a regular file there, or grant fs.write on it by name")
	}
	if s.Proposal.Ref != "" {
		lock, err := s.takeDraft(ctx)
		if err != nil {
			return err
		}
		defer lock.Close()
		if s.models, err = s.findModels(); err != nil {
			return err
		}
		s.Cwd, s.running = envelope.RefRoot, make(chan struct{}, 1) // a draft takes one call at a time
	}
	k.Reside(blankWorkers)
	protocol := sdk.NewServer(&sdk.Implementation{Name: "talos", Version: s.Version},
		&sdk.ServerOptions{Capabilities: &sdk.ServerCapabilities{Tools: &sdk.ToolCapabilities{}}})
	for _, t := range s.offered() {
		protocol.AddTool(s.describe(t, limits), func(call context.Context, request *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			call, end := context.WithCancelCause(call)
			defer end(nil)
			defer context.AfterFunc(ctx, func() { end(context.Cause(ctx)) })()
			return s.call(call, t, request.Params.Arguments)
		})
	}
	ended := make(chan error, 1)
	go func() { ended <- protocol.Run(ctx, &sdk.StdioTransport{}) }()
	select {
	case err = <-ended:
		s.open.Lock()
	case <-ctx.Done():
		s.open.Lock()
		select {
		case <-ended:
		case <-time.After(answerGrace):
		}
	}
	if s.draft != "" {
		if err := s.closeDraft(); err != nil {
			return err
		}
	}
	if err != nil && ctx.Err() == nil {
		return envelope.Refuse(envelope.BadInput, "the MCP stream broke: "+err.Error(), "send one JSON-RPC message a line, of at most 16 MiB")
	}
	return nil
}

// rehearse refuses a grant or a draft under which every call would be refused, and returns its limits. It asks
// the policy by issuing an envelope that it throws away.
func (s *server) rehearse(ctx context.Context, draft string) (limits envelope.Limits, err error) {
	host, err := s.kernel.Export()
	if err = cmp.Or(err, s.kernel.Check()); err != nil {
		return limits, err
	}
	trial := s.Proposal
	trial.Request, trial.Executable = envelope.Request{Argv: []string{"true"}, Draft: draft}, envelope.Sum(nil)
	if !trial.Grant.ReadsAll() { // which allows no command
		trial.Request = envelope.Request{Kind: envelope.KindPublish, Draft: cmp.Or(draft, "mcp-trial")}
	}
	file, err := s.kernel.Issue(ctx, host, trial, false)
	if err != nil {
		return limits, err
	}
	issued, err := s.kernel.OpenEnvelope(file)
	if err != nil {
		return limits, err
	}
	if n := issued.Payload().Approvals; n > 0 {
		return limits, envelope.Refuse(envelope.ApprovalRequired, fmt.Sprintf("each call under this grant needs %d approval(s), and MCP cannot carry one", n),
			"grant less, or use `talos run --approve-with` for that operation")
	}
	if trial.Request.Draft != draft {
		return issued.Payload().Limits, nil // it has no worker to try, and must begin no draft
	}
	return issued.Payload().Limits, s.kernel.Rehearse(ctx, kernel.Call{Envelope: file, Identity: trial.Identity, Request: trial.Request})
}

// call takes one tool call to its evidence and its answer.
func (s *server) call(ctx context.Context, t tool, arguments []byte) (*sdk.CallToolResult, error) {
	s.open.RLock()
	defer s.open.RUnlock()
	var stdout, stderr excerpt
	settings, _ := s.settings()
	call := kernel.Call{Protect: settings, Streams: worker.Streams{Stdout: &stdout, Stderr: &stderr}}
	leave, busy := s.enter(ctx)
	defer leave()
	asked, err := t.request(arguments, s.Cwd)
	proposal := s.Proposal
	proposal.Request, proposal.Intent = asked.WithDefaults(s.Env), cmp.Or(asked.intent, proposal.Intent)
	proposal.Request.Draft = s.draft
	s.watch.begin()
	result := s.execute(ctx, call, proposal, cmp.Or(err, busy))
	notices := s.watch.end()
	for _, notice := range notices {
		s.Warn(errors.New(notice))
	}
	s.Published(result)
	return s.answer(t, proposal.Request, result, notices, &stdout, &stderr)
}

// execute issues an envelope for the proposal and uses it, or else has the refusal attested.
func (s *server) execute(ctx context.Context, call kernel.Call, proposal policy.Proposal, refusal error) kernel.Result {
	call.Identity, call.Request, call.Instructions = proposal.Identity, proposal.Request, proposal.Instructions
	host, err := s.kernel.Export()
	if err = cmp.Or(refusal, err); err == nil {
		call.Envelope, err = s.kernel.Issue(ctx, host, proposal, true)
	}
	if err != nil {
		return s.kernel.Refuse(ctx, call, err)
	}
	return s.kernel.Execute(ctx, call)
}

// enter waits for the call's turn. Call leave even after an error.
func (s *server) enter(ctx context.Context) (leave func(), err error) {
	leave = func() { s.admitted.Add(-1) }
	if s.admitted.Add(1) > int64(cap(s.running))+maxWaiting {
		return leave, envelope.Refuse(envelope.Busy, fmt.Sprintf("%d calls run and %d wait", cap(s.running), maxWaiting), "try again when one has ended")
	}
	select {
	case s.running <- struct{}{}:
		return func() { <-s.running; s.admitted.Add(-1) }, nil
	case <-ctx.Done():
		return leave, envelope.Refuse(envelope.Cancelled, "the call was cancelled while it waited", "try again")
	}
}
