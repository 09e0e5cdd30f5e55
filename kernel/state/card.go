//go:build linux && cgo

package state

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// announced holds the card that the database was given last.
const announced = "announced"

// A Card is what a host tells its fleet about its files. Whoever can write to the database can forge
// one, so it holds no key and gives rise to nothing but warnings.
type Card struct {
	PolicyVersion int64           `json:"policy_version"`
	PolicyDigest  envelope.Digest `json:"policy_digest"`
	Signers       envelope.Digest `json:"signers"`      // of the issuers and approvers, without the hosts' own
	EvidenceKey   string          `json:"evidence_key"` // a fingerprint
	IssuerKey     string          `json:"issuer_key,omitzero"`

	name string // of the evidence key
}

func (d Dir) card() (card Card, err error) {
	p, policyErr := d.Policy()
	trust, trustErr := d.Trust()
	key, keyErr := d.Key(EvidenceKey)
	if err := cmp.Or(policyErr, trustErr, keyErr); err != nil {
		return card, err
	}
	own, _ := trust.Find(policy.RoleEvidence, key.Public().ID())
	card = Card{name: own.Name, PolicyVersion: p.Version, PolicyDigest: p.Digest(), EvidenceKey: key.Public().ID()}
	if issuer, err := d.Key(IssuerKey); err == nil {
		card.IssuerKey = issuer.Public().ID()
	}
	var signers [][3]string
	for _, root := range trust.Keys {
		if root.Role != policy.RoleEvidence && !hostsOwn(root) {
			signers = append(signers, [3]string{root.Key.ID(), string(root.Role), root.Name})
		}
	}
	slices.SortFunc(signers, func(a, b [3]string) int { return cmp.Compare(a[0], b[0]) })
	list, err := envelope.Canonical(slices.Compact(signers))
	card.Signers = envelope.Sum(list)
	return card, err
}

// Announce gives a fleet this host's card if that has changed, or with again in any case.
func (d Dir) Announce(log *ledger.Ledger, again bool) error {
	if !ledger.InFleet(string(d)) {
		return nil
	}
	card, err := d.card()
	note, noteErr := envelope.Canonical(card)
	if last, _ := ReadFile(d.Path(announced), MaxKeySize); err != nil || noteErr != nil || !again && bytes.Equal(last, note) {
		return cmp.Or(err, noteErr)
	}
	if err := log.Announce(note); err != nil {
		return err
	}
	return disk.Replace(d.Path(announced), note, false)
}

// A Host is one of the fleet, as the database tells of it.
type Host struct {
	ledger.Host
	Card
}

// Hosts announces this host, and lists all of its fleet.
func (d Dir) Hosts(log *ledger.Ledger) (hosts []Host, err error) {
	if err := d.Announce(log, true); err != nil {
		return nil, err
	}
	listed, err := log.Hosts()
	for _, host := range listed {
		card, _ := envelope.Decode[Card](host.Note) // a host without one shows as unlike every other
		hosts = append(hosts, Host{host, card})
	}
	return hosts, err
}
