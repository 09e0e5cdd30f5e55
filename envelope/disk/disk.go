// Package disk writes talos's own files so that a crash leaves them whole. It trusts their folders.
package disk

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Replace replaces a private file in one step, and makes its folder if need be.
func Replace(name string, data []byte, durable bool) error {
	folder := filepath.Dir(name)
	file, err := os.CreateTemp(folder, ".new-")
	if errors.Is(err, fs.ErrNotExist) && os.MkdirAll(folder, 0o700) == nil {
		file, err = os.CreateTemp(folder, ".new-")
	}
	if err != nil {
		return err
	}
	if _, err = file.Write(data); err == nil && durable {
		err = file.Sync()
	}
	if err = cmp.Or(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), name)
	}
	if err != nil {
		_ = os.Remove(file.Name())
	} else if durable {
		err = Sync(folder)
	}
	return err
}

// Sync makes a file's content durable, or a folder's names.
func Sync(name string) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	return cmp.Or(file.Sync(), file.Close())
}
