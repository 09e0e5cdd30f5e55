package server

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
)

func bodyOf(s *server, from io.Reader) *body {
	return s.newBody(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, wire.ExecPath, from))
}

func FuzzBody(f *testing.F) {
	f.Add([]byte(`{"envelope":{},"request":{"argv":["a"],"tty":true},"approvals":["b"],"stdin":"YQ==","protect":["/a"]}{"stdin":"YQ=="}{"size":{"rows":1}}{"eof":true}`))
	f.Add([]byte(`{"request":null,"request":[`))
	f.Fuzz(func(t *testing.T, data []byte) {
		s := &server{large: make(chan struct{}, 1)}
		b := bodyOf(s, bytes.NewReader(data))
		message, err := nextBy(b, decodeExec)
		if err == nil {
			_, err = s.newCall(message)
		}
		for err == nil {
			if _, err = next[wire.Input](b); errors.Is(err, io.EOF) {
				return
			}
		}
		if envelope.ReasonOf(err).Verdict() != envelope.Deny {
			t.Fatal("no clear refusal:", err)
		}
	})
}

func TestLargeValuesAreFewAndComeFirst(t *testing.T) {
	s := &server{large: make(chan struct{}, 1)}
	large := `{"stdin":"` + strings.Repeat("A", 3*largeBody) + `"}`
	first := bodyOf(s, strings.NewReader(large+large))
	if _, err := next[wire.Exec](first); err != nil {
		t.Fatal(err)
	}
	if _, err := next[wire.Exec](bodyOf(s, strings.NewReader(large))); envelope.ReasonOf(err) != envelope.Busy {
		t.Error("a second large body got", err)
	}
	if _, err := next[wire.Input](first); !errors.Is(err, errTooLarge) {
		t.Error("a large later value got", err)
	}
	first.release()
	if _, err := next[wire.Exec](bodyOf(s, strings.NewReader(large))); err != nil {
		t.Error(err)
	}
}

func TestUnreadAnswersShareOneBudget(t *testing.T) {
	var s server
	const others = sharedBuffer - 10
	s.buffered.Store(others)
	w := httptest.NewRecorder()
	out := newOutput(w, "", &s.buffered)
	stdout := out.writer(0)
	for _, size := range []int{ownBuffer + 4, 7, 1} {
		_, _ = stdout.Write(make([]byte, size))
	}
	_, _ = out.writer(1).Write([]byte("own"))
	held := s.buffered.Load() - others
	out.finish(envelope.Result{Message: `"stdout":"`})
	answer, err := envelope.Decode[wire.Answer](w.Body.Bytes())
	if err != nil || !answer.Truncated || len(answer.Stdout) != ownBuffer+4 || string(answer.Stderr) != "own" || held != 4 || s.buffered.Load() != others {
		t.Error(err, answer.Truncated, len(answer.Stdout), answer.Stderr, held, s.buffered.Load())
	}
}
