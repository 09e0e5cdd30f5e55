package worker

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/talos/talos/worker/stub"
	"golang.org/x/sys/unix"
)

const (
	maxExecutableSize = 2 << 30
	maxSearchPath     = 1024
	pinnedFD          = 63 // where main keeps the executable open; above any that it has opened
)

// Executable is the file that a worker will run.
type Executable struct {
	Path string // without links
	Sum  [sha256.Size]byte
}

// candidates returns the paths that a shell would try for the command, in order.
func (c Config) candidates(spec *Spec) []string {
	if spec.Action != Command {
		return nil
	}
	if strings.Contains(spec.Argv[0], "/") {
		return spec.Argv[:1]
	}
	search, set := spec.Env["PATH"]
	if !set {
		search = c.Path
	}
	names := strings.Split(search, ":")
	for i, folder := range names {
		names[i] = cmp.Or(folder, ".") + "/" + spec.Argv[0]
	}
	return names[:min(len(names), maxSearchPath)]
}

// stable reports whether no workload can change what name refers to: it is in a base path, and
// writing one of those takes a red grant.
func (c Config) stable(name string, writable bool) bool {
	return !writable && path.IsAbs(name) && path.Clean(name) == name && withinAny(name, c.Base) && !withinAny(name, sourceFolders)
}

// Resolve finds on the host the file that a worker would run for spec, so that an issuer can pin it.
// The worker decides for itself, and a difference refuses the run.
func (c Config) Resolve(spec Spec) (Executable, error) {
	granted := slices.Concat(spec.Read, spec.Write, deviceFiles(spec.Devices))
	visible := func(name string) bool {
		return (spec.inOverlay(name) || withinAny(name, c.Base) || withinOne(name, granted)) && !withinOne(name, spec.Hide)
	}
	failure := notFound(&spec)
	for _, name := range c.candidates(&spec) {
		if !path.IsAbs(name) {
			name = spec.cwd() + "/" + name
		}
		resolved, err := spec.evalLinks(name)
		if err != nil || !visible(path.Clean(name)) || !visible(resolved) {
			continue
		}
		file, err := openExecutable(spec.onHost(resolved))
		if err != nil {
			failure = notExecutable(name, err)
			continue
		}
		executable := Executable{Path: resolved}
		if c.stable(resolved, withinOne(resolved, spec.Write)) {
			executable.Sum, err = c.cachedDigest(file)
		} else {
			executable.Sum, err = digest(file, io.Discard)
		}
		return executable, cmp.Or(err, file.Close())
	}
	return Executable{}, failure
}

// openExecutable looks before it opens, so that it never opens a workload's FIFO or a device.
func openExecutable(name string) (*os.File, error) {
	var lent descriptors
	defer lent.close()
	m, err := openMount(name, 0, &lent)
	if err != nil || m.stat.Mode&unix.S_IFMT != unix.S_IFREG || m.stat.Mode&0o111 == 0 {
		return nil, cmp.Or(err, error(unix.EACCES))
	}
	return os.Open("/proc/self/fd/" + strconv.Itoa(m.fd))
}

// search adds the calls with which main looks for the command. The function gives the answer after
// the run.
func (w *Worker) search(p *stub.Program) func() (string, error) {
	names := w.pool.config.candidates(&w.spec)
	type look struct{ stat, exists, runs stub.Arg }
	looks := make([]look, len(names))
	for i, name := range names {
		text, stat := p.Text(name), stub.Put(p, unix.Statx_t{})
		looks[i] = look{stat, p.Try(unix.SYS_STATX, unix.AT_FDCWD, text, 0, unix.STATX_TYPE, stat), p.Try(unix.SYS_FACCESSAT, unix.AT_FDCWD, text, unix.X_OK)}
	}
	return func() (string, error) {
		err := notFound(&w.spec)
		for i, look := range looks {
			if p.Result(look.exists) != 0 {
				continue
			}
			if stub.Get[unix.Statx_t](p, look.stat).Mode&unix.S_IFMT == unix.S_IFREG && p.Result(look.runs) == 0 {
				return names[i], nil
			}
			err = notExecutable(names[i], unix.EACCES)
		}
		return "", err
	}
}

func notFound(spec *Spec) error {
	next := "check its name, or grant fs.read of its folder and give its path"
	if spec.Cwd == "" && spec.Overlay == nil && strings.Index(spec.Argv[0], "/") > 0 {
		next = "the cwd is the worker's empty home: pass --cwd with a granted folder"
	}
	return &Fault{CommandNotFound, fmt.Sprintf("command not found in the worker: %.200q", spec.Argv[0]), next}
}

func notExecutable(name string, err error) error {
	return &Fault{NotExecutable, fmt.Sprintf("cannot run %.200q: %v", name, err), "name a readable, executable file"}
}

// pin hashes the executable, and settles how main will run exactly those bytes.
func (w *Worker) pin(found func() (string, error), s *scope) error {
	name, err := found()
	if err != nil {
		return err
	}
	file, resolved, err := w.openInMain(name)
	if err != nil {
		return notExecutable(name, err)
	}
	defer file.Close()
	byName := func(p *stub.Program, argv, env stub.Arg) { p.Call("execute", unix.SYS_EXECVE, p.Text(name), argv, env) }
	w.Executable.Path, w.execute = resolved, byName
	config := w.pool.config
	if config.stable(resolved, s.writable(resolved)) {
		if !config.stable(name, s.writable(name)) {
			name = resolved // a link in a grant leads here, and could be pointed elsewhere
		}
		w.Executable.Sum, err = config.cachedDigest(file)
		return err
	}

	// This run or another could rewrite the file, so a private copy is mounted at its path: a
	// script's $0 and a binary's $ORIGIN stay right.
	if info, err := file.Stat(); err != nil || info.Size() > w.maxCopy() {
		return notExecutable(name, errors.New("its private copy would be larger than both 256 MiB and the memory limit"))
	}
	copied, err := w.copyExecutable(file, resolved)
	if err != nil {
		return fmt.Errorf("cannot copy the executable: %w", err)
	}
	again, _, err := w.openInMain(name)
	if err != nil {
		return notExecutable(name, err)
	}
	defer again.Close()
	if info, err := again.Stat(); err != nil || !os.SameFile(info, copied) {
		return notExecutable(name, errors.New("it was replaced while the worker started"))
	}
	magic := make([]byte, 4)
	if _, err := again.ReadAt(magic, 0); err == nil && bytes.Equal(magic, []byte("\x7fELF")) {
		// An interpreter opens a script by name, but a binary runs from the descriptor itself.
		w.execute = func(p *stub.Program, argv, env stub.Arg) {
			p.Call("execute", unix.SYS_EXECVEAT, pinnedFD, p.Text(""), argv, env, unix.AT_EMPTY_PATH)
		}
	}
	return nil
}

// openInMain has main open a regular file with its own rights, and returns it with its real path.
func (w *Worker) openInMain(name string) (*os.File, string, error) {
	var p stub.Program
	fd := p.Call("open it", unix.SYS_OPENAT, unix.AT_FDCWD, p.Text(name), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC)
	p.Call("keep it", unix.SYS_DUP3, fd, pinnedFD, unix.O_CLOEXEC)
	resolved := readLink(&p, unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(pinnedFD), unix.PathMax)
	p.Return(fd)
	if err := w.main.Run(&p); err != nil {
		return nil, "", err
	}
	file := os.NewFile(uintptr(p.Returned()[0]), name)
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxExecutableSize {
		_ = file.Close()
		return nil, "", errors.New("it is not a regular file of at most 2 GiB")
	}
	return file, resolved(), nil
}

// maxCopy bounds the private copy, which lies in memory that the worker's limit does not count.
func (w *Worker) maxCopy() int64 { return max(256<<20, w.spec.Limits.Memory) }

// copyExecutable hashes the very bytes that it writes to a tmpfs backstage, and mounts the copy at its path.
func (w *Worker) copyExecutable(file *os.File, resolved string) (os.FileInfo, error) {
	const name = backstage + "/executable"
	var create, cover stub.Program
	create.Call("mount a tmpfs", unix.SYS_MOUNT, create.Text("tmpfs"), create.Text(backstage), create.Text("tmpfs"), unix.MS_NOSUID|unix.MS_NODEV,
		create.Text(fmt.Sprintf("mode=0,size=%d", w.maxCopy())))
	fd := create.Call("create "+name, unix.SYS_OPENAT, unix.AT_FDCWD, create.Text(name), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, 0o755)
	create.Return(fd)
	create.Try(unix.SYS_CLOSE, fd)
	if err := cmp.Or(w.closed(), w.init.Run(&create)); err != nil {
		return nil, err
	}
	target := os.NewFile(uintptr(create.Returned()[0]), name)
	source, err := file.Stat()
	if err == nil {
		w.Executable.Sum, err = digest(file, target)
	}
	info, statErr := target.Stat()
	if err := cmp.Or(err, statErr, target.Close()); err != nil {
		return nil, err
	}
	// Build tools compare the times of programs.
	modified := unix.NsecToTimespec(source.ModTime().UnixNano())
	cover.Call("date the copy", unix.SYS_UTIMENSAT, unix.AT_FDCWD, cover.Text(name), stub.Put(&cover, [2]unix.Timespec{modified, modified}), 0)
	moveTo(&cover, cloneIn(&cover, name, mayRead), inside(resolved))
	return info, w.init.Run(&cover)
}
