package runs

import (
	"os"
	"slices"
	"testing"

	"github.com/talos/talos/kernel"
	"github.com/talos/talos/tests/rig"
)

const (
	nestedHook = "nested/.git/hooks/pre-commit"
	plantHook  = "mkdir -p nested/.git/hooks nested/.git/objects nested/.git/refs; echo ref: refs/heads/main >nested/.git/HEAD; " +
		"echo true >" + nestedHook + "; chmod +x " + nestedHook + "; "
)

// disarmed demands that the hook is gone, but not deleted, and that the result says so.
func disarmed(t *testing.T, h *rig.Host, result kernel.Result) {
	t.Helper()
	if _, err := os.Stat(h.Work + "/" + nestedHook); err == nil || !slices.Contains(result.Flags, "git_disarmed") {
		t.Fatalf("the hook is live, or there is no flag: %v, %+v", err, result)
	}
	if rig.Read(t, h.Work+"/"+nestedHook+".talos-disarmed") != "true\n" {
		t.Fatal("the hook was not kept")
	}
}

// sparesTheUsersHook demands that a hook made between runs outlives the next.
func sparesTheUsersHook(t *testing.T, h *rig.Host) {
	t.Helper()
	hook := rig.Write(t, h.Work+"/"+nestedHook, "mine")
	if prints(t, h, "", "true", "--allow", "fs.write:."); rig.Read(t, hook) != "mine" {
		t.Fatal("the user's hook changed")
	}
}

func TestAnOverlappingRunCannotRestoreAPlantedHook(t *testing.T) {
	h := rig.NewHost(t)
	first := prepare(t, h, plantHook+"echo ready; read line", "--allow", "fs.write:.").onPipes()
	first.expect("ready\n")
	second := prepare(t, h, "echo ready; read line; "+plantHook, "--allow", "fs.write:.").onPipes()
	second.expect("ready\n")
	for _, run := range []*live{first, second} {
		run.send("\n")
		disarmed(t, h, run.result())
	}
	sparesTheUsersHook(t, h)
}

func TestTheNextRunDisarmsForAKilledSupervisor(t *testing.T) {
	for _, grant := range []string{".", "nested"} {
		h := rig.NewHost(t)
		killed := prepare(t, h, plantHook+"echo ready; read line", "--allow", "fs.write:.").onPipes()
		killed.expect("ready\n")
		must(t, killed.Process.Kill())
		_ = killed.Wait()
		_, result := h.Result("run", shell("true", "--allow", "fs.write:"+grant)...)
		disarmed(t, h, result)
		sparesTheUsersHook(t, h)
	}
}
