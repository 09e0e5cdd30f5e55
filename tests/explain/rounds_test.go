// Package explain tries `talos run --explain` as a new user would.
package explain

import (
	"archive/zip"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/talos/talos/tests/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// suggestion returns the line to paste, if the report ends in one.
func suggestion(out rig.Output) string {
	_, line, _ := strings.Cut(out.Stderr, "add before the --\n")
	return strings.TrimSuffix(line, "\n")
}

// paste runs a shell line whose flags are text, with a folder in front of the caller's PATH.
func paste(h *rig.Host, bin, flags, command string) rig.Output {
	shell := exec.Command("sh", "-c", `exec "$0" run --timeout 5m --explain `+flags+" -- "+command, rig.Binary)
	shell.Dir, shell.Env = h.Work, h.Command().Env
	shell.Env = append(shell.Env, "PATH="+bin+":/usr/bin:/bin")
	return rig.Wait(h.T, shell)
}

// follow pastes each suggestion until the command works, and returns all that it pasted.
func follow(h *rig.Host, rounds int, bin, flags, command string) (pasted string) {
	h.T.Helper()
	for round := 0; ; round++ {
		out := paste(h, bin, flags+pasted, command)
		h.T.Log(out.Stderr)
		if out.Status == 0 {
			return pasted
		}
		if round == rounds || suggestion(out) == "" {
			h.T.Fatalf("it still fails after %d rounds, with%s", round, pasted)
		}
		pasted += " " + suggestion(out)
	}
}

// lay copies programs to a folder, as a version manager would.
func lay(t *testing.T, to string, from ...string) {
	t.Helper()
	const script = `mkdir -p "$0" && { cp -alL "$@" "$0" || { rm -rf "$0"/* && cp -RL "$@" "$0"; }; }`
	if out, err := exec.Command("sh", append([]string{"-c", script, to}, from...)...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}

func find(t *testing.T, program string) string {
	t.Helper()
	found, err := exec.LookPath(program)
	if err == nil {
		found, err = filepath.EvalSymlinks(found)
	}
	if err != nil {
		t.Skip("NOT_RUN: ", err)
	}
	return found
}

func expectFlags(t *testing.T, got string, want ...string) {
	t.Helper()
	if got, want := strings.TrimSpace(got), strings.Join(want, " "); got != want {
		t.Errorf("suggested\n%s\nwant\n%s", got, want)
	}
}

const workerPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/go/bin"

func TestThreeRoundsLeadToAWorkingGoBuild(t *testing.T) {
	h := rig.NewHost(t)
	installed, sdk := filepath.Dir(filepath.Dir(find(t, "go"))), h.Home+"/sdk/go"
	lay(t, sdk, installed+"/bin", installed+"/pkg", installed+"/VERSION", installed+"/go.env")
	lay(t, sdk+"/src", installed+"/src/go.mod", installed+"/src/internal", installed+"/src/math", installed+"/src/runtime", installed+"/src/unsafe")

	const module = "module example.test/sum\n"
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch strings.TrimPrefix(r.URL.Path, "/example.test/sum/@v/v1.0.0") {
		case ".info":
			fmt.Fprint(w, `{"Version": "v1.0.0"}`)
		case ".mod":
			fmt.Fprint(w, module)
		case ".zip":
			archive := zip.NewWriter(w)
			defer archive.Close()
			for name, text := range map[string]string{"go.mod": module, "sum.go": "package sum\n\nconst Six = 6\n"} {
				file, _ := archive.Create("example.test/sum@v1.0.0/" + name)
				fmt.Fprint(file, text)
			}
		default:
			http.NotFound(w, r)
		}
	}))
	defer proxy.Close()
	rig.Write(t, h.Work+"/go.mod", "module app\n\ngo 1.22\n\nrequire example.test/sum v1.0.0\n")
	rig.Write(t, h.Work+"/main.go", "package main\n\nimport \"example.test/sum\"\n\nfunc main() { println(sum.Six) }\n")

	pasted := follow(h, 3, sdk+"/bin", "--env GOSUMDB=off --env GOFLAGS=-mod=mod --env GOPROXY="+proxy.URL, "go build")
	expectFlags(t, pasted, "--allow fs.read:"+sdk, "--allow fs.read:"+h.Work, "--env PATH="+sdk+"/bin:"+workerPath,
		"--allow network.fetch:"+proxy.Listener.Addr().String(), "--allow fs.write:"+h.Work)
	if out := rig.Wait(t, exec.Command(h.Work+"/app")); out.Stderr != "6\n" {
		t.Fatalf("%+v", out)
	}
}

func TestThreeRoundsLeadToAWorkingNpmTest(t *testing.T) {
	h := rig.NewHost(t)
	node := h.Home + "/.nvm/versions/node/v1"
	lay(t, node+"/bin", find(t, "node"))
	rig.Write(t, node+"/lib/node_modules/npm/npm-cli.js", "#!/usr/bin/env node\nrequire('"+find(t, "npm")+"')\n")
	if err := os.Symlink("../lib/node_modules/npm/npm-cli.js", node+"/bin/npm"); err != nil {
		t.Fatal(err)
	}
	// The dependency is hoisted, as in a workspace.
	rig.Write(t, h.Dir+"/node_modules/sum/index.js", "module.exports = (a, b) => a + b")
	rig.Write(t, h.Work+"/package.json", `{"scripts": {"test": "node test.js"}}`)
	rig.Write(t, h.Work+"/test.js", `require("fs").writeFileSync("report", require("sum")(2, 3) + process.execPath)`)

	pasted := follow(h, 3, node+"/bin", "--env npm_config_update_notifier=false", "npm test")
	expectFlags(t, pasted, "--allow fs.read:"+node, "--allow fs.read:"+h.Work, "--env PATH="+node+"/bin:"+workerPath,
		"--allow fs.read:"+h.Dir+"/node_modules", "--allow fs.write:"+h.Work)
	if report := rig.Read(t, h.Work+"/report"); report != "5"+node+"/bin/node" {
		t.Fatal(report)
	}
}

func TestOneRoundMendsACommandThatCouldNotStart(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Home+"/tools/real/sh", rig.Read(t, "/bin/sh"))
	rig.Write(t, h.Home+"/tools/bin/greet", "#!/bin/sh\ncat name\n")
	rig.Write(t, h.Work+"/name", "ann")
	expectFlags(t, follow(h, 1, h.Home+"/tools/bin", "", "greet name"),
		"--allow fs.read:"+h.Home+"/tools/bin", "--allow fs.read:"+h.Work, "--env PATH="+h.Home+"/tools/bin:"+workerPath)

	// A command that the command runs, and a script's interpreter.
	expectFlags(t, follow(h, 1, h.Home+"/tools/bin", "--allow fs.read:.", "sh -c greet"),
		"--allow fs.read:"+h.Home+"/tools/bin", "--env PATH="+h.Home+"/tools/bin:"+workerPath)
	rig.Write(t, h.Work+"/script", "#!"+h.Home+"/tools/real/sh\n")
	expectFlags(t, follow(h, 1, "/bin", "--allow fs.read:.", "./script"), "--allow fs.read:"+h.Home+"/tools/real/sh")
}

func TestALinkOnTheHostLeadsToRealPaths(t *testing.T) {
	h := rig.NewHost(t)
	file := rig.Write(t, h.Dir+"/store/v2/data", "")
	rig.Write(t, h.Dir+"/links/other", "")
	for _, link := range []string{h.Dir + "/links/current", h.Home + "/current"} {
		if err := os.Symlink(h.Dir+"/store/v2", link); err != nil {
			t.Fatal(err)
		}
	}
	expectFlags(t, follow(h, 1, "/bin", "", "cat "+h.Dir+"/links/current/data"), "--allow fs.read:"+h.Dir+"/links", "--allow fs.read:"+file)

	// The issuer finds this command, and only the worker misses the link in the middle.
	if err := os.Symlink(h.Dir+"/links/current/tool", h.Work+"/tool"); err != nil {
		t.Fatal(err)
	}
	tool := rig.Write(t, h.Dir+"/store/v2/tool", "#!/bin/sh\n")
	expectFlags(t, follow(h, 1, "/bin", "--allow fs.read:. --allow fs.read:"+tool, "./tool"), "--allow fs.read:"+h.Dir+"/links")

	out := paste(h, "/bin", "", "cat "+h.Home+"/current/data")
	expectFlags(t, suggestion(out), "--allow fs.read:"+file)
	expectText(t, out, `use the real path, "`+file+`"`)
}
