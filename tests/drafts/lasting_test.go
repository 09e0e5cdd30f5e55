package drafts

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/tests/rig"
)

// remark rewrites the markers of all heads and drafts, which begin with BOOT/UID/GID.
func (h host) remark(edit func(string) string) {
	heads, _ := filepath.Glob(h.State + "/layers/heads/*/*/marker")
	drafts, _ := filepath.Glob(h.State + "/layers/drafts/*/marker")
	for _, marker := range append(heads, drafts...) {
		rig.Write(h.T, marker, edit(rig.Read(h.T, marker)))
	}
}

func TestALastingDraftOutlivesARestart(t *testing.T) {
	h := newHost(t)
	const flags = edit + "--allow file.delete:** --draft d "
	h.run(flags, "echo x >>src/a; rm tool; mkdir src/locked; echo y >src/locked/c; chmod 0 src/locked/c")
	h.remark(func(marker string) string { return "another-boot" + marker[36:] })
	seen, _ := h.run(flags, "cat src/a src/b; ls")
	same(t, seen, "a\nx\nb\nsrc\n")
	_, result := h.run(flags+"--publish", "")
	same(t, h.Ops(result.Layer), "file.mutate:src/a file.create:src/locked/c file.delete:tool")
	same(t, len(result.Flags), 0)
}

func TestOnlyADraftWithoutUnpublishedEditsExpires(t *testing.T) {
	h := newHost(t)
	const flags = edit + "--draft "
	for _, name := range []string{"unpublished", "published", "resumed"} {
		h.run(flags+name, "echo "+name+" >>src/a")
	}
	h.run(flags+"unchanged", "cat src/a")
	h.run(flags+"published --publish", "")
	h.run(flags+"resumed --publish", "")
	h.run(flags+"resumed", "echo more >>src/a")
	drafts, _ := filepath.Glob(h.State + "/layers/drafts/lasting-*")
	for _, folder := range drafts {
		same(t, os.Chtimes(folder, time.Time{}, time.Now().Add(-2*layer.DraftLife)), nil)
	}
	h.run("", "true")
	drafts, _ = filepath.Glob(h.State + "/layers/drafts/lasting-*")
	same(t, len(drafts), 2)
	for name, want := range map[string]string{"unpublished": "a\nunpublished\n", "resumed": "a\nresumed\nmore\n", "published": "a\n"} {
		seen, _ := h.run(flags+name, "cat src/a")
		same(t, seen, want)
	}
}

func TestALostDraftCanBeDiscarded(t *testing.T) {
	h := newHost(t)
	const flags = edit + "--draft d "
	h.run(flags, "echo x >src/a")
	h.remark(func(marker string) string { return strings.Replace(marker, "/", "/9", 1) })
	h.expect(envelope.DraftLost, flags+"--list-draft", "")
	h.run(flags+"--discard-draft", "")
	seen, _ := h.run(flags, "cat src/a")
	same(t, seen, "a\n")
	h.verifiedLog()
}

func TestEditsOfARevokedOrKilledCallNeedReview(t *testing.T) {
	const flags = edit + "--draft d "
	for name, spoil := range map[string]func(host){
		"revoked afterwards": func(h host) {
			call := append([]string{"--decision", "bad", "-o", h.Dir + "/job"}, arguments(flags, "echo x >src/a")...)
			h.Must(append([]string{"authorize"}, call...)...)
			h.Must("exec", "--envelope", h.Dir+"/job", "--ref", "main", "--draft", "d", "--", "sh", "-c", "echo x >src/a")
			h.Must("revoke", "--decision", "bad")
		},
		"killed": func(h host) {
			killed := h.started(flags, "echo x >src/a; echo started; sleep 60")
			_, _ = killed.Process.Kill(), killed.Wait()
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			spoil(h)
			h.run(flags, "echo y >src/b")
			_, result := h.run(flags+"--publish", "")
			same(t, strings.Join(result.Flags, " "), "suspect_edits")
			id := string(result.Layer)
			if out := h.Talos("layer", "merge", id); !strings.Contains(out.Stderr, "review_required") {
				t.Fatalf("%+v", out)
			}
			h.Must("layer", "approve", "--key", h.Approver("ada"), "--yes", id)
			h.Must("layer", "merge", id)
			h.run(flags, "echo z >src/b")
			_, result = h.run(flags+"--publish", "")
			same(t, len(result.Flags), 0)
			if log := h.Must("audit"); !strings.Contains(log, "[publish] d ") {
				t.Errorf("the audit does not name the draft:\n%s", log)
			}
			h.verifiedLog()
		})
	}
}

func TestARevocationReachesALayerThatIsPublishedAlready(t *testing.T) {
	const flags = edit + "--draft d "
	h := newHost(t)
	h.Must(append([]string{"authorize", "--decision", "bad", "-o", h.Dir + "/job"}, arguments(flags, "echo x >src/a")...)...)
	h.Must("exec", "--envelope", h.Dir+"/job", "--ref", "main", "--draft", "d", "--", "sh", "-c", "echo x >src/a")
	_, result := h.run(flags+"--publish", "")
	id := string(result.Layer)
	if shown := h.Must("layer", "show", id); strings.Contains(shown, "blocked") {
		t.Fatal(shown)
	}
	h.Must("revoke", "--decision", "bad")
	if out := h.Talos("layer", "merge", id); !strings.Contains(out.Stderr, "review_required") || !strings.Contains(out.Stderr, "revoked") {
		t.Fatalf("%+v", out)
	}
	h.Must("layer", "approve", "--key", h.Approver("ada"), "--yes", id)
	h.Must("layer", "merge", id)
	h.verifiedLog()
}
