package worker

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// digest hashes a file while it copies it.
func digest(file *os.File, duplicate io.Writer) ([sha256.Size]byte, error) {
	hash := sha256.New()
	_, err := io.Copy(io.MultiWriter(hash, duplicate), io.LimitReader(file, maxExecutableSize))
	return [sha256.Size]byte(hash.Sum(nil)), err
}

// cachedDigest is digest for a file that no workload can write. Hashing a large interpreter costs
// many times the whole worker. An entry is a link whose target is the file's state and digest, so it
// is read in one call and never seen half written.
func (c Config) cachedDigest(file *os.File) (sum [sha256.Size]byte, err error) {
	const settled = 2 * time.Second // a change in the same tick would keep the ctime
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return sum, err
	}
	if c.DigestCache == "" || time.Since(time.Unix(stat.Ctim.Unix())) < settled {
		return digest(file, io.Discard)
	}
	entry := filepath.Join(c.DigestCache, fmt.Sprintf("%x-%x", stat.Dev, stat.Ino))
	state := fmt.Sprintf("%x-%x-%x-", stat.Size, stat.Ctim.Nano(), stat.Mtim.Nano())
	if known, _ := os.Readlink(entry); len(known) == len(state)+2*len(sum) && known[:len(state)] == state {
		if _, err := hex.Decode(sum[:], []byte(known[len(state):])); err == nil {
			return sum, nil
		}
	}
	if sum, err = digest(file, io.Discard); err == nil {
		// A cache that cannot be written only costs time.
		_, _ = os.MkdirAll(c.DigestCache, 0o700), os.Remove(entry)
		_ = os.Symlink(state+hex.EncodeToString(sum[:]), entry)
	}
	return sum, err
}
