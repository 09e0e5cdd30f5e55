package evidence

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"github.com/talos/talos/envelope"
)

// unreadable leaves the path out of the cause, since the report has it.
func unreadable(err error) *fault {
	if err == nil {
		return nil
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fail(Unreadable, envelope.Escape(err.Error()))
}

// openFile opens a regular file and returns its size. Without O_NONBLOCK, opening a FIFO would wait
// for a writer.
func openFile(path string) (*os.File, int64, *fault) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, 0, unreadable(err)
	}
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		_ = file.Close()
		return nil, 0, fail(Unreadable, "it is not a regular file")
	}
	return file, info.Size(), nil
}

func readFile(path string, limit int64) ([]byte, *fault) {
	file, size, bad := openFile(path)
	if bad != nil {
		return nil, bad
	}
	defer file.Close()
	if size > limit {
		return nil, fail(Unreadable, fmt.Sprintf("it is larger than %d MiB", limit>>20))
	}
	content := make([]byte, size)
	_, err := io.ReadFull(file, content)
	return content, unreadable(err)
}
