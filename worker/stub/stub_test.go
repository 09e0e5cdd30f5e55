package stub

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func start(t *testing.T) *Origin {
	t.Helper()
	origin, err := Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(origin.Wait)
	var p Program
	p.Detach()
	if err := origin.Run(&p); err != nil {
		t.Fatal(err)
	}
	return origin
}

// holds searches the writable memory of a process.
func holds(t *testing.T, pid int, secret []byte) bool {
	t.Helper()
	maps, mapsErr := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err := errors.Join(mapsErr, err); err != nil {
		t.Fatal(err)
	}
	defer memory.Close()
	for line := range strings.Lines(string(maps)) {
		var from, to int64
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &from, &to, &access); err != nil || access[1] != 'w' || to-from > 1<<28 {
			continue
		}
		content := make([]byte, to-from)
		if n, _ := memory.ReadAt(content, from); bytes.Contains(content[:n], secret) {
			return true
		}
	}
	return false
}

var global [32]byte

//go:noinline
func leaveOnStack(secret []byte) {
	var frame [16 << 10]byte
	for i := 0; i < len(frame); i += len(secret) {
		copy(frame[i:], secret)
	}
	runtime.KeepAlive(&frame)
}

func TestStubHasNoneOfTheSupervisorsData(t *testing.T) {
	secret := []byte(rand.Text())
	copy(global[:], secret)
	leaveOnStack(secret)
	origin := start(t)
	for what, data := range map[string][]byte{"a secret": secret, "an argument": []byte(os.Args[0]), "the environment": []byte("PATH=" + os.Getenv("PATH"))} {
		if holds(t, origin.PID, data) {
			t.Errorf("the stub holds %s", what)
		}
	}
	var p Program
	p.Bytes(secret)
	if err := origin.Run(&p); err != nil || !holds(t, origin.PID, secret) {
		t.Errorf("the search misses what the stub was sent: %v", err)
	}
	if !bytes.HasPrefix(global[:], secret) {
		t.Error("the supervisor lost its own data")
	}
}

func TestProgramStopsAtTheFirstCallThatFails(t *testing.T) {
	origin, folder := start(t), t.TempDir()
	var p Program
	tried := p.Try(unix.SYS_CLOSE, 999)
	p.CallUnless(unix.EEXIST, "make it", unix.SYS_MKDIRAT, unix.AT_FDCWD, p.Text(folder), 0o700)
	p.CallUnless(unix.EEXIST, "make the deep one", unix.SYS_MKDIRAT, unix.AT_FDCWD, p.Text(folder+"/a/b"), 0o700)
	p.Call("go on", unix.SYS_MKDIRAT, unix.AT_FDCWD, p.Text(folder+"/after"), 0o700)
	err := origin.Run(&p)
	if !errors.Is(err, unix.ENOENT) || !strings.Contains(err.Error(), "the deep one") || p.Result(tried) != -int(unix.EBADF) {
		t.Errorf("%v, after %d", err, p.Result(tried))
	}
	if left, _ := os.ReadDir(folder); len(left) > 0 {
		t.Errorf("it went on: %v", left)
	}
}

func TestLargeProgramAndItsDescriptorsGoBothWays(t *testing.T) {
	origin := start(t)
	data := bytes.Repeat([]byte(rand.Text()), 100_000)
	var p Program
	file := p.Call("make a file", unix.SYS_MEMFD_CREATE, p.Text("test"), 0)
	p.Call("write it", unix.SYS_WRITE, file, p.Bytes(data), Arg(len(data)))
	p.Return(file)
	if err := origin.Run(&p); err != nil {
		t.Fatal(err)
	}
	defer unix.Close(p.Returned()[0])
	var q Program
	buffer := q.Space(len(data))
	q.Call("read it", unix.SYS_PREAD64, q.Pass(p.Returned()[0]), buffer, Arg(len(data)), 0)
	if err := origin.Run(&q); err != nil || !bytes.Equal(q.Memory(buffer, len(data)), data) {
		t.Errorf("the data changed on its way: %v", err)
	}
	var huge Program
	huge.Space(programSize + 1)
	if origin.Run(&huge) == nil {
		t.Error("a program larger than the stub's memory was sent")
	}
}

func TestWillRunsOnlyAtTheEnd(t *testing.T) {
	origin, folder := start(t), t.TempDir()+"/left"
	will := NewWill()
	will.Call("make it", unix.SYS_MKDIRAT, unix.AT_FDCWD, will.Text(folder), 0o700)
	if err := origin.Run(will); err != nil || unix.Access(folder, 0) == nil {
		t.Fatalf("it ran at once: %v", err)
	}
	if origin.Wait(); unix.Access(folder, 0) != nil {
		t.Error("it never ran")
	}
}

func TestPatienceBoundsAStubAndNotItsSupervisor(t *testing.T) {
	origin := start(t)
	var sleep, quick Program
	sleep.Call("sleep", unix.SYS_NANOSLEEP, Put(&sleep, unix.Timespec{Sec: 1}))
	quick.Call("answer", unix.SYS_GETPID)
	if err := origin.Send(&sleep); err != nil {
		t.Fatal(err)
	}
	if origin.Patience = time.Nanosecond; !errors.Is(origin.Receive(&sleep), os.ErrDeadlineExceeded) {
		t.Fatal("it waited for a stub that hangs")
	}
	// The deadline has passed, and the next wait has its own.
	origin.Patience = time.Minute
	if err := errors.Join(origin.Receive(&sleep), origin.Run(&quick)); err != nil {
		t.Fatal(err)
	}
}
