//go:build linux && cgo

package state

import (
	"cmp"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// PolicyBeforeImport is the policy file that Import replaced last, with its comments.
const PolicyBeforeImport = PolicyFile + ".before-import"

// A Fleet says where a new state keeps its ledger. The zero value stands for SQLite.
type Fleet struct {
	URL  string
	Join *policy.Export // of a host that is in the fleet already; nil for the first
}

// command names the Init that is under way, so that one of another kind does not finish it.
func (f Fleet) command() string {
	switch {
	case f.URL == "":
		return ""
	case f.Join == nil:
		return " --ledger URL"
	}
	return " --ledger URL --join EXPORT"
}

// enter gives the folder its place in the database. The export counts only once the database has shown
// the same audience, so a wrong one leaves nothing behind for the next attempt to take.
func (f Fleet) enter(d Dir, name string, trust *policy.Trust) (policyFile []byte, err error) {
	if f.Join == nil {
		return policy.Starter(), ledger.CreateFleet(string(d), f.URL, name)
	}
	if d.has(PolicyFile) {
		if p, err := d.Policy(); err != nil || p.Digest() != f.Join.PolicyDigest {
			return nil, envelope.Refuse(envelope.BadState, d.Path(PolicyFile)+" is not the policy of the export", "remove it, or put the fleet's there")
		}
	}
	policyFile, err = f.Join.Policy.TOML()
	if _, trustErr := trust.Merge(f.Join.Trust); err != nil || trustErr != nil {
		return nil, cmp.Or(err, trustErr)
	}
	return policyFile, ledger.JoinFleet(string(d), f.URL, name, f.Join.Audience)
}

func hostsOwn(root policy.Root) bool { return root.Role == policy.RoleIssuer && root.Name == LocalName }

// hostName returns a name for a host's evidence keys that no other host has: verifiers tell logs apart by it.
func hostName(key envelope.PublicKey) string {
	machine, _ := os.Hostname()
	machine = regexp.MustCompile(`^[a-z0-9-]{1,32}`).FindString(strings.ToLower(machine))
	return cmp.Or(machine, "host") + "-" + envelope.Sum(key.Ed25519()).Hex()[:10]
}

// Uses reports whether the folder's ledger is in the database at url.
func (d Dir) Uses(url string) bool {
	var named struct {
		URL string `json:"url"`
	}
	file, _ := ReadFile(d.Path(ledger.FleetFile), policy.MaxTrustSize)
	return json.Unmarshal(file, &named) == nil && named.URL == url
}

// Migrate makes the folder the first host of a fleet, under the name that its evidence has already.
func (d Dir) Migrate(url string) error {
	card, err := d.card()
	if err != nil {
		return err
	}
	return ledger.Migrate(string(d), url, cmp.Or(card.name, LocalName))
}

// Import takes the policy of another host of the fleet, and adds its trust roots to this one's. It
// leaves out the hosts' own issuer keys, so that spreading a policy lets no host issue for another. It
// returns the roots that are new here.
func (d Dir) Import(x policy.Export) (added []policy.Root, err error) {
	file, err := x.Policy.TOML()
	audience, audienceErr := ledger.Audience(string(d))
	old, oldErr := d.Policy()
	switch {
	case err != nil || audienceErr != nil:
		return nil, cmp.Or(err, audienceErr)
	case audience != x.Audience:
		return nil, envelope.Refuse(envelope.AudienceMismatch, "the export is of another ledger, or from before a recovery", "run `talos policy export` again on a host of this fleet")
	case oldErr == nil && old.Version > x.PolicyVersion:
		return nil, envelope.Refuse(envelope.StalePolicy, "the export's policy has a lower version than this host's", "export from the host that has the newest, or raise the version there")
	}
	x.Trust.Keys = slices.DeleteFunc(slices.Clone(x.Trust.Keys), hostsOwn)
	err = d.ChangeTrust(func(trust *policy.Trust) (err error) {
		added, err = trust.Merge(x.Trust)
		return err
	})
	if err != nil || oldErr == nil && old.Digest() == x.PolicyDigest {
		return added, err
	}
	return added, d.locked(func() error {
		if before, err := os.ReadFile(d.Path(PolicyFile)); err == nil {
			if err := disk.Replace(d.Path(PolicyBeforeImport), before, true); err != nil {
				return err
			}
		}
		return disk.Replace(d.Path(PolicyFile), file, true)
	})
}
