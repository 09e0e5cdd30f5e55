// Package state reads and writes the state folder: the policy, the trust roots and the keys. It trusts
// the folder's permissions, and that no worker sees the folder.
package state

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/policy"
)

// What the state folder holds, beside the ledger's files.
const (
	PolicyFile  = "policy.toml"
	TrustFile   = "trust.json"
	IssuerKey   = "keys/issuer"
	EvidenceKey = "keys/evidence"
	Evidence    = "evidence"
	Policies    = "policies" // every policy that was in force, as <digest>.json
	Cache       = "cache"
	Layers      = "layers"
)

// MaxKeySize bounds any key file.
const MaxKeySize = 64 << 10

// A Dir is a state folder, by its real path. It need not exist yet.
type Dir string

// Locate returns the named folder, or the default one.
func Locate(named string) (Dir, error) {
	if named == "" {
		base := os.Getenv("XDG_STATE_HOME")
		if !filepath.IsAbs(base) {
			home, err := os.UserHomeDir()
			if err != nil {
				return "", envelope.Refuse(envelope.BadState, "there is no home folder to keep the state in", "pass --state DIR or set TALOS_STATE")
			}
			base = filepath.Join(home, ".local", "state")
		}
		named = filepath.Join(base, "talos")
	}
	absolute, err := filepath.Abs(named)
	return Dir(RealPath(absolute)), err
}

// RealPath resolves the links in as much of an absolute path as exists.
func RealPath(name string) string {
	if resolved, err := filepath.EvalSymlinks(name); err == nil {
		return resolved
	}
	if folder := filepath.Dir(name); folder != name {
		return filepath.Join(RealPath(folder), filepath.Base(name))
	}
	return name
}

// Home returns the folder that "~" stands for, or nothing.
func Home() string {
	home, _ := os.UserHomeDir()
	if !filepath.IsAbs(home) {
		return ""
	}
	return RealPath(filepath.Clean(home))
}

// Path returns the path of something in the folder.
func (d Dir) Path(names ...string) string { return filepath.Join(string(d), filepath.Join(names...)) }

// ReadFile reads at most one byte more than limit, which is enough for a parser to refuse the file.
func ReadFile(name string, limit int64) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, limit+1))
}

func (d Dir) read(name string, limit int64) ([]byte, error) {
	data, err := ReadFile(d.Path(name), limit)
	if err != nil {
		next := "restore it, or check its owner and mode"
		if _, absent := os.Stat(d.Path("keys")); errors.Is(absent, fs.ErrNotExist) {
			next = "run `talos init`, or name the state folder with --state"
		}
		return nil, envelope.Refuse(envelope.BadState, "cannot read the state: "+err.Error(), next)
	}
	return data, nil
}

// Policy returns the policy in force.
func (d Dir) Policy() (*policy.Policy, error) {
	file, err := d.read(PolicyFile, policy.MaxPolicySize)
	if err != nil {
		return nil, err
	}
	return policy.Parse(file)
}

// Remember keeps a policy for auditors, and for a successor that accepts it.
func (d Dir) Remember(p *policy.Policy) error {
	name := d.Path(Policies, p.Digest().Hex()+".json")
	if _, err := os.Lstat(name); err == nil {
		return nil
	}
	if err := disk.Replace(name, p.JSON(), true); err != nil {
		return envelope.Refuse(envelope.BadState, "cannot keep a copy of the policy: "+err.Error(), "make the state folder writable")
	}
	return nil
}

// PastPolicy returns a policy that Remember kept, or nil.
func (d Dir) PastPolicy(digest envelope.Digest) *policy.Policy {
	file, _ := d.read(filepath.Join(Policies, digest.Hex()+".json"), policy.MaxPolicySize)
	if past, err := policy.ParseJSON(file); err == nil && past.Digest() == digest {
		return past
	}
	return nil
}

// Trust returns the trust roots.
func (d Dir) Trust() (policy.Trust, error) {
	file, err := d.read(TrustFile, policy.MaxTrustSize)
	if err != nil {
		return policy.Trust{}, err
	}
	return policy.ParseTrust(file)
}

// Key returns IssuerKey or EvidenceKey.
func (d Dir) Key(name string) (*envelope.PrivateKey, error) {
	file, err := d.read(name, MaxKeySize)
	if err != nil {
		return nil, err
	}
	key, err := envelope.ParsePrivateKey(file)
	if err != nil {
		return nil, envelope.Refuse(envelope.BadState, fmt.Sprintf("%s holds no unencrypted Ed25519 private key", d.Path(name)), "restore it")
	}
	return key, nil
}
