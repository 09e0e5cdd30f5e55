package gitguard

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// The baselines file has a line for each run that has not been disarmed: "+" and its encoded record. A line that
// starts otherwise is free for the next run. The run locks byte 1 + the line's offset, so a "+" without a lock is a
// dead supervisor's. Byte 0 is locked from reading the file to adding a line, so no workload starts unseen meanwhile.

// join calls survey with the outstanding baselines in g.others, and then adds g's own.
func (g *Guard) join(name string, survey func()) (err error) {
	fd, err := unix.Open(name, unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if errors.Is(err, unix.ENOENT) && os.MkdirAll(filepath.Dir(name), 0o700) == nil {
		fd, err = unix.Open(name, unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	}
	if err != nil {
		return err
	}
	g.baselines = os.NewFile(uintptr(fd), name)
	lock := func(command int, kind int16, at int) error {
		return unix.FcntlFlock(uintptr(fd), command, &unix.Flock_t{Type: kind, Start: int64(at), Len: 1})
	}
	if err := lock(unix.F_OFD_SETLKW, unix.F_WRLCK, 0); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lock(unix.F_OFD_SETLK, unix.F_UNLCK, 0)) }()
	data, err := io.ReadAll(g.baselines)
	if err != nil {
		return err
	}
	lines, at := slices.Collect(bytes.Lines(data[:bytes.LastIndexByte(data, '\n')+1])), 0
	for _, line := range lines {
		if other := decode(line); other != nil {
			if g.others = append(g.others, other); lock(unix.F_OFD_SETLK, unix.F_WRLCK, 1+at) == nil {
				g.fail(name, errors.Join(g.settle(other, line[:1], at), lock(unix.F_OFD_SETLK, unix.F_UNLCK, 1+at)))
			}
		}
		at += len(line)
	}
	if survey(); g.err != nil {
		return nil
	}
	own := g.encode()
	size, at := 1<<bits.Len(uint(len(own))), 0 // Few lengths, so that lines can take each other's place.
	for _, line := range append(lines, make([]byte, size)) {
		if len(line) >= size && line[0] != '+' && lock(unix.F_OFD_SETLK, unix.F_WRLCK, 1+at) == nil {
			g.line = int64(at)
			_, err := g.baselines.WriteAt([]byte(own+strings.Repeat(" ", len(line)-len(own)-1)+"\n"), g.line)
			return err
		}
		at += len(line)
	}
	return unix.EAGAIN
}

// settle disarms for a dead supervisor, whatever its folders, and only once: later hooks are the user's again.
func (g *Guard) settle(dead *Guard, mark []byte, at int) error {
	if _, err := g.baselines.ReadAt(mark, int64(at)); err != nil || mark[0] != '+' { // It may just have ended.
		return err
	}
	dead.walks = g.walks
	_, failed := dead.Disarm()
	g.disarmed, mark[0] = g.disarmed || dead.disarmed, '-'
	_, err := g.baselines.WriteAt(mark, int64(at))
	return errors.Join(failed, err)
}

// Close withdraws the baseline. Disarm does so itself; Close is for a workload that never started.
func (g *Guard) Close() {
	if g != nil && g.baselines != nil {
		if g.line >= 0 {
			_, _ = g.baselines.WriteAt([]byte("-"), g.line) // If this fails, the next run settles it.
		}
		// A child that is being forked holds the descriptor too, and would keep the line locked.
		_ = unix.FcntlFlock(g.baselines.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK})
		_ = g.baselines.Close()
	}
}

func (g *Guard) encode() string {
	body := []byte(g.only + "\x00" + strings.Join(g.writable, "\x00") + "\x00\x00")
	for key, trust := range g.record {
		body = append(append(body, key[:]...), byte(trust))
	}
	sum := sha256.Sum256(body)
	return "+" + hex.EncodeToString(append(sum[:], body...))
}

// decode returns nil for a free line, and for a torn one, whose workload never started.
func decode(line []byte) *Guard {
	data, _ := hex.AppendDecode(nil, bytes.TrimSpace(line[1:]))
	if line[0] != '+' || len(data) < sha256.Size || sha256.Sum256(data[sha256.Size:]) != digest(data) {
		return nil
	}
	head, record, _ := bytes.Cut(data[sha256.Size:], []byte{0, 0})
	paths := strings.Split(string(head), "\x00")
	g := newGuard(paths[1:], paths[0])
	for ; len(record) > sha256.Size; record = record[sha256.Size+1:] {
		g.record[digest(record)] = trust(record[sha256.Size])
	}
	return g
}
