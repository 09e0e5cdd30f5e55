package layer

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"golang.org/x/sys/unix"
)

func (d *Draft) calls() string { return d.lock.folder + "/calls" }

// Begin records durably that a call, named by one word, is about to change a lasting draft.
func (d *Draft) Begin(call string) error {
	file, err := os.OpenFile(d.calls(), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if folder := d.lock.folder; err == nil && info.Size() == 0 {
		err = cmp.Or(disk.Sync(folder+"/marker"), disk.Sync(folder), disk.Sync(folder+"/.."), disk.Sync(folder+"/../.."))
	}
	if err == nil {
		_, err = file.WriteString("\n" + call) // a torn word before it stays apart
	}
	return cmp.Or(err, file.Sync())
}

// Calls returns the words that Begin was given.
func (d *Draft) Calls() ([]string, error) {
	text, err := os.ReadFile(d.calls())
	if os.IsNotExist(err) {
		return nil, nil
	}
	return strings.Fields(string(text)), err
}

// NotePublished records that a layer holds the edits of every call so far, which lets the draft expire.
func (d *Draft) NotePublished() {
	if calls, err := os.ReadFile(d.calls()); err == nil {
		_ = os.WriteFile(d.lock.folder+"/published", []byte(envelope.Sum(calls)), 0o600) // without it the draft only stays
	}
}

// unpublished reports whether the draft in folder may hold an edit that no layer has.
func unpublished(folder string) bool {
	calls, err := os.ReadFile(folder + "/calls")
	if os.IsNotExist(err) || readMarker(folder) == (marker{}) {
		return false
	}
	noted, _ := os.ReadFile(folder + "/published")
	changes, err := os.ReadDir(folder + "/upper")
	return string(noted) != string(envelope.Sum(calls)) && (err != nil || len(changes) > 0)
}

// Past either, one sync of the whole file system is the cheaper way.
const (
	maxSyncSeen    = 4096
	maxSyncChanged = 32
)

// Sync makes durable what has changed since Begin. The draft's worker must have ended.
func (d *Draft) Sync() error {
	var begun, stat unix.Stat_t
	if err := unix.Stat(d.calls(), &begun); err != nil {
		return err
	}
	var seen, changed int
	err := filepath.WalkDir(d.upper(), func(name string, entry fs.DirEntry, err error) error {
		if seen++; err != nil || seen > maxSyncSeen || changed > maxSyncChanged {
			return errors.ErrUnsupported
		}
		if entry.Type()&^fs.ModeDir != 0 {
			return nil // a link or a whiteout is synced with its folder
		}
		if err := unix.Lstat(name, &stat); err != nil || stat.Ctim.Nano() < begun.Ctim.Nano() {
			return err
		}
		changed++
		return disk.Sync(name)
	})
	if err != nil { // as also for a mode or a depth that keeps the walk out
		return unix.Syncfs(int(d.lock.file.Fd()))
	}
	return nil
}

// What a run must leave free on the draft's file system, or half of what it found if that is less.
const (
	spareBytes  = 1 << 30
	spareInodes = 1 << 16
)

// WatchRoom calls full if the draft's file system runs short before ctx ends. It asks the file system,
// since a workload can keep its files from a walk: by their mode, or by holding them open unnamed.
func (d *Draft) WatchRoom(ctx context.Context, full func()) {
	var found, now unix.Statfs_t
	folder := filepath.Dir(d.lock.folder)
	if unix.Statfs(folder, &found) != nil {
		full()
		return
	}
	blocks, inodes := min(spareBytes/uint64(max(found.Bsize, 1)), found.Bavail/2), min(spareInodes, found.Ffree/2)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(50 * time.Millisecond):
				if unix.Statfs(folder, &now) != nil || now.Bavail < blocks || now.Ffree < inodes {
					full()
					return
				}
			}
		}
	}()
}

// FreeRoom empties the files of a draft that will be removed. Removing them frees nothing until the
// kernel has let go of the overlay. The draft's worker must have ended.
func (d *Draft) FreeRoom() {
	_ = filepath.WalkDir(d.upper(), func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type()&^fs.ModeDir == 0 {
			_, _ = os.Chmod(name, 0o700), os.Truncate(name, 0) // the walk reads a folder only after this
		}
		return nil
	})
}
