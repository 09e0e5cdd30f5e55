package server

import (
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
)

// maxBuffered is how much of each stream an answer holds when it is not streamed.
const maxBuffered = 16 << 20

// An output takes a run's two streams to the caller: as lines while they come, or in the answer.
type output struct {
	w        http.ResponseWriter
	control  *http.ResponseController
	streamed bool

	mu       sync.Mutex // a run that was ended may leave a write behind
	answer   wire.Answer
	finished bool
}

func newOutput(w http.ResponseWriter, streamed bool) *output {
	if streamed {
		w.Header().Set("Content-Type", wire.Lines)
	}
	return &output{w: w, control: http.NewResponseController(w), streamed: streamed}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(chunk []byte) (int, error) { return f(chunk) }

// writer returns standard output (0) or standard error (1).
func (o *output) writer(stream int) io.Writer {
	return writerFunc(func(chunk []byte) (int, error) {
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.finished {
			return 0, io.ErrClosedPipe
		}
		if o.streamed {
			var line wire.Line
			*[]*envelope.Base64{&line.Stdout, &line.Stderr}[stream] = chunk
			return len(chunk), o.send(line)
		}
		kept := []*envelope.Base64{&o.answer.Stdout, &o.answer.Stderr}[stream]
		room := min(len(chunk), maxBuffered-len(*kept))
		*kept, o.answer.Truncated = append(*kept, chunk[:room]...), o.answer.Truncated || room < len(chunk)
		return len(chunk), nil
	})
}

func (o *output) send(line wire.Line) error {
	if _, err := o.w.Write(jsonLine(line)); err != nil {
		return err
	}
	return o.control.Flush()
}

func (o *output) finish(result envelope.Result) {
	_ = o.control.SetWriteDeadline(time.Now().Add(answerTimeout)) // this frees a write that is stuck
	o.mu.Lock()
	defer o.mu.Unlock()
	o.finished, o.answer.Result, o.answer.Bundle = true, result, result.Bundle
	if o.streamed {
		_ = o.send(wire.Line{Result: &o.answer})
		return
	}
	writeJSON(o.w, http.StatusOK, &o.answer)
}
