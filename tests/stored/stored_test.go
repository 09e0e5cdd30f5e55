// Package stored opens what earlier releases wrote. Each archive in testdata holds a state folder, with
// keys that were made for it alone. An archive is never made again: a release that changes a format
// adds one, with `go test ./tests/stored -run Store -store NAME`.
package stored

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

var store = flag.String("store", "", "add testdata/`NAME`.tar.gz, written by this build")

func TestMain(m *testing.M) { rig.Main(m) }

func tar(t *testing.T, arguments ...string) {
	if out := rig.Wait(t, exec.Command("tar", arguments...)); out.Status != 0 {
		t.Fatalf("%+v", out)
	}
}

func TestStoreThisRelease(t *testing.T) {
	archive := filepath.Join("testdata", *store+".tar.gz")
	if _, err := os.Stat(archive); *store == "" || err == nil {
		t.Skip("NOT_RUN: needs -store with a new name")
	}
	h := rig.NewHost(t)
	h.Work = h.Dir + "/kept"
	rig.Write(t, h.Dir+"/tree/a", "one\n")
	rig.Write(t, h.Dir+"/tree/b", "two\n")
	rig.Write(t, h.Work+"/prompt", "Tidy up.\n")
	key := h.Approver("reviewer")

	h.Must("authorize", "--tenant", "acme", "-o", "envelope.json", "--", "echo", "hello")
	h.Must("exec", "--tenant", "acme", "--envelope", "envelope.json", "--evidence", "bundle.json", "--", "echo", "hello")
	h.Must("revoke", "--decision", "withdrawn")
	h.Must("ref", "create", "--from", h.Dir+"/tree", "main")
	_, merged := h.Result("run", "--ref", "main", "--allow", "file.mutate:a", "--", "sh", "-c", "echo more >>a")
	h.Must("layer", "merge", string(merged.Layer))
	inDraft := strings.Fields("--ref main --draft d --agent tidier --instructions prompt --allow file.delete:b")
	h.Result("run", append(inDraft, "--", "rm", "b")...)
	_, waiting := h.Result("run", append(inDraft, "--publish")...)
	h.Must("layer", "approve", "--key", key, "--yes", string(waiting.Layer))
	rig.Write(t, h.Work+"/layer", string(waiting.Layer))
	rig.Write(t, h.Work+"/trust.json", h.Must("trust", "export"))
	h.Must("ledger", "export", "log")

	// What is left out is made again when needed, or is about folders that are not in the archive.
	tar(t, "-czf", archive, "--owner=0", "--group=0", "--numeric-owner", "--exclude=state/cache", "--exclude=state/exports",
		"--exclude=state/layers/heads", "--exclude=state/layers/drafts", "--exclude=*-shm", "-C", h.Dir, "state", "kept")
}

func TestWhatEachReleaseStoredOpensWhole(t *testing.T) {
	archives, _ := filepath.Glob("testdata/*.tar.gz")
	if len(archives) == 0 {
		t.Fatal("there is no archive")
	}
	for _, archive := range archives {
		t.Run(filepath.Base(archive), func(t *testing.T) {
			dir := t.TempDir()
			tar(t, "-xzf", archive, "-C", dir)
			h := &rig.Host{T: t, Dir: dir, State: dir + "/state", Home: dir + "/home", Work: dir + "/kept"}
			says := func(want string, arguments ...string) {
				t.Helper()
				if got := h.Must(arguments...); !strings.Contains(got, want) {
					t.Fatalf("talos %q lacks %q:\n%s", arguments, want, got)
				}
			}
			says("VERIFIED", "verify-bundle", "--trust", "trust.json", "bundle.json")
			says("VERIFIED", "verify-bundle", "--trust", "trust.json", "--log", "log", h.State+"/evidence")
			says("withdrawn", "audit")
			h.Must("ledger", "verify")
			if _, again := h.Result("exec", "--tenant", "acme", "--envelope", "envelope.json", "--", "echo", "hello"); again.Reason != envelope.Replayed {
				t.Fatalf("a consumed envelope gives %+v", again)
			}

			layer := rig.Read(t, h.Work+"/layer")
			says("-two", "layer", "diff", layer)
			says("Tidy up.", "layer", "instructions", layer)
			h.Must("layer", "merge", layer) // on its stored approval
			says("./a:one\n./a:more\nend", "run", "--ref", "main", "--", "sh", "-c", "grep -H . ./*; echo end")
			h.Must("ledger", "export", "later")
			says("VERIFIED", "verify-bundle", "--log", "later", h.State+"/evidence")
		})
	}
}
