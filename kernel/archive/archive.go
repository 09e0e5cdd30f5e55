// Package archive keeps the evidence folder in step with the ledger: it exports the log, writes lost
// bundles again, and moves old ones out. It signs checkpoints, so it trusts the ledger only after
// verifying it.
package archive

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// A Store is a state folder whose ledger has verified.
type Store struct {
	dir      state.Dir
	log      *ledger.Ledger
	verifier evidence.Verifier
	keys     map[string]*envelope.PrivateKey // evidence keys by id; nil for one that is gone
}

// Open verifies the ledger of dir.
func Open(dir state.Dir, log *ledger.Ledger) (*Store, error) {
	trust, err := dir.Trust()
	if err != nil {
		return nil, err
	}
	if _, err := log.Verify(); err != nil {
		return nil, err
	}
	return &Store{dir, log, evidence.Verifier{Trust: trust}, map[string]*envelope.PrivateKey{}}, nil
}

// bundle returns the name of a stored bundle below the evidence folder, and its content.
func (s *Store) bundle(stored ledger.Stored, archives ...string) (name string, content []byte, err error) {
	progress.Count(progress.Bundles)
	record, err := evidence.ReadRecord(stored.DSSE)
	if err != nil {
		return "", nil, fmt.Errorf("the stored bundle of entry %d cannot be read: %w", stored.Index, err)
	}
	name = evidence.FileName(stored.Index, record.Leaf)
	key, known := s.keys[record.Signer]
	if !known {
		key, _ = s.dir.EvidenceKeyByID(record.Signer)
		s.keys[record.Signer] = key
	}
	if key != nil {
		content, err = evidence.Bundle(key, stored.DSSE, evidence.Inclusion(stored.Inclusion))
		return name, content, err
	}
	// Without its key there is only a file, if one is sound.
	for _, folder := range append(archives, s.dir.Path(state.Evidence)) {
		content, _ = state.ReadFile(filepath.Join(folder, name), evidence.MaxBundleSize)
		if bytes.HasPrefix(content, stored.DSSE[:len(stored.DSSE)-1]) && s.verifier.Verify(content).Status == evidence.Verified {
			return name, content, nil
		}
	}
	return name, nil, nil
}

// A Tally counts what Rebuild or Archive did.
type Tally struct {
	Written  int `json:"written"`  // bundle files
	Logged   int `json:"logged"`   // verdicts from a time when the ledger was down
	Unlogged int `json:"unlogged"` // such verdicts that the log cannot take
	Keyless  int `json:"keyless"`  // bundles that are lost, and whose evidence key is gone
}

// Archive moves the bundles dated before a time to the folder to. Each is written there from the
// ledger's copy and synced before the evidence folder and the ledger let go of it. If it is
// interrupted, call it again.
func (s *Store) Archive(to string, before time.Time) (tally Tally, err error) {
	if err := s.makeOutside(to); err != nil {
		return tally, err
	}
	const batchSize = 1024
	var names []string
	var indexes []int64
	release := func() error {
		if err := syncAll(to); err != nil || len(names) == 0 {
			return err
		}
		for _, name := range names {
			if err := os.Remove(s.dir.Path(state.Evidence, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		err := s.log.Forget(indexes...)
		tally.Written, names, indexes = tally.Written+len(names), nil, nil
		return err
	}
	for stored, err := range s.log.Bundles() {
		leaf, leafErr := envelope.ParseLeaf(stored.Leaf)
		if err := cmp.Or(err, leafErr); err != nil {
			return tally, err
		}
		if leaf.Time >= before.UnixMilli() {
			continue
		}
		name, content, err := s.bundle(stored, to)
		if err != nil {
			return tally, err
		} else if content == nil {
			tally.Keyless++
			continue
		}
		if err := disk.Replace(filepath.Join(to, name), content, false); err != nil {
			return tally, err
		}
		if sameFile(filepath.Join(to, name), s.dir.Path(state.Evidence, name)) {
			return tally, errInside // by a link or a mount: removing the one would remove the other
		}
		if names, indexes = append(names, name), append(indexes, stored.Index); len(names) == batchSize {
			if err := release(); err != nil {
				return tally, err
			}
		}
	}
	err = release()
	return tally, err
}

var errInside = envelope.Refuse(envelope.BadInput, "the folder lies in the state folder", "name one outside it")

func (s *Store) makeOutside(folder string) error {
	absolute, err := filepath.Abs(folder)
	if err != nil {
		return err
	}
	if policy.Within(state.RealPath(absolute), string(s.dir)) {
		return errInside
	}
	return os.MkdirAll(folder, 0o700)
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// syncAll syncs the folder's whole file system, which costs less than a sync for each file.
func syncAll(folder string) error {
	file, err := os.Open(folder)
	if err != nil {
		return err
	}
	defer file.Close()
	// Some network file systems pass on only the second.
	return cmp.Or(unix.Syncfs(int(file.Fd())), file.Sync())
}
