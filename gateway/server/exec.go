package server

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/worker"
	"golang.org/x/sys/unix"
)

const maxProtected = 16

// exec hands one call to the kernel. A caller that goes away ends its run.
func (s *server) exec(w http.ResponseWriter, r *http.Request) error {
	body := s.newBody(w, r)
	defer body.release()
	message, err := nextBy(body, decodeExec)
	if err != nil {
		return err
	}
	started := time.Now()
	ctx, end := context.WithCancelCause(r.Context())
	defer end(nil)
	call, refusal := s.newCall(message)
	call.MayProtect = func(name string) error { return checkFresh(name, peer(r)) }
	refusal = cmp.Or(s.Callers.check(peer(r), call.Identity.Tenant), refusal)
	if call.Request.Filled().Stdin == envelope.StdinStream {
		w.Header().Set("Connection", "close") // a body that ends late spoils the connection's context
		defer feed(body, message.Exec, &call, end)()
		go watchHangUp(ctx, r, end)
	} else if err := body.end(); err != nil {
		return err
	}

	dsse, _ := envelope.ParseDSSE(call.Envelope) // the kernel says what is wrong with it
	defer s.calls.add(envelope.Sum(dsse.Payload), end)()
	leave, err := s.queue.enter(ctx)
	if err != nil {
		s.refuse(w, r, err) // now, since a caller ends its stream only when it has an answer
		return nil
	}
	out := newOutput(w, r.Header.Get("Accept"), &s.buffered)
	call.Streams.Stdout, call.Streams.Stderr = out.writer(0), out.writer(1)
	var result envelope.Result
	if refusal != nil {
		result = s.kernel.Refuse(ctx, call, refusal)
	} else {
		result = s.kernel.Execute(ctx, call)
	}
	leave()
	if cause, ok := errors.AsType[*envelope.Refusal](context.Cause(ctx)); ok && result.Message == "" && result.EndedBy == "cancelled" {
		result.Message = cause.Error()
	}
	took := time.Since(started)
	out.finish(result)
	s.note(r, call.Identity, &result, took)
	return nil
}

// decodeExec leaves a malformed request unparsed, since refusing that is the kernel's job and leaves evidence.
func decodeExec(data []byte) (wire.ParsedExec, error) {
	if message, err := envelope.Decode[wire.ParsedExec](data); err == nil {
		return message, nil
	}
	message, err := envelope.Decode[wire.Exec](data)
	return wire.ParsedExec{Exec: message}, err
}

func (s *server) newCall(message wire.ParsedExec) (call kernel.Call, err error) {
	call = kernel.Call{Envelope: message.Envelope, Identity: message.Identity, Protect: message.Protect, Hide: []string{s.Socket}, Instructions: []byte(message.Instructions)}
	for _, approval := range message.Approvals {
		call.Approvals = append(call.Approvals, []byte(approval))
	}
	if message.Request != nil {
		call.Request = *message.Request
	} else if call.Request, err = envelope.ParseRequest(message.Exec.Request); err != nil {
		return call, err
	}
	if message.Stdin != nil && call.Request.Filled().Stdin != envelope.StdinStream {
		call.Request.Stdin, call.Request.Input = cmp.Or(call.Request.Stdin, envelope.StdinPinned), *message.Stdin
	}
	for i, name := range message.Protect {
		if envelope.CheckPath("", name) != nil || i >= maxProtected {
			return call, envelope.Refuse(envelope.BadInput, `"protect" takes up to 16 canonical paths`, "correct it")
		}
	}
	return call, nil
}

// checkFresh demands a file that the caller has made for its result. No envelope covers "protect", so
// it must not reach the files that a command was approved to change.
func checkFresh(name string, uid int) error {
	var file unix.Stat_t
	if unix.Lstat(name, &file) != nil || file.Mode&unix.S_IFMT != unix.S_IFREG || file.Size != 0 || int(file.Uid) != uid || state.RealPath(name) != name {
		return envelope.Refuse(envelope.BadInput, "cannot protect "+envelope.Quote(name)+", which is not an empty regular file of the caller's", "name a new file, or one outside the grant")
	}
	return nil
}

// feed makes the rest of the body the call's input. The function ends that, and must be called before
// the handler returns.
func feed(body *body, message wire.Exec, call *kernel.Call, end func(error)) (stop func()) {
	_ = body.control.EnableFullDuplex()
	stdin, pipe := io.Pipe()
	sizes, done := make(chan worker.Size, 1), make(chan struct{})
	resize := func(size *wire.Size) {
		if size != nil {
			worker.Size(*size).SendTo(sizes)
		}
	}
	resize(message.Size)
	call.Streams.Stdin, call.Streams.Sizes = stdin, sizes
	if message.Stdin != nil {
		call.Streams.Stdin = io.MultiReader(bytes.NewReader(*message.Stdin), stdin)
	}
	go func() {
		defer close(done)
		for {
			input, err := next[wire.Input](body)
			if err != nil {
				if !errors.Is(err, io.EOF) {
					end(err) // input that was cut off must not pass for the whole
				} else {
					_ = pipe.Close()
				}
				return
			}
			if resize(input.Size); len(input.Stdin) > 0 {
				_, _ = pipe.Write(input.Stdin)
			}
			if input.EOF {
				_ = pipe.Close()
			}
		}
	}()
	return func() {
		_ = stdin.Close()
		// A caller ends its body when it has the result. Neither this nor net/http waits long for that.
		_ = body.control.SetReadDeadline(time.Now().Add(time.Second))
		<-done
	}
}

// about reads which envelope a request is about. Its caller must be one who could have executed it.
func (s *server) about(w http.ResponseWriter, r *http.Request) (wire.About, *envelope.Envelope, error) {
	body := s.newBody(w, r)
	body.limit = min(body.limit, largeBody)
	message, err := next[wire.About](body)
	if err != nil {
		return message, nil, err
	}
	opened, err := s.kernel.OpenEnvelope(message.Envelope)
	if err != nil {
		return message, nil, err
	}
	return message, opened, cmp.Or(s.Callers.check(peer(r), opened.Payload().Tenant), body.end())
}

func (s *server) cancel(w http.ResponseWriter, r *http.Request) error {
	message, opened, err := s.about(w, r)
	if err != nil {
		return err
	}
	var cause error
	if 0 < message.Signal && message.Signal <= 64 {
		cause = worker.Ending{By: "signal", ExitCode: 128 + message.Signal}
	}
	ends := s.calls.of(opened.Digest())
	for _, end := range ends {
		end(cause)
	}
	writeJSON(w, http.StatusOK, wire.Cancelled{Cancelled: len(ends) > 0})
	return nil
}

func (s *server) outcome(w http.ResponseWriter, r *http.Request) error {
	_, opened, err := s.about(w, r)
	if err != nil {
		return err
	}
	waiting := len(s.calls.of(opened.Digest())) > 0
	progress, result, err := s.kernel.Outcome(opened)
	if err != nil {
		return err
	}
	outcome := wire.Outcome{Progress: string(progress)}
	if result != nil {
		if outcome.Result = (&wire.Answer{Result: *result}); jsontext.Value(result.Bundle).IsValid() {
			outcome.Result.Bundle = result.Bundle
		}
	} else if progress == kernel.Unused && waiting {
		outcome.Progress = "waiting"
	}
	writeJSON(w, http.StatusOK, outcome)
	return nil
}
