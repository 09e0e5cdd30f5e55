package runs

import (
	"os"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

func TestDenyHidesAPathInsideAGrant(t *testing.T) {
	h := rig.NewHost(t)
	file, inFolder := rig.Write(t, h.Work+"/app/.env", "canary"), rig.Write(t, h.Work+"/keys/key", "canary")
	const script = `cat app/.env keys/key; ls keys; ln app/.env link; cat link; mv app moved; cat moved/.env
		echo x >app/.env; echo x >keys/key; rm -rf app/.env keys; echo fine >app/other && cat app/other`
	prints(t, h, "fine\n", script, "--allow", "fs.write:.", "--deny", "fs.read:app/.env", "--deny", "fs.read:keys")
	if rig.Read(t, file) != "canary" || rig.Read(t, inFolder) != "canary" {
		t.Fatal("a denied file changed")
	}
}

func TestDenyOfWritingLeavesReading(t *testing.T) {
	h := rig.NewHost(t)
	file := rig.Write(t, h.Work+"/conf/lock", "canary")
	prints(t, h, "canary", `echo x >conf/lock; chmod 0 conf/lock; touch conf/new; mv conf old; rm -rf conf; cat conf/*`, "--allow", "fs.write:.", "--deny", "fs.write:conf")
	if rig.Read(t, file) != "canary" {
		t.Fatal("the file changed")
	}
}

func TestDenyOfAPathThatCouldBeCreatedRefusesTheRun(t *testing.T) {
	h := rig.NewHost(t)
	refused(t, h, envelope.DenyNotEnforceable, "/.env", "--allow", "fs.write:.", "--deny", "fs.read:.env")
	prints(t, h, "ran\n", "echo ran", "--allow", "fs.read:.", "--deny", "fs.read:.env")
	if entries, _ := os.ReadDir(h.Work); len(entries) > 0 {
		t.Fatalf("left %v", entries)
	}
}

func TestReplacingADeniedPathOnTheHostEndsTheRun(t *testing.T) {
	for name, before := range map[string]string{"replaced": ".env", "created": "other"} {
		t.Run(name, func(t *testing.T) {
			h := rig.NewHost(t)
			rig.Write(t, h.Work+"/"+before, "old")
			run := prepare(t, h, "echo ready; sleep 30", "--allow", "fs.read:.", "--deny", "fs.read:.env").onPipes()
			run.expect("ready\n")
			must(t, os.Rename(rig.Write(t, h.Work+"/new", "new"), h.Work+"/.env"))
			attested(t, h, run.result(), "tampered", 124)
		})
	}
}

func TestNoGrantShowsTheStateFolder(t *testing.T) {
	h := rig.NewHost(t)
	h.Home = "/nonexistent" // or the grant would cover a whole home
	out, _ := h.Result("run", shell("find "+h.Dir, "--allow", "fs.write:"+h.Dir)...)
	if !strings.Contains(out.Stdout, h.Work) || strings.Contains(out.Stdout, h.State+"/") {
		t.Fatalf("%+v", out)
	}
}
