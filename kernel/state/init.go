//go:build linux && cgo

package state

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"syscall"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// LocalName is the name under which Init trusts the folder's own keys. In a fleet, the evidence key
// gets the host's name instead.
const LocalName = "local"

// unfinished exists while Init is at work, so that an interrupted one is taken up again, and a state
// that has lost a file is not.
const unfinished = "init-unfinished"

func (d Dir) has(name string) bool {
	_, err := os.Lstat(d.Path(name))
	return !errors.Is(err, fs.ErrNotExist)
}

func (d Dir) initialised() bool {
	return (d.has(TrustFile) || d.has("ledger.db") || ledger.InFleet(string(d))) && !d.has(unfinished)
}

// Init makes the keys, the ledger, the starter policy and the trust roots, and reports whether it
// had to. It overwrites nothing: a policy or a key that was put there beforehand is used.
func (d Dir) Init() (created bool, err error) { return d.InitIn(Fleet{}) }

// InitIn is Init for a host of a fleet.
func (d Dir) InitIn(fleet Fleet) (created bool, err error) {
	if d.initialised() {
		return false, nil
	}
	if err = os.MkdirAll(string(d), 0o700); err == nil {
		err = d.locked(func() error {
			if created = !d.initialised(); !created {
				return nil
			}
			return d.create(fleet)
		})
	}
	if _, explained := errors.AsType[*envelope.Refusal](err); err != nil && !explained {
		err = envelope.Refuse(envelope.BadState, "cannot create the state: "+err.Error(), "name a writable folder with --state")
	}
	return created, err
}

func (d Dir) create(fleet Fleet) error {
	entries, err := os.ReadDir(string(d))
	if err != nil {
		return err
	}
	if len(entries) > 0 && !d.has(unfinished) && !d.has(PolicyFile) && !d.has("keys") {
		return envelope.Refuse(envelope.BadState, string(d)+" holds other files", "name a new or empty folder with --state")
	}
	// Above all, `talos run` must not give a host that was to join a fleet a ledger of its own.
	if begun, _ := os.ReadFile(d.Path(unfinished)); len(begun) > 0 && string(begun) != fleet.command() && (fleet.URL == "" || ledger.InFleet(string(d))) {
		return envelope.Refuse(envelope.BadState, "`talos init"+string(begun)+"` did not finish in "+string(d), "run that again, or delete the folder")
	}
	if err := cmp.Or(os.Chmod(string(d), 0o700), os.WriteFile(d.Path(unfinished), []byte(fleet.command()), 0o600), os.MkdirAll(d.Path(Evidence), 0o700)); err != nil {
		return err
	}
	trust, name, err := d.ownTrust(fleet.URL != "")
	if err != nil {
		return err
	}
	policyFile := policy.Starter()
	if fleet.URL != "" {
		policyFile, err = fleet.enter(d, name, &trust)
	} else if existing, openErr := ledger.Open(string(d)); openErr == nil {
		_ = existing.Close()
	} else {
		err = ledger.Create(string(d))
	}
	if err != nil {
		return err
	}
	roots, err := trust.Marshal()
	if err := cmp.Or(err, d.ensure(PolicyFile, policyFile), d.ensure(TrustFile, roots)); err != nil {
		return err
	}
	return cmp.Or(os.Remove(d.Path(unfinished)), disk.Sync(string(d)))
}

// ownTrust makes the folder's keys if need be, and returns their roots and the host's name.
func (d Dir) ownTrust(inFleet bool) (trust policy.Trust, name string, err error) {
	issuer, issuerErr := d.ensureKey(IssuerKey)
	evidence, evidenceErr := d.ensureKey(EvidenceKey)
	if err := cmp.Or(issuerErr, evidenceErr); err != nil {
		return trust, "", err
	}
	name = LocalName
	if inFleet {
		name = hostName(evidence.Public())
	}
	err = cmp.Or(trust.Add(policy.Root{Role: policy.RoleIssuer, Name: LocalName, Key: issuer.Public()}),
		trust.Add(policy.Root{Role: policy.RoleEvidence, Name: name, Key: evidence.Public()}))
	return trust, name, err
}

func (d Dir) ensure(name string, data []byte) error {
	if d.has(name) {
		return nil
	}
	return disk.Replace(d.Path(name), data, true)
}

// ensureKey returns the named key, after making it and its .pub file if they are absent.
func (d Dir) ensureKey(name string) (*envelope.PrivateKey, error) {
	fresh, err := envelope.GenerateKey()
	if err != nil {
		return nil, err
	}
	private, err := fresh.Marshal()
	if err != nil {
		return nil, err
	}
	if err := d.ensure(name, private); err != nil {
		return nil, err
	}
	key, err := d.Key(name)
	if err != nil {
		return nil, err
	}
	public, err := key.Public().MarshalText()
	if err != nil {
		return nil, err
	}
	return key, d.ensure(name+".pub", append(public, '\n'))
}

// locked runs change while no other talos changes the folder's set-up.
func (d Dir) locked(change func() error) error {
	folder, err := os.Open(string(d))
	if err != nil {
		return err
	}
	defer folder.Close()
	if err := syscall.Flock(int(folder.Fd()), syscall.LOCK_EX); err != nil {
		return err
	}
	return change()
}

// AddTrust adds a trust root.
func (d Dir) AddTrust(root policy.Root) error {
	return d.ChangeTrust(func(trust *policy.Trust) error { return trust.Add(root) })
}

// ChangeTrust rewrites the trust roots, unless change fails.
func (d Dir) ChangeTrust(change func(*policy.Trust) error) error {
	if _, err := d.Trust(); err != nil {
		return err
	}
	return d.locked(func() error {
		trust, err := d.Trust()
		if err != nil {
			return err
		}
		if err := change(&trust); err != nil {
			return err
		}
		file, err := trust.Marshal()
		if err != nil {
			return err
		}
		return disk.Replace(d.Path(TrustFile), file, true)
	})
}

// Export returns all that an issuer needs to know of this host, which is also all that the kernel
// judges an envelope by.
func (d Dir) Export() (policy.Export, error) {
	x := policy.Export{Format: policy.Format, Home: Home()}
	if info, err := os.Stat(string(d)); err == nil && info.Mode()&0o002 != 0 {
		return x, envelope.Refuse(envelope.BadState, "anyone may write to "+string(d), "check its content, then `chmod 700` it")
	}
	var err error
	if x.Policy, err = d.Policy(); err != nil {
		return x, err
	}
	x.PolicyVersion, x.PolicyDigest = x.Policy.Version, x.Policy.Digest()
	if x.Trust, err = d.Trust(); err != nil {
		return x, err
	}
	if x.Audience, err = ledger.Audience(string(d)); err != nil {
		return x, err
	}
	return x, d.Remember(x.Policy)
}
