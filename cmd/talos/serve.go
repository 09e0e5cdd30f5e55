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
	"runtime"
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
			list("reviewer", "let a user review layers as a trusted approver, as `USER=NAME`"),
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
	reviewers, reviewersErr := readReviewers(c)
	drain, drainErr := readDuration(c, "drain")
	socket, socketErr := absolute(c.String("socket"))
	if err := cmp.Or(need(c, "socket"), callersErr, reviewersErr, drainErr, socketErr); err != nil {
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
	defer runtime.KeepAlive(ballast())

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
		Callers: callers, Reviewers: reviewers, Concurrency: concurrency, Queue: queue, Drain: cmp.Or(drain, 30*time.Second),
		Log: slog.New(slog.NewJSONHandler(os.Stderr, nil)),
	})
}

// ballast is never touched, so it takes no memory, but it gives the heap that much room to grow. A resident
// talos keeps so little that Go would otherwise collect several times in each large call. A higher GOGC would
// multiply the largest calls' memory instead.
func ballast() []byte { return make([]byte, 8<<20) }

// readUsers returns the values of a flag that takes USER=VALUE, by uid.
func readUsers(c *cli.Context, flag, form string) (map[int][]string, error) {
	users := map[int][]string{}
	for _, pair := range c.StringSlice(flag) {
		name, value, ok := strings.Cut(pair, "=")
		if account, err := user.Lookup(name); err == nil {
			name = account.Uid
		}
		uid, err := strconv.ParseUint(name, 10, 31)
		if !ok || err != nil {
			return nil, usage(c, "--"+flag+" %s is not "+form+" with a known user or a uid", envelope.Quote(pair))
		}
		users[int(uid)] = append(users[int(uid)], value)
	}
	return users, nil
}

// readCallers returns who may call. The server's own user may speak for any tenant, unless it is listed.
func readCallers(c *cli.Context) (server.Callers, error) {
	callers, err := readUsers(c, "caller", "USER=TENANT")
	if err == nil && callers[os.Geteuid()] == nil {
		callers[os.Geteuid()] = []string{"*"}
	}
	return callers, err
}

// readReviewers binds a user to one name only, so that no user counts as two reviewers.
func readReviewers(c *cli.Context) (map[int]string, error) {
	users, err := readUsers(c, "reviewer", "USER=NAME")
	reviewers := map[int]string{}
	for uid, names := range users {
		if reviewers[uid] = names[0]; len(names) > 1 || names[0] == "" {
			return nil, usage(c, "--reviewer must give uid %s one name", strconv.Itoa(uid))
		}
	}
	return reviewers, err
}
