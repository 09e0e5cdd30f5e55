package explain

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/talos/talos/tests/rig"
)

const nothing = "talos: explain: saw nothing refused that the host has\n"

func explained(h *rig.Host, script string, flags ...string) rig.Output {
	return h.Talos(append(append([]string{"run", "--timeout", "2m", "--explain"}, flags...), "--", "bash", "-c", script)...)
}

func expectText(t *testing.T, out rig.Output, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(out.Stderr, text) {
			t.Errorf("no %q in\n%s", text, out.Stderr)
		}
	}
}

func TestEachRefusalGetsTheNarrowestAllow(t *testing.T) {
	h := rig.NewHost(t)
	for _, name := range strings.Fields("one/a one/b many/a many/b many/c many/d log/a out/a deep/er/a gone/a") {
		rig.Write(t, h.Dir+"/data/"+name, "")
	}
	data := h.Dir + "/data/"
	script := strings.ReplaceAll("cat @one/a @one/absent @many/{a,b,c,d}; echo >>@log/a; echo >@out/new; rm @gone/a", "@", data)
	out := explained(h, script, "--allow", "fs.read:"+data+"gone")
	expectFlags(t, suggestion(out), "--allow fs.write:"+data+"gone", "--allow fs.write:"+data+"log/a", "--allow fs.read:"+data+"many",
		"--allow fs.read:"+data+"one/a", "--allow fs.write:"+data+"out")
	expectText(t, out, `read "`+data+`many/a", and 3 more`, "green   --allow fs.read:", "yellow  --allow fs.write:")

	out = explained(h, "mkdir -p "+data+"deep/er/and/er", "--allow", "fs.read:"+data)
	expectFlags(t, suggestion(out), "--allow fs.write:"+data+"deep/er")
}

func TestProbesAreLeftOut(t *testing.T) {
	h := rig.NewHost(t)
	find(t, "/usr/bin/python3")
	rig.Write(t, h.Dir+"/bin/ls", "")
	rig.Write(t, h.Dir+"/lib/libc.so.6", "")
	rig.Write(t, h.Work+"/module.py", "import getpass, locale, ssl, subprocess, threading\nthreading.Thread().start()")
	out := explained(h, "ls -l >/dev/null && date >/dev/null && ! cat /absent/file 2>/dev/null && /usr/bin/python3 -c 'import module'",
		"--allow", "fs.read:.", "--env", "PATH="+h.Dir+"/bin:/usr/bin", "--env", "LD_LIBRARY_PATH="+h.Dir+"/lib", "--env", "LANG=en_US.UTF-8")
	if out.Status != 0 || out.Stderr != nothing {
		t.Fatalf("%+v", out)
	}
}

func TestCredentialsAndHomesAreMarkedAndNeverInTheLine(t *testing.T) {
	h := rig.NewHost(t)
	script := "cat"
	for _, name := range strings.Fields(".ssh/id_ed25519 .cargo/credentials.toml .tool/credentials.toml a b c d") {
		script += " " + rig.Write(t, h.Home+"/"+name, "")
	}
	out := explained(h, script)
	expectFlags(t, suggestion(out), strings.ReplaceAll("--allow fs.read:~/a --allow fs.read:~/b --allow fs.read:~/c --allow fs.read:~/d", "~", h.Home))
	expectText(t, out, "RED     --allow fs.read:"+h.Home+"/.ssh/id_ed25519\n              not suggested", "may hold a credential")

	if err := os.Symlink(rig.Write(t, h.Home+"/dotfiles/npm", ""), h.Home+"/.npmrc"); err != nil {
		t.Fatal(err)
	}
	out = explained(h, "cat "+h.Home+"/.npmrc")
	expectFlags(t, suggestion(out))
	expectText(t, out, `it stands for "`+h.Home+`/.npmrc", and it holds credentials`)

	out = explained(h, "ls "+h.Home)
	expectFlags(t, suggestion(out))
	expectText(t, out, "RED     --allow fs.read:"+h.Home+"\n")
}

func TestOtherKeepersOfCredentialsStayOutOfTheLine(t *testing.T) {
	h, other := rig.NewHost(t), rig.NewHost(t)
	rig.Write(t, h.Home+"/.cargo/credentials.toml", "")
	private := rig.Write(t, h.Dir+"/tool/token", "")
	if err := os.Chmod(private, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, script := range []string{
		"cat " + other.State + "/keys/issuer", "ls " + other.State, "echo >>" + other.State + "/trust.json", "ls " + h.Home + "/.cargo", "cat " + private,
		"cat " + rig.Write(t, h.Dir+"/app/.env.local", ""), "cat " + rig.Write(t, h.Dir+"/app/.npmrc", ""),
	} {
		out := explained(h, script)
		expectFlags(t, suggestion(out))
		expectText(t, out, "not suggested")
	}
}

func TestCachesAreLeftToProfiles(t *testing.T) {
	h := rig.NewHost(t)
	out := explained(h, "cat "+rig.Write(t, h.Home+"/.cache/talos/tenant/go/file", ""))
	expectFlags(t, suggestion(out))
	expectText(t, out, "only --profile")
}

func TestWhatNoAllowMendsIsSaidAndNotSuggested(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Work+"/private/a", "")
	rig.Write(t, h.Work+"/fixed", "")
	out := explained(h, "cat private/a "+h.State+"/policy.toml; echo >fixed; echo >result; unshare --user true; /usr/sbin/chroot /",
		"--allow", "fs.write:.", "--deny", "fs.read:private", "--deny", "fs.write:fixed", "--result", "result")
	expectFlags(t, suggestion(out))
	expectText(t, out, "by --deny fs.read:"+h.Work+"/private\n", "by --deny fs.write:"+h.Work+"/fixed\n", `the state folder "`+h.State+`": no grant`,
		`/result": granted, but`, "system call unshare: no --allow", "system call chroot: no --allow")
}

func TestTheWorkloadsNamesStayText(t *testing.T) {
	h := rig.NewHost(t)
	odd := rig.Write(t, h.Dir+`/a/it's $(touch pwned) \ "x"; *`, "")
	rig.Write(t, h.Work+"/names", odd+"\x00")
	if pasted := follow(h, 1, "/bin", "--allow fs.read:.", "xargs -0 -a names cat"); strings.Count(pasted, "--allow") != 1 {
		t.Error(pasted)
	}
	if _, err := os.Stat(h.Work + "/pwned"); err == nil {
		t.Error("the shell ran a name")
	}
	rig.Write(t, h.Work+"/names", rig.Write(t, h.Dir+"/a/\x1b[2J\n--allow\u202e", ""))
	out := explained(h, "xargs -0 -a names cat 2>/dev/null", "--allow", "fs.read:.")
	expectFlags(t, suggestion(out))
	if expectText(t, out, `\u{1b}[2J\n--allow\u{202e}`); strings.ContainsAny(out.Stderr, "\x1b\u202e") {
		t.Errorf("%q", out.Stderr)
	}
}

func TestOnlyAPortThatTheHostServesIsSuggested(t *testing.T) {
	h := rig.NewHost(t)
	server, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	script := fmt.Sprint("echo >/dev/tcp/127.0.0.1/", server.Addr().(*net.TCPAddr).Port)
	expectFlags(t, suggestion(explained(h, script)), "--allow network.fetch:"+server.Addr().String())
	server.Close()
	expectText(t, explained(h, script), nothing)
}

func TestARefusedHostIsNamedWithItsPort(t *testing.T) {
	h := rig.NewHost(t)
	// The worker has no route, and its relay asks no resolver, so these names never leave it.
	out := explained(h, "echo >/dev/tcp/one.invalid/443; echo >/dev/tcp/two.invalid/8080; echo >/dev/tcp/three.invalid/443", "--deny", "network.fetch:three.invalid")
	expectFlags(t, suggestion(out), "--allow network.fetch:one.invalid", "--allow network.fetch:two.invalid:8080")
	expectText(t, out, "by --deny network.fetch:three.invalid\n")
}

func TestAFloodOfRefusalsGivesABoundedReport(t *testing.T) {
	h := rig.NewHost(t)
	out := explained(h, `long=$(printf /%0200d {1..19}); for i in {1..5000}; do [ -e /absent/$i$long ]; done`)
	if expectText(t, out, "more than one report holds"); len(out.Stderr) > 200 {
		t.Error(out.Stderr)
	}
}
