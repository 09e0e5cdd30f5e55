// Package profiles runs the starter profiles with real toolchains, and checks what caches keep apart.
package profiles

import (
	"archive/zip"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func shell(script string, flags ...string) []string {
	return append(append([]string{"run"}, flags...), "--", "sh", "-ec", script)
}

func refused(t *testing.T, h *rig.Host, want envelope.Reason, flags ...string) {
	t.Helper()
	if out, result := h.Result("run", append(flags, "--", "true")...); result.Reason != want {
		t.Errorf("%q: want %s, got %+v", flags, want, out)
	}
}

func TestEachStarterDoesItsEverydayWork(t *testing.T) {
	for profile, c := range map[string]struct{ needs, work, after string }{
		"go":     {"/usr/local/go/bin/go", `go mod init example.test/m; echo 'package main; func main() {}' >m.go; go build`, `./m; test -f "$GOCACHE/README"`},
		"node":   {"/usr/bin/npm", `echo '{"scripts": {"test": "node -e 0"}}' >package.json; npm test`, `test -d "$npm_config_cache/_logs"`},
		"python": {"/usr/bin/python3", `python3 -m venv --without-pip .venv`, `.venv/bin/python -c 'import sys; assert sys.prefix != sys.base_prefix'`},
		"rust":   {"/usr/bin/cargo", `cargo init --name m --vcs none; cargo build --offline`, `target/debug/m; test -d "$CARGO_HOME"`},
		"git":    {"/usr/bin/git", `git init -q; git commit --allow-empty -m one`, `test "$(git log --format=%ae)" = talos@localhost`},
	} {
		t.Run(profile, func(t *testing.T) {
			if _, err := os.Stat(c.needs); err != nil {
				t.Skipf("NOT_RUN: %v", err)
			}
			t.Parallel()
			h := rig.NewHost(t)
			h.Must(shell(c.work, "--profile", profile)...)
			h.Must(shell(c.after, "--profile", profile)...)
			h.Must("verify-bundle", h.State+"/evidence")
			if err := os.RemoveAll(h.Home + "/.cache/talos"); err != nil {
				t.Error("the cache cannot be cleared:", err)
			}
		})
	}
}

func TestOnlyTheFetchStartersHaveNetwork(t *testing.T) {
	h := rig.NewHost(t)
	for _, name := range []string{"go", "node", "python", "rust"} {
		plain, fetch := h.Must("policy", "explain", "--json", "--profile", name), h.Must("policy", "explain", "--json", "--profile", name+"-fetch")
		if strings.Contains(plain, "network.") || !strings.Contains(fetch, "network.fetch:") || strings.Contains(fetch, "fs.") {
			t.Errorf("%s\n%s", plain, fetch)
		}
	}
}

func TestAModuleFetchedInOneRunIsThereInTheNextWithoutNetwork(t *testing.T) {
	if _, err := os.Stat("/usr/local/go/bin/go"); err != nil {
		t.Skipf("NOT_RUN: %v", err)
	}
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch filepath.Ext(r.URL.Path) {
		case ".info":
			fmt.Fprint(w, `{"Version": "v1.0.0"}`)
		case ".mod":
			fmt.Fprintln(w, "module example.test/lib")
		case ".zip":
			archive := zip.NewWriter(w)
			_, _ = archive.Create("example.test/lib@v1.0.0/README")
			_ = archive.Close()
		}
	}))
	defer proxy.Close()
	h := rig.NewHost(t)
	download := "GOSUMDB=off GOPROXY=" + proxy.URL + " go mod download example.test/lib@v1.0.0"
	if out := h.Talos(shell(download, "--profile", "go")...); out.Status != 1 {
		t.Fatalf("%+v", out)
	}
	h.Must(shell(download, "--profile", "go", "--allow", "network.fetch:"+proxy.Listener.Addr().String())...)
	h.Must(shell(download, "--profile", "go")...)
}

func TestToolchainsInAHomeRunWithoutTheCredentialsBesideThem(t *testing.T) {
	h := rig.NewHost(t)
	const nvm = "/.nvm/versions/node/"
	for _, tool := range []string{"/.cargo/bin/cargo", "/.pyenv/shims/python3", "/sdk/go1.1/bin/go", nvm + "v1/bin/node", nvm + "v2/bin/node", nvm + "v3/bin/node"} {
		rig.Write(t, h.Home+tool, "#!/bin/sh\necho "+tool)
	}
	script := "cargo; python3; go; node"
	for _, canary := range []string{"/.cargo/credentials.toml", "/.cargo/config.toml", "/.npmrc", nvm + "v2/etc/npmrc", "/.cache/go-build/x", "/.npm/x"} {
		script += "; test ! -e " + rig.Write(t, h.Home+canary, "canary")
	}
	script += "; if touch " + h.Home + "/.cargo/bin/new; then exit 1; fi"
	command := h.Command(shell(script, "--profile", "rust", "--profile", "python", "--profile", "go", "--profile", "node")...)
	command.Env = append(command.Env, "PATH="+h.Work+":"+h.Home+nvm+"v2/bin:"+h.Home+"/sdk/go1.1/bin/")
	if out := rig.Wait(t, command); out.Status != 0 || out.Stdout != "/.cargo/bin/cargo\n/.pyenv/shims/python3\n/sdk/go1.1/bin/go\n"+nvm+"v2/bin/node\n" {
		t.Fatalf("%+v", out)
	}
}

func TestACacheLastsForOneProfileAndOneTenant(t *testing.T) {
	h := rig.NewHost(t)
	h.EditPolicy("", "[profiles.a]\ncache = true\nenv.C = '{cache}'\n[profiles.b]\ncache = true\nenv.C = '{cache}'")
	cache := strings.TrimSpace(h.Must(shell(`echo kept >$C/file; echo $C`, "--profile", "a", "--tenant", "one")...))
	h.Must(shell(`grep kept $C/file`, "--profile", "a", "--tenant", "one")...)
	unseen := `test ! -e "${C:-/none}/file"; test ! -e ` + cache + `/file; if touch ` + cache + `/planted; then exit 1; fi`
	h.Must(shell(unseen, "--profile", "b", "--tenant", "one")...)
	h.Must(shell(unseen, "--profile", "a", "--tenant", "../one")...)
	h.Must(shell(unseen+"; if mv "+h.Home+"/.cache/talos "+h.Home+"/.cache/moved; then exit 1; fi", "--allow", "fs.write:~/.cache", "--tenant", "two")...)
	h.Must(shell(unseen, "--allow", "fs.read:~/.cache", "--tenant", "two")...)
	for _, folder := range []string{cache, cache + "/file", filepath.Dir(cache), h.Home + "/.cache/talos"} {
		refused(t, h, envelope.TenantNotAllowed, "--tenant", "two", "--allow", "fs.read:"+folder)
	}
	refused(t, h, envelope.DenyNotEnforceable, "--profile", "a", "--allow", "fs.read:~/.cache")
}

func TestAWorkloadCannotPlantCachesBeforeTheFirstIsMade(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Home+"/.cache/other", "")
	h.Must(shell("cd "+h.Home+"/.cache; touch allowed; if mkdir -p talos/planted; then exit 1; fi", "--allow", "fs.write:~/.cache")...)
}

func TestACacheMadeDuringAnotherTenantsRunStaysHidden(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Home+"/.cache/other", "")
	reader := h.Command(shell("echo started; read go; find "+h.Home+"/.cache -type f || true", "--allow", "fs.read:~/.cache", "--tenant", "two", "--timeout", "2m")...)
	input, _ := reader.StdinPipe()
	output, _ := reader.StdoutPipe()
	if err := reader.Start(); err != nil {
		t.Fatal(err)
	}
	_, _ = fmt.Fscanln(output, new(string))
	h.Must(shell(`mkdir $GOCACHE; touch $GOCACHE/private`, "--profile", "go", "--tenant", "one")...)
	fmt.Fprintln(input)
	found, _ := io.ReadAll(output)
	if err := reader.Wait(); err != nil || string(found) != h.Home+"/.cache/other\n" {
		t.Errorf("%v: %s", err, found)
	}
}

// A link in the project takes a person's prompt or editor, and so their Git, into the cache.
func TestARepositoryInACacheIsDisarmed(t *testing.T) {
	h := rig.NewHost(t)
	out := h.Talos(shell(`git init -q $GOCACHE; git -C $GOCACHE config core.fsmonitor planted; ln -s $GOCACHE lib`, "--profile", "go")...)
	if out.Status != 0 || strings.Contains(rig.Read(t, h.Work+"/lib/.git/config"), "planted") {
		t.Errorf("%+v", out)
	}
}

func TestAProfileIsJudgedLikeAnyGrant(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Home+"/.ssh/key", "canary")
	h.EditPolicy("", "[profiles.keys]\ntools = ['~/.ss*']\n[profiles.big]\nmemory = '2TiB'\n[profiles.hide]\nallow = ['fs.write:.']\ndeny = ['fs.read:.env']")
	refused(t, h, envelope.ApprovalRequired, "--profile", "keys")
	refused(t, h, envelope.LimitTooHigh, "--profile", "big")
	refused(t, h, envelope.DenyNotEnforceable, "--profile", "hide")
	refused(t, h, envelope.BadInput, "--profile", "../go")
	h.Must("run", "--profile", "big", "--memory", "1GiB", "--", "true")
	h.EditPolicy(`"fs.write:/"`, `"fs.write:`+h.Work+`"`)
	h.Must("run", "--profile", "git", "--", "true")
	refused(t, h, envelope.AboveCeiling, "--profile", "go")
}

func TestAbsentPathsAndPlantedLinksAddNothing(t *testing.T) {
	h := rig.NewHost(t)
	canary := rig.Write(t, h.Dir+"/outside/canary", "canary")
	if err := os.Symlink(filepath.Dir(canary), h.Work+"/tools"); err != nil {
		t.Fatal(err)
	}
	h.EditPolicy("", "[profiles.p]\nallow = ['fs.write:~/none', 'fs.read:none']\ntools = ['*', '~/none/*']\npath = ['tools', '~/none']\nenv.A = '~/none'\n[profiles.link]\nallow = ['fs.read:tools']")
	if got := h.Must("policy", "explain", "--json", "--profile", "p"); !strings.Contains(got, `"allow":[]`) || strings.Contains(got, `"env"`) {
		t.Error(got)
	}
	refused(t, h, envelope.BadInput, "--profile", "link")
}

func TestAuthorizeWritesTheRequestThatApproveAndExecTake(t *testing.T) {
	h := rig.NewHost(t)
	job, request, approval := h.Dir+"/job.json", h.Dir+"/request.json", h.Dir+"/approval"
	flags := []string{"authorize", "--profile", "go", "--profile", "git", "--env", "GIT_AUTHOR_NAME=flag", "--tenant", "t", "--approvals", "1", "-o", job}
	command := []string{"--", "sh", "-ec", `mkdir $GOCACHE; echo $GIT_AUTHOR_NAME $GIT_COMMITTER_NAME $PWD`}
	if out := h.Talos(append(flags, command...)...); out.Status != 2 || !strings.Contains(out.Stderr, "--write-request") {
		t.Fatalf("%+v", out)
	}
	h.Must(append(append(flags, "--write-request", request), command...)...)
	if info, err := os.Stat(request); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatal(info, err)
	}
	h.Must("approve", "--yes", "--envelope", job, "--key", h.Approver("ann"), "--request", request, "-o", approval)
	if got := h.Must("exec", "--envelope", job, "--approval", approval, "--tenant", "t", "--request", request); got != "flag talos "+h.Work+"\n" {
		t.Fatal(got)
	}
}

func TestMCPCallsGetTheProfile(t *testing.T) {
	h := rig.NewHost(t)
	server := h.Command("mcp", "--profile", "go")
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), &sdk.CommandTransport{Command: server}, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer session.Close()
	for _, call := range []*sdk.CallToolParams{
		{Name: "run", Arguments: map[string][]string{"argv": {"sh", "-ec", "mkdir $GOCACHE; echo $GOFLAGS >seen"}}},
		{Name: "read_file", Arguments: map[string]string{"path": "seen"}},
	} {
		if result, err := session.CallTool(t.Context(), call); err != nil || result.IsError {
			t.Fatalf("%s: %+v, %v", call.Name, result, err)
		}
	}
	if got := rig.Read(t, h.Work+"/seen"); got != "-modcacherw\n" {
		t.Fatal(got)
	}
}

func TestAProfilesRelativeDenyIsNotLostInARef(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Work+"/.env", "canary")
	h.EditPolicy("", "[profiles.site]\nallow = ['fs.write:.']\ndeny = ['fs.read:.env']")
	h.CreateRef("main")
	h.Must(shell("! cat .env", "--profile", "site")...)
	refused(t, h, envelope.BadInput, "--profile", "site", "--ref", "main")
	h.Must(shell("true", "--profile", "git", "--ref", "main")...)
}
