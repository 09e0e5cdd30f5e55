package ledger

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/mattn/go-sqlite3"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
)

// Backup writes one snapshot of the database to a new file, while others go on using the ledger.
// The file appears only when the snapshot has verified, and is complete and synced.
func (l *Ledger) Backup(file string) error {
	if InFleet(l.dir) {
		return envelope.Refuse(envelope.BadInput, "a fleet's ledger is in its database, and no file holds it",
			"back that up with pg_dump --schema=talos or pg_basebackup, and keep a copy of "+FleetFile+" and "+revokedName)
	}
	failed := func(err error) error {
		return envelope.Refuse(envelope.BadInput, "cannot write the backup "+envelope.Quote(file)+": "+envelope.Escape(err.Error()),
			"name a new file in a writable folder with room for it")
	}
	path, err := filepath.Abs(file)
	if err != nil {
		return failed(err)
	}
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		return failed(cmp.Or(err, fs.ErrExist))
	}
	staged, err := os.CreateTemp(filepath.Dir(path), ".talos-backup-")
	if err != nil {
		return failed(err)
	}
	defer os.Remove(staged.Name())
	defer staged.Close()
	return l.scanVerified(func(t *tx) error {
		err := copyPages(t.raw, staged.Name())
		if err == nil {
			err = staged.Sync()
		}
		if err == nil {
			err = os.Link(staged.Name(), path) // unlike a rename, it replaces nothing
		}
		if err = cmp.Or(err, disk.Sync(filepath.Dir(path))); err != nil {
			return failed(err)
		}
		return nil
	})
}

// copyPages keeps each page in its place. VACUUM INTO would not, and its copy, put back under the
// WAL of the same moment, would pass for current and be garbage.
func copyPages(source *sqlite3.SQLiteConn, path string) error {
	target, err := dialRaw(path, "_journal=OFF&_sync=OFF")
	if err != nil {
		return err
	}
	defer target.Close()
	backup, err := target.Backup("main", source, "main")
	if err != nil {
		return err
	}
	done, err := backup.Step(-1)
	if err == nil && !done {
		err = errors.New("the database is busy")
	}
	return cmp.Or(err, backup.Finish())
}
