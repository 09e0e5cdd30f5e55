package evidence

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/mod/sumdb/tlog"

	"github.com/talos/talos/envelope"
)

// MaxBundleSize leaves room for the largest request. Its 2 MiB grow at most 8.2 times in public form,
// and by a third in base64.
const MaxBundleSize = 32 << 20

const proofHeader = "c2sp.org/tlog-proof@v1"

// bundleFile is a DSSE with one more member, which other DSSE readers skip.
type bundleFile struct {
	envelope.DSSE
	Proof string `json:"tlogProof"`
}

// Inclusion shows that a log holds a leaf.
type Inclusion struct {
	Index    int64
	Leaf     []byte
	Proof    []tlog.Hash
	Tree     tlog.Tree
	Audience string // the ledger's when it took the leaf
}

// Bundle returns the bundle file for a DSSE that Sign made, once the log holds its leaf.
func Bundle(key *envelope.PrivateKey, dsse []byte, in Inclusion) ([]byte, error) {
	members, ok := bytes.CutSuffix(dsse, []byte("}"))
	if !ok {
		return nil, errors.New("the signed statement is not a JSON object")
	}
	checkpoint, err := Checkpoint(key, in.Audience, in.Tree)
	if err != nil {
		return nil, err
	}
	file, err := jsontext.AppendQuote(fmt.Appendf(nil, `%s,"tlogProof":`, members), in.path()+"\n\n"+string(checkpoint))
	return append(file, "}\n"...), err
}

// FileName returns where a bundle goes below the evidence folder, with slashes. The digest keeps two
// bundles apart when a log that was rolled back or begun anew uses an index again.
func FileName(index int64, leaf envelope.Leaf) string {
	return fmt.Sprintf("%s/%012d-%.16s.json", time.UnixMilli(leaf.Time).UTC().Format(time.DateOnly), index, leaf.Bundle.Hex())
}

// path returns the lines of a C2SP tlog-proof that come before its checkpoint.
func (in Inclusion) path() string {
	lines := []string{proofHeader, "extra " + base64.StdEncoding.EncodeToString(in.Leaf), "index " + strconv.FormatInt(in.Index, 10)}
	for _, hash := range in.Proof {
		lines = append(lines, hash.String())
	}
	return strings.Join(lines, "\n")
}

// parsePath is the inverse of path. What does not parse does not come back in the comparison.
func parsePath(path string) (in Inclusion, ok bool) {
	const maxLines = 3 + 64
	lines := strings.SplitN(path, "\n", maxLines)
	if len(lines) < 3 {
		return Inclusion{}, false
	}
	in.Leaf, _ = base64.StdEncoding.DecodeString(strings.TrimPrefix(lines[1], "extra "))
	in.Index, _ = strconv.ParseInt(strings.TrimPrefix(lines[2], "index "), 10, 64)
	for _, line := range lines[3:] {
		hash, _ := tlog.ParseHash(line)
		in.Proof = append(in.Proof, hash)
	}
	return in, in.path() == path
}

// openProof returns an inclusion that holds under a checkpoint signed by one of keys.
func openProof(proof string, keys logKeys) (*Inclusion, *fault) {
	if proof == "" {
		return nil, fail(Incomplete, "the bundle has no proof that the log holds it")
	}
	path, checkpoint, _ := strings.Cut(proof, "\n\n")
	in, ok := parsePath(path)
	if !ok {
		return nil, fail(Tampered, "the inclusion proof is not as talos writes it")
	}
	var bad *fault
	if in.Tree, bad = openCheckpoint([]byte(checkpoint), keys); bad != nil {
		// The key that signed the statement signed this checkpoint too, so any fault is a change.
		return nil, fail(Tampered, bad.cause)
	}
	if tlog.CheckRecord(in.Proof, in.Tree.N, in.Tree.Hash, in.Index, tlog.RecordHash(in.Leaf)) != nil {
		return nil, fail(Tampered, "the inclusion proof does not lead to the signed checkpoint")
	}
	return &in, nil
}
