package ledger

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/talos/talos/envelope"
)

// A mainFile reads the header of ledger.db past the WAL. The WAL outlives processes, and an old or
// foreign file put under it would look current to SQLite while most of its pages are not.
type mainFile struct {
	id   fileID
	fd   int
	path string
}

// mainFiles holds one descriptor for each ledger.db that the process has opened. None is ever
// closed, since that would drop the POSIX locks of every SQLite connection to the file.
var mainFiles = struct {
	sync.Mutex
	fds map[fileID]int
}{fds: map[fileID]int{}}

// checkLocal refuses a folder that other machines may have mounted. SQLite's WAL is shared through
// memory, so each of them could consume the same envelope.
func checkLocal(dir string) error {
	var disk unix.Statfs_t
	_ = unix.Statfs(dir, &disk) // opening the file says more about a failure
	switch disk.Type {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.AFS_SUPER_MAGIC, unix.AFS_FS_MAGIC:
		return envelope.Refuse(envelope.LedgerUnavailable, envelope.Quote(dir)+" is on a network file system, where SQLite cannot keep an envelope from running twice",
			"name a folder on a local disk with --state or TALOS_STATE")
	}
	return nil
}

func openMain(dir string) (mainFile, error) {
	if err := checkLocal(dir); err != nil {
		return mainFile{}, err
	}
	mainFiles.Lock()
	defer mainFiles.Unlock()
	path := filepath.Join(dir, dbName)
	id := idOf(path)
	if fd, ok := mainFiles.fds[id]; ok {
		return mainFile{id, fd, path}, nil
	}
	fd, err := openFile(path, unix.O_RDONLY)
	if errors.Is(err, fs.ErrNotExist) {
		return mainFile{}, errMissing(dir)
	} else if err != nil {
		return mainFile{}, refusal(err)
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return mainFile{}, refusal(err)
	}
	id = fileID{stat.Dev, stat.Ino}
	mainFiles.fds[id] = fd
	return mainFile{id, fd, path}, nil
}

// stamp reads application_id and user_version: https://sqlite.org/fileformat.html#the_database_header.
func (f mainFile) stamp() (stamp, error) {
	header := make([]byte, 100)
	n, err := unix.Pread(f.fd, header, 0)
	if err != nil {
		return stamp{}, refusal(err)
	}
	if n < len(header) || !bytes.HasPrefix(header, []byte("SQLite format 3\x00")) {
		return stamp{}, errCorrupt(dbName + " is not a database")
	}
	return stamp{binary.BigEndian.Uint32(header[68:]), serial(binary.BigEndian.Uint32(header[60:]))}, nil
}

// connect opens the database and its WAL.
func (f mainFile) connect() (*conn, error) {
	c, err := dial(f.path)
	if err != nil && c != nil {
		f.disconnect(c)
	}
	return c, err
}

// disconnect closes c and leaves the files as they are. The last connection to close would fold the
// WAL into a file that it may not belong to, after which an old file would look current. SQLite
// does that only if it can lock the file, so a read lock stands in its way.
func (f mainFile) disconnect(c *conn) {
	mainFiles.Lock()
	defer mainFiles.Unlock()
	if lockRange(f.fd, unix.F_RDLCK, 0, 0) == nil { // otherwise c stays open until the process ends
		_ = c.close()
		_ = lockRange(f.fd, unix.F_UNLCK, 0, 0)
	}
}
