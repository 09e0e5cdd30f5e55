// Package server is the resident talos: one kernel behind HTTP on a Unix socket. It holds no issuer's
// key and decides nothing about an envelope. It trusts the uid that Linux reports for each peer, and
// nothing that a peer sends.
package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/review"
	"github.com/talos/talos/gateway/wire"
	"github.com/talos/talos/kernel"
)

// Config says how a server runs. Every member but Reviewers is needed.
type Config struct {
	Socket      string // its real path
	Callers     Callers
	Reviewers   map[int]string // by uid, the trusted approver that a peer is
	Concurrency int            // calls that run at once
	Queue       int            // calls that wait for them
	Drain       time.Duration
	Log         *slog.Logger
}

const (
	headerTimeout = 5 * time.Second
	idleTimeout   = 2 * time.Minute
	maxHeaderSize = 16 << 10
	checkInterval = 10 * time.Second
)

type server struct {
	Config
	kernel   *kernel.Kernel
	queue    *queue
	desks    *queue // for reviews, which a pager or a long check would let hold up every run
	calls    calls
	large    chan struct{} // a token for each large body in memory
	buffered atomic.Int64  // the bytes of sharedBuffer in use
	metrics  metrics
	active   sync.WaitGroup // handlers
}

// Serve answers on the socket until stop is done. Then it takes no new call, and gives those that run
// until abort is done or Drain has passed, before it ends them. Each still gets its evidence.
func Serve(stop, abort context.Context, k *kernel.Kernel, config Config) error {
	s := &server{Config: config, kernel: k, queue: newQueue(config.Concurrency, config.Queue), desks: newQueue(maxReviews, config.Queue), large: make(chan struct{}, maxLargeBodies)}
	if err := config.checkUnmapped(); err != nil {
		return err
	}
	listener, err := listen(config.Socket, config.shared())
	if err != nil {
		return err
	}
	defer removeStale(config.Socket)
	peers := newPeers(config)
	running, endRuns := context.WithCancel(abort)
	defer endRuns()
	web := &http.Server{
		Handler: s.routes(), ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderSize,
		BaseContext: func(net.Listener) context.Context { return running }, ConnContext: peers.arrive, ConnState: peers.change,
		ErrorLog: slog.NewLogLogger(config.Log.Handler(), slog.LevelWarn),
	}
	failed := make(chan error, 1)
	go func() { failed <- web.Serve(listener) }()
	config.Log.Info("serving", "socket", config.Socket)
	err = s.watch(stop, failed)

	config.Log.Info("draining")
	s.queue.close()
	s.desks.close()
	defer time.AfterFunc(config.Drain, endRuns).Stop()
	if web.Shutdown(running) != nil {
		last, cancel := context.WithTimeout(context.Background(), 2*answerTimeout)
		defer cancel()
		_, _ = web.Shutdown(last), web.Close()
	}
	s.active.Wait()
	return err
}

// watch returns when the server should stop. Without its launcher it can run nothing ever again, and
// leaves the restart to whoever started it.
func (s *server) watch(stop context.Context, failed <-chan error) error {
	for {
		select {
		case <-stop.Done():
			return nil
		case err := <-failed:
			return err
		case <-time.After(checkInterval):
			if err := s.kernel.Check(); err != nil && envelope.ReasonOf(err) == envelope.WorkerFailed {
				return err
			} else if err != nil {
				s.Log.Error("unhealthy", "reason", envelope.ReasonOf(err), "message", err.Error())
			}
		}
	}
}

// A handler answers a request, or returns the refusal to answer it with.
type handler func(http.ResponseWriter, *http.Request) error

func (s *server) routes() http.Handler {
	routes := map[string]handler{
		"POST " + wire.ExecPath:    s.exec,
		"POST " + wire.CancelPath:  s.cancel,
		"POST " + wire.OutcomePath: s.outcome,
		"GET " + wire.HealthPath:   s.health,
		"GET " + wire.MetricsPath:  s.writeMetrics,

		"POST " + wire.ListPath:         answering(s, review.Desk.List),
		"POST " + wire.ShowPath:         answering(s, review.Desk.Show),
		"POST " + wire.DiffPath:         s.atDesk(sendDiff),
		"POST " + wire.TextPath:         answering(s, review.Desk.Text),
		"POST " + wire.SubmitPath:       answering(s, review.Desk.Submit),
		"POST " + wire.MergePath:        s.atDesk(sendMerge),
		"POST " + wire.InstructionsPath: answering(s, review.Desk.Instructions),
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.active.Add(1)
		defer s.active.Done()
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout))
		var err error
		switch handle := routes[r.Method+" "+r.URL.Path]; {
		case !s.Callers.knows(peer(r)) && (s.Reviewers[peer(r)] == "" || !strings.HasPrefix(r.URL.Path, wire.LayersPath)):
			err = envelope.Refuse(envelope.CallerNotAllowed, fmt.Sprintf("uid %d may not use this server", peer(r)), "start it with --caller USER=TENANT")
		case handle == nil:
			err = errNoRoute
		default:
			err = handle(w, r)
		}
		if err != nil {
			s.refuse(w, r, err)
		}
	})
}

var errNoRoute = envelope.Refuse(envelope.BadInput, "no such method and path", "POST to "+wire.ExecPath)

// refuse answers a request that did not reach the kernel, and so consumed nothing and has no bundle.
func (s *server) refuse(w http.ResponseWriter, r *http.Request, err error) {
	var answer wire.Answer
	answer.Fail(err)
	status := http.StatusBadRequest
	switch {
	case errors.Is(err, errNoRoute):
		status = http.StatusNotFound
	case errors.Is(err, errTooLarge):
		status = http.StatusRequestEntityTooLarge
	case errors.Is(err, errTooSlow):
		status = http.StatusRequestTimeout
	case answer.Reason == envelope.CallerNotAllowed:
		status = http.StatusForbidden
	case answer.Verdict == envelope.Error:
		status = http.StatusServiceUnavailable
		w.Header().Set("Retry-After", "1")
	}
	if r.URL.Path == wire.ExecPath {
		s.note(r, envelope.Identity{}, &answer.Result, 0)
	}
	w.Header().Set("Connection", "close") // the rest of the body is not worth waiting for
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second))
	writeJSON(w, status, answer)
}

// note logs and counts a result. It names no argument, variable or output.
func (s *server) note(r *http.Request, who envelope.Identity, result *envelope.Result, took time.Duration) {
	s.metrics.count(result.Reason, took)
	if who.Check() != nil {
		who = envelope.Identity{}
	}
	s.Log.LogAttrs(r.Context(), slog.LevelInfo, "exec",
		slog.Int("uid", peer(r)), slog.String("tenant", who.Tenant), slog.String("agent", who.Agent), slog.String("session", who.Session),
		slog.String("verdict", string(result.Verdict)), slog.String("reason", string(result.Reason)), slog.Int("exit_code", result.ExitCode),
		slog.String("ended_by", result.EndedBy), slog.Float64("seconds", took.Seconds()), slog.String("evidence", result.Evidence))
}

func (s *server) health(w http.ResponseWriter, _ *http.Request) error {
	if err := s.kernel.Check(); err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, map[string]string{"status": "ok"})
	return nil
}
