package server

import (
	"context"
	"sync"

	"github.com/talos/talos/envelope"
)

// A queue lets some calls run and some more wait, in order.
type queue struct {
	admitted, running chan struct{}
	closed            chan struct{}
}

func newQueue(running, waiting int) *queue {
	return &queue{admitted: make(chan struct{}, running+waiting), running: make(chan struct{}, running), closed: make(chan struct{})}
}

func errBusy(cause string) error {
	return envelope.Refuse(envelope.Busy, cause, "this call consumed nothing; send the same envelope again")
}

var errDraining = errBusy("the server is shutting down")

// enter waits for the call's turn.
func (q *queue) enter(ctx context.Context) (leave func(), err error) {
	select {
	case <-q.closed:
		return nil, errDraining
	default:
	}
	select {
	case q.admitted <- struct{}{}:
	default:
		return nil, errBusy("the server's queue is full")
	}
	select {
	case q.running <- struct{}{}:
		return func() { <-q.running; <-q.admitted }, nil
	case <-q.closed:
		err = errDraining
	case <-ctx.Done():
		err = envelope.Refuse(envelope.Cancelled, "the call was cancelled while it waited", "this call consumed nothing; send the same envelope again")
	}
	<-q.admitted
	return nil, err
}

// close turns away the calls that wait.
func (q *queue) close() { close(q.closed) }

// calls are those under way, by the digest of their envelope's payload.
type calls struct {
	mu   sync.Mutex
	ends map[*func(error)]envelope.Digest
}

func (c *calls) add(digest envelope.Digest, end func(error)) (remove func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ends == nil {
		c.ends = map[*func(error)]envelope.Digest{}
	}
	c.ends[&end] = digest
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.ends, &end)
	}
}

// of returns the function that ends each call for an envelope.
func (c *calls) of(digest envelope.Digest) (ends []func(error)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for end, other := range c.ends {
		if other == digest {
			ends = append(ends, *end)
		}
	}
	return ends
}
