// Package client calls `talos serve`, in the manner of os/exec. It needs no cgo, no key and no state.
//
//	cmd := client.New("/run/talos/talos.sock").Command(envelopeFile, "ls", "-l")
//	out, err := cmd.Output(ctx)
package client

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/go-json-experiment/json"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
)

// A Client talks to one server. Many goroutines may use it at once.
type Client struct{ transport *http.Transport }

// New returns a client for the server on the socket. It connects when it is first used.
func New(socket string) *Client {
	return &Client{&http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
			if err != nil {
				return nil, envelope.Refuse(envelope.ServerUnreachable, "cannot reach the server: "+err.Error(), "start `talos serve`, with --caller for another user")
			}
			if err := checkServer(conn, socket); err != nil {
				return nil, cmp.Or(err, conn.Close())
			}
			return conn, nil
		},
		MaxIdleConnsPerHost: 64, IdleConnTimeout: idleTimeout, DisableCompression: true, ReadBufferSize: 32 << 10,
	}}
}

// Close drops the idle connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// post returns the body of a 200. Any other status carries a refusal.
func (c *Client) post(ctx context.Context, path string, body io.Reader) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://talos"+path, body)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", wire.Frames)
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	var answer wire.Answer
	if err := json.UnmarshalRead(response.Body, &answer); err != nil {
		return nil, fmt.Errorf("the server answered %s", response.Status)
	}
	return nil, &Error{Result: answer.Result}
}

func ask[T any](ctx context.Context, c *Client, path string, file []byte, signal int) (answer T, err error) {
	about := wire.About{Signal: signal}
	if about.Envelope, err = embed(file); err != nil {
		return answer, err
	}
	return exchange[T](ctx, c, path, about)
}

// Outcome asks what became of an envelope: its progress is unused, waiting, running or done, and once
// it is done there is a result. It runs nothing.
func (c *Client) Outcome(ctx context.Context, envelopeFile []byte) (progress string, result *envelope.Result, err error) {
	outcome, err := ask[wire.Outcome](ctx, c, wire.OutcomePath, envelopeFile, 0)
	if outcome.Result != nil {
		result = &outcome.Result.Result
		result.Bundle = outcome.Result.Bundle
	}
	return outcome.Progress, result, err
}

// embed returns an envelope file as a JSON value.
func embed(file []byte) ([]byte, error) {
	dsse, err := envelope.ParseDSSE(file)
	if err != nil {
		return nil, err
	}
	return json.Marshal(dsse)
}

// An Error is a result other than ALLOW with exit code 0.
type Error struct {
	envelope.Result
	Stderr []byte // only from a Draft
}

func (e *Error) Error() string {
	switch {
	case e.Verdict != envelope.Allow:
		return fmt.Sprintf("talos: %s: %s", e.Reason, e.Message)
	case e.EndedBy != "exit":
		return fmt.Sprintf("exit status %d (%s)", e.ExitCode, e.EndedBy)
	}
	return fmt.Sprintf("exit status %d", e.ExitCode)
}
