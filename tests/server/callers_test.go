package server

import (
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/client"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/tests/rig"
)

const serverUID, gatewayUID, strangerUID = 65521, 65522, 65523

func user(uid uint32) *syscall.Credential { return &syscall.Credential{Uid: uid, Gid: uid} }

func (s *served) forTenant(tenant string) *client.Cmd {
	return s.issue(policy.Proposal{Identity: envelope.Identity{Tenant: tenant}, Request: envelope.Request{Argv: []string{"echo", "ran"}}})
}

// as presents a call of forTenant's from another user, who has no state folder.
func (s *served) as(uid uint32, cmd *client.Cmd, tenant string) rig.Output {
	file := rig.Write(s.T, s.Work+"/e.json", string(cmd.Envelope))
	must(s.T, os.Chmod(filepath.Dir(s.Dir), 0o755))
	must(s.T, os.Chmod(s.Dir, 0o755))
	command := s.Command("exec", "--socket", s.socket, "--envelope", file, "--tenant", tenant, "--", "echo", "ran")
	command.Env, command.SysProcAttr = []string{}, &syscall.SysProcAttr{Credential: user(uid)}
	return rig.Wait(s.T, command)
}

func wantRefusal(t *testing.T, out rig.Output, reason envelope.Reason) {
	t.Helper()
	if out.Status != envelope.ExitRefused || out.Stdout != "" || !strings.HasPrefix(out.Stderr, "talos: "+string(reason)+": ") {
		t.Errorf("want %s, got %+v", reason, out)
	}
}

func TestAPeerSpeaksOnlyForItsTenants(t *testing.T) {
	rig.NeedRoot(t)
	s := newServed(t)
	must(t, os.Remove(s.State+"/"+state.IssuerKey))
	must(t, os.Chmod(filepath.Dir(s.Dir), 0o755))
	must(t, filepath.WalkDir(s.Dir, func(name string, _ fs.DirEntry, _ error) error { return os.Lchown(name, serverUID, serverUID) }))
	s.start(user(serverUID), "--caller", fmt.Sprint(gatewayUID, "=acme"), "--caller", fmt.Sprint(gatewayUID, "=beta"))

	other := s.forTenant("other")
	wantRefusal(t, s.as(gatewayUID, other, "other"), envelope.CallerNotAllowed)
	wantRefusal(t, s.as(gatewayUID, other, "acme"), envelope.TenantMismatch)
	if out := s.as(serverUID, other, "other"); out.Stdout != "ran\n" {
		t.Errorf("the refusals used the envelope up: %+v", out)
	}
	wantRefusal(t, s.as(gatewayUID, other, "other"), envelope.CallerNotAllowed) // not even its outcome
	for _, tenant := range []string{"acme", "beta"} {
		cmd := s.forTenant(tenant)
		wantRefusal(t, s.as(strangerUID, cmd, tenant), envelope.CallerNotAllowed)
		s.want(cmd, envelope.CallerNotAllowed) // root is a stranger too
		if out := s.as(gatewayUID, cmd, tenant); out.Status != 0 || out.Stdout != "ran\n" {
			t.Errorf("%+v", out)
		}
	}
	if status, _ := s.http("GET /metrics", ""); status != http.StatusForbidden {
		t.Error("a stranger's look at the metrics got", status)
	}

	// Strangers who hold connections take none from a caller.
	for range 100 {
		s.send("")
	}
	if out := s.as(gatewayUID, s.forTenant("acme"), "acme"); out.Status != 0 {
		t.Errorf("%+v", out)
	}
}

func TestNoCallGoesToAnotherUsersSocketInAFolderLikeTmp(t *testing.T) {
	rig.NeedRoot(t)
	s := newServed(t)
	must(t, os.Chmod(filepath.Dir(s.Dir), 0o755))
	must(t, filepath.WalkDir(s.Dir, func(name string, _ fs.DirEntry, _ error) error { return os.Lchown(name, serverUID, serverUID) }))
	s.socket = s.Dir + "/tmp/socket"
	must(t, os.Mkdir(s.Dir+"/tmp", 0o700))
	must(t, os.Chmod(s.Dir+"/tmp", fs.ModeSticky|0o777))
	s.start(user(serverUID), "--caller", fmt.Sprint(gatewayUID, "=acme"))
	cmd := s.forTenant("acme")
	wantRefusal(t, s.as(gatewayUID, cmd, "acme"), envelope.ServerUnreachable)
	if out := s.as(serverUID, cmd, "acme"); out.Stdout != "ran\n" {
		t.Errorf("%+v", out)
	}
}

func TestTheUIDOfAllUnmappedUsersIsNoCaller(t *testing.T) {
	s := newServed(t)
	overflow, err := strconv.Atoi(strings.TrimSpace(rig.Read(t, "/proc/sys/kernel/overflowuid")))
	must(t, err)
	command := s.Command("serve", "--socket", s.Dir+"/absent/socket", "--caller", fmt.Sprint(gatewayUID, "=acme"))
	command.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: overflow, HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: overflow, HostID: os.Getegid(), Size: 1}},
	}
	if out := rig.Wait(t, command); out.Status == 0 || !strings.Contains(out.Stderr, "outside this user namespace") {
		t.Errorf("%+v", out)
	}
}

func TestOnlyTheServersOwnUserMayCallByDefault(t *testing.T) {
	s := serve(t)
	if info, err := os.Stat(s.socket); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatal(info, err)
	}
	rig.NeedRoot(t)
	cmd := s.forTenant("acme")
	wantRefusal(t, s.as(strangerUID, cmd, "acme"), envelope.ServerUnreachable)
	must(t, os.Chmod(s.socket, 0o666))
	wantRefusal(t, s.as(strangerUID, cmd, "acme"), envelope.CallerNotAllowed)
	s.output(cmd)
}

func TestAPeerCannotCancelOrSeeAnotherTenantsEnvelope(t *testing.T) {
	s := serve(t, "--caller", strconv.Itoa(os.Geteuid())+"=acme")
	s.output(s.forTenant("acme"))
	other := s.forTenant("other")
	s.want(other, envelope.CallerNotAllowed)
	for _, route := range []string{"POST /v1/cancel", "POST /v1/outcome"} {
		if status, answer := s.http(route, `{"envelope":`+string(other.Envelope)+"}"); status != http.StatusForbidden {
			t.Error(route, status, answer)
		}
		foreign := newServed(t)
		if status, answer := s.http(route, `{"envelope":`+string(foreign.forTenant("acme").Envelope)+"}"); !strings.Contains(answer, string(envelope.UntrustedKey)) {
			t.Error(route, status, answer)
		}
	}
}

func TestAWorkloadCannotReachTheSocketInsideItsGrant(t *testing.T) {
	s := newServed(t)
	s.socket = s.Work + "/socket"
	s.start(nil)
	canary, err := net.Listen("unix", s.Work+"/canary")
	must(t, err)
	defer canary.Close()
	const text = "test -S canary && echo shown; test -S socket || echo hidden; rm -f socket || mv socket b || echo kept"
	if out := s.output(s.shell(text)); out != "shown\nhidden\nkept\n" {
		t.Errorf("%q", out)
	}
	if status, _ := s.http("GET /healthz", ""); status != http.StatusOK {
		t.Error(status)
	}
}

func TestBusyConsumesNothing(t *testing.T) {
	s := serve(t, "--concurrency", "1", "--queue", "1")
	first := s.begin(t.Context(), s.shell(gated)).expect("ready")
	waiter := s.shell("echo waited")
	r := s.begin(t.Context(), waiter)
	s.await(waiter, "waiting")
	rig.Eventually(t, "it is in the queue", func() bool { return s.metric("talos_calls_waiting") == 1 })

	plain, streamed := s.shell("echo later"), s.streaming("true")
	streamed.Stream, _ = io.Pipe()
	for _, cmd := range []*client.Cmd{plain, streamed} {
		if s.want(cmd, envelope.Busy); cmd.Result.Consumed {
			t.Error("it counts as consumed")
		}
		s.await(cmd, "unused")
	}
	if status, _ := s.http("POST /v1/exec", body(t, plain)); status != http.StatusServiceUnavailable {
		t.Error(status)
	}
	s.http("POST /v1/cancel", `{"envelope":`+string(waiter.Envelope)+"}")
	if result := r.result(); result.Reason != envelope.Cancelled || result.Consumed {
		t.Errorf("%+v", result)
	}
	s.await(waiter, "unused")
	r = s.begin(t.Context(), s.again(waiter))
	s.await(waiter, "waiting")
	s.openGate()
	wantEnd(t, first.result(), "exit", 0)
	wantEnd(t, r.expect("waited").result(), "exit", 0)
	s.output(plain)
}

func TestBadRequestsAreRefusedWhileOtherCallersGoOn(t *testing.T) {
	t.Parallel()
	s := serve(t, "--concurrency", "1", "--queue", "0")
	cmd := s.shell("echo good")
	good := body(t, cmd)
	silent, slowHead := s.send(""), s.send("POST /v1/exec HTTP/1.1\r\n")
	slowBody := s.send(head("POST /v1/exec", len(good)) + good[:len(good)/2])
	slowEnd := s.send(head("POST /v1/exec", len(good)+1) + good)
	post := func(route, content string) string { return head("POST "+route, len(content)) + content }
	for name, c := range map[string]struct {
		text   string
		status int
	}{
		"no HTTP":        {"hello\r\n\r\n", 400},
		"a large header": {"GET /healthz HTTP/1.1\r\nHost: t\r\nX: " + strings.Repeat("x", 64<<10) + "\r\n\r\n", 431},
		"another path":   {post("/v2/exec", good), 404},
		"another method": {head("GET /v1/exec", 0), 404},
		"nothing":        {post("/v1/exec", ""), 400},
		"half":           {post("/v1/exec", good[:len(good)/2]), 400},
		"two values":     {post("/v1/exec", good+good), 400},
		"unknown member": {post("/v1/exec", `{"x":1,`+good[1:]), 400},
		"a member twice": {post("/v1/exec", `{"request":{},`+good[1:]), 400},
		"bad base64":     {post("/v1/exec", `{"stdin":"?",`+good[1:]), 400},
		"bad UTF-8":      {post("/v1/exec", "{\"approvals\":[\"\xff\"],"+good[1:]), 400},
		"deep":           {post("/v1/exec", `{"request":`+strings.Repeat("[", 100_000)), 400},
		"declared large": {head("POST /v1/exec", 128<<20+1), 413},
		"large":          {post("/v1/outcome", `{"envelope":"`+strings.Repeat("x", 2<<20)+`"}`), 413},
	} {
		if status, answer := receive(t, s.send(c.text)); status != c.status {
			t.Errorf("%s: want %d, got %d %.200s", name, c.status, status, answer)
		}
	}
	for content, reason := range map[string]envelope.Reason{
		"{}": envelope.MalformedRequest, `{"envelope":7,"request":{"argv":["true"]}}`: envelope.MalformedEnvelope,
		`{"protect":["a"],` + good[1:]: envelope.BadInput,
	} {
		if _, answer := s.http("POST /v1/exec", content); !strings.HasPrefix(answer, `{"verdict":"DENY","reason":"`+string(reason)) {
			t.Errorf("want %s, got %.200s", reason, answer)
		}
	}
	s.output(s.shell("true")) // in the only place, and with no queue to wait in

	for conn, want := range map[net.Conn]int{slowBody: 408, slowEnd: 400} {
		if status, answer := receive(t, conn); status != want {
			t.Error(status, answer)
		}
	}
	for _, conn := range []net.Conn{silent, slowHead} {
		if _, err := io.ReadAll(conn); err != nil {
			t.Error("the server did not hang up:", err)
		}
	}
	s.output(cmd)
}

func TestACallerCannotHoldConnectionsWithoutBound(t *testing.T) {
	s := serve(t, "--concurrency", "1", "--queue", "0")
	answered := func() (net.Conn, bool) {
		conn := s.send(head("GET /metrics", 0))
		n, _ := conn.Read(make([]byte, 1))
		return conn, n > 0
	}
	var held []net.Conn
	for conn, ok := answered(); ok && len(held) < 300; conn, ok = answered() {
		held = append(held, conn)
	}
	if len(held) != 258 {
		t.Fatal("it holds", len(held))
	}
	must(t, held[0].Close())
	rig.Eventually(t, "there is room again", func() bool { _, ok := answered(); return ok })
}
