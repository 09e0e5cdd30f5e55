//go:build linux && cgo

package state

import (
	"crypto/sha256"

	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// Stamp returns a value that changes whenever Export or the evidence key would. It reads the files,
// since two quick edits can leave a file's times as they were.
func (d Dir) Stamp() string {
	audience, _ := ledger.Audience(string(d))
	stamp := []byte(audience)
	for _, name := range []string{PolicyFile, TrustFile, EvidenceKey} {
		content, _ := ReadFile(d.Path(name), policy.MaxPolicySize)
		sum := sha256.Sum256(content)
		stamp = append(stamp, sum[:]...)
	}
	return string(stamp)
}
