package faults

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
	"github.com/talos/talos/tests/rig"
)

// strace counts calls for each thread, and the steps of a run may be on one thread or several. So each
// file is traced by itself: the consumption from the start, and the verdict from when the workload runs.
type phase func(o *operation, strace []string)

func fromTheStart(o *operation, strace []string) {
	talos := o.command()
	command := exec.Command("strace", slices.Concat(strace, talos.Args)...)
	command.Dir, command.Env = talos.Dir, talos.Env
	rig.Wait(o.T, command)
}

func afterTheRun(o *operation, strace []string) {
	talos, input := o.start()
	command := exec.Command("strace", append(strace, "-p", strconv.Itoa(talos.Process.Pid))...)
	messages, err := command.StderrPipe()
	o.check(err)
	o.check(command.Start())
	if line, _ := bufio.NewReader(messages).ReadString('\n'); !strings.Contains(line, "attached") {
		_ = command.Wait()
		o.T.Skip("NOT_RUN: strace cannot attach here: ", line)
	}
	_, _, _ = input.Close(), talos.Wait(), command.Wait()
}

func needStrace(t *testing.T) {
	rig.NeedRoot(t) // to attach
	if err := exec.Command("strace", "-o", os.DevNull, "true").Run(); err != nil {
		t.Skip("NOT_RUN: strace does not work here:", err)
	}
}

// A home folder may be on several machines at once, and each would consume for itself.
func TestLedgerOnANetworkFileSystemIsRefused(t *testing.T) {
	needStrace(t)
	h := newHost(t)
	o := h.authorize()
	const nfs = "6969000000000000" // as the first member of struct statfs
	fromTheStart(o, []string{"-f", "-o", os.DevNull, "-P", h.State, "-e", "trace=statfs", "-e", "inject=statfs:poke_exit=@arg2=" + nfs})
	if result := o.result(); result.Reason != envelope.LedgerUnavailable || !strings.Contains(result.Message, "network file system") || o.runs() != 0 {
		t.Fatalf("%+v", result)
	}
	o.want(envelope.Authorized, 1)
}

func TestFailureOfEachWriteAndSyncGivesNoSecondRun(t *testing.T) {
	needStrace(t)
	commit := []string{"pwrite64 ledger.db-wal", "/^f(data)?sync$ ledger.db-wal", "write ledger.mark"}
	for _, c := range []struct {
		name  string
		phase phase
		wal   int64    // bytes: past 100 pages, the next commit first folds the WAL into the database
		calls []string // each with its file, or on any
	}{
		{"consumption", fromTheStart, 1, slices.Concat(commit, []string{"ftruncate ledger.db-shm", "pwrite64 ledger.db-shm", "/^f(data)?sync$ ."})},
		{"consumption that folds the WAL", fromTheStart, 100*4120 + 32, slices.Concat(commit, []string{"pwrite64 ledger.db", "/^f(data)?sync$ ledger.db"})},
		{"verdict", afterTheRun, 1, slices.Concat(commit, []string{"write", "/^rename"})},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := newHost(t)
			for h.walSize() < c.wal {
				h.Talos("run", "--allow", "fs.write:/", "--", "true") // a refusal is one commit
			}
			o := h.authorize()
			h.copy(h.State, h.Dir+"/saved")
			for _, call := range c.calls {
				n := 1
				for o.survives(c.phase, call, n) {
					n++
				}
				if t.Logf("%s: %d failures", call, n-1); n == 1 {
					t.Errorf("no %s was made to fail", call)
				}
			}
		})
	}
}

func (h host) walSize() int64 {
	if info, err := os.Stat(h.State + "/ledger.db-wal"); err == nil {
		return info.Size()
	}
	return 0
}

// survives fails the nth call on a fresh copy of the state, and reports whether there was one.
func (o *operation) survives(trace phase, call string, n int) bool {
	o.remove("../work/*", "../*.result", "")
	o.copy(o.Dir+"/saved", o.State)
	call, file, oneFile := strings.Cut(call, " ")
	strace := []string{"-f", "-y", "-o", o.Dir + "/trace", "-e", "trace=" + call, "-e", fmt.Sprintf("inject=%s:error=EIO:when=%d", call, n)}
	if oneFile {
		strace = append(strace, "-P", filepath.Join(o.State, file))
	}
	trace(o, strace)
	calls := rig.Read(o.T, o.Dir+"/trace")
	if !strings.Contains(calls, "(INJECTED)") {
		return false
	}
	// Without a result, the failure hit the result's own file or the Go runtime.
	if text := rig.Read(o.T, o.file+".result"); text != "" {
		first := o.result()
		o.wantHonest(first)
		if first.Verdict == envelope.Allow && regexp.MustCompile(`ledger\.(db-wal|mark)>.*\(INJECTED\)`).MatchString(calls) {
			o.T.Fatalf("ALLOW, though a commit failed:\n%s", calls)
		}
	}
	o.wantSafeRetry()
	o.Must("ledger", "verify")
	return true
}

// wantHonest holds the result of a first attempt against what happened.
func (o *operation) wantHonest(first kernel.Result) {
	o.T.Helper()
	if first.Verdict == envelope.Allow {
		o.Must("verify-bundle", first.Evidence)
	}
	if runs := o.runs(); runs > 0 && !first.Consumed || runs != 1 && first.Verdict == envelope.Allow || first.Verdict == envelope.Deny {
		o.T.Fatalf("%d runs, and the result %+v", runs, first)
	}
}

func (o *operation) wantSafeRetry() {
	o.T.Helper()
	retry := o.exec()
	if runs := o.runs(); runs > 1 || retry.Reason != envelope.Replayed && (retry.Verdict != envelope.Allow || runs != 1) {
		o.T.Fatalf("%d runs after the retry %+v", runs, retry)
	}
}

// onOwnDisk moves the state to a tmpfs that only this goroutine and its children see.
func onOwnDisk(t *testing.T) (h host, remount func(flags uintptr, options string)) {
	rig.NeedRoot(t)
	runtime.LockOSThread() // for good: the thread ends with the test
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		t.Skip("NOT_RUN: no mount namespace here:", err)
	}
	h = newHost(t)
	h.check(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	h.work()
	h.copy(h.State, h.Dir+"/saved")
	h.check(unix.Mount("tmpfs", h.State, "tmpfs", 0, "size=16m,mode=700"))
	t.Cleanup(func() { _ = unix.Unmount(h.State, unix.MNT_DETACH) })
	h.copy(h.Dir+"/saved", h.State)
	return h, func(flags uintptr, options string) {
		h.check(unix.Mount("", h.State, "", unix.MS_REMOUNT|flags, options))
	}
}

func TestDiskThatFillsUpGivesNoSecondRun(t *testing.T) {
	h, remount := onOwnDisk(t)
	o, seen := h.authorize(), map[envelope.Reason]int{}
	for free := 0; seen[envelope.Authorized] == 0; free++ { // pages, so that each write is the one that fails
		h.remove("*", "../work/*")
		h.copy(h.Dir+"/saved", h.State)
		var disk unix.Statfs_t
		h.check(unix.Statfs(h.State, &disk))
		remount(0, fmt.Sprint("nr_blocks=", int(disk.Blocks-disk.Bfree)+free))
		first := o.exec()
		seen[first.Reason]++
		remount(0, "size=16m")
		o.wantHonest(first)
		o.wantSafeRetry()
		if h.Must("ledger", "rebuild"); free > 200 { // it verifies the ledger too
			t.Fatal("nothing ran:", seen)
		}
	}
	if t.Log(seen); seen[envelope.LedgerUnavailable] == 0 || seen[envelope.EvidenceFailed] == 0 {
		t.Fatal("the disk was not full both before and after a run")
	}
}

func TestReadOnlyLedgerRefusesAndConsumesNothing(t *testing.T) {
	h, remount := onOwnDisk(t)
	o := h.authorize()
	remount(unix.MS_BIND|unix.MS_RDONLY, "")
	o.want(envelope.LedgerUnavailable, 0)
	remount(unix.MS_BIND, "")
	o.want(envelope.Authorized, 1)
	h.wantComplete()
}
