// Package cli holds transcripts of the command line, and the races between its processes.
package cli

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/talos/talos/tests/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// Each transcript starts in an empty folder, on a host that has never seen talos.
func TestTranscript(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			host := t.TempDir()
			env.Setenv("PATH", host+":"+os.Getenv("PATH"))
			env.Setenv("HOME", host+"/home")
			env.Setenv("STATE", host+"/home/.local/state/talos")
			return errors.Join(os.Mkdir(host+"/home", 0o755), os.Symlink(rig.Binary, filepath.Join(host, "talos")))
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"exits": exits, "refused": refused},
	})
}

// exits STATUS COMMAND... runs a command and demands its exit status.
func exits(ts *testscript.TestScript, _ bool, words []string) {
	status, err := 0, ts.Exec(words[1], words[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status, err = exit.ExitCode(), nil
	}
	if ts.Check(err); strconv.Itoa(status) != words[0] {
		ts.Fatalf("exit status %d, want %s", status, words[0])
	}
}

// refused REASON STATUS COMMAND... also demands one line, with the reason, a cause and a next step.
func refused(ts *testscript.TestScript, _ bool, words []string) {
	exits(ts, false, words[1:])
	if !regexp.MustCompile(`^talos: `+words[0]+`: [[:print:]]+; [[:print:]]+\n$`).MatchString(ts.ReadFile("stderr")) || ts.ReadFile("stdout") != "" {
		ts.Fatalf("want only one line that gives %s and a next step", words[0])
	}
}
