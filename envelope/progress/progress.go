// Package progress tells a person at a terminal that slow work goes on. Any package may Count its work.
// Nothing shows unless the command line has called Start, and the line holds no text but talos's own.
package progress

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/term"
)

const (
	delay    = time.Second // shorter work shows nothing
	interval = 250 * time.Millisecond
)

// A Unit is a kind of work that can be counted.
type Unit int32

// The units.
const (
	PathsRead Unit = iota + 1
	PathsWritten
	PathsCompared
	Entries
	Bundles
	Rows
	Checks
)

var (
	names  = [...]string{"", "paths read", "paths written", "paths compared", "log entries read", "bundles done", "rows copied", "checks begun"}
	counts [len(names)]atomic.Int64
	latest atomic.Int32
)

// Count notes one more piece of work. The line shows the unit that was counted last.
func Count(unit Unit) {
	counts[unit].Add(1)
	latest.Store(int32(unit))
}

// line is the one line that a process shows.
var line struct {
	sync.Mutex
	to    io.Writer // nil unless it is started
	timer *time.Timer
	width int // of what stands on the terminal
}

// Start keeps a line on standard error up to date, if that is a terminal, until Stop. Call it after any prompt.
func Start(command string) {
	if fd := int(os.Stderr.Fd()); term.IsTerminal(fd) {
		start(os.Stderr, command, func() int { return room(fd) })
	}
}

// room returns how many characters fit without a line break. A job in the background has none.
func room(fd int) int {
	if inBackground(fd) {
		return 0
	}
	if columns, _, err := term.GetSize(fd); err == nil && columns > 0 {
		return columns - 1
	}
	return 79
}

func start(to io.Writer, command string, room func() int) {
	Stop()
	line.Lock()
	defer line.Unlock()
	began := time.Now()
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		line.Lock()
		defer line.Unlock()
		if line.timer != timer {
			return
		}
		text := fmt.Sprintf("%s: %d s", command, time.Since(began)/time.Second)
		if unit := latest.Load(); unit != 0 {
			text += fmt.Sprintf(", %d %s", counts[unit].Load(), names[unit])
		}
		most := room()
		if line.width = min(max(line.width, len(text)), most); most > 0 {
			fmt.Fprintf(to, "\r%-*.*s", line.width, line.width, text)
		}
		timer.Reset(interval)
	})
	line.to, line.timer = to, timer
}

// Stop erases the line. Call it before anything else is written to the terminal.
func Stop() {
	line.Lock()
	defer line.Unlock()
	if line.timer == nil {
		return
	}
	if line.timer.Stop(); line.width > 0 {
		fmt.Fprint(line.to, "\r", strings.Repeat(" ", line.width), "\r")
	}
	line.to, line.timer, line.width = nil, nil, 0
}

// Stdout is standard output for work that prints as it goes. Output that may reach the terminal, if only
// through a pager, takes the place of the line.
func Stdout() io.Writer {
	if info, err := os.Stdout.Stat(); err == nil && info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) == 0 && !term.IsTerminal(int(os.Stdout.Fd())) {
		return os.Stdout
	}
	return stopping{}
}

type stopping struct{}

func (stopping) Write(output []byte) (int, error) {
	Stop()
	return os.Stdout.Write(output)
}
