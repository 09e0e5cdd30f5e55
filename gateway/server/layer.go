package server

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/review"
	"github.com/talos/talos/gateway/wire"
	"github.com/talos/talos/kernel/refs"
)

const (
	maxReviews   = 16
	maxAlike     = 4                // of those, one user's on one path
	pagerTimeout = 30 * time.Minute // a person reads a diff while it is being sent
)

// atDesk makes a handler of a question about layers.
func (s *server) atDesk(serve func(review.Desk, wire.Review, http.ResponseWriter, *http.Request) error) handler {
	var mu sync.Mutex
	shares := map[int]*queue{} // so that nobody's unread diffs or long checks hold up the other reviews
	shareOf := func(uid int) *queue {
		mu.Lock()
		defer mu.Unlock()
		if shares[uid] == nil {
			shares[uid] = newQueue(maxAlike, s.Queue)
			shares[uid].closed = s.desks.closed
		}
		return shares[uid]
	}
	return func(w http.ResponseWriter, r *http.Request) error {
		body := s.newBody(w, r)
		defer body.release()
		q, err := next[wire.Review](body)
		if err != nil {
			return err
		}
		if err := body.end(); err != nil {
			return err
		}
		uid := peer(r)
		for _, turns := range []*queue{shareOf(uid), s.desks} {
			leave, err := turns.enter(r.Context())
			if err != nil {
				return err
			}
			defer leave()
		}
		desk := review.Desk{Tenants: s.Callers[uid], Name: s.Reviewers[uid], Hide: []string{s.Socket}}
		desk.Owner = uid == os.Geteuid() && slices.Contains(desk.Tenants, "*")
		if desk.Refs, err = refs.Of(s.kernel); err == nil {
			err = serve(desk, q, w, r)
		}
		var reason envelope.Reason
		if err != nil {
			reason = envelope.ReasonOf(err)
		}
		s.Log.Info("review", slog.Int("uid", uid), slog.String("path", r.URL.Path), slog.String("layer", q.Layer[:min(len(q.Layer), 71)]), slog.String("refused", string(reason)))
		if errors.Is(err, errAnswered) {
			return nil
		}
		return err
	}
}

func answering[T any](s *server, ask func(review.Desk, context.Context, wire.Review) (T, error)) handler {
	return s.atDesk(func(desk review.Desk, q wire.Review, w http.ResponseWriter, r *http.Request) error {
		answer, err := ask(desk, r.Context(), q)
		if err == nil {
			writeJSON(w, http.StatusOK, answer)
		}
		return err
	})
}

// errAnswered goes with a refusal that is only left to log.
var errAnswered = errors.New("answered")

// sendMerge sends the policy's refusal inside the answer, since the checks' output goes with it.
func sendMerge(desk review.Desk, q wire.Review, w http.ResponseWriter, r *http.Request) error {
	answer, err := desk.Merge(r.Context(), q)
	if answer.Refused != nil {
		err = errors.Join(err, errAnswered)
	} else if err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, answer)
	return err
}

func sendDiff(desk review.Desk, q wire.Review, w http.ResponseWriter, r *http.Request) error {
	out := &diffBody{ResponseWriter: w}
	err := desk.Diff(r.Context(), q, out)
	if err != nil && out.begun {
		panic(http.ErrAbortHandler) // half a diff must not pass for the whole
	}
	return err
}

type diffBody struct {
	http.ResponseWriter
	begun bool
}

func (b *diffBody) Write(data []byte) (int, error) {
	b.begun = true
	b.Header().Set("Content-Type", "application/octet-stream")
	_ = http.NewResponseController(b.ResponseWriter).SetWriteDeadline(time.Now().Add(pagerTimeout))
	return b.ResponseWriter.Write(data)
}
