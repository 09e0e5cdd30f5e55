package ledger

import (
	"errors"

	"github.com/mattn/go-sqlite3"

	"github.com/talos/talos/envelope"
)

const (
	restoreOrRecover = "put the current ledger files back, or run `talos ledger recover`"
	authorizeAgain   = "authorize the operation again"
	reportBug        = "report this as a bug"
)

var errClosed = envelope.Refuse(envelope.LedgerUnavailable, "the ledger is closed", "open it again")

var errMoved = envelope.Refuse(envelope.BadState, dbName+" was migrated to a fleet, and consumes nothing any more",
	"use the state folder that has "+FleetFile+", or repeat `talos ledger migrate` if that was interrupted")

func errMissing(dir string) error {
	next := "run `talos init`"
	if holds(dir, "trust.json") { // a state, for which init makes no second ledger
		next = "restore a backup if you have one, then run `talos ledger recover`"
	}
	return envelope.Refuse(envelope.LedgerMissing, "there is no ledger in "+envelope.Quote(dir), next)
}

func errForeign(cause string) error {
	return envelope.Refuse(envelope.LedgerForeign, cause, restoreOrRecover)
}

func errRolledBack(cause string) error {
	return envelope.Refuse(envelope.LedgerRolledBack, "an older ledger was put back: "+cause, restoreOrRecover)
}

func errCorrupt(cause string) error {
	return envelope.Refuse(envelope.LedgerCorrupt, "the ledger is corrupt: "+envelope.Escape(cause),
		"restore a backup if you have one, then run `talos ledger recover`")
}

// refusal gives an error of SQLite or of the kernel its reason.
func refusal(err error) error {
	if _, ok := errors.AsType[*envelope.Refusal](err); ok || err == nil {
		return err
	}
	if e, ok := errors.AsType[sqlite3.Error](err); ok {
		switch e.Code {
		case sqlite3.ErrCorrupt, sqlite3.ErrNotADB, sqlite3.ErrConstraint, sqlite3.ErrError: // the last: a table is gone
			return errCorrupt(err.Error())
		}
		if e.ExtendedCode == sqlite3.ErrIoErrShortRead {
			return errCorrupt("one of its files was cut short")
		}
	}
	return envelope.Refuse(envelope.LedgerUnavailable, "the ledger cannot be used: "+envelope.Escape(err.Error()),
		"check that the folder is writable and its disk has room, then try again")
}
