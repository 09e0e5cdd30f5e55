package server

import (
	"context"
	"flag"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/tests/rig"
)

var soak = flag.Int("soak", 600, "how many requests TestASoakEndsFlat makes")

// holdings are what an idle server has.
type holdings struct{ MemoryKiB, LauncherKiB, Descriptors, Goroutines, Mounts, Cgroups, Processes int }

var anonymous = regexp.MustCompile(`RssAnon:\s*(\d+)`)

func (s *served) holdings() (h holdings) {
	s.client.Close()
	pid := s.process.Process.Pid
	memory := func(pid int) (kib int) {
		if status, err := readProc(pid, "status"); err == nil && anonymous.MatchString(status) {
			kib, _ = strconv.Atoi(anonymous.FindStringSubmatch(status)[1])
		}
		return kib
	}
	members := family(pid)
	for member := range members {
		if fields := stat(member); fields != nil && fields[1] == strconv.Itoa(pid) {
			h.LauncherKiB = max(h.LauncherKiB, memory(member))
		}
	}
	mounts, err := readProc(pid, "mountinfo")
	must(s.T, err)
	h.MemoryKiB, h.Mounts, h.Cgroups, h.Processes = memory(pid), strings.Count(mounts, "\n"), cgroupsOf(pid), len(members)
	h.Descriptors, h.Goroutines = s.metric("process_open_fds"), s.metric("go_goroutines")
	return h
}

// mixed makes the i-th request of a soak, and says how it should end.
func (s *served) mixed(ctx context.Context, i int) (want, got string) {
	proposal := policy.Proposal{Request: envelope.Request{Argv: []string{"true"}}}
	want = "authorized exit"
	switch i % 10 {
	case 0:
		proposal.Request.Argv, proposal.Limits.TimeoutMS, want = []string{"sleep", "90"}, 1, "authorized timeout"
	case 1:
		proposal.Request, want = script("echo; exec sleep 90"), "authorized cancelled"
	case 2:
		proposal.Request = envelope.Request{Argv: []string{"cat"}, Stdin: envelope.StdinStream}
	case 3:
		proposal.Request = envelope.Request{Kind: envelope.KindListDir, Path: s.Work}
	}
	cmd := s.issue(proposal, "fs.read:"+s.Work)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	switch i % 10 {
	case 1:
		cmd.Stdout = writerFunc(func(chunk []byte) (int, error) { cancel(); return len(chunk), nil })
	case 2:
		cmd.Stream = strings.NewReader("input")
	case 4:
		cmd.Identity.Tenant, want = "other", "tenant_mismatch "
	case 5:
		cmd.Argv, want = []string{"false"}, "request_mismatch "
	}
	if err := cmd.Run(ctx); cmd.Result.Verdict == envelope.Error {
		return want, err.Error()
	}
	return want, fmt.Sprint(cmd.Result.Reason, " ", cmd.Result.EndedBy)
}

func TestASoakEndsFlat(t *testing.T) {
	rig.NeedRoot(t)
	const clients, rounds = 4, 5
	s := serve(t)
	started := time.Now()
	var warm holdings
	for round := range rounds {
		var load sync.WaitGroup
		for c := range clients {
			load.Go(func() {
				for i := round**soak/rounds + c; i < (round+1)**soak/rounds && !t.Failed(); i += clients {
					if want, got := s.mixed(t.Context(), i); got != want {
						t.Errorf("request %d: want %q, got %q", i, want, got)
					}
				}
			})
		}
		if load.Wait(); t.Failed() {
			return
		}
		// The pool refills and workers are torn down in the background, so a count may take a moment to settle.
		now := s.holdings()
		if round == 0 {
			for previous := (holdings{}); now.Descriptors != previous.Descriptors || now.Processes != previous.Processes; {
				time.Sleep(300 * time.Millisecond)
				previous, now = now, s.holdings()
			}
			warm = now
		}
		for deadline := time.Now().Add(patience); !flat(warm, now); now = s.holdings() {
			if time.Sleep(100 * time.Millisecond); time.Now().After(deadline) {
				t.Fatalf("it grew from %+v to %+v", warm, now)
			}
		}
		t.Logf("%d requests in %v: %+v", (round+1)**soak/rounds, time.Since(started).Round(time.Millisecond), now)
	}
	t.Log(s.Must("ledger", "verify"))
}

// flat allows for the caches of SQLite and Go, and for a count that was taken in the middle of a refill.
func flat(warm, now holdings) bool {
	return now.MemoryKiB <= warm.MemoryKiB+16<<10 && now.LauncherKiB <= warm.LauncherKiB+1<<10 && now.Mounts == warm.Mounts &&
		now.Descriptors <= warm.Descriptors+8 && now.Goroutines <= warm.Goroutines+4 && now.Cgroups <= warm.Cgroups+2 && now.Processes <= warm.Processes+2
}
