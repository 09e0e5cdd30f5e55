package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
)

const (
	idleTimeout = time.Minute // less than the server's, so that it never closes a connection in use
	cancelGrace = 10 * time.Second
	inputChunk  = 64 << 10
)

// A Cmd is one authorised operation. Its request must be the one that the envelope was issued for.
type Cmd struct {
	envelope.Request
	Envelope  []byte
	Approvals [][]byte
	Identity  envelope.Identity

	Instructions []byte // the text whose digest the envelope holds

	Stream         io.Reader // streamed input; pinned input goes in Input
	Stdout, Stderr io.Writer // written as the output comes; nil discards it
	Sizes          <-chan wire.Size
	Protect        []string // the caller's own empty files in the grant, which the workload must not change

	// Result is set by Run, whatever Run returns.
	Result envelope.Result

	client *Client
}

// Command returns the Cmd that runs argv under an envelope. For a file action, give no argv and set
// Request.
func (c *Client) Command(envelopeFile []byte, argv ...string) *Cmd {
	return &Cmd{Request: envelope.Request{Argv: argv}, Envelope: envelopeFile, client: c}
}

// A Signal is a cause for a cancelled context that has the run recorded as ended by that signal.
type Signal syscall.Signal

func (s Signal) Error() string { return syscall.Signal(s).String() }

// Run runs the operation and waits for it. It returns nil for ALLOW with exit code 0, and otherwise an
// *Error. Cancelling ctx ends the run, which still has a result. So does an error from Stream,
// Stdout or Stderr.
func (cmd *Cmd) Run(ctx context.Context) error {
	result, err := cmd.exchange(ctx)
	if refused, ok := errors.AsType[*Error](err); ok {
		result = refused.Result
	} else if refusal, ok := errors.AsType[*envelope.Refusal](err); ok {
		result.Fail(refusal)
	} else if err != nil {
		result.Consumed = true // for all that the caller can know
		result.Fail(envelope.Refuse(envelope.OutcomeUnknown, "the connection to the server broke: "+err.Error(), "send the envelope again, or ask for its outcome: it never runs twice"))
	}
	if cmd.Result = result; result.Verdict == envelope.Allow && result.ExitCode == 0 {
		return nil
	}
	return &Error{Result: result}
}

// Output is Run, and returns the standard output.
func (cmd *Cmd) Output(ctx context.Context) ([]byte, error) {
	var out bytes.Buffer
	cmd.Stdout = &out
	err := cmd.Run(ctx)
	return out.Bytes(), err
}

func (cmd *Cmd) exchange(ctx context.Context) (envelope.Result, error) {
	if ctx.Err() != nil {
		return envelope.Result{}, envelope.Refuse(envelope.Cancelled, "the call was cancelled before it started", "this call consumed nothing; send the same envelope again")
	}
	message, err := cmd.message()
	if err != nil {
		return envelope.Result{}, err
	}
	connected, disconnect := context.WithCancel(context.WithoutCancel(ctx))
	defer disconnect()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	defer context.AfterFunc(ctx, func() {
		defer disconnect()
		signal, _ := errors.AsType[Signal](context.Cause(ctx))
		cmd.cancel(connected, signal)
	})()

	request, endInput := io.Reader(bytes.NewReader(message)), func() {}
	if cmd.Filled().Stdin == envelope.StdinStream {
		request, endInput = cmd.input(connected, message, end)
		defer endInput()
	}
	body, err := cmd.client.post(connected, wire.ExecPath, request)
	if err != nil {
		return envelope.Result{}, err
	}
	defer body.Close()
	result, err := receive(body, sink{to: cmd.Stdout, end: end}, sink{to: cmd.Stderr, end: end})
	if err == nil {
		endInput()
		_, _ = io.Copy(io.Discard, body) // so that the connection is kept
	}
	return result, err
}

// receive passes the output on, up to the result.
func receive(body io.Reader, stdout, stderr sink) (envelope.Result, error) {
	var buffer, bundle []byte
	for {
		kind, data, err := wire.ReadFrame(body, buffer)
		if err != nil {
			return envelope.Result{}, err
		}
		switch buffer = data; kind {
		case wire.StdoutFrame:
			stdout.write(data)
		case wire.StderrFrame:
			stderr.write(data)
		case wire.BundleFrame:
			bundle, buffer = data, nil
		case wire.ResultFrame:
			var result envelope.Result
			if err := json.Unmarshal(data, &result); err != nil {
				return envelope.Result{}, err
			}
			if lost := cmp.Or(stdout.lost, stderr.lost); lost != nil {
				result.LoseOutput(lost.Error(), "authorize it again if it is safe to repeat")
			}
			result.Bundle = bundle
			return result, nil
		default:
			return envelope.Result{}, errors.New("its answer is not in frames")
		}
	}
}

// A sink takes one stream of output, and ends the run when it cannot.
type sink struct {
	to   io.Writer
	end  func(error)
	lost error // not set by a closed pipe, whose reader wanted no more
}

func (s *sink) write(chunk []byte) {
	if s.to == nil || len(chunk) == 0 {
		return
	}
	if _, err := s.to.Write(chunk); errors.Is(err, syscall.EPIPE) {
		s.to = nil
		s.end(Signal(syscall.SIGPIPE))
	} else if err != nil {
		s.to, s.lost = nil, err
		s.end(err)
	}
}

func (cmd *Cmd) message() (line []byte, err error) {
	if len(cmd.Input) > 0 {
		cmd.Stdin = cmp.Or(cmd.Stdin, envelope.StdinPinned)
	} else if cmd.Stream != nil {
		cmd.Stdin = cmp.Or(cmd.Stdin, envelope.StdinStream)
	}
	message := wire.ParsedExec{Request: &cmd.Request, Exec: wire.Exec{Identity: cmd.Identity, Protect: cmd.Protect, Instructions: string(cmd.Instructions)}}
	if message.Envelope, err = embed(cmd.Envelope); err != nil {
		return nil, err
	}
	if cmd.Stdin == envelope.StdinPinned {
		message.Stdin = new(envelope.Base64(cmd.Input))
	}
	select {
	case size, open := <-cmd.Sizes:
		if open {
			message.Size = &size
		}
	default:
	}
	for _, file := range cmd.Approvals {
		approval, _ := envelope.Text(file) // the server says what is wrong with it
		message.Approvals = append(message.Approvals, string(approval))
	}
	if line, err = json.Marshal(message); err != nil {
		return nil, envelope.Refuse(envelope.MalformedRequest, "the call holds text that is not UTF-8, which JSON cannot carry", "pass such data as input or in a file")
	}
	return line, nil
}

// input returns a body that goes on with the stream and the terminal's sizes, until it is ended.
func (cmd *Cmd) input(ctx context.Context, message []byte, endRun func(error)) (body io.Reader, end func()) {
	rest, pipe := io.Pipe()
	send := func(input wire.Input) error {
		line, _ := json.Marshal(input) // bytes and numbers always encode
		_, err := pipe.Write(line)
		return err
	}
	stream, sizes := cmp.Or(cmd.Stream, io.MultiReader()), cmd.Sizes
	go func() {
		buffer := make([]byte, inputChunk)
		for {
			n, err := stream.Read(buffer)
			if err != nil && !errors.Is(err, io.EOF) {
				endRun(err) // input that was cut off must not pass for the whole
				return
			}
			if send(wire.Input{Stdin: buffer[:n], EOF: err != nil}) != nil || err != nil {
				return
			}
		}
	}()
	go func() {
		for {
			select {
			case size, open := <-sizes:
				if open {
					_ = send(wire.Input{Size: &size})
				} else {
					sizes = nil
				}
			case <-ctx.Done():
				_ = pipe.CloseWithError(ctx.Err())
				return
			}
		}
	}()
	return io.MultiReader(bytes.NewReader(message), rest), func() { _ = pipe.Close() }
}

// cancel asks the server to end the call, which may not have arrived yet, and gives it time to answer.
func (cmd *Cmd) cancel(connected context.Context, signal Signal) {
	ctx, stop := context.WithTimeout(connected, cancelGrace)
	defer stop()
	for ctx.Err() == nil {
		answer, err := ask[wire.Cancelled](ctx, cmd.client, wire.CancelPath, cmd.Envelope, int(signal))
		if err != nil {
			return // the caller hangs up, which ends the run too
		}
		if answer.Cancelled {
			break
		}
		time.Sleep(5 * time.Millisecond)
	}
	<-ctx.Done()
}
