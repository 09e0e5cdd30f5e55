package archive

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/mod/sumdb/tlog"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/state"
)

var errRecovered = envelope.Refuse(envelope.AudienceMismatch, "the ledger was recovered during the export", "export it again, to a new folder")

// Export writes the log, its checkpoint and every policy that was in force to a new or empty folder.
func (s *Store) Export(to string) (tlog.Tree, error) {
	if entries, _ := os.ReadDir(to); len(entries) > 0 {
		return tlog.Tree{}, envelope.Refuse(envelope.BadInput, envelope.Quote(to)+" is not empty", "name a new folder for each export")
	}
	key, keyErr := s.dir.Key(state.EvidenceKey)
	before, err := s.log.Head()
	if err := cmp.Or(keyErr, err); err != nil {
		return tlog.Tree{}, err
	}
	if err := s.makeOutside(to); err != nil {
		return tlog.Tree{}, err
	}
	tree, err := evidence.WriteLog(to, key, before.Audience, func(yield func([]byte, error) bool) {
		for leaf, err := range s.log.Leaves() {
			if !yield(leaf.Data, err) {
				return
			}
		}
		if after, err := s.log.Head(); err != nil || after.Audience != before.Audience {
			yield(nil, cmp.Or(err, errRecovered))
		}
	})
	if err != nil {
		return tlog.Tree{}, err
	}
	// A policy is kept before anything is judged by it, so these cover every leaf.
	if err := os.CopyFS(filepath.Join(to, state.Policies), os.DirFS(s.dir.Path(state.Policies))); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return tlog.Tree{}, err
	}
	return tree, syncAll(to)
}
