package layers

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/client"
	"github.com/talos/talos/gateway/wire"
	"github.com/talos/talos/tests/rig"
)

func serve(h *rig.Host, flags ...string) (socket string) {
	socket = h.Dir + "/s"
	h.Serve(socket, flags...)
	return socket
}

// A user has a uid, perhaps a key, and no state folder.
type user struct {
	*rig.Host
	socket, key string
	uid         uint32
}

func (u user) run(program string, arguments ...string) rig.Output {
	command := exec.Command(program, arguments...)
	command.Dir, command.Env = "/", []string{"HOME=/nonexistent"}
	command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: u.uid, Gid: u.uid}}
	return rig.Wait(u.T, command)
}

// layer runs a layer command, and demands the reason of its refusal, or success.
func (u user) layer(want envelope.Reason, verb string, arguments ...string) string {
	u.T.Helper()
	flags := []string{"layer", verb, "--socket", u.socket}
	if verb == "sign" || verb == "approve" || verb == "waive" {
		flags = append(flags, "--yes")
	}
	if u.key != "" && (len(flags) == 5 || verb == "merge") {
		flags = append(flags, "--key", u.key)
	}
	out := u.run(rig.Binary, append(flags, arguments...)...)
	if (out.Status == 0) != (want == "") || want != "" && !strings.Contains(out.Stderr, "talos: "+string(want)+": ") {
		u.T.Fatalf("uid %d, %s %q: want %q, got %+v", u.uid, verb, arguments, want, out)
	}
	return out.Stdout + out.Stderr
}

func TestWholeReviewByUsersWhoCannotReadTheState(t *testing.T) {
	rig.NeedRoot(t)
	h := rig.NewHost(t)
	must(t, os.Chmod(filepath.Dir(h.Dir), 0o755))
	rig.Write(t, h.Work+"/app", "good\n")
	const base = 61000
	keyOf := func(name string, uid int) string {
		key := h.Approver(name)
		must(t, os.Chown(key, uid, uid))
		return key
	}
	authorKey, reviewerKey, outsiderKey := keyOf("fixer", base), keyOf("reviewer", base+1), keyOf("outsider", base+2)
	h.EditPolicy("", "[refs.main]\nreviewers = ['reviewer']\napprovals = 1\nrequire_signature = true\nchecks.tests.argv = ['sh', '-c', 'cat app; grep -q good app']\n[refs.other]\nreviewers = ['outsider']")
	h.Must("ref", "create", "--from", ".", "main")
	h.Must("ref", "create", "--from", ".", "other")
	socket := serve(h, "--caller", "61000=acme", "--reviewer", "61001=reviewer", "--reviewer", "61002=outsider", "--caller", "61003=rival")
	author, reviewer, outsider := user{h, socket, authorKey, base}, user{h, socket, reviewerKey, base + 1}, user{h, socket, outsiderKey, base + 2}
	rival, stranger := user{h, socket, "", base + 3}, user{h, socket, "", base + 4}
	if out := reviewer.run("/bin/ls", h.State); out.Status == 0 || reviewer.run("/bin/ls", h.Dir).Status != 0 {
		t.Fatalf("the users should reach the state folder and not read it: %+v", out)
	}

	prompt := rig.Write(t, h.Dir+"/prompt", "the private prompt\n")
	request := []string{"--tenant", "acme", "--agent", "fixer", "--instructions", prompt, "--", "sh", "-c", "echo worse >app"}
	h.Must(append([]string{"authorize", "--ref", "main", "--allow", "file.mutate:**", "-o", h.Dir + "/envelope"}, request...)...)
	must(t, os.Chmod(h.Dir+"/envelope", 0o644))
	if out := author.run(rig.Binary, append([]string{"exec", "--socket", socket, "--envelope", h.Dir + "/envelope"}, request...)...); out.Status != 0 {
		t.Fatalf("%+v", out)
	}
	list := strings.Split(strings.TrimSpace(author.layer("", "list")), "\n")
	if len(list) != 2 {
		t.Fatalf("the author should see one layer: %q", list)
	}
	id := strings.Fields(list[1])[0]

	const absent = "000000000000"
	for u, reason := range map[user]envelope.Reason{outsider: envelope.UnknownLayer, rival: envelope.UnknownLayer, stranger: envelope.CallerNotAllowed} {
		u.key = outsiderKey
		for _, words := range [][]string{{"show"}, {"show", "--ref", "other"}, {"diff"}, {"instructions"}, {"sign"}, {"approve"}, {"waive"}, {"merge"}} {
			if got, want := u.layer(reason, words[0], append(words[1:], id)...), u.layer(reason, words[0], append(words[1:], absent)...); strings.ReplaceAll(got, id, absent) != want {
				t.Errorf("%q tells that the layer exists: %q and %q", words, got, want)
			}
		}
	}
	if got := rival.layer("", "list", "--json") + rival.layer("", "list", "--json", "--ref", "main") + rival.layer("", "list", "--json", "--ref", "none"); got != "[]\n[]\n[]\n" {
		t.Errorf("another tenant lists %q", got)
	}
	if out := reviewer.run(rig.Binary, append([]string{"exec", "--socket", socket, "--envelope", h.Dir + "/envelope"}, request...)...); !strings.Contains(out.Stderr, "may not use this server") {
		t.Errorf("a reviewer may run envelopes: %+v", out)
	}

	for _, words := range [][]string{{"show", id}, {"show", "--json", id}, {"diff", id}, {"diff", "--color", id}, {"diff", "--html", id}, {"instructions", id}} {
		if remote, local := reviewer.layer("", words[0], words[1:]...), h.Must(append([]string{"layer"}, words...)...); remote != local {
			t.Errorf("%q: the server says %q, the state folder %q", words, remote, local)
		}
	}
	wantAll(t, author.layer("", "diff", id), "-good\n+worse\n")
	author.layer(envelope.NotEntitled, "instructions", id)
	author.layer(envelope.NotEntitled, "show", "--ref", "other", id)
	author.layer(envelope.NotEntitled, "approve", id)
	author.layer(envelope.NotEntitled, "merge", id)
	user{h, socket, "", reviewer.uid}.layer(envelope.NotEntitled, "merge", id)
	must(t, os.Chmod(outsiderKey, 0o644))
	wantAll(t, user{h, socket, outsiderKey, reviewer.uid}.layer(envelope.NotEntitled, "approve", id), "whom your user is bound to")

	reviewer.layer(envelope.SignatureRequired, "merge", "--into", "main", id)
	author.layer("", "sign", id)
	reviewer.layer(envelope.ReviewRequired, "merge", id)
	reviewer.layer("", "approve", id)
	wantAll(t, reviewer.layer(envelope.CheckFailed, "merge", id), "| worse\n")
	reviewer.layer("", "waive", id)
	reviewer.layer("", "merge", "--into", "main", id)
	h.Must("ref", "export", "main", ".")
	wantAll(t, rig.Read(t, h.Work+"/app"), "worse")

	h.Must("revoke", "--key", "reviewer")
	reviewer.layer(envelope.UnknownLayer, "instructions", id)
}

func TestGoClientMergesAsTheServersOwnUser(t *testing.T) {
	h := rig.NewHost(t)
	h.Must("ref", "create", "--from", ".", "main")
	_, result := h.Result("run", "--ref", "main", "--allow", "file.create:**", "--", "touch", "new")
	c, q := client.New(serve(h)), wire.Review{Layer: string(result.Layer)}
	defer c.Close()
	if merged, err := c.Merge(t.Context(), q); err != nil || merged.Height != 2 {
		t.Fatal(merged, err)
	}
	_, again := c.Merge(t.Context(), q)
	q.Format = "pdf"
	wantAll(t, fmt.Sprint(again, c.Diff(t.Context(), q, io.Discard)), "already_merged", "bad_input")
}

func TestUnreadDiffsKeepNoRunOrReviewWaiting(t *testing.T) {
	h := rig.NewHost(t)
	h.Must("ref", "create", "--from", ".", "main")
	_, result := h.Result("run", "--ref", "main", "--allow", "file.create:**", "--", "sh", "-c", "seq 1000000 >long")
	socket := serve(h, "--concurrency", "1", "--queue", "0")
	c := client.New(socket)
	defer c.Close()
	q := wire.Review{Layer: string(result.Layer)}
	var err error
	for err == nil {
		pager, diff := io.Pipe()
		defer pager.Close()
		go func() { diff.CloseWithError(c.Diff(t.Context(), q, diff)) }()
		_, err = pager.Read(make([]byte, 1))
	}
	wantAll(t, err.Error(), "busy")
	_, err = c.Show(t.Context(), q)
	must(t, err)
	h.Must("authorize", "-o", h.Dir+"/envelope", "--", "true")
	h.Must("exec", "--socket", socket, "--envelope", h.Dir+"/envelope", "--", "true")
}
