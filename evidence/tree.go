package evidence

import "golang.org/x/mod/sumdb/tlog"

// A merkleTree holds the hashes of a log in memory, 64 bytes for each leaf. Package tlog fails only
// when its reader does, and this one does not.
type merkleTree struct {
	size   int64
	hashes []tlog.Hash
}

func (t *merkleTree) ReadHashes(indexes []int64) ([]tlog.Hash, error) {
	hashes := make([]tlog.Hash, len(indexes))
	for i, index := range indexes {
		hashes[i] = t.hashes[index]
	}
	return hashes, nil
}

func (t *merkleTree) add(leaf []byte) {
	hashes, _ := tlog.StoredHashes(t.size, leaf, t)
	t.size, t.hashes = t.size+1, append(t.hashes, hashes...)
}

// at returns the tree as it was at an earlier size, or at this one.
func (t *merkleTree) at(size int64) tlog.Tree {
	root, _ := tlog.TreeHash(size, t)
	return tlog.Tree{N: size, Hash: root}
}

func (t *merkleTree) holds(index int64, leaf []byte) bool {
	return t.hashes[tlog.StoredHashIndex(0, index)] == tlog.RecordHash(leaf)
}
