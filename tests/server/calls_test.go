package server

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/go-json-experiment/json"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/client"
	"github.com/talos/talos/gateway/wire"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/tests/rig"
)

func TestEveryKindOfRequestRunsOnceAndHasABundle(t *testing.T) {
	s := serve(t)
	binary := bytes.Repeat([]byte("\x00\xff<\n"), 1<<19) // more than a small body or one line holds
	for _, c := range []struct {
		request envelope.Request
		want    string
	}{
		{envelope.Request{Argv: []string{"sh", "-c", "echo $A; pwd"}, Env: map[string]string{"A": "é<"}}, "é<\n" + s.Work + "\n"},
		{envelope.Request{Argv: []string{"cat"}, Stdin: envelope.StdinPinned, Input: binary}, string(binary)},
		{envelope.Request{Argv: []string{"cat"}, Stdin: envelope.StdinPinned}, ""},
		{envelope.Request{Kind: envelope.KindWriteFile, Path: s.Work + "/a", ContentBase64: binary}, ""},
		{envelope.Request{Kind: envelope.KindReadFile, Path: s.Work + "/a"}, string(binary)},
		{envelope.Request{Kind: envelope.KindListDir, Path: s.Work}, `{"name":"a","type":"file"}` + "\n"},
	} {
		cmd := s.command(c.request)
		if out := s.output(cmd); out != c.want {
			t.Errorf("want %.80q, got %.80q", c.want, out)
		}
		s.Must("verify-bundle", rig.Write(t, s.Dir+"/bundle.json", string(cmd.Result.Bundle)))
		if out := s.want(s.again(cmd), envelope.Replayed); out != "" {
			t.Errorf("a replay printed %.80q", out)
		}
	}
	pinned := s.command(envelope.Request{Argv: []string{"cat"}, Stdin: envelope.StdinPinned, Input: []byte("signed")})
	pinned.Input = []byte("other")
	s.want(pinned, envelope.RequestMismatch)

	streamed := s.streaming("cat")
	if streamed.Stdin, streamed.Stream = "", bytes.NewReader(binary); s.output(streamed) != string(binary) {
		t.Error("the stream came back changed")
	}
}

func TestAnApprovalTravelsWithTheCall(t *testing.T) {
	s := serve(t)
	key := s.Approver("ann")
	s.Must("authorize", "--approvals", "1", "-o", "e.json", "--", "echo", "hi")
	s.Must("approve", "--envelope", "e.json", "--key", key, "--yes", "-o", "a.sig", "--", "echo", "hi")
	if _, result := s.Result("exec", "--socket", s.socket, "--envelope", "e.json", "--", "echo", "hi"); result.Reason != envelope.ApprovalRequired {
		t.Fatalf("%+v", result)
	}
	if out := s.Must("exec", "--socket", s.socket, "--envelope", "e.json", "--approval", "a.sig", "--", "echo", "hi"); out != "hi\n" {
		t.Fatal(out)
	}
}

func TestAPlainAnswerHoldsBothStreamsAndSaysWhenItIsCut(t *testing.T) {
	s := serve(t)
	ask := func(text string) (answer wire.Answer) {
		status, content := s.http("POST /v1/exec", body(t, s.shell(text)))
		if must(t, json.Unmarshal([]byte(content), &answer)); status != http.StatusOK {
			t.Fatal(status, content)
		}
		return answer
	}
	answer := ask("echo out; echo err >&2; exit 7")
	if wantEnd(t, answer.Result, "exit", 7); string(answer.Stdout) != "out\n" || string(answer.Stderr) != "err\n" || answer.Truncated || answer.Bundle.Kind() != '{' {
		t.Errorf("%+v", answer)
	}
	if answer = ask("head -c 16777217 /dev/zero"); !answer.Truncated || len(answer.Stdout) != 16<<20 || answer.Reason != envelope.EvidenceFailed || !answer.Consumed {
		t.Error(answer.Truncated, len(answer.Stdout), answer.Result)
	}
}

func TestOutputComesAsLinesForACallerWhoAsks(t *testing.T) {
	s := serve(t)
	call := body(t, s.shell(`printf 'out\377'; printf err >&2`))
	_, content := receive(t, s.send(strings.Replace(head("POST /v1/exec", len(call)), "Host:", "Accept: "+wire.Lines+"\r\nHost:", 1)+call))
	var all wire.Line
	for text := range strings.Lines(content) {
		line, err := envelope.Decode[wire.Line]([]byte(text))
		must(t, err)
		all = wire.Line{Stdout: append(all.Stdout, line.Stdout...), Stderr: append(all.Stderr, line.Stderr...), Result: line.Result}
	}
	if string(all.Stdout) != "out\xff" || string(all.Stderr) != "err" || all.Result == nil || all.Result.Verdict != envelope.Allow || all.Result.Bundle == nil {
		t.Error(content)
	}
}

func TestInputAndOutputFlowWhileTheRunLasts(t *testing.T) {
	s := serve(t)
	from, input := io.Pipe()
	cmd := s.streaming("echo ready; read a; echo got $a; cat; echo end")
	cmd.Stream = from
	r := s.begin(t.Context(), cmd).expect("ready")
	s.await(cmd, "running")
	_, _ = io.WriteString(input, "one\n")
	r.expect("got one")
	_ = input.Close()
	wantEnd(t, r.expect("end").result(), "exit", 0)

	// A run need not wait for the end of its input.
	cmd = s.streaming("echo done")
	cmd.Stream, _ = io.Pipe()
	s.output(cmd)
}

func TestATerminalFollowsTheCallersSize(t *testing.T) {
	s := serve(t)
	request := script(`test -t 0 && stty size; until [ "$(stty size)" = "50 132" ]; do sleep 0.02; done; echo resized`)
	request.TTY = true
	sizes := make(chan wire.Size, 1)
	sizes <- wire.Size{Rows: 30, Columns: 100}
	cmd := s.command(request)
	cmd.Sizes = sizes
	cmd.Stream, _ = io.Pipe()
	r := s.begin(t.Context(), cmd).expect("30 100")
	sizes <- wire.Size{Rows: 50, Columns: 132}
	close(sizes)
	wantEnd(t, r.expect("resized").result(), "exit", 0)

	s.Must("authorize", "--tty", "-o", "e.json", "--", "stty", "size")
	if out := s.Must("exec", "--socket", s.socket, "--envelope", "e.json", "--tty", "--", "stty", "size"); out != "24 80\r\n" {
		t.Errorf("%q", out)
	}
}

func TestEachWayToCancelEndsTheRunAndLeavesAnOutcome(t *testing.T) {
	s := serve(t)
	cmd := s.shell(gated)
	s.await(cmd, "unused")
	ctx, cancel := context.WithCancel(t.Context())
	r := s.begin(ctx, cmd).expect("ready")
	cancel()
	wantEnd(t, r.result(), "cancelled", 124)
	outcome := s.await(cmd, "done")
	wantEnd(t, outcome, "cancelled", 124)
	s.Must("verify-bundle", rig.Write(t, s.Dir+"/bundle.json", string(outcome.Bundle)))

	cmd = s.shell(gated)
	s.want(s.client.Command(cmd.Envelope, "other"), envelope.RequestMismatch)
	r = s.begin(t.Context(), cmd).expect("ready")
	about := `{"signal": 2, "envelope": ` + string(cmd.Envelope) + "}"
	if _, answer := s.http("POST /v1/cancel", about); answer != `{"cancelled":true}`+"\n" {
		t.Fatal(answer)
	}
	wantEnd(t, r.result(), "signal", 130)
	rig.Eventually(t, "there is nothing to cancel", func() bool {
		_, answer := s.http("POST /v1/cancel", about)
		return answer == `{"cancelled":false}`+"\n"
	})

	cmd = s.shell(gated)
	message := body(t, cmd)
	conn := s.send(head("POST /v1/exec", len(message)) + message)
	s.await(cmd, "running")
	must(t, conn.Close())
	wantEnd(t, s.await(cmd, "done"), "cancelled", 124)
}

func TestADroppedCallerEndsARunThatLeavesItsInputWaiting(t *testing.T) {
	s := serve(t)
	cmd := s.streaming(gated)
	// The first line is more than the workload's pipe takes, so the server reads no further.
	message := body(t, cmd) + `{"stdin":"` + strings.Repeat("AAAA", 100_000) + `"}`
	conn := s.send(head("POST /v1/exec", len(message)+100) + message)
	s.await(cmd, "running")
	must(t, conn.(*net.UnixConn).CloseWrite())
	wantEnd(t, s.await(cmd, "done"), "cancelled", 124)
}

func TestOnlyTheCallersFreshFilesAreProtectedAndTheRunSaysSo(t *testing.T) {
	s := serve(t)
	protecting := func(name string) *client.Cmd {
		cmd := s.shell("echo x >fresh || echo kept")
		cmd.Protect = []string{name}
		return cmd
	}
	fresh := rig.Write(t, s.Work+"/fresh", "")
	must(t, os.Symlink(s.Work, s.Work+"/link"))
	for _, name := range []string{s.Work, s.Work + "/absent", s.Work + "/link/fresh", rig.Write(t, s.Work+"/full", "x")} {
		s.want(protecting(name), envelope.BadInput)
	}
	if cmd := protecting(fresh); s.output(cmd) != "kept\n" || strings.Join(cmd.Result.Flags, " ") != "protected_files" {
		t.Error(cmd.Result.Flags)
	}
	for _, outside := range []string{s.Dir, s.Dir + "/absent"} {
		if cmd := protecting(outside); s.output(cmd) != "" || len(cmd.Result.Flags) != 0 {
			t.Error(outside, cmd.Result.Flags)
		}
	}
	for range 2 { // the second time, the file is there
		s.Must("authorize", "--allow", "fs.write:.", "-o", "e.json", "--", "true")
		s.Must("exec", "--socket", s.socket, "--envelope", "e.json", "--result", "r.json", "--", "true")
	}
}

func TestCancellingDuringADrainEndsTheRun(t *testing.T) {
	s := serve(t, "--drain", "10m")
	ctx, cancel := context.WithCancel(t.Context())
	r := s.begin(ctx, s.shell(gated)).expect("ready")
	must(t, s.process.Process.Signal(syscall.SIGTERM))
	rig.Eventually(t, "the server takes no connection", func() bool {
		_, _, err := s.client.Outcome(ctx, r.cmd.Envelope)
		return err != nil
	})
	cancel()
	if reason := r.result().Reason; reason != envelope.OutcomeUnknown {
		t.Error(reason)
	}
	rig.Eventually(t, "the run is cancelled", func() bool { return strings.Contains(rig.Read(t, s.log), `"ended_by":"cancelled"`) })
}

func TestInputThatIsCutOffNeverPassesForTheWhole(t *testing.T) {
	s := serve(t)
	const text = "echo ready; cat >/dev/null; touch whole"
	from, input := io.Pipe()
	cmd := s.streaming(text)
	cmd.Stream = io.MultiReader(from, iotest.ErrReader(syscall.EIO))
	r := s.begin(t.Context(), cmd).expect("ready")
	_ = input.Close()
	wantEnd(t, r.result(), "cancelled", 124)

	cmd = s.streaming(text)
	message := body(t, cmd)
	conn := s.send(head("POST /v1/exec", len(message)+100) + message)
	s.await(cmd, "running")
	_, _ = io.WriteString(conn, `{"stdin": 7}`)
	answer, err := io.ReadAll(conn)
	if err != nil || !bytes.Contains(answer, []byte("Connection: close")) || !regexp.MustCompile(`"message":"[^"]`).Match(answer) {
		t.Errorf("%v: %.400s", err, answer)
	}
	wantEnd(t, s.await(cmd, "done"), "cancelled", 124)
	if _, err := os.Stat(s.Work + "/whole"); err == nil {
		t.Error("the workload saw an end of its input")
	}
}

func TestOutputThatCannotBeWrittenEndsTheRunAsItDoesLocally(t *testing.T) {
	s := serve(t)
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	must(t, err)
	defer full.Close()
	gone, closed, err := os.Pipe()
	must(t, errors.Join(err, gone.Close()))
	defer closed.Close()
	const text = "while echo line; do sleep 0.05; done"
	for stdout, status := range map[*os.File]int{full: 124, closed: 128 + int(syscall.SIGPIPE)} {
		for _, flags := range [][]string{{"exec"}, {"exec", "--socket", s.socket}} {
			s.Must("authorize", "--timeout", "90s", "-o", "e.json", "--", "sh", "-c", text)
			command := s.Command(append(flags, "--envelope", "e.json", "--result", "r.json", "--", "sh", "-c", text)...)
			command.Stdout = stdout
			if _ = command.Run(); command.ProcessState.ExitCode() != status {
				t.Errorf("%q: want %d, got %v", flags, status, command.ProcessState)
			}
			wantEnd(t, rig.ReadJSON[envelope.Result](t, s.Work+"/r.json"), map[bool]string{true: "cancelled", false: "signal"}[stdout == full], status)
		}
	}

	// The run may be over before the client learns that its output is lost.
	cmd := s.shell("echo once")
	cmd.Stdout = writerFunc(func([]byte) (int, error) {
		s.await(cmd, "done")
		return 0, syscall.ENOSPC
	})
	if err := cmd.Run(t.Context()); err == nil || cmd.Result.Status() != envelope.ExitUnattested {
		t.Errorf("%v: status %d", err, cmd.Result.Status())
	}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(chunk []byte) (int, error) { return f(chunk) }

func TestWithoutAServerNothingIsConsumed(t *testing.T) {
	s := newServed(t)
	s.client = client.New(s.socket)
	cmd := s.issue(policy.Proposal{Request: script("true")})
	if s.want(cmd, envelope.ServerUnreachable); cmd.Result.Consumed {
		t.Error("it counts as consumed")
	}
}

func TestCurlFollowsTheManual(t *testing.T) {
	for _, program := range []string{"curl", "jq"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skip("NOT_RUN: needs", program)
		}
	}
	s := serve(t)
	example := regexp.MustCompile("(?s)## A first call.*?```sh\n(.*?)```.*?```json\n(.*?)```").FindStringSubmatch(os.Getenv(manualVariable))
	if example == nil {
		t.Fatal("the manual has no example")
	}
	must(t, os.Symlink(rig.Binary, s.Home+"/talos"))
	command := exec.Command("sh", "-ec", example[1])
	command.Dir, command.Env = s.Work, s.Command().Env
	command.Env = append(command.Env, "SOCKET="+s.socket, "PATH="+s.Home+":"+os.Getenv("PATH"))
	if out := rig.Wait(t, command); out.Status != 0 || out.Stdout != example[2] {
		t.Fatalf("%+v", out)
	}
}
