// Package drafts tests the agent's side of layers, write time and publish time, on the real binary.
package drafts

import (
	"bufio"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// A host has the ref main, which was made of its work folder.
type host struct{ *rig.Host }

func newHost(t *testing.T) host {
	h := host{rig.NewHost(t)}
	h.EditPolicy("", "[refs.main]\nscratch = [\"build\"]")
	rig.Write(t, h.Work+"/src/a", "a\n")
	rig.Write(t, h.Work+"/src/b", "b\n")
	rig.Write(t, h.Work+"/tool", "#!/bin/sh\necho tool in $PWD\n")
	h.CreateRef("main")
	return h
}

// arguments returns the flags of a call on main, and then a script if there is one.
func arguments(flags, script string) []string {
	all := strings.Fields("--ref main " + flags)
	if script != "" {
		all = append(all, "--", "sh", "-c", script)
	}
	return all
}

func (h host) expect(reason envelope.Reason, flags, script string) (rig.Output, envelope.Result) {
	h.T.Helper()
	out, result := h.Result("run", arguments(flags, script)...)
	if result.Reason != reason || reason.Verdict() == envelope.Deny && result.Consumed {
		h.T.Fatalf("%s %s: want %s, got %+v %+v", flags, script, reason, result, out)
	}
	return out, result
}

// run demands ALLOW, and returns the output and the result.
func (h host) run(flags, script string) (string, envelope.Result) {
	h.T.Helper()
	out, result := h.expect(envelope.Authorized, flags, script)
	return out.Stdout, result
}

// request returns the flag for a request file.
func (h host) request(text string) string {
	return " --request " + rig.Write(h.T, h.T.TempDir()+"/request.json", text)
}

// verifiedLog returns the exported leaves, after checking every bundle against them.
func (h host) verifiedLog() (leaves, accounts string) {
	h.T.Helper()
	log := h.T.TempDir() + "/log"
	h.Must("ledger", "export", log)
	return rig.Read(h.T, log+"/leaves.jsonl"), h.Must("verify-bundle", "--json", "--log", log, h.State+"/evidence")
}

func same[T comparable](t testing.TB, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// started returns a run once its script has printed a line.
func (h host) started(flags, script string) *exec.Cmd {
	command := h.Command(append([]string{"run"}, arguments(flags, script)...)...)
	out, err := command.StdoutPipe()
	if err == nil {
		err = command.Start()
	}
	if err == nil {
		h.T.Cleanup(func() { _, _ = command.Process.Kill(), command.Wait() })
		_, err = bufio.NewReader(out).ReadString('\n')
	}
	if err != nil {
		h.T.Fatal(err)
	}
	return command
}

const edit = "--allow file.create:src/** --allow file.mutate:src/** "

func TestARunBecomesAnAttestedLayerAndLeavesTheRefAlone(t *testing.T) {
	h := newHost(t)
	out, result := h.expect(envelope.Authorized, edit+"--allow file.delete:src/** --agent bot --intent tidy", "pwd; echo new >src/a; rm src/b; mkdir build; touch build/x; exit 3")
	if out.Stdout != "/talos/ref\n" || out.Status != 3 || len(result.Flags) > 0 || strings.Count(out.Stderr, "\n") != 1 || !strings.Contains(out.Stderr, "layer merge "+result.Layer.Hex()[:12]) {
		t.Errorf("%+v %+v", out, result)
	}
	l := h.Layer(result.Layer)
	same(t, h.Ops(result.Layer), "file.mutate:src/a file.delete:src/b")
	same(t, l.Author.Kind+" "+l.Author.Principal+" "+l.Intent, "agent bot tidy")
	if !slices.Equal(l.ScopeClaim, l.Grant) || len(l.Grant) != 3 || len(l.Dropped) == 0 {
		t.Errorf("%+v", l.Manifest)
	}
	seen, unchanged := h.run("", "cat src/*")
	same(t, seen+rig.Read(t, h.Work+"/src/a"), "a\nb\na\n")
	same(t, unchanged.Layer, "")
	if leaves, accounts := h.verifiedLog(); !strings.Contains(leaves, string(result.Layer)) || !strings.Contains(accounts, "published layer "+string(result.Layer)) {
		t.Errorf("the layer is not attested: %s\n%s", leaves, accounts)
	}
}

func TestOpsAreFlaggedAndNeverTrimmed(t *testing.T) {
	h := newHost(t)
	for _, c := range []struct{ flags, script, flagged, ops string }{
		{edit, "echo x >src/a; rm src/b", "outside_grant", "file.mutate:src/a file.delete:src/b"},
		{edit + "--deny file.mutate:src/b", "echo x >src/b", "outside_grant", "file.mutate:src/b"},
		{edit + "--deny file.mutate:src", "echo x >src/b", "outside_grant", "file.mutate:src/b"},
		{edit + "--claim file.mutate:src/a", "echo x >src/a", "", "file.mutate:src/a"},
		{edit + "--claim file.mutate:src/a", "echo x >src/b", "outside_claim", "file.mutate:src/b"},
		{edit + "--claim file.mutate:src/a", "echo x >src/b; touch c", "outside_grant outside_claim", "file.create:c file.mutate:src/b"},
	} {
		_, result := h.run(c.flags, c.script)
		same(t, strings.Join(result.Flags, " "), c.flagged)
		same(t, strings.Join(h.Layer(result.Layer).Flags, " "), c.flagged)
		same(t, h.Ops(result.Layer), c.ops)
	}
	h.verifiedLog()
}

func TestWritesAreMatchedByTheOpAgainstTheBase(t *testing.T) {
	h := newHost(t)
	const flags = "--draft d --allow file.create:src/** --allow file.mutate:src/a"
	for _, c := range []struct{ request, lacking string }{
		{`"delete_file", "path": "src/a"`, "file.delete:src/a"},
		{`"write_file", "path": "src/b", "content": "x"`, "file.mutate:src/b"},
		{`"write_file", "path": "/talos/ref/c", "content": "x"`, "file.create:c"},
		{`"write_file", "path": "src/a", "content": "x"`, ""},
		{`"delete_file", "path": "src/a"`, "file.delete:src/a"},
		{`"write_file", "path": "src/new", "content": "1"`, ""},
		{`"write_file", "path": "src/new", "content": "2"`, ""}, // still a create
		{`"write_file", "path": "src/gone", "content": ""`, ""},
		{`"delete_file", "path": "src/gone"`, ""},
		{`"write_file", "path": "src/b", "content": "b\n"`, ""}, // as the base has it
		{`"write_file", "path": "build/x", "content": "scratch"`, ""},
	} {
		request := h.request(`{"kind": ` + c.request + `}`)
		if c.lacking == "" {
			out, result := h.expect(envelope.Authorized, flags+request, "")
			same(t, out, rig.Output{})
			same(t, result.Layer, "")
			continue
		}
		op, name, _ := strings.Cut(strings.TrimPrefix(c.lacking, "file."), ":")
		_, result := h.expect(envelope.OutsideGrant, flags+request, "")
		same(t, *result.Refused, envelope.RefusedOp{Op: op, Path: name, Lacking: c.lacking})
	}
	seen, _ := h.run(flags, "cat src/* build/x")
	same(t, seen, "xb\n2scratch")
	listed, _ := h.run(flags+" --list-draft", "")
	same(t, listed, `{"op":"mutate","path":"src/a"}`+"\n"+`{"op":"create","path":"src/new"}`+"\n")
	_, result := h.run(flags+" --publish", "")
	same(t, h.Ops(result.Layer), "file.mutate:src/a file.create:src/new")
	same(t, len(result.Flags), 0)
	if _, accounts := h.verifiedLog(); !strings.Contains(accounts, `lacks \"file.delete:src/a\"`) {
		t.Errorf("the refusal is not in the evidence: %s", accounts)
	}
}

func TestADraftIsItsOwnersAndKeepsItsTerms(t *testing.T) {
	h := newHost(t)
	const flags = edit + "--draft d "
	h.run(flags, "echo x >src/a")
	for _, other := range []string{"--tenant other", "--agent other", "--session other", "--draft other"} {
		seen, _ := h.run(flags+other, "cat src/a")
		same(t, seen, "a\n")
	}
	for _, other := range []string{"--allow file.delete:**", "--deny file.mutate:src/b", "--claim file.mutate:src/a"} {
		h.expect(envelope.DraftMismatch, flags+other+" --publish", "")
	}
	seen, _ := h.run(flags+"--allow fs.read:.", "cat src/a")
	same(t, seen, "x\n")
	h.run(flags+"--discard-draft", "")
	seen, _ = h.run(flags, "cat src/a")
	same(t, seen, "a\n")
	h.verifiedLog()
}

func TestADraftOfAnotherWorkloadUserIsNotOpened(t *testing.T) {
	rig.NeedRoot(t)
	h := newHost(t)
	h.run(edit+"--draft d", "echo x >src/a")
	h.EditPolicy("[worker]", "[worker]\nuid = 65531")
	h.expect(envelope.DraftLost, edit+"--draft d --publish", "")
}

func TestADraftGoesOnAfterAPublishAndFollowsTheRefOnceMerged(t *testing.T) {
	h := newHost(t)
	const flags = edit + "--draft d "
	h.run(flags, "echo 1 >src/a")
	h.run(flags+"--publish", "")
	_, again := h.run(flags+"--publish", "")
	same(t, string(again.Layer)+strings.Join(again.Flags, " "), "nothing_new")
	h.run(flags, "cat src/a >src/c")
	_, second := h.run(flags+"--publish", "")
	same(t, h.Ops(second.Layer), "file.mutate:src/a file.create:src/c")

	_, other := h.run(edit, "echo other >src/b")
	h.Must("layer", "merge", other.Layer.Hex())
	seen, _ := h.run(flags, "cat src/*")
	same(t, seen, "1\nb\n1\n") // its own work is not merged, so it stays on its base
	h.Must("layer", "merge", second.Layer.Hex())
	seen, _ = h.run(flags, "cat src/*; echo 2 >src/a")
	same(t, seen, "1\nother\n1\n")
	_, third := h.run(flags+"--publish", "")
	same(t, h.Ops(third.Layer), "file.mutate:src/a")
	h.Must("layer", "merge", third.Layer.Hex())
}

func TestEditsGoOnWhileAnEarlierLayerIsMerged(t *testing.T) {
	h := newHost(t)
	const flags = edit + "--draft d "
	publish := func(script string) envelope.Digest {
		h.run(flags, script)
		_, result := h.run(flags+"--publish", "")
		return result.Layer
	}
	first := publish("echo 1 >src/a; echo 1 >src/b; echo 1 >src/c")
	publish("echo 2 >src/a; echo b >src/b")
	h.Must("layer", "merge", first.Hex())
	rest := publish("true")
	same(t, h.Ops(rest), "file.mutate:src/a file.mutate:src/b")
	h.Must("layer", "diff", rest.Hex())

	h.run(flags, "echo 3 >src/c")
	h.Must("layer", "merge", rest.Hex())
	seen, other := h.run(edit, "cat src/*; echo other >src/c")
	same(t, seen, "2\nb\n1\n")
	h.Must("layer", "merge", other.Layer.Hex())
	if out := h.Talos("layer", "merge", publish("true").Hex()); !strings.Contains(out.Stderr, "conflict") {
		t.Errorf("another's edit was overwritten: %+v", out)
	}
}

func TestWhatARefCannotHonourIsRefused(t *testing.T) {
	h := newHost(t)
	for flags, reason := range map[string]envelope.Reason{
		edit + "--claim file.delete:src/**": envelope.OutsideGrant, "--allow fs.read:. --claim fs.read:.": envelope.OutsideGrant,
		"--allow model.read@IfcWall": envelope.OutsideGrant, "--allow fs.write:/talos/ref": envelope.NotEnforced,
		"--deny fs.read:/talos/ref/src": envelope.DenyNotEnforceable, "--deny fs.write:/talos": envelope.DenyNotEnforceable,
		"--ref absent": envelope.UnknownRef, "--cwd ../x": envelope.MalformedRequest, "--publish": envelope.BadInput,
	} {
		h.expect(reason, flags, "true")
	}
	h.expect(envelope.MalformedRequest, "--allow fs.write:."+h.request(`{"kind": "delete_file", "path": "`+h.Work+`/tool"}`), "")
	for flags, reason := range map[string]envelope.Reason{
		"--allow file.create:** -- true": envelope.NotEnforced, "--draft d -- true": envelope.MalformedRequest,
		h.request(`{"kind": "read_file", "path": "tool"}`): envelope.MalformedRequest,
	} {
		_, result := h.Result("run", strings.Fields(flags)...)
		same(t, result.Reason, reason)
	}
	before := rig.Write(t, h.Dir+"/before.toml", rig.Read(t, h.State+"/policy.toml"))
	h.EditPolicy(`refs = ["*"]`, `refs = ["other"]`)
	h.expect(envelope.AboveCeiling, "", "true")
	if out := h.Talos("policy", "diff", before, h.State+"/policy.toml"); out.Status != 0 || !strings.Contains(out.Stdout, "narrows  issuers.local.refs") {
		t.Errorf("%+v", out)
	}
}

func TestCommandsAreFoundAndPinnedInTheDraft(t *testing.T) {
	h := newHost(t)
	same(t, h.Must("run", "--ref", "main", "--cwd", "src", "--", "../tool"), "tool in /talos/ref/src\n")
	const flags = "--allow file.mutate:tool --draft d "
	job := h.Dir + "/job"
	h.Must(slices.Concat([]string{"authorize"}, arguments(flags+"-o "+job+" -- ./tool", ""))...)
	h.run(flags, "echo echo changed >>tool")
	_, result := h.Result("exec", "--envelope", job, "--draft", "d", "--", "./tool")
	same(t, result.Reason, envelope.ExecutableMismatch)
	seen, _ := h.run(flags+"-- ./tool", "")
	same(t, seen, "tool in /talos/ref\nchanged\n")
}

func TestAProfileDoesNotOpenTheWorkingCopyBesideARef(t *testing.T) {
	h := newHost(t)
	seen, _ := h.run("--profile git", "echo $GIT_AUTHOR_NAME; echo x >"+h.Work+"/src/a")
	same(t, seen+rig.Read(t, h.Work+"/src/a"), "talos\na\n")
}

func TestAReplayGivesTheFirstLayerAndThePromptStaysApart(t *testing.T) {
	h := newHost(t)
	const prompt = "the canary prompt\n"
	job, file := h.Dir+"/job", rig.Write(t, h.Dir+"/prompt", prompt)
	h.Must(append([]string{"authorize"}, arguments("--intent why --instructions "+file+" -o "+job, "touch c")...)...)
	execute := func(flags string) envelope.Result {
		_, result := h.Result("exec", arguments("--envelope "+job+" "+flags, "touch c")...)
		return result
	}
	with, digest := "--instructions "+file, envelope.Sum([]byte(prompt))
	same(t, os.Remove(h.State+"/instructions/"+digest.Hex()), nil) // as after authorize --target
	for _, flags := range []string{"", "--instructions " + h.Work + "/tool", with + " --intent other", with + " --ref other", with + " --claim file.create:c"} {
		same(t, execute(flags).Reason, envelope.RequestMismatch)
	}
	same(t, execute("--instructions "+rig.Write(t, h.Dir+"/long", strings.Repeat("x", envelope.MaxInstructionsSize+1))).Reason, envelope.BadInput)
	first, second := execute("--intent why --instructions "+file), execute("")
	if first.Layer == "" || second.Reason != envelope.Replayed || second.Layer != first.Layer || !slices.Equal(second.Flags, []string{"outside_grant"}) {
		t.Fatalf("%+v\n%+v", first, second)
	}
	same(t, h.Layer(first.Layer).InstructionsDigest, digest)
	same(t, h.holders(prompt[:len(prompt)-1]), h.State+"/instructions/"+digest.Hex()+" -rw-------")
}

// holders lists the files that hold text, plainly or in a bundle's payload, with their modes.
func (h host) holders(text string) string {
	var found []string
	_ = filepath.WalkDir(h.State, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			data, _ := os.ReadFile(name)
			bundle, _ := envelope.Decode[struct {
				envelope.DSSE
				Proof string `json:"tlogProof"`
			}](data)
			if info, _ := entry.Info(); strings.Contains(string(data)+string(bundle.Payload), text) {
				found = append(found, name+" "+info.Mode().String())
			}
		}
		return nil
	})
	return strings.Join(found, "\n")
}

func TestARevokedOrKilledRunPublishesNothing(t *testing.T) {
	h := newHost(t)
	const script = "echo x >src/a; echo started; sleep 60"
	killed := h.started(edit, script)
	_, _ = killed.Process.Kill(), killed.Wait()
	seen, _ := h.run("", "cat src/a")
	same(t, seen, "a\n")
	revoked := h.started(edit+"--result "+h.Dir+"/result", script)
	h.Must("revoke", "--all")
	_ = revoked.Wait()
	result := rig.ReadJSON[envelope.Result](t, h.Dir+"/result")
	same(t, result.EndedBy+string(result.Layer), "revoked")
	layers, _ := filepath.Glob(h.State + "/layers/*.layer")
	same(t, len(layers), 1)
	h.verifiedLog()
}

func TestAFailedPublishIsAnErrorThatKeepsTheDraft(t *testing.T) {
	h := newHost(t)
	const flags = edit + "--draft d "
	const deep = `echo x >src/a; cd src; for i in $(seq 14); do d=$(printf %0250d $i); mkdir $d; cd $d; done`
	out, result := h.expect(envelope.PublishFailed, edit, deep)
	if out.Status != envelope.ExitUnattested || result.Verdict != envelope.Error || result.Layer != "" {
		t.Errorf("%+v %+v", out, result)
	}
	h.run(flags, deep)
	h.expect(envelope.PublishFailed, flags+"--publish", "")
	h.run(flags, "rm -r src/0*")
	_, result = h.run(flags+"--publish", "")
	same(t, h.Ops(result.Layer), "file.mutate:src/a")
	h.verifiedLog()
}
