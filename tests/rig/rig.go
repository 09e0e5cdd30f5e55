// Package rig runs the real talos binary for the tests under tests/, as root and as an ordinary user.
package rig

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel"
)

const (
	binaryVariable = "TALOS_TEST_BINARY"
	ordinaryID     = 65534 // nobody: ssh-keygen wants a user that has an account
)

// Binary is the talos under test. Main builds it, unless TALOS_TEST_BINARY names one.
var Binary = os.Getenv(binaryVariable)

// Main is the TestMain of each package. As root, it runs the tests a second time as an ordinary user,
// in a copy of the package's testdata.
func Main(m *testing.M) {
	flag.Parse()
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M) error {
	folder, err := os.MkdirTemp("", "talos-rig-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	if err := os.Chmod(folder, 0o755); err != nil {
		return err
	}
	if Binary == "" {
		Binary = filepath.Join(folder, "talos")
		if out, err := exec.Command("go", "build", "-o", Binary, "github.com/talos/talos/cmd/talos").CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
	}
	if m.Run() != 0 {
		return fmt.Errorf("the tests failed as uid %d", os.Geteuid())
	}
	if os.Geteuid() != 0 {
		return nil
	}
	return again(folder)
}

func again(folder string) error {
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	tests := filepath.Join(folder, "tests")
	if err := os.WriteFile(tests, self, 0o755); err != nil {
		return err
	}
	if err := os.CopyFS(filepath.Join(folder, "testdata"), os.DirFS("testdata")); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	fmt.Println("=== again, as an ordinary user")
	command := exec.Command(tests, slices.DeleteFunc(os.Args[1:], func(s string) bool { return strings.HasPrefix(s, "-test.testlogfile") })...)
	command.Dir, command.Stdout, command.Stderr = folder, os.Stdout, os.Stderr
	command.Env = append(os.Environ(), binaryVariable+"="+Binary, "HOME=/nonexistent", "TMPDIR=/tmp")
	command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: ordinaryID, Gid: ordinaryID}}
	return command.Run()
}

// NeedRoot skips a test that only root can set up.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("NOT_RUN: needs root")
	}
}

// A Host is a state folder, a home and a folder to work in, all new.
type Host struct {
	T                      testing.TB
	Dir, State, Home, Work string // the last three lie in Dir
}

// NewHost returns a host that has run `talos init`.
func NewHost(t testing.TB) *Host {
	t.Helper()
	dir := t.TempDir()
	h := &Host{T: t, Dir: dir, State: dir + "/state", Home: dir + "/home", Work: dir + "/work"}
	if err := errors.Join(os.Mkdir(h.Home, 0o755), os.Mkdir(h.Work, 0o755)); err != nil {
		t.Fatal(err)
	}
	h.Must("init")
	return h
}

// Command returns talos with the arguments, in the work folder.
func (h *Host) Command(arguments ...string) *exec.Cmd {
	command := exec.Command(Binary, arguments...)
	command.Dir = h.Work
	command.Env = []string{"TALOS_STATE=" + h.State, "HOME=" + h.Home, "PATH=" + os.Getenv("PATH")}
	return command
}

// Output is how a process ended.
type Output struct {
	Status         int
	Stdout, Stderr string
}

// Wait runs a command to its end.
func Wait(t testing.TB, command *exec.Cmd) Output {
	t.Helper()
	var stdout, stderr bytes.Buffer
	command.Stdout, command.Stderr = &stdout, &stderr
	if err := command.Run(); command.ProcessState == nil {
		t.Fatal(err)
	}
	return Output{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// Talos runs talos.
func (h *Host) Talos(arguments ...string) Output {
	h.T.Helper()
	return Wait(h.T, h.Command(arguments...))
}

// Must runs talos, demands success, and returns what it printed.
func (h *Host) Must(arguments ...string) string {
	h.T.Helper()
	out := h.Talos(arguments...)
	if out.Status != 0 {
		h.T.Fatalf("talos %q: %+v", arguments, out)
	}
	return out.Stdout
}

// Result runs `talos run` or `talos exec`, and also returns its result.
func (h *Host) Result(verb string, arguments ...string) (Output, kernel.Result) {
	h.T.Helper()
	file := filepath.Join(h.T.TempDir(), "result.json")
	out := h.Talos(append([]string{verb, "--result", file}, arguments...)...)
	return out, ReadJSON[kernel.Result](h.T, file)
}

// ReadJSON reads a JSON file.
func ReadJSON[T any](t testing.TB, file string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(Read(t, file)), &value); err != nil {
		t.Fatalf("%s: %v", file, err)
	}
	return value
}

// Read returns a file's content.
func Read(t testing.TB, file string) string {
	t.Helper()
	data, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// Write makes an executable file and its folders, and returns its name.
func Write(t testing.TB, file, content string) string {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(file), 0o755), os.WriteFile(file, []byte(content), 0o755)); err != nil {
		t.Fatal(err)
	}
	return file
}

// EditPolicy replaces a piece of the policy's text; an empty one is its end.
func (h *Host) EditPolicy(old, text string) {
	h.T.Helper()
	file := h.State + "/policy.toml"
	policy := Read(h.T, file)
	if old == "" {
		Write(h.T, file, policy+"\n"+text+"\n")
		return
	}
	if !strings.Contains(policy, old) {
		h.T.Fatalf("the policy has no %q", old)
	}
	Write(h.T, file, strings.Replace(policy, old, text, 1))
}

// Approver makes an SSH key that the host trusts under the name, and returns its file.
func (h *Host) Approver(name string) string {
	h.T.Helper()
	file := filepath.Join(h.Dir, name)
	key, err := envelope.GenerateKey()
	if err != nil {
		h.T.Fatal(err)
	}
	private, privateErr := key.Marshal()
	public, publicErr := key.Public().MarshalText()
	if err := errors.Join(privateErr, publicErr, os.WriteFile(file, private, 0o600), os.WriteFile(file+".pub", public, 0o644)); err != nil {
		h.T.Fatal(err)
	}
	h.Must("trust", "add", "--role", "approver", "--name", name, file+".pub")
	return file
}
