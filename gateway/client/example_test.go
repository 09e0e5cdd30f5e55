//go:build linux && cgo

package client_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/client"
	"github.com/talos/talos/gateway/server"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
)

// A gateway issues an envelope, and has the server execute it.
func Example() {
	// A real gateway reads these with policy.ParseExport and envelope.ParsePrivateKey.
	socket, host, key, stop := startServer()
	defer stop()

	who := envelope.Identity{Tenant: "acme"}
	request := envelope.Request{Argv: []string{"echo", "hello"}}
	file := must(host.Issue(key, policy.Proposal{Identity: who, Request: request}, time.Now()))

	talos := client.New(socket)
	defer talos.Close()
	cmd := talos.Command(file, "echo", "hello")
	cmd.Identity = who
	out, err := cmd.Output(context.Background())
	fmt.Printf("%q %v %s\n", out, err, cmd.Result.Verdict)

	_ = cmd.Run(context.Background())
	fmt.Println(cmd.Result.Verdict, cmd.Result.Reason)
	// Output:
	// "hello\n" <nil> ALLOW
	// DENY replayed
}

// startServer stands in for `talos init` and `talos serve`.
func startServer() (socket string, host policy.Export, key *envelope.PrivateKey, stop func()) {
	launcher := must(worker.NewLauncher())
	dir := must(state.Locate(must(os.MkdirTemp("", "talos-example-"))))
	must(dir.Init())
	k := kernel.OpenWith(launcher, dir)
	config := server.Config{
		Socket: dir.Path("socket"), Callers: server.Callers{os.Geteuid(): {"acme"}},
		Concurrency: 1, Drain: time.Second, Log: slog.New(slog.DiscardHandler),
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- server.Serve(ctx, ctx, k, config) }()
	for {
		select {
		case err := <-done:
			log.Panic(err)
		case <-time.After(10 * time.Millisecond):
		}
		if info, err := os.Stat(config.Socket); err == nil && info.Mode().Perm() == 0o600 {
			return config.Socket, must(k.Export()), must(dir.Key(state.IssuerKey)), func() {
				cancel()
				_, _, _ = <-done, k.Close(), os.RemoveAll(string(dir))
			}
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}
