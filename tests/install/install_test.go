// Package install packs the binary under test as scripts/package would, and uses what comes out.
// It reads the checkout, so it has no rig; started by root, it runs talos as an ordinary user.
package install

import (
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/talos/talos/tests/rig"
)

const root = "../.."

// folder holds the binary, the packages, and what they unpack to. Any user can read it.
var folder string

func TestMain(m *testing.M) {
	var err error
	if folder, err = os.MkdirTemp("", "talos-install-"); err != nil || os.Chmod(folder, 0o755) != nil {
		panic("no temporary folder")
	}
	defer os.RemoveAll(folder)
	m.Run()
}

const pack = `"$PWD/scripts/packaging/pack" "$0/talos" "$0/talos" `

var unpack = sync.OnceValue(func() error {
	command := exec.Command("sh", "-ec", `
		umask 022
		if [ -n "$1" ]; then cp "$1" "$0/talos"; else go build -o "$0/talos" ./cmd/talos; fi
		`+pack+`"$0/packages"
		cd "$0" && mkdir prefix && tar -xf packages/*.tar.gz -C prefix && dpkg-deb -x packages/*.deb deb`, folder, rig.Binary)
	command.Dir = root
	if out, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
})

func need(t *testing.T, programs ...string) {
	t.Helper()
	for _, program := range append(programs, "git", "dpkg-deb") {
		if _, err := exec.LookPath(program); err != nil {
			t.Skip("NOT_RUN: ", err)
		}
	}
	if _, err := os.Stat(root + "/.git"); err != nil {
		t.Skip("NOT_RUN: packing takes a Git checkout")
	}
	if err := unpack(); err != nil {
		t.Fatal(err)
	}
}

func must(t *testing.T, command *exec.Cmd) string {
	t.Helper()
	out := rig.Wait(t, command)
	if out.Status != 0 {
		t.Fatalf("%q: %+v", command.Args, out)
	}
	return out.Stdout + out.Stderr
}

func TestAnOrdinaryUserGetsAVerifiedBundleInTwoCommands(t *testing.T) {
	need(t)
	for _, bin := range []string{"deb/usr/bin", "prefix/bin"} {
		shell := exec.Command("sh", "-ec", `
			export HOME=$(mktemp -d) && trap 'rm -rf "$HOME"' EXIT && cd
			talos run -- echo hello
			talos verify-bundle --last`)
		shell.Dir, shell.Env = "/", []string{"PATH=" + filepath.Join(folder, bin) + ":/usr/bin:/bin"}
		if os.Geteuid() == 0 {
			shell.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		}
		if out := must(t, shell); !strings.HasPrefix(out, "hello\nVERIFIED ") {
			t.Errorf("from %s: %s", bin, out)
		}
	}
}

func TestPackingAgainGivesTheSameBytes(t *testing.T) {
	need(t)
	again := exec.Command("sh", "-ec", `umask 077 && TZ=Asia/Tokyo `+pack+`"$1" && diff -r "$0/packages" "$1"`, folder, t.TempDir())
	again.Dir = root
	must(t, again)
}

func TestVersionNamesTheCommit(t *testing.T) {
	need(t)
	stamped := regexp.MustCompile(`vcs.revision=`).MatchString(must(t, exec.Command("go", "version", "-m", folder+"/talos")))
	version := must(t, exec.Command(folder+"/talos", "--version"))
	if !stamped && version == "talos version (devel)\n" {
		t.Skip("NOT_RUN: Go recorded no commit in this build")
	}
	if !regexp.MustCompile(`^talos version \S+ \(commit [0-9a-f]{40,}(, dirty)?\)\n$`).MatchString(version) {
		t.Error(version)
	}
}

func TestTheUnitAndTheProfileNameTheInstalledBinary(t *testing.T) {
	need(t)
	for file, want := range map[string]string{
		"deb/lib/systemd/system/talos.service": "\nExecStart=/usr/bin/talos ",
		"deb/usr/share/talos/apparmor":         "\nprofile usr.bin.talos /usr/bin/talos ",
		"prefix/share/talos/apparmor":          "\nprofile talos /usr/local/bin/talos ",
	} {
		if !strings.Contains(rig.Read(t, filepath.Join(folder, file)), want) {
			t.Errorf("%s lacks %q", file, want)
		}
	}
}

func TestEachLinkOfTheInstalledManualLeadsToAFile(t *testing.T) {
	need(t)
	top, _ := filepath.Glob(folder + "/prefix/share/doc/talos/*.md")
	pages, _ := filepath.Glob(folder + "/prefix/share/doc/talos/docs/*.md")
	if len(top) == 0 || len(pages) == 0 {
		t.Fatal("found no pages")
	}
	link := regexp.MustCompile(`\]\(([^)#:\s]*[./][^)#:\s]*)[#)]`)
	for _, page := range append(top, pages...) {
		for _, match := range link.FindAllStringSubmatch(rig.Read(t, page), -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(page), match[1])); err != nil {
				t.Errorf("%s: %v", filepath.Base(page), err)
			}
		}
	}
}

func TestTheNoticesCoverAllThatIsLinked(t *testing.T) {
	need(t)
	build, err := buildinfo.ReadFile(folder + "/talos")
	if err != nil {
		t.Fatal(err)
	}
	linked := []string{"GNU C Library", "Go"}
	for _, module := range build.Deps {
		linked = append(linked, module.Path)
	}
	notices := rig.Read(t, folder+"/prefix/share/doc/talos/NOTICES")
	for _, name := range linked {
		_, rest, _ := strings.Cut(notices, "==== "+name+"\n")
		if text, _, _ := strings.Cut(rest, "\n==== "); strings.TrimSpace(text) == "" {
			t.Errorf("no licence for %s", name)
		}
	}
}

func TestTheManPageHasTheCommandsAndTheirOptions(t *testing.T) {
	need(t, "groff")
	page := must(t, exec.Command("sh", "-c", `zcat "$0" | groff -man -ww -Tascii -P-cbou -rLL=200n`, folder+"/prefix/share/man/man1/talos.1.gz"))
	for _, want := range []string{"talos run [OPTIONS] -- COMMAND", "--allow CAPABILITY", "talos layer merge", "--output, -o FILE"} {
		if !strings.Contains(page, want) || strings.Contains(page, "warning:") {
			t.Fatalf("no %q, or a warning, in\n%s", want, page)
		}
	}
}

// Each script prints the completions of the line in $LINE.
var shells = map[string]string{
	"bash": `. "$SHARE/bash-completion/completions/talos"
		COMP_WORDS=($LINE) && COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) && _talos && echo "${COMPREPLY[@]}"`,
	"fish": `source $SHARE/fish/vendor_completions.d/talos.fish; complete -C $LINE | cut -f1`,
	// zsh completes only on a terminal. The line is then printed instead of run.
	"zsh": `zmodload zsh/zpty && zpty shell zsh -fi
		zpty -w shell 'fpath=($SHARE/zsh/site-functions $fpath); autoload compinit; compinit -uD; bindkey -e; echo RE""ADY'
		zpty -r shell seen '*READY*'
		zpty -w shell $LINE$'\t\C-e; echo EN""D\C-aprint -r -- BEG""IN '
		zpty -r shell seen '*BEGIN*END*' && print -r -- ${=${${seen##*BEGIN}%%$'\r'*}} | tr ' ' '\n' | tail -n 1`,
}

func TestEachShellCompletes(t *testing.T) {
	for shell, script := range shells {
		t.Run(shell, func(t *testing.T) {
			need(t, shell)
			home := t.TempDir()
			rig.Write(t, home+"/bin/a-workload", "")
			for line, want := range map[string]string{
				"talos veri":                   "verify-bundle",
				"talos --state run layer mer":  "merge",
				"talos run --tenant x --evide": "--evidence",
				"talos run --tty -- a-workl":   "a-workload",
			} {
				command := exec.Command("timeout", "60", shell, "-c", script)
				command.Dir = home
				command.Env = []string{"LINE=" + line, "SHARE=" + folder + "/prefix/share", "HOME=" + home, "TERM=vt100",
					"PATH=" + home + "/bin:" + folder + "/prefix/bin:" + os.Getenv("PATH")}
				if got := strings.TrimSpace(must(t, command)); got != want {
					t.Errorf("%q gives %q, want %q", line, got, want)
				}
			}
		})
	}
}
