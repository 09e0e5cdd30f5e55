package server

import (
	"errors"
	"io"
	"net/http"
	"os"
	"strconv"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/talos/talos/envelope"
)

const (
	bodyTimeout    = 10 * time.Second // for a body's first value
	answerTimeout  = 10 * time.Second
	largeBody      = 1 << 20
	maxLargeBodies = 8
	maxBodySize    = envelope.MaxRequestSize
)

var (
	errTooLarge = envelope.Refuse(envelope.BadInput, "the body is too large", "keep it under 128 MiB, and each later value under 1 MiB")
	errTooSlow  = envelope.Refuse(envelope.BadInput, "the body came too slowly", "send it within 10 seconds")
)

// A body yields a request's JSON values. It bounds their size, the time that the first may take, and
// how many large ones the server holds at once.
type body struct {
	server  *server
	from    io.Reader
	control *http.ResponseController
	decoder *jsontext.Decoder
	limit   int64 // the offset that the next value may not pass
	read    int64
	first   bool
	large   bool
}

func (s *server) newBody(w http.ResponseWriter, r *http.Request) *body {
	b := &body{server: s, from: r.Body, control: http.NewResponseController(w), limit: maxBodySize, first: true}
	if r.ContentLength > maxBodySize {
		b.limit = 0
	}
	b.decoder = jsontext.NewDecoder(b)
	return b
}

func (b *body) Read(buffer []byte) (int, error) {
	if b.read >= b.limit {
		return 0, errTooLarge
	}
	if b.first && !b.large && b.read > largeBody {
		select {
		case b.server.large <- struct{}{}:
			b.large = true
		default:
			return 0, errBusy("the server holds too many large requests")
		}
	}
	n, err := b.from.Read(buffer[:min(len(buffer), largeBody/2)])
	b.read += int64(n)
	return n, err
}

func (b *body) release() {
	if b.large {
		<-b.server.large
	}
}

// next reads one value. It returns io.EOF at the end of a body that had one.
func next[T any](b *body) (T, error) { return nextBy(b, envelope.Decode[T]) }

func nextBy[T any](b *body, decode func([]byte) (T, error)) (value T, err error) {
	raw, err := b.decoder.ReadValue()
	if err == nil {
		value, err = decode(raw)
	}
	first := b.first
	if b.first, b.limit = false, b.read+largeBody; first {
		_ = b.control.SetReadDeadline(time.Time{})
	}
	switch refusal, explained := errors.AsType[*envelope.Refusal](err); {
	case err == nil || errors.Is(err, io.EOF) && !first:
		return value, err
	case explained:
		return value, refusal
	case errors.Is(err, os.ErrDeadlineExceeded):
		return value, errTooSlow
	}
	return value, envelope.Refuse(envelope.BadInput, "the body is malformed: "+err.Error(), "send JSON as docs/server.md shows")
}

// end demands that nothing follows. Reaching the end also lets net/http notice a dropped connection.
func (b *body) end() error {
	_ = b.control.SetReadDeadline(time.Now().Add(bodyTimeout))
	if _, err := b.decoder.ReadToken(); !errors.Is(err, io.EOF) {
		return envelope.Refuse(envelope.BadInput, "the body goes on after its JSON value", "send one value, unless the request declares a stream")
	}
	return b.control.SetReadDeadline(time.Time{})
}

func writeJSON[T any](w http.ResponseWriter, status int, value T) {
	line := jsonLine(value)
	respond(w, status, len(line), func() { _, _ = w.Write(line) })
}

// respond sends the JSON that write writes. If that fails the caller has gone, and can ask for the outcome.
func respond(w http.ResponseWriter, status, length int, write func()) {
	control := http.NewResponseController(w)
	_ = control.SetWriteDeadline(time.Now().Add(answerTimeout))
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(length)) // a caller who is still sending sees the end
	w.WriteHeader(status)
	write()
	_ = control.Flush()
}

// jsonLine encodes one of wire's messages. Only a bundle that is no JSON could make that fail.
func jsonLine[T any](value T) []byte {
	line, _ := json.Marshal(value, jsontext.AllowInvalidUTF8(true))
	return append(line, '\n')
}
