package evidence

import (
	"bufio"
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"

	"golang.org/x/mod/sumdb/tlog"

	"github.com/talos/talos/envelope"
)

// The files of an exported log.
const (
	formatFile     = "format"
	leavesFile     = "leaves.jsonl"
	checkpointFile = "checkpoint"

	logFormat = "talos log 1"
)

// WriteLog exports a log for auditors, given all its leaves in order. It makes dir if need be, and
// overwrites nothing. The checkpoint comes last, so an export that was cut short never verifies.
func WriteLog(dir string, key *envelope.PrivateKey, audience string, leaves iter.Seq2[[]byte, error]) (tlog.Tree, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return tlog.Tree{}, err
	}
	if err := createFile(dir, formatFile, only([]byte(logFormat+"\n"), nil)); err != nil {
		return tlog.Tree{}, err
	}
	var tree merkleTree
	err := createFile(dir, leavesFile, func(out *bufio.Writer) error {
		for leaf, err := range leaves {
			if err != nil {
				return err
			}
			if _, err := envelope.ParseLeaf(leaf); err != nil {
				return fmt.Errorf("entry %d of the log is not a leaf: %w", tree.size, err)
			}
			tree.add(leaf)
			if _, err := fmt.Fprintf(out, "%s\n", leaf); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return tlog.Tree{}, err
	}
	head := tree.at(tree.size)
	return head, createFile(dir, checkpointFile, only(Checkpoint(key, audience, head)))
}

// only is the content of a file that is made in one piece.
func only(content []byte, err error) func(*bufio.Writer) error {
	return func(out *bufio.Writer) error {
		_, writeErr := out.Write(content)
		return errors.Join(err, writeErr)
	}
}

func createFile(dir, name string, write func(*bufio.Writer) error) error {
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	out := bufio.NewWriter(file)
	if err = write(out); err == nil {
		err = out.Flush()
	}
	return errors.Join(err, file.Close())
}
