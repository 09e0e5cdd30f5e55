package runs

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

// setuid makes an empty file with the bit, which gives nobody anything.
func setuid(t *testing.T, name string) string {
	t.Helper()
	must(t, syscall.Chmod(rig.Write(t, name, ""), 0o4700))
	return name
}

func TestAPrivilegedFileIsReadOnlyInAnyWriteGrant(t *testing.T) {
	h := rig.NewHost(t)
	file := setuid(t, h.Work+"/bin/tool")
	for _, grant := range []string{".", "bin", "bin/tool"} {
		script := fmt.Sprintf("cat %[1]s && ! (exec 3<>%[1]s) && ! ln %[1]s %[1]s2 && ! rm %[1]s", file)
		prints(t, h, "", script, "--allow", "fs.write:"+grant)
	}
	prints(t, h, "", "! mv bin moved", "--allow", "fs.write:.")
	must(t, os.Chmod(file, 0o700))
	prints(t, h, "", "rm -r bin", "--allow", "fs.write:.")
}

func TestAnotherUsersPrivilegedFileCanStillBeRemoved(t *testing.T) {
	rig.NeedRoot(t)
	h := rig.NewHost(t)
	file := rig.Write(t, h.Work+"/bin/tool", "")
	must(t, os.Chown(file, 4242, 4242))
	must(t, syscall.Chmod(file, 0o4744))
	prints(t, h, "", "! (exec 3<>bin/tool) && rm -rf bin", "--allow", "fs.write:.")
}

func TestTooManyPrivilegedFilesRefuseTheRun(t *testing.T) {
	h := rig.NewHost(t)
	for i := range 256 {
		setuid(t, fmt.Sprint(h.Work, "/root/", i, "/tool"))
	}
	prints(t, h, "", "! (exec 3<>root/255/tool)", "--allow", "fs.write:.")
	setuid(t, h.Work+"/root/more")
	refused(t, h, envelope.BadGrantPath, "more than 256", "--allow", "fs.write:.")
	prints(t, h, "", "! (exec 3<>root/more)", "--allow", "fs.write:.", "--deny", "fs.write:root")
}

func TestATokenFileShowsOnlyToAnApprovedGrantOfItself(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Home+"/dotfiles/settings.xml", "canary")
	rig.Write(t, h.Home+"/.m2/repository/jar", "jar\n")
	must(t, os.Symlink(h.Home+"/dotfiles/settings.xml", h.Home+"/.m2/settings.xml"))
	token := rig.Write(t, h.Home+"/.cargo/credentials.toml", "canary")
	rig.Write(t, h.Home+"/.gradle/gradle.properties", "canary")
	const script = "cat .m2/repository/jar .m2/settings.xml .cargo/credentials.toml .gradle/gradle.properties && ! mv .cargo/credentials.toml .cargo/other"
	for _, right := range []string{"fs.read:", "fs.write:"} {
		var flags []string
		for _, folder := range []string{"/.m2", "/dotfiles", "/.cargo", "/.gradle"} {
			flags = append(flags, "--allow", right+h.Home+folder)
		}
		out := h.Must(append([]string{"run"}, shell("cd "+h.Home+"; "+script, flags...)...)...)
		if strings.Contains(out, "canary") || !strings.HasPrefix(out, "jar\n") || !strings.Contains(out, "<settings/>") {
			t.Errorf("%s: %q", right, out)
		}
	}
	prints(t, h, "", "! cat "+token, "--allow", "fs.read:~/.cargo", "--deny", "fs.read:"+token)
	refused(t, h, envelope.ApprovalRequired, "", "--allow", "fs.read:"+token)
	h.EditPolicy("red = 1", "red = 0")
	prints(t, h, "canary", "cat "+token, "--allow", "fs.read:~/.cargo", "--allow", "fs.read:"+token)
}

func TestATokenFileInABasePathIsBlankWithoutAnyGrant(t *testing.T) {
	h := rig.NewHost(t)
	home, err := os.MkdirTemp("/var/tmp", "") //nolint:usetesting // no base path may lie in /tmp
	if h.Home = home; err != nil {
		t.Skip("NOT_RUN:", err)
	}
	defer os.RemoveAll(home)
	must(t, os.Chmod(home, 0o755))
	token := rig.Write(t, h.Home+"/.cache/huggingface/token", "canary")
	h.EditPolicy(`base = ["default"`, fmt.Sprintf(`base = ["default", %q`, h.Home+"/.cache/huggingface"))
	prints(t, h, "", "cat "+token)
}

func TestAClosedFolderDoesNotUncoverItsTokenFile(t *testing.T) {
	h := rig.NewHost(t)
	folder := h.Home + "/.cargo"
	rig.Write(t, folder+"/credentials.toml", "canary")
	must(t, os.Chmod(folder, 0))
	defer func() { must(t, os.Chmod(folder, 0o700)) }()
	prints(t, h, "", "true", "--allow", "fs.write:.")
	out, result := h.Result("run", shell("chmod 700 "+folder+"; cat "+folder+"/credentials.toml", "--allow", "fs.write:"+folder)...)
	if strings.Contains(out.Stdout, "canary") || out.Status != 0 && (result.Reason != envelope.DenyNotEnforceable || result.Consumed) {
		t.Fatalf("%+v, %+v", out, result)
	}
}
