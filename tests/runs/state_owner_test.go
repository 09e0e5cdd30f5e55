package runs

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/talos/talos/tests/rig"
)

func TestRootLeavesNoFileInAnotherUsersState(t *testing.T) {
	rig.NeedRoot(t)
	h := rig.NewHost(t)
	key := h.Approver("first") + ".pub"
	h.Must("run", "--", "true")
	must(t, filepath.WalkDir(h.State, func(name string, _ fs.DirEntry, _ error) error { return os.Lchown(name, owner, owner) }))
	for _, arguments := range [][]string{{"trust", "add", "--role", "issuer", "--name", "second", key}, {"run", "--", "true"}, {"audit"}} {
		if out := rig.Wait(t, h.Command(arguments...)); out.Status == 0 || !strings.Contains(out.Stderr, "belongs to uid 4242") {
			t.Errorf("%q: %+v", arguments, out)
		}
	}
	h.Must("verify-bundle", "--last")
	if out := rig.Wait(t, exec.Command("find", h.State, "-user", "0")); out.Status != 0 || out.Stdout != "" {
		t.Errorf("root's files: %+v", out)
	}
}
