// Package worker confines and runs one plain Spec, and reports what it measured. It knows no key,
// envelope or ledger: it trusts that the Spec was authorised, and nothing that the workload does.
//
// A worker is two stubs (see package stub) in seven new namespaces. Init is PID 1: it builds the
// root, and later reaps. Main is PID 2: it gives up every privilege, and becomes the workload.
//
//	Pool.Fill     builds blank workers, which have a root but no grant and no request
//	Pool.Start    scopes one to a Spec, pins the executable and measures the controls
//	Worker.Run    releases the request, once
package worker

import (
	"crypto/sha256"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/worker/egress"
	"github.com/talos/talos/worker/filter"
)

// Home is the worker's private home folder.
const Home = "/talos/home"

// Config is what all workers of a pool share.
type Config struct {
	Base           []string // host paths, or globs, that every worker may read
	Path           string   // the default PATH
	ScratchBytes   int64    // /tmp, Home and /dev/shm together
	UID            int      // the workload's host uid under a root supervisor
	RequireCgroup  bool
	CgroupParent   string
	MinLandlockABI int
	CloseLocalhost bool   // the workload may bind no TCP port, and connect only to granted ones
	DigestCache    string // a folder that no worker can write
	Baselines      string // a file that no worker can reach; a write grant needs it
}

// Action says what a worker does.
type Action string

// The actions.
const (
	Command    Action = "argv"
	ReadFile   Action = "read_file"
	WriteFile  Action = "write_file"
	DeleteFile Action = "delete_file"
	ListDir    Action = "list_dir"
)

// Spec is one operation and all that it may touch. Paths are canonical.
type Spec struct {
	Action Action
	Argv   []string
	Env    map[string]string
	Cwd    string // default: RefFolder with an Overlay, else Home
	TTY    bool

	Path    string // of a file action
	Content []byte

	Read, Write    []string
	Hide, ReadOnly []string          // exceptions inside Read, Write and the base paths
	StandIns       map[string]string // files in them, and what the workload reads in their place
	Devices        []Device
	Overlay        *Overlay
	Limits         Limits

	Network *egress.Config    // nil: no relay. With nothing allowed, the relay only observes
	Files   map[string][]byte // small and read-only, by their path directly in /talos
}

// A Device is a set of nodes that a worker may open.
type Device struct {
	Nodes, Read []string // globs
	Ioctls      []filter.Ioctl
	Exclusive   bool
	Block       bool // a node may be a block device
}

// Limits bound a run.
type Limits struct {
	Timeout              time.Duration
	Memory, Pids, Output int64
}

// Streams connect a run to its caller. A nil Stdin is empty; nil outputs are only hashed.
type Streams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Sizes          <-chan Size // of the terminal; one that is waiting applies before the start
}

// Size is the size of a terminal.
type Size struct{ Rows, Columns uint16 }

// SendTo puts s in a channel of capacity one that has no other sender, in place of an outdated size.
func (s Size) SendTo(sizes chan Size) {
	select {
	case <-sizes:
	default:
	}
	sizes <- s
}

// An Ending says why a run ended. As the cause of a cancelled context, it ends a run that way.
type Ending struct {
	By       string
	ExitCode int
}

func (e Ending) Error() string { return "ended by " + e.By }

// ExitLimit is the exit code of a run that talos ended.
const ExitLimit = 124

// Outcome is what a run did.
type Outcome struct {
	Ending
	CPU            time.Duration
	PeakMemory     int64
	Stdout, Stderr Output
	Flags          []string
	Network        *egress.Report // nil without a relay
}

// Output describes the bytes of one stream.
type Output struct {
	Sum   [sha256.Size]byte
	Bytes int64
}

// within reports whether name is folder or lies below it.
func within(name, folder string) bool {
	rest, found := strings.CutPrefix(name, folder)
	return found && (rest == "" || rest[0] == '/' || folder == "/")
}

// withinOne reports whether name is within one of the folders, taken literally.
func withinOne(name string, folders []string) bool {
	return slices.ContainsFunc(folders, func(folder string) bool { return within(name, folder) })
}

// withinAny reports whether name is within one of the folders, which may be globs.
func withinAny(name string, globs []string) bool {
	for ; len(name) > 1; name = path.Dir(name) {
		for _, glob := range globs {
			if matched, _ := path.Match(glob, name); matched {
				return true
			}
		}
	}
	return false
}
