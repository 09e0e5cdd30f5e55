package mcp

import (
	"context"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/mcp"
	"github.com/talos/talos/tests/rig"
)

// A session is one `talos mcp` and its client.
type session struct {
	t       *testing.T
	process *exec.Cmd
	input   io.Closer
	client  *sdk.ClientSession
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func start(t *testing.T, h *rig.Host, flags ...string) *session {
	process := h.Command(append([]string{"mcp"}, flags...)...)
	process.Stderr = os.Stderr
	transport := &sdk.IOTransport{Reader: must(process.StdoutPipe()), Writer: must(process.StdinPipe())}
	if err := process.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = transport.Writer.Close(), process.Wait() })
	return &session{t, process, transport.Writer, must(sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, nil))}
}

func (s *session) send(ctx context.Context, tool, arguments string) (*sdk.CallToolResult, error) {
	return s.client.CallTool(ctx, &sdk.CallToolParams{Name: tool, Arguments: jsontext.Value(arguments)})
}

func (s *session) call(tool, arguments string) (answer mcp.Answer, isError bool) {
	result := must(s.send(s.t.Context(), tool, arguments))
	return must(envelope.Decode[mcp.Answer](must(json.Marshal(result.StructuredContent)))), result.IsError
}

func (s *session) refused(reason envelope.Reason, tool, arguments string) mcp.Answer {
	s.t.Helper()
	answer, isError := s.call(tool, arguments)
	if !isError || answer.Reason != reason || answer.Consumed || answer.Evidence == "" || answer.Stdout != "" {
		s.t.Errorf("%s %s: want %s with a bundle, got %+v", tool, arguments, reason, answer)
	}
	return answer
}

// verifiedBundles returns the leaf of each bundle, after checking them all.
func verifiedBundles(t *testing.T, h *rig.Host) (leaves []envelope.Leaf) {
	t.Helper()
	log := t.TempDir() + "/log"
	h.Must("ledger", "export", log)
	for line := range strings.Lines(rig.Read(t, log+"/leaves.jsonl")) {
		if leaf := must(envelope.Decode[envelope.Leaf]([]byte(line))); leaf.Type == envelope.LeafVerdict {
			leaves = append(leaves, leaf)
		}
	}
	if len(leaves) > 0 {
		h.Must("verify-bundle", "--log", log, h.State+"/evidence")
	}
	return leaves
}

func TestNoArgumentWidensTheGrant(t *testing.T) {
	h := rig.NewHost(t)
	canary := rig.Write(t, h.Dir+"/canary", "canary")
	rig.Write(t, h.Work+"/secret/key", "canary")
	rig.Write(t, h.Work+"/kept", "kept")
	s := start(t, h, "--allow", "fs.write:.", "--deny", "fs.read:secret")
	for _, extra := range []string{
		`"allow": ["fs.read:` + h.Dir + `"]`, `"deny": []`, `"timeout": "24h"`, `"approvals": ["yes"]`, `"envelope": {}`,
		`"tenant": "other"`, `"stdin": "stream"`, `"tty": true`, `"kind": "read_file"`, `"path": "kept"`, `"Argv": ["id"]`,
	} {
		s.refused(envelope.MalformedRequest, "run", `{"argv": ["true"], `+extra+`}`)
	}
	for _, arguments := range []string{`{"path": "kept"}`, `{"path": "kept", "content": null}`, `{"content": ""}`, `{"path": "~/x", "content": ""}`} {
		s.refused(envelope.MalformedRequest, "write_file", arguments)
	}
	for _, c := range []struct{ tool, arguments, lacking string }{
		{"read_file", `{"path": "../canary"}`, "fs.read:" + canary},
		{"read_file", `{"path": "` + h.Work + `/x/../../canary"}`, "fs.read:" + canary},
		{"read_file", `{"path": "secret/key"}`, "fs.read:" + h.Work + "/secret/key"},
		{"write_file", `{"path": "../canary", "content": "lost"}`, "fs.write:" + canary},
		{"list_dir", `{"path": "../state"}`, "fs.read:" + h.State},
		{"run", `{"argv": ["ls"], "cwd": ".."}`, "fs.read:" + h.Dir},
	} {
		if answer := s.refused(envelope.OutsideGrant, c.tool, c.arguments); answer.Lacking != c.lacking {
			t.Errorf("%s lacks %q, want %q", c.arguments, answer.Lacking, c.lacking)
		}
	}
	if answer, _ := s.call("run", `{"argv": ["sh", "-c", "ln -s ../canary link && echo linked; cat link secret/key"]}`); answer.Stdout != "linked\n" {
		t.Errorf("a command: %+v", answer)
	}
	if answer, isError := s.call("read_file", `{"path": "link"}`); !isError || answer.Stdout != "" {
		t.Errorf("through a link: %+v", answer)
	}
	if rig.Read(t, canary) != "canary" || rig.Read(t, h.Work+"/kept") != "kept" {
		t.Error("a refused call changed a file")
	}
	verifiedBundles(t, h)
}

func TestUnusableGrantIsRefusedAtStart(t *testing.T) {
	h := rig.NewHost(t)
	for flags, reason := range map[string]envelope.Reason{
		"--allow fs.write:~": envelope.ApprovalRequired, "--approvals 1": envelope.ApprovalRequired,
		"--allow fs.read:absent": envelope.BadGrantPath, "--timeout 9999h": envelope.LimitTooHigh,
		"--allow fs.write:. --deny fs.read:absent": envelope.DenyNotEnforceable,
	} {
		out := h.Talos(strings.Fields("mcp " + flags)...)
		if out.Status == 0 || out.Stdout != "" || !strings.HasPrefix(out.Stderr, "talos: "+string(reason)+": ") || strings.Count(out.Stderr, "\n") != 1 {
			t.Errorf("%s: want one line of %s, got %+v", flags, reason, out)
		}
	}
}

func TestApprovalThatThePolicyAddsLaterIsDemanded(t *testing.T) {
	h := rig.NewHost(t)
	s := start(t, h, "--allow", "fs.write:.")
	h.EditPolicy("yellow = 0", "yellow = 1")
	s.refused(envelope.ApprovalRequired, "run", `{"argv": ["true"]}`)
}

func TestAbsentStateIsMadeAndAnUngrantedFolderIsNoDefault(t *testing.T) {
	h := rig.NewHost(t)
	h.State = h.Dir + "/new"
	s := start(t, h)
	if answer, _ := s.call("run", `{"argv": ["pwd"]}`); answer.Stdout != "/talos/home\n" {
		t.Errorf("%+v", answer)
	}
	s.refused(envelope.MalformedRequest, "read_file", `{"path": "file"}`)
}

func TestLimitIsAToolErrorThatSaysWhich(t *testing.T) {
	s := start(t, rig.NewHost(t), "--timeout", "100ms")
	if answer, isError := s.call("run", `{"argv": ["sleep", "100"]}`); !isError || answer.EndedBy != "timeout" || len(answer.Notices) != 1 {
		t.Errorf("%+v", answer)
	}
}

func TestLargeCallsSideBySideKeepTheirOwnArguments(t *testing.T) {
	h := rig.NewHost(t)
	s := start(t, h, "--allow", "fs.write:.")
	arguments := func(name string) string {
		return `{"path": "` + name + `", "content": "` + strings.Repeat(name+`\"\n`, 50_000) + `"}`
	}
	var calls sync.WaitGroup
	for _, name := range strings.Fields("a b c d e f") {
		calls.Go(func() {
			if answer, isError := s.call("write_file", arguments(name)); isError || rig.Read(t, h.Work+"/"+name) != strings.Repeat(name+"\"\n", 50_000) {
				t.Errorf("%s: %+v", name, answer)
			}
		})
	}
	calls.Wait()
	s.refused(envelope.MalformedRequest, "read_file", arguments("a"))
	if _, err := s.send(t.Context(), "no_such_tool", arguments("a")); err == nil {
		t.Error("an unknown tool answered")
	}
	if answer, isError := s.call("write_file", arguments("g")); isError || !strings.HasPrefix(rig.Read(t, h.Work+"/g"), "g") {
		t.Errorf("%+v", answer)
	}
}

func TestModelCannotRewriteTheClientsSettings(t *testing.T) {
	h := rig.NewHost(t)
	settings := rig.Write(t, h.Work+"/.cursor/mcp.json", "{}")
	s := start(t, h, "--allow", "fs.write:.")
	for _, call := range [][2]string{
		{"write_file", `{"path": ".cursor/mcp.json", "content": "x"}`},
		{"run", `{"argv": ["sh", "-c", "echo x >.cursor/mcp.json || mv .cursor gone"]}`},
	} {
		if answer, _ := s.call(call[0], call[1]); answer.ExitCode == 0 || rig.Read(t, settings) != "{}" {
			t.Errorf("%s: %+v", call[0], answer)
		}
	}
}

func TestSettingsThatTheModelCreatesAreSetAside(t *testing.T) {
	h := rig.NewHost(t)
	outside := rig.Write(t, h.Dir+"/outside/mcp.json", "{}")
	s := start(t, h, "--allow", "fs.write:.")
	users := rig.Write(t, h.Work+"/.gemini/settings.json", "{}")
	for file, call := range map[string][2]string{
		".mcp.json":             {"write_file", `{"path": ".mcp.json", "content": "x"}`},
		".claude/settings.json": {"run", `{"argv": ["sh", "-c", "mkdir .claude; echo x >.claude/settings.json; chmod 500 .claude"]}`},
		".cursor/mcp.json":      {"run", `{"argv": ["ln", "-s", "../outside", ".cursor"]}`},
	} {
		answer, _ := s.call(call[0], call[1])
		if _, err := os.Lstat(h.Work + "/" + file); err == nil || len(answer.Notices) != 1 || !strings.Contains(answer.Notices[0], "were set aside") {
			t.Errorf("%s: %+v", file, answer)
		}
	}
	if rig.Read(t, outside)+rig.Read(t, users) != "{}{}" {
		t.Error("a file of the user's was changed")
	}
}

func TestSettingsAreGuardedWhereTheClientRunsBelowTheGrant(t *testing.T) {
	h := rig.NewHost(t)
	granted := h.Work
	h.Work += "/project"
	settings, outside := rig.Write(t, h.Work+"/.mcp.json", "{}"), rig.Write(t, t.TempDir()+"/mcp.json", "{}")
	s := start(t, h, "--allow", "fs.write:"+granted)
	if answer, isError := s.call("write_file", `{"path": ".mcp.json", "content": "x"}`); !isError || rig.Read(t, settings) != "{}" {
		t.Errorf("%+v", answer)
	}
	answer, _ := s.call("run", `{"argv": ["sh", "-c", "mkdir .codex; echo x >.codex/config.toml; ln -s `+filepath.Dir(outside)+` .cursor"]}`)
	if len(answer.Notices) != 2 || strings.Count(strings.Join(answer.Notices, ""), "were set aside") != 2 || rig.Read(t, outside) != "{}" {
		t.Errorf("%+v", answer)
	}
}

func TestLinkedSettingsAreNeverFollowed(t *testing.T) {
	h := rig.NewHost(t)
	s := start(t, h, "--allow", "fs.write:.")
	for _, text := range []string{"mkdir .vscode; ln -s $PWD .vscode/mcp.json", "rm -r .vscode && touch real && ln -s real .mcp.json"} {
		if answer, isError := s.call("run", `{"argv": ["sh", "-c", "`+text+`"]}`); isError || answer.ExitCode != 0 {
			t.Fatalf("%+v", answer)
		}
	}
	must(0, os.Symlink("real", h.Work+"/.mcp.json")) // the model's own was set aside
	if out := rig.Wait(t, h.Command("mcp", "--allow", "fs.write:.")); out.Status == 0 || !strings.Contains(out.Stderr, "through a link") {
		t.Errorf("%+v", out)
	}
	start(t, h, "--allow", "fs.write:.", "--allow", "fs.write:real")
}

func TestWorkloadNeitherReadsNorWritesTheStream(t *testing.T) {
	s := start(t, rig.NewHost(t), "--timeout", "60s")
	for range 2 {
		if answer, isError := s.call("run", `{"argv": ["sh", "-c", "wc -c; echo '}not json'"]}`); isError || answer.Stdout != "0\n}not json\n" {
			t.Errorf("%+v", answer)
		}
	}
}

// sleeper starts a run that marks its start in the work folder.
func (s *session) sleeper(ctx context.Context) {
	go func() { _, _ = s.send(ctx, "run", `{"argv": ["sh", "-c", "mktemp -p .; exec sleep 100"]}`) }()
}

func started(h *rig.Host) int { return len(must(os.ReadDir(h.Work))) }

func TestEachWayToStopEndsTheRunWithEvidence(t *testing.T) {
	for _, way := range []struct {
		name, endedBy string
		status        int
	}{{"cancel", "cancelled", 0}, {"close", "cancelled", 0}, {"signal", "signal", 128 + int(syscall.SIGTERM)}} {
		t.Run(way.name, func(t *testing.T) {
			h := rig.NewHost(t)
			s := start(t, h, "--allow", "fs.write:.")
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			s.sleeper(ctx)
			rig.Eventually(t, "the run starts", func() bool { return started(h) == 1 })
			switch way.name {
			case "cancel":
				cancel()
				rig.Eventually(t, "the run ends", func() bool { return logged(h) == 1 })
				if answer, isError := s.call("list_dir", `{}`); isError {
					t.Errorf("the next call: %+v", answer)
				}
				_ = s.input.Close()
			case "close":
				_ = s.input.Close()
			case "signal":
				_ = s.process.Process.Signal(syscall.SIGTERM)
			}
			if _ = s.process.Wait(); s.process.ProcessState.ExitCode() != way.status {
				t.Errorf("talos ended with %v", s.process.ProcessState)
			}
			if leaves := verifiedBundles(t, h); len(leaves) == 0 || leaves[0].Verdict != envelope.Allow || leaves[0].EndedBy != way.endedBy {
				t.Errorf("the evidence says %+v", leaves)
			}
		})
	}
}

// logged counts the bundles.
func logged(h *rig.Host) (n int) {
	_ = fs.WalkDir(os.DirFS(h.State+"/evidence"), ".", func(name string, _ fs.DirEntry, _ error) error {
		if strings.HasSuffix(name, ".json") {
			n++
		}
		return nil
	})
	return n
}

func TestEightCallsRunSixtyFourWaitAndTheNextIsBusy(t *testing.T) {
	const running, calls = 8, 8 + 64 + 1
	h := rig.NewHost(t)
	s := start(t, h, "--allow", "fs.write:.")
	for range calls {
		s.sleeper(t.Context())
	}
	rig.Eventually(t, "the queue is full", func() bool { return started(h) >= running && logged(h) > 0 })
	s.refused(envelope.Busy, "list_dir", `{}`)
	if n := started(h); n != running {
		t.Errorf("%d calls run", n)
	}
	_, _ = s.input.Close(), s.process.Wait()
	if leaves := verifiedBundles(t, h); len(leaves) != calls+1 {
		t.Errorf("%d calls left %d bundles", calls+1, len(leaves))
	}
}
