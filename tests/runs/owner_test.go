package runs

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/talos/talos/tests/rig"
)

// Users that need no account. The second is beyond 16 bits, as those of a directory service are.
const owner, otherOwner = 4242, 1234567

// give makes a private folder with one private file.
func give(t *testing.T, folder string, uid int) string {
	file := rig.Write(t, folder+"/mine", "private\n")
	for _, name := range []string{file, folder} {
		must(t, os.Chmod(name, 0o700))
		must(t, os.Chown(name, uid, uid))
	}
	return folder
}

func ownerOf(t *testing.T, name string) (uid, gid int) {
	info, err := os.Stat(name)
	must(t, err)
	stat := info.Sys().(*syscall.Stat_t)
	return int(stat.Uid), int(stat.Gid)
}

func TestUnderRootNewFilesBelongToEachFoldersOwner(t *testing.T) {
	rig.NeedRoot(t)
	h := rig.NewHost(t)
	owners := map[string]int{"a": 0, "b": owner, "c": otherOwner}
	flags := []string{"--cwd", h.Work + "/a"}
	for name, uid := range owners {
		flags = append(flags, "--allow", "fs.write:"+give(t, h.Work+"/"+name, uid))
	}
	prints(t, h, "private\nprivate\nprivate\n", `set -e; for d in ../?; do cat $d/mine; echo >$d/new; done`, flags...)
	for name, want := range owners {
		if uid, gid := ownerOf(t, h.Work+"/"+name+"/new"); uid != want || gid != want {
			t.Errorf("the file in %s belongs to %d:%d", name, uid, gid)
		}
	}
}

func TestUnderRootAGrantDoesNotOpenOtherUsersFiles(t *testing.T) {
	rig.NeedRoot(t)
	h := rig.NewHost(t)
	give(t, h.Work, owner)
	give(t, h.Work+"/roots", 0)
	give(t, h.Work+"/others", otherOwner)
	prints(t, h, "private\n", "cat roots/mine others/mine; cat mine", "--allow", "fs.write:.")
}

func TestUnderRootAFileSystemWithoutIDMapsRunsAsItsOwner(t *testing.T) {
	rig.NeedRoot(t)
	h := rig.NewHost(t)
	// ramfs has no id-mapped mounts. It is mounted in a namespace that ends with talos.
	onRamfs := func(setUp, script string, flags ...string) rig.Output {
		command := under(h.Command(append([]string{"run"}, shell(script, flags...)...)...), "/bin/sh", "-c",
			`mount -t ramfs ramfs "$PWD" && cd "$PWD" && mkdir a b && echo public >b/f && `+setUp+` && "$@" && stat -c %u a/new`, "sh")
		command.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		return rig.Wait(t, command)
	}
	out := onRamfs("chown 4242:4242 a", "cat ../b/f && echo >new", "--cwd", "a", "--allow", "fs.write:a", "--allow", "fs.read:b")
	if out.Stdout != "public\n4242\n" {
		t.Errorf("an ordinary owner: %+v", out)
	}
	out = onRamfs("chown 4242:4242 a && chown 4243:4243 b", "cat ../b/f && echo >new", "--cwd", "a", "--allow", "fs.write:a", "--allow", "fs.read:b")
	if out.Stdout != "public\n4242\n" {
		t.Errorf("reading beside it what another user owns: %+v", out)
	}
	for name, setUp := range map[string]string{"root": "chown 4242 b", "two owners": "chown 4242 a && chown 4243 b"} {
		out := onRamfs(setUp, "echo ran", "--allow", "fs.write:a", "--allow", "fs.write:b")
		if out.Status != 125 || !strings.Contains(out.Stderr, "without id-mapped mounts") {
			t.Errorf("%s: %+v", name, out)
		}
	}
}
