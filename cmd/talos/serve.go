//go:build linux && cgo

package main

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"os/signal"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/server"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/kernel/state"
	"github.com/urfave/cli/v2"
)

func serveCommand() *cli.Command {
	return &cli.Command{
		Name: "serve", Usage: "execute envelopes for callers on a Unix socket",
		Flags: []cli.Flag{
			text("socket", "listen on `PATH`"),
			list("caller", "let a user speak for a tenant, or for any with *, as `USER=TENANT` (default: this user, for any)"),
			&cli.IntFlag{Name: "concurrency", Value: 64, Usage: "run `N` calls at once"},
			&cli.IntFlag{Name: "queue", Value: 256, Usage: "let `N` more calls wait"},
			&cli.IntFlag{Name: "pool", Value: 8, Usage: "keep `N` blank workers ready"},
			&cli.StringFlag{Name: "drain", DefaultText: "30s", Usage: "when told to stop, give runs a `DURATION` to finish"},
		},
		Action: inState(serve),
	}
}

func serve(c *cli.Context, dir state.Dir) error {
	callers, callersErr := readCallers(c)
	drain, drainErr := readDuration(c, "drain")
	socket, socketErr := absolute(c.String("socket"))
	if err := cmp.Or(need(c, "socket"), callersErr, drainErr, socketErr); err != nil {
		return err
	}
	const most = 4096
	concurrency, queue, pool := c.Int("concurrency"), c.Int("queue"), c.Int("pool")
	if min(concurrency-1, queue, pool) < 0 || max(concurrency, queue, pool) > most {
		return usage(c, "%s", "--concurrency takes 1 to 4096, and --queue and --pool 0 to 4096")
	}
	k, err := kernel.Open(dir)
	if err != nil {
		return err
	}
	defer k.Close()
	if err := k.Check(); err != nil {
		return err
	}
	k.Reside(pool)

	// The first signal drains, and the second ends what still runs.
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT)
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)  // each call reads the policy anyway
	signal.Ignore(syscall.SIGTSTP, syscall.SIGTTOU) // a stopped server would enforce no timeout
	stop, stopNow := context.WithCancel(c.Context)
	abort, abortNow := context.WithCancel(c.Context)
	go func() {
		<-signals
		stopNow()
		<-signals
		abortNow()
	}()
	return server.Serve(stop, abort, k, server.Config{
		Socket:  filepath.Join(state.RealPath(filepath.Dir(socket)), filepath.Base(socket)),
		Callers: callers, Concurrency: concurrency, Queue: queue, Drain: cmp.Or(drain, 30*time.Second),
		Log: slog.New(slog.NewJSONHandler(os.Stderr, nil)),
	})
}

// readCallers returns who may call. The server's own user may speak for any tenant, unless it is listed.
func readCallers(c *cli.Context) (server.Callers, error) {
	callers := server.Callers{}
	for _, caller := range c.StringSlice("caller") {
		name, tenant, ok := strings.Cut(caller, "=")
		if account, err := user.Lookup(name); err == nil {
			name = account.Uid
		}
		uid, err := strconv.ParseUint(name, 10, 31)
		if !ok || err != nil {
			return nil, usage(c, "--caller %s is not USER=TENANT with a known user or a uid", envelope.Quote(caller))
		}
		callers[int(uid)] = append(callers[int(uid)], tenant)
	}
	if callers[os.Geteuid()] == nil {
		callers[os.Geteuid()] = []string{"*"}
	}
	return callers, nil
}
