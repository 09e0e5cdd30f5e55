package ledger

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// openFile returns a bare descriptor: an *os.File costs several more system calls.
func openFile(path string, flags int) (int, error) {
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC|unix.O_NONBLOCK, 0o600)
	if err != nil {
		return -1, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return fd, nil
}

// transfer opens a file for one read or write.
func transfer(path string, flags int, call func(int, []byte) (int, error), data []byte) (int, error) {
	fd, err := openFile(path, flags)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	return call(fd, data)
}

// writeSynced creates a file if need be, and writes to it durably.
func writeSynced(path string, flags int, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|flags, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return cmp.Or(err, file.Sync(), file.Close())
}

// holds reports whether dir has one of these files, and errs on the side of yes.
func holds(dir string, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return !errors.Is(err, fs.ErrNotExist)
	})
}

// A fileID names a file whatever its path. The zero value stands for none.
type fileID struct{ device, inode uint64 }

func idOf(path string) fileID {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return fileID{}
	}
	return fileID{stat.Dev, stat.Ino}
}
