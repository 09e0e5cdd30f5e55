//go:build linux && cgo

package state

import (
	"cmp"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// settle lets a process that has just read the trust roots go on to read the key that they know.
const settle = time.Second

// retired names the file of an earlier evidence key.
func retired(keyID string) string {
	return "keys/retired/" + strings.NewReplacer("SHA256:", "", "/", "_").Replace(keyID)
}

// EvidenceKeyByID returns the evidence key with this fingerprint, in use or retired.
func (d Dir) EvidenceKeyByID(keyID string) (*envelope.PrivateKey, error) {
	if key, err := d.Key(EvidenceKey); err == nil && key.Public().ID() == keyID {
		return key, nil
	}
	return d.Key(retired(keyID))
}

// Rotate makes next the folder's own key for a role, and returns the fingerprint of the one before, if
// there was one. That stays trusted, so its envelopes run and its bundles verify. An evidence key is
// kept too: only the key of a bundle can sign its checkpoint, should the file have to be written again.
func (d Dir) Rotate(role policy.Role, next *envelope.PrivateKey) (previous string, err error) {
	file, own := map[policy.Role]string{policy.RoleIssuer: IssuerKey, policy.RoleEvidence: EvidenceKey}[role]
	if !own {
		return "", envelope.Refuse(envelope.BadInput, "the state holds only an issuer key and an evidence key", "add any other new key with `talos trust add`")
	}
	trust, err := d.Trust()
	if err != nil {
		return "", err
	}
	name := LocalName
	if role == policy.RoleEvidence && ledger.InFleet(string(d)) {
		name = hostName(next.Public()) // if the old key is lost; another host may be LocalName
	}
	if old, err := d.Key(file); err == nil {
		root, _ := trust.Find(role, old.Public().ID())
		name = cmp.Or(root.Name, name)
	}
	if err := d.AddTrust(policy.Root{Role: role, Name: name, Key: next.Public()}); err != nil {
		return "", err
	}
	time.Sleep(settle)
	err = d.locked(func() error {
		if d.has(file) {
			old, err := d.Key(file)
			if err != nil {
				return err
			}
			if previous = old.Public().ID(); role == policy.RoleEvidence {
				if err := d.writeKey(retired(previous), old, ".pem", old.Public().PEM); err != nil {
					return err
				}
			}
		}
		return d.writeKey(file, next, ".pub", func() ([]byte, error) {
			line, err := next.Public().MarshalText()
			return append(line, '\n'), err
		})
	})
	return previous, err
}

func (d Dir) writeKey(name string, key *envelope.PrivateKey, suffix string, publicHalf func() ([]byte, error)) error {
	private, privateErr := key.Marshal()
	public, publicErr := publicHalf()
	if err := cmp.Or(privateErr, publicErr); err != nil {
		return err
	}
	if err := disk.Replace(d.Path(name), private, true); err != nil {
		return err
	}
	return disk.Replace(d.Path(name+suffix), public, true)
}
