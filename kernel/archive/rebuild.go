package archive

import (
	"bytes"
	"cmp"
	"errors"
	"io/fs"
	"os"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
)

// unlogged is where the kernel puts a bundle that the ledger did not take, as <digest>.json.
const unlogged = "unlogged"

// Unlogged returns the files of the bundles that were written while the ledger was down.
func Unlogged(dir state.Dir) (files []string, err error) {
	entries, err := os.ReadDir(dir.Path(state.Evidence, unlogged))
	for _, entry := range entries {
		if entry.Type().IsRegular() && strings.HasSuffix(entry.Name(), ".json") {
			files = append(files, dir.Path(state.Evidence, unlogged, entry.Name()))
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return files, err
}

// Rebuild writes each stored bundle whose file is missing or damaged, and then logs the refusals that
// were made while the ledger was down.
func (s *Store) Rebuild() (tally Tally, err error) {
	for stored, err := range s.log.Bundles() {
		if err == nil {
			err = s.restore(stored, &tally)
		}
		if err != nil {
			return tally, err
		}
	}
	files, err := Unlogged(s.dir)
	for _, file := range files {
		if err := s.logLate(file, &tally); err != nil {
			return tally, err
		}
	}
	if tally.Written > 0 {
		err = cmp.Or(err, syncAll(s.dir.Path(state.Evidence)))
	}
	return tally, err
}

func (s *Store) restore(stored ledger.Stored, tally *Tally) error {
	name, content, err := s.bundle(stored)
	if err != nil {
		return err
	} else if content == nil {
		tally.Keyless++
		return nil
	}
	file := s.dir.Path(state.Evidence, name)
	if found, _ := state.ReadFile(file, evidence.MaxBundleSize); !bytes.Equal(found, content) {
		if err := disk.Replace(file, content, false); err != nil {
			return err
		}
		tally.Written++
	}
	// A commit that reported a failure may have taken hold, and then the bundle lies there too.
	if err := os.Remove(s.dir.Path(state.Evidence, unlogged, envelope.Sum(stored.DSSE).Hex()+".json")); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// logLate leaves alone what is not this host's, and the verdict of a consumption: that run is closed
// as outcome_unknown, and has no second verdict.
func (s *Store) logLate(file string, tally *Tally) error {
	content, _ := state.ReadFile(file, evidence.MaxBundleSize)
	record, err := evidence.ReadRecord(content)
	if err == nil {
		_, err = s.dir.EvidenceKeyByID(record.Signer)
	}
	sound := err == nil && s.verifier.Verify(content).Status == evidence.Incomplete
	if !sound || record.Consumed || file != s.dir.Path(state.Evidence, unlogged, record.Leaf.Bundle.Hex()+".json") {
		tally.Unlogged++
		return nil
	}
	inclusion, err := s.log.Record(record.Leaf, record.DSSE, nil)
	if err != nil {
		return err
	}
	tally.Logged++
	return s.restore(ledger.Stored{Inclusion: inclusion, DSSE: record.DSSE}, tally)
}
