package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/urfave/cli/v2"
)

// readInput reads a file that a flag names, up to one byte past its limit. "-" is standard input.
func readInput(what, name string, limit int64) ([]byte, error) {
	return readChecked(what, name, limit, func(*os.File) error { return nil })
}

// readChecked takes a pipe only as a descriptor that the caller opened. One that has a name may be a
// workload's, and would never end.
func readChecked(what, name string, limit int64, check func(*os.File) error) (data []byte, err error) {
	if name, err = expandHome(name); err != nil {
		return nil, err
	}
	switch {
	case name == "-":
		data, err = io.ReadAll(io.LimitReader(os.Stdin, limit+1))
	case ownDescriptor(name):
		data, err = state.ReadFile(name, limit)
	default:
		data, err = readRegular(name, limit, check)
	}
	if err != nil {
		return nil, envelope.Refuse(envelope.BadInput, fmt.Sprintf("cannot read the %s: %v", what, err), "check the path")
	}
	return data, nil
}

func readRegular(name string, limit int64, check func(*os.File) error) ([]byte, error) {
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", name)
	}
	if err := check(file); err != nil {
		return nil, err
	}
	data := bytes.NewBuffer(make([]byte, 0, min(info.Size(), limit)+bytes.MinRead))
	_, err = data.ReadFrom(io.LimitReader(file, limit+1))
	return data.Bytes(), err
}

func inHome(name string) bool { return name == "~" || strings.HasPrefix(name, "~/") }

// expandHome does what a shell leaves undone in --flag=~/file and fs.read:~/folder.
func expandHome(name string) (string, error) {
	if !inHome(name) {
		return name, nil
	}
	if state.Home() == "" {
		return "", envelope.Refuse(envelope.BadInput, "HOME is not set, so ~ means nothing", "write the path out")
	}
	return state.Home() + name[1:], nil
}

// absolute turns ".", "~" and relative paths into absolute ones, from the real current folder.
func absolute(name string) (string, error) {
	name, err := expandHome(name)
	if err != nil {
		return "", err
	}
	if filepath.IsAbs(name) {
		return filepath.Clean(name), nil
	}
	current, err := os.Getwd()
	if err != nil {
		return "", envelope.Refuse(envelope.BadInput, "the current folder is gone", "give an absolute path")
	}
	return filepath.Join(state.RealPath(current), name), nil
}

// canonical returns the real path for one that a person typed. It follows a link only where making
// one takes a red grant. Any other may have been left by a workload, to turn its next grant or its
// next result file into something else.
func canonical(name string) (string, error) {
	name, err := absolute(name)
	if err != nil || name == state.RealPath(name) {
		return name, err
	}
	defaults, err := policy.Parse(policy.Starter())
	for hops := 0; err == nil && name != state.RealPath(name) && hops < 40; hops++ {
		link := name
		for folder := filepath.Dir(link); folder != state.RealPath(folder); folder = filepath.Dir(folder) {
			link = folder
		}
		if defaults.Risk(policy.Capability{Name: policy.FSWrite, Target: filepath.Dir(link)}, state.Home()) != policy.Red {
			return "", envelope.Refuse(envelope.BadInput, fmt.Sprintf("%s is a symbolic link, which a workload could have made", envelope.Quote(link)),
				"if you mean it, write "+envelope.Quote(state.RealPath(name)))
		}
		var target string
		if target, err = os.Readlink(link); !filepath.IsAbs(target) {
			target = filepath.Join(filepath.Dir(link), target)
		}
		name = filepath.Join(target, name[len(link):])
	}
	return name, err
}

// ownDescriptor reports whether name is one of this process's open files, or /dev/null.
func ownDescriptor(name string) bool {
	folder := filepath.Dir(name)
	return folder == "/dev/fd" || folder == "/proc/self/fd" || name == "/dev/null" || name == "/dev/stdin" || name == "/dev/stdout" || name == "/dev/stderr"
}

// overwrites reports whether name is the same file as one of the others.
func overwrites(name string, others []string) bool {
	info, err := os.Lstat(name)
	return err == nil && info.Mode().IsRegular() && slices.ContainsFunc(others, func(other string) bool {
		otherInfo, err := os.Stat(other)
		return err == nil && os.SameFile(info, otherInfo)
	})
}

// createFor is createOutput for a flag. It refuses a file that the command line names for another use.
func createFor(c *cli.Context, flag string) (*os.File, error) {
	others := []string{c.Args().First()}
	for _, other := range []string{"envelope", "request", "stdin", "key", "trust", "target", "approval-text", "result"} {
		if other != flag {
			others = append(others, c.String(other))
		}
	}
	if overwrites(c.String(flag), slices.Concat(others, c.StringSlice("approval"), c.StringSlice("approve-with"))) {
		return nil, usage(c, "--%s would overwrite a file that the command line names for something else", flag)
	}
	return createOutput(c.String(flag))
}

// createOutput makes a new file in the place of whatever has that name, so that it never writes
// through a link or into a FIFO. The file's name is its real path.
func createOutput(name string) (*os.File, error) {
	file, err := replace(name)
	if _, explained := errors.AsType[*envelope.Refusal](err); err != nil && !explained {
		err = envelope.Refuse(envelope.BadInput, "cannot write the output: "+err.Error(), "name a file in a folder that exists and is writable")
	}
	return file, err
}

func replace(name string) (*os.File, error) {
	if standard := map[string]*os.File{"-": os.Stdout, "/dev/stdout": os.Stdout, "/dev/stderr": os.Stderr}[name]; standard != nil {
		return standard, nil
	}
	if ownDescriptor(name) {
		return os.OpenFile(name, os.O_WRONLY|os.O_APPEND, 0)
	}
	parent, err := canonical(filepath.Dir(name))
	if err != nil {
		return nil, err
	}
	folder, err := openFolder(parent)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	base := filepath.Base(name)
	if info, err := folder.Lstat(base); err == nil && info.Mode()&(fs.ModeDir|fs.ModeDevice) != 0 {
		return nil, fmt.Errorf("%s is a folder or a device", name)
	}
	if err := folder.Remove(base); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("cannot replace %s: %w", name, err)
	}
	return folder.OpenFile(base, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
}

// openFolder opens a canonical folder, and makes sure that no link was slipped into its path since.
func openFolder(name string) (*os.Root, error) {
	folder, err := os.OpenRoot(name)
	if err != nil {
		return nil, err
	}
	if self, err := folder.Open("."); err == nil {
		defer self.Close()
		if err := checkOpened(self, name); err != nil {
			return nil, cmp.Or(folder.Close(), err)
		}
	}
	return folder, nil
}

// checkOpened refuses a file that was reached through a link, where Linux can tell.
func checkOpened(file *os.File, canonicalName string) error {
	if opened, err := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", file.Fd())); err == nil && opened != canonicalName {
		return fmt.Errorf("%s was replaced by a link", canonicalName)
	}
	return nil
}

// writeOutput writes a whole output file.
func writeOutput(c *cli.Context, flag string, data []byte) error {
	file, err := createFor(c, flag)
	if err != nil {
		return err
	}
	return finishOutput(file, data)
}

func finishOutput(file *os.File, data []byte) error {
	_, err := file.Write(data)
	if file == os.Stdout || file == os.Stderr {
		return err
	}
	return cmp.Or(err, file.Close())
}
