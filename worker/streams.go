package worker

import (
	"context"
	"crypto/sha256"
	"errors"
	"hash"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	firstBuffer = 4 << 10
	bulkBuffer  = 256 << 10
	// How long a run that was ended waits for a caller who has stopped reading.
	drainGrace = 500 * time.Millisecond
)

// A meter hashes both output streams, and holds them to their shared limit.
type meter struct {
	mu     sync.Mutex
	left   int64
	cut    bool // by the limit, or by a failed write
	hashes [2]hash.Hash
	sizes  [2]int64
}

// take returns as much of chunk as the limit allows, and whether that is all of it.
func (m *meter) take(stream int, chunk []byte) ([]byte, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	fits := true
	if int64(len(chunk)) > m.left {
		chunk, m.cut, fits = chunk[:m.left], true, false
	}
	m.left -= int64(len(chunk))
	m.sizes[stream] += int64(len(chunk))
	m.hashes[stream].Write(chunk)
	return chunk, fits
}

// pump carries the standard streams. The function waits for the end of the output and describes it;
// the output is not whole if it passed the limit, could not be written, or ctx ended before the caller
// had taken it.
func (w *Worker) pump(streams Streams, end func(error)) func(context.Context) (stdout, stderr Output, whole bool) {
	input := w.pipes[0]
	if streams.Stdin == nil {
		_ = input.Close()
	} else {
		go func() {
			// Hiding WriteTo keeps the caller's file out of splice, which would hold the pipe locked.
			keys := keyboard{to: input}
			_, _ = io.Copy(&keys, struct{ io.Reader }{streams.Stdin})
			if w.spec.TTY {
				keys.end()
			}
			_ = input.Close()
		}()
	}
	m := &meter{left: w.spec.Limits.Output, hashes: [2]hash.Hash{sha256.New(), sha256.New()}}
	done := make(chan struct{}, len(m.hashes))
	for stream, to := range []io.Writer{streams.Stdout, streams.Stderr} {
		go func() {
			m.carry(stream, w.pipes[1+stream], to, end)
			if w.spec.TTY && stream == 0 {
				_ = input.Close() // the master's other descriptor: closing both hangs the terminal up
			}
			done <- struct{}{}
		}()
	}
	return func(ctx context.Context) (stdout, stderr Output, whole bool) {
		whole = true
		for range m.hashes {
			select {
			case <-done:
			case <-ctx.Done():
				select {
				case <-done:
				case <-time.After(drainGrace):
					whole = false
				}
			}
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		output := func(stream int) Output { return Output{[sha256.Size]byte(m.hashes[stream].Sum(nil)), m.sizes[stream]} }
		return output(0), output(1), whole && !m.cut
	}
}

func (m *meter) carry(stream int, from *os.File, to io.Writer, end func(error)) {
	buffer := make([]byte, firstBuffer)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return // the end: EOF from a pipe, EIO from a terminal
		}
		chunk, fits := m.take(stream, buffer[:n])
		if !fits {
			end(Ending{"output", ExitLimit})
		}
		if to != nil {
			if _, err := to.Write(chunk); errors.Is(err, unix.EPIPE) {
				_ = from.Close() // the workload gets SIGPIPE, as it would without talos
			} else if err != nil {
				// The workload's own write succeeded, so it would report success with its output lost.
				m.mu.Lock()
				m.cut = true
				m.mu.Unlock()
				end(err)
				return
			}
		}
		if !fits {
			return
		}
		if n == firstBuffer && len(buffer) == firstBuffer {
			buffer = make([]byte, bulkBuffer)
			if conn, err := from.SyscallConn(); err == nil {
				_ = conn.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, bulkBuffer) })
			}
		}
	}
}
