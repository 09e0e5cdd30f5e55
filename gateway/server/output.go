package server

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
)

// How much output is held for answers that are not streamed, until they are written.
const (
	maxBuffered  = 16 << 20  // of each stream
	ownBuffer    = 64 << 10  // of each stream, whatever other calls hold
	sharedBuffer = 256 << 20 // beyond that, of all calls together
)

// An output takes a run's two streams to the caller: as lines or frames while they come, or in the answer.
type output struct {
	w       http.ResponseWriter
	control *http.ResponseController
	form    string // wire.Lines, wire.Frames, or empty for one answer
	shared  *atomic.Int64

	mu       sync.Mutex // a run that was ended may leave a write behind
	answer   wire.Answer
	line     []byte // the last one streamed, for its memory
	borrowed int64  // of sharedBuffer
	finished bool
}

func newOutput(w http.ResponseWriter, accept string, shared *atomic.Int64) *output {
	o := &output{w: w, control: http.NewResponseController(w), shared: shared}
	for _, form := range []string{wire.Lines, wire.Frames} {
		if strings.Contains(accept, form) {
			o.form = form
			w.Header().Set("Content-Type", form)
		}
	}
	return o
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(chunk []byte) (int, error) { return f(chunk) }

// writer returns standard output (0) or standard error (1).
func (o *output) writer(stream int) io.Writer {
	most := maxBuffered
	return writerFunc(func(chunk []byte) (int, error) {
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.finished {
			return 0, io.ErrClosedPipe
		}
		switch o.form {
		case wire.Frames:
			var err error
			for part := range slices.Chunk(chunk, wire.MaxFrameSize) {
				err = cmp.Or(err, wire.WriteFrame(o.w, wire.StdoutFrame+wire.FrameKind(stream), part))
			}
			return len(chunk), cmp.Or(err, o.control.Flush())
		case wire.Lines:
			// Base64 needs no escapes, and a JSON encoder takes longer to find that out than the rest of the way takes.
			o.line = append(o.line[:0], []string{`{"stdout":"`, `{"stderr":"`}[stream]...)
			o.line = append(base64.StdEncoding.AppendEncode(o.line, chunk), "\"}\n"...)
			return len(chunk), o.send(o.line)
		}
		kept := []*envelope.Base64{&o.answer.Stdout, &o.answer.Stderr}[stream]
		room := min(len(chunk), most-len(*kept))
		if own := max(ownBuffer-len(*kept), 0); room > own && !o.borrow(int64(room-own)) {
			room, most = own, len(*kept)+own // for good, so that what is kept has no gap
		}
		*kept, o.answer.Truncated = append(*kept, chunk[:room]...), o.answer.Truncated || room < len(chunk)
		return len(chunk), nil
	})
}

func (o *output) borrow(size int64) bool {
	if o.shared.Add(size) > sharedBuffer {
		o.shared.Add(-size)
		return false
	}
	o.borrowed += size
	return true
}

func (o *output) send(line []byte) error {
	_, err := o.w.Write(line)
	return cmp.Or(err, o.control.Flush())
}

func (o *output) finish(result envelope.Result) {
	_ = o.control.SetWriteDeadline(time.Now().Add(answerTimeout)) // this frees a write that is stuck
	o.mu.Lock()
	defer o.mu.Unlock()
	o.finished, o.answer.Result, o.answer.Bundle = true, result, result.Bundle
	switch o.form {
	case wire.Frames:
		if result.Bundle != nil {
			_ = wire.WriteFrame(o.w, wire.BundleFrame, result.Bundle)
		}
		_, _ = wire.WriteFrame(o.w, wire.ResultFrame, jsonLine(result)), o.control.Flush()
	case wire.Lines:
		_ = o.send(jsonLine(wire.Line{Result: &o.answer}))
	default:
		defer o.shared.Add(-o.borrowed)
		o.writeAnswer()
	}
}

// writeAnswer encodes the streams as the caller reads them, where a JSON encoder would hold copies.
func (o *output) writeAnswer() {
	if o.answer.Truncated {
		o.answer.LoseOutput("one answer cannot hold it all", "ask for large output as a stream, with Accept: "+wire.Lines)
	}
	stdout, stderr := o.answer.Stdout, o.answer.Stderr
	o.answer.Stdout, o.answer.Stderr = nil, nil
	line, encoding := jsonLine(&o.answer), base64.StdEncoding
	respond(o.w, http.StatusOK, len(line)+encoding.EncodedLen(len(stdout))+encoding.EncodedLen(len(stderr)), func() {
		fill := func(opening string, data []byte) {
			at := bytes.Index(line, []byte(opening)) + len(opening) // no JSON string holds a bare quote
			_, _ = o.w.Write(line[:at])
			encoder := base64.NewEncoder(encoding, o.w)
			_, _ = encoder.Write(data)
			_, line = encoder.Close(), line[at:]
		}
		fill(`"stdout":"`, stdout)
		fill(`"stderr":"`, stderr)
		_, _ = o.w.Write(line)
	})
}
