package main

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/client"
)

// serve starts `talos serve` with its defaults.
func (h *host) serve() (c *client.Client, socket string, stop func()) {
	socket = h.dir + "/socket"
	server := h.talos("serve", "--socket", socket)
	server.Stderr = must(os.Create(h.dir + "/log"))
	server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM} // if a benchmark fails
	check(server.Start())
	for range 1000 {
		if _, err := os.Stat(socket); err == nil {
			break
		}
		time.Sleep(5 * time.Millisecond)
	}
	return client.New(socket), socket, func() {
		check(server.Process.Signal(syscall.SIGTERM))
		check(server.Wait())
	}
}

// latency times one call at a time through the server.
func latency(h *host) {
	c, socket, stop := h.serve()
	defer stop()
	heading("interface", "granted paths", "talos", "bubblewrap", "ratio", "talos p99", "bubblewrap p99")
	for _, n := range []int{1, 10, 100} {
		folders := h.folders(n)
		times := interleave(*rounds,
			func() time.Duration { return whole(bubblewrap(trueCommand, folders)) },
			func() time.Duration {
				cmd := c.Command(h.issue(envelope.Request{Argv: trueCommand}, folders...), trueCommand...)
				return timed(func() { check(cmd.Run(context.Background())) })
			},
			func() time.Duration { return whole(h.exec(trueCommand, folders, "--socket", socket)) },
			func() time.Duration { return whole(h.exec(trueCommand, folders)) },
		)
		for i, name := range []string{"server, Go client", "`exec --socket`", "`exec`"} {
			ours, theirs := times[i+1], times[0]
			row(name, fmt.Sprint(n), ms(ours.median()), ms(theirs.median()), ratio(ours.median(), theirs.median()), ms(ours.at(0.99)), ms(theirs.at(0.99)))
		}
	}
}

// throughput runs four clients flat out, over far more runs than the pool holds.
func throughput(h *host) {
	c, _, stop := h.serve()
	defer stop()
	const clients, bouts = 4, 3
	folders, n := h.folders(1), 4**rounds
	flatOut := func(run func(i int)) time.Duration {
		var next atomic.Int64
		var group sync.WaitGroup
		time.Sleep(500 * time.Millisecond) // the kernel frees namespaces in the background
		return timed(func() {
			for range clients {
				group.Go(func() {
					for i := int(next.Add(1)); i <= n; i = int(next.Add(1)) {
						run(i - 1)
					}
				})
			}
			group.Wait()
		})
	}
	times := interleave(bouts,
		func() time.Duration {
			envelopes := make([][]byte, n)
			for i := range envelopes {
				envelopes[i] = h.issue(envelope.Request{Argv: trueCommand}, folders...)
			}
			return flatOut(func(i int) { check(c.Command(envelopes[i], trueCommand...).Run(context.Background())) })
		},
		func() time.Duration { return flatOut(func(int) { whole(bubblewrap(trueCommand, folders)) }) },
	)
	rate := func(s samples) string { return fmt.Sprintf("%.0f runs/s", float64(n)/s.median().Seconds()) }
	heading("clients", "runs in a bout", "talos serve", "bubblewrap", "ratio")
	row(fmt.Sprint(clients), fmt.Sprint(n), rate(times[0]), rate(times[1]), ratio(times[1].median(), times[0].median()))
}
