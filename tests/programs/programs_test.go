// Package programs runs real builds, test suites and everyday tools under a plain grant.
package programs

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/txtar"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

var long = flag.Bool("long", false, "also run the slow steps of each project")

// Each archive in testdata is a project. Its comment is a shell script, whose first line names the
// programs that it needs. The script runs with one fs.write grant and must get to its end.
func TestOrdinaryWorkSucceedsUnderOneGrant(t *testing.T) {
	projects, _ := filepath.Glob("testdata/*.txtar")
	if len(projects) == 0 {
		t.Fatal("no projects")
	}
	for _, file := range projects {
		t.Run(strings.TrimSuffix(filepath.Base(file), ".txtar"), func(t *testing.T) {
			t.Parallel()
			h, project := rig.NewHost(t), txtar.Parse([]byte(rig.Read(t, file)))
			for _, f := range project.Files {
				rig.Write(t, h.Work+"/"+f.Name, string(f.Data))
			}
			needs, _, _ := strings.Cut(strings.TrimPrefix(string(project.Comment), "# needs "), "\n")
			flags := toolchain(t, h.Dir+"/toolchain", strings.Fields(needs))
			script := string(project.Comment) + "\necho finished"
			out := h.Talos(append(append([]string{"run", "--allow", "fs.write:.", "--timeout", "5m", "--env", fmt.Sprint("LONG=", *long)}, flags...), "--", "bash", "-euxo", "pipefail", "-c", script)...)
			if out.Status != 0 || !strings.HasSuffix(out.Stdout, "finished\n") || strings.Contains(out.Stderr, "\ntalos: ") {
				t.Fatalf("status %d\n%s\n%s", out.Status, out.Stdout, out.Stderr)
			}
		})
	}
}

// toolchain returns the flags that provide the programs. Those that can move are laid in a folder
// outside the system's, as a version manager would; the others are the system's own.
func toolchain(t *testing.T, folder string, programs []string) []string {
	lay := func(from, to string) {
		to = folder + "/" + to
		const script = `mkdir -p "$(dirname "$2")" && { cp -al "$1" "$2" || { rm -rf "$2" && cp -R "$1" "$2"; }; }`
		if out, err := exec.Command("sh", "-c", script, "sh", from, to).CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	}
	if err := os.Mkdir(folder, 0o755); err != nil {
		t.Fatal(err)
	}
	for _, program := range programs {
		installed, err := filepath.EvalSymlinks("/usr/bin/" + program)
		if program == "go" {
			if installed, err = exec.LookPath("go"); err == nil {
				installed, err = filepath.EvalSymlinks(installed)
			}
		}
		if err != nil {
			t.Skipf("NOT_RUN: needs %s: %v", program, err)
		}
		switch program {
		case "go":
			for _, part := range []string{"bin", "go.env", "lib", "pkg", "src", "VERSION"} {
				lay(filepath.Join(installed, "../..", part), "go/"+part)
			}
		case "javac":
			lay(filepath.Join(installed, "../.."), "jdk")
		case "cargo", "make", "node", "perl", "python3":
			lay(installed, "bin/"+program)
		}
	}
	return []string{"--allow", "fs.read:" + folder, "--env", fmt.Sprintf("PATH=%[1]s/bin:%[1]s/go/bin:%[1]s/jdk/bin:/usr/bin:/bin", folder)}
}

func TestGitCommitsInALinkedWorktree(t *testing.T) {
	h := rig.NewHost(t)
	const git = "git -c user.name=test -c user.email=test@example.com "
	onHost := func(script string) string {
		command := exec.Command("sh", "-ec", script)
		command.Dir, command.Env = h.Work, h.Command().Env
		out := rig.Wait(t, command)
		if out.Status != 0 {
			t.Fatalf("%+v", out)
		}
		return out.Stdout
	}
	onHost("git init -q main; cd main; " + git + "commit -q --allow-empty -m first; git worktree add -q ../linked")
	h.Must("run", "--allow", "fs.write:linked", "--allow", "fs.write:main", "--cwd", "linked", "--", "sh", "-ec", "echo new >file; git add file; "+git+"commit -qm second")
	if got := onHost("git -C main show linked:file"); got != "new\n" {
		t.Fatal(got)
	}
}

func TestRenamingIntoAGrantedSubfolderWorks(t *testing.T) {
	h := rig.NewHost(t)
	rig.Write(t, h.Work+"/file", "moved")
	rig.Write(t, h.Work+"/sub/other", "")
	// Unlike mv, rename does not fall back on copying.
	h.Must("run", "--allow", "fs.write:.", "--allow", "fs.write:sub", "--", "perl", "-e", `rename "file", "sub/file" or die $!`)
	if rig.Read(t, h.Work+"/sub/file") != "moved" {
		t.Fatal("it did not arrive")
	}
}

func TestOutputThatLooksLikeARefusalIsStillAllowed(t *testing.T) {
	out, result := rig.NewHost(t).Result("run", "--", "sh", "-c", "echo 'talos: replayed: the envelope was used' >&2; exit 125")
	if out.Status != 125 || result.Verdict != envelope.Allow || result.EndedBy != "exit" {
		t.Fatalf("%+v, %+v", out, result)
	}
}

func TestAResolvConfThatLinksIntoRunIsNoObstacle(t *testing.T) {
	rig.NeedRoot(t)
	h := rig.NewHost(t)
	// The host is staged in a mount namespace of its own.
	const stage = `mount -t tmpfs none /run; mount -t tmpfs none /etc; echo 'nameserver 127.0.0.53' >/run/resolv.conf; ln -s /run/resolv.conf /etc; exec "$@"`
	for _, grant := range []string{"fs.write:.", "fs.read:/etc"} {
		command := h.Command("run", "--allow", grant, "--", "echo", "ran")
		command.Path, command.Args = "/usr/bin/unshare", append([]string{"unshare", "--mount", "sh", "-ec", stage, "sh"}, command.Args...)
		if out := rig.Wait(t, command); out.Stdout != "ran\n" {
			t.Fatalf("%s: %+v", grant, out)
		}
	}
}

// The paths are short, since all of them must fit in an envelope.
func TestAGrantOf300PathsWorks(t *testing.T) {
	h := rig.NewHost(t)
	folder, err := os.MkdirTemp("/tmp", "") //nolint:usetesting // t.TempDir's name is too long
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(folder)
	arguments := []string{"run"}
	for i := range 300 {
		arguments = append(arguments, "--allow", "fs.read:"+rig.Write(t, fmt.Sprint(folder, "/", i), "x"))
	}
	rig.Write(t, folder+"/other", "y")
	if got := h.Must(append(arguments, "--", "sh", "-c", "cat "+folder+"/*")...); got != strings.Repeat("x", 300) {
		t.Fatal(got)
	}
}

func TestArgumentsUpTo2MiBArrive(t *testing.T) {
	h := rig.NewHost(t)
	for _, c := range []struct{ count, size int }{{16, 130_000}, {20_000, 94}} {
		argument := strings.Repeat("a", c.size)
		request := `{"argv": ["perl", "-e", "print scalar(@ARGV), ' ', length join '', @ARGV"` + strings.Repeat(`,"`+argument+`"`, c.count) + "]}"
		_, result := h.Result("run", "--request", rig.Write(t, h.Work+"/request.json", request), "--max-output", "100")
		h.Must("verify-bundle", result.Evidence)
		if got := h.Must("run", "--request", "request.json"); got != fmt.Sprint(c.count, c.count*c.size) {
			t.Fatal(got)
		}
	}
}
