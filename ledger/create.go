package ledger

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
)

// Create makes an empty ledger with a random audience in the folder dir. It overwrites nothing. If
// it is interrupted, no ledger opens there until it is called again.
func Create(dir string) error {
	dir, err := filepath.Abs(dir)
	if err := cmp.Or(err, checkLocal(dir)); err != nil {
		return refusal(err)
	}
	unlock, err := lockWriter(dir, lockWait)
	if err != nil {
		return err
	}
	defer unlock()
	switch {
	case holds(dir, dbName) && !holds(dir, markName) && holds(dir, markName+newSuffix):
		return install(dir, markName)
	case holds(dir, dbName, walName, markName, revokedName, corruptName, FleetFile):
		return errOccupied(dir)
	}
	return build(dir, func(*tx) {})
}

func errOccupied(dir string) error {
	return envelope.Refuse(envelope.BadState, envelope.Quote(dir)+" holds a ledger already, or what is left of one",
		"use it as it is, or run `talos ledger recover`")
}

// build makes a new database whose first commit holds what fill writes, and puts it and its mark in
// place. The caller holds the write lock.
func build(dir string, fill func(*tx)) error {
	path := filepath.Join(dir, dbName+newSuffix)
	for _, suffix := range []string{"", "-wal", "-shm", "-journal"} {
		if err := os.Remove(path + suffix); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return refusal(err)
		}
	}
	// SQLite gives its other files the mode of this one.
	if err := writeSynced(path, os.O_EXCL, nil); err != nil {
		return refusal(err)
	}
	c, err := dial(path)
	if c != nil {
		defer c.raw.Close()
	}
	if err != nil {
		return err
	}
	t := &tx{conn: c, storage: local{c}, head: head{stamp: stamp{tag: uint32(randomID())}, audience: envelope.NewID()}}
	t.exec(fmt.Sprintf("BEGIN IMMEDIATE; PRAGMA application_id=%d; %s", int32(t.tag), schema))
	t.exec("INSERT INTO head(version, tag) VALUES(?, ?)", int64(schemaVersion), int64(t.tag))
	fill(t)
	t.commit()
	t.exec("PRAGMA wal_checkpoint(TRUNCATE)") // closing would too, but would not report a failure
	if err := cmp.Or(c.finish(nil), c.close()); err != nil {
		return err
	}
	return installMark(dir, t.markAt(t.serial), dbName, markName)
}

// installMark stages m, and installs the named files, which include it.
func installMark(dir string, m mark, names ...string) error {
	if err := writeSynced(filepath.Join(dir, markName+newSuffix), os.O_TRUNC, m.encode()); err != nil {
		return refusal(err)
	}
	return install(dir, names...)
}

// install puts staged files in place, durably and in order.
func install(dir string, names ...string) error {
	for _, name := range names {
		path := filepath.Join(dir, name)
		if err := os.Rename(path+newSuffix, path); err != nil {
			return refusal(err)
		}
		if err := disk.Sync(dir); err != nil {
			return refusal(err)
		}
	}
	return nil
}
