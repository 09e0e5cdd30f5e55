//go:build linux && cgo

package main

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
	"github.com/urfave/cli/v2"
)

func revokeCommand() *cli.Command {
	return &cli.Command{
		Name: "revoke", Usage: "void a key, an envelope, a decision or everything so far, and end the runs that rest on it",
		Flags: []cli.Flag{
			list("key", "every key of a trusted issuer's or approver's `NAME`, or one key by its fingerprint"),
			list("envelope", "an envelope's `FILE`, or its digest"),
			list("decision", "every envelope of the decision `ID`"),
			&cli.BoolFlag{Name: "all", Usage: "everything issued so far"},
			text("note", "`TEXT` for the log, saying why"),
			jsonFlag(),
		},
		Action: inState(revoke),
	}
}

func revoke(c *cli.Context, dir state.Dir) error {
	revocations, err := readRevocations(c, dir)
	if err != nil {
		return err
	}
	log, err := ledger.Open(string(dir)) // an emergency stop waits for no orphan
	if err != nil {
		return err
	}
	var done []ledger.Revocation
	for _, r := range revocations {
		r.Note = c.String("note")
		if err = log.Revoke(r, time.Now()); err != nil {
			break
		}
		done = append(done, r)
	}
	for _, r := range done { // only now, so that output which fails or blocks holds up none
		err = cmp.Or(err, tell(c, r, "Revoked "+r.String()))
	}
	if err != nil {
		return err
	}
	if ledger.InFleet(string(dir)) && slices.ContainsFunc(c.StringSlice("key"), func(name string) bool { return !strings.HasPrefix(name, "SHA256:") }) {
		fmt.Fprintln(os.Stderr, "That holds on every host. A key that only another host trusts under the name is not among them: give its fingerprint.")
	}
	own, err := dir.Key(state.IssuerKey)
	if trust, _ := dir.Trust(); c.Bool("all") && slices.ContainsFunc(trust.Issuers(), func(i envelope.Issuer) bool { return err != nil || i.Key.ID() != own.Public().ID() }) {
		fmt.Fprintln(os.Stderr, "That goes by the issuers' dates. If one's clock may be ahead, or its key stolen, revoke its key or run `talos ledger recover`.")
	}
	if err == nil && slices.Contains(revocations, ledger.Revocation{Key: own.Public().ID()}) {
		fmt.Fprintln(os.Stderr, "That includes this state's own issuer key. Make a new one with `talos rotate --role issuer`.")
	}
	return nil
}

func readRevocations(c *cli.Context, dir state.Dir) (revocations []ledger.Revocation, err error) {
	if c.Bool("all") {
		revocations = append(revocations, ledger.Revocation{All: true})
	}
	for _, name := range c.StringSlice("key") {
		keys, err := keysOf(dir, name)
		if err != nil {
			return nil, err
		}
		revocations = append(revocations, keys...)
	}
	for _, name := range c.StringSlice("envelope") {
		digest, err := envelopeDigest(name)
		if err != nil {
			return nil, err
		}
		revocations = append(revocations, ledger.Revocation{Envelope: digest})
	}
	for _, decision := range c.StringSlice("decision") {
		revocations = append(revocations, ledger.Revocation{Decision: decision})
	}
	if len(revocations) == 0 {
		return nil, usage(c, "give %s", "--key, --envelope, --decision or --all")
	}
	return revocations, nil
}

// keysOf takes a fingerprint that the trust roots lack too, since its key may be added back.
func keysOf(dir state.Dir, name string) (keys []ledger.Revocation, err error) {
	trust, err := dir.Trust()
	for _, root := range trust.Keys {
		if root.Role != policy.RoleEvidence && (root.Name == name || root.Key.ID() == name) {
			keys = append(keys, ledger.Revocation{Key: root.Key.ID()})
		}
	}
	switch _, signsEvidence := trust.Find(policy.RoleEvidence, name); {
	case len(keys) > 0:
		return keys, nil
	case signsEvidence:
		return nil, envelope.Refuse(envelope.BadInput, "that is an evidence key, which authorises nothing", "replace it with `talos rotate --role evidence`, drop it with `talos trust remove`, and give auditors a new `talos trust export`")
	case strings.HasPrefix(name, "SHA256:"):
		fmt.Fprintf(os.Stderr, "talos: no trusted key has the fingerprint %s; check it for a typing error\n", envelope.Quote(name))
		return []ledger.Revocation{{Key: name}}, nil
	}
	return nil, cmp.Or(err, envelope.Refuse(envelope.BadInput, "no issuer or approver is trusted as "+envelope.Quote(name),
		"give a name from `talos trust export`, or a fingerprint as `ssh-keygen -l` prints it"))
}

// envelopeDigest checks no signature: an envelope can be revoked whoever signed it, and whenever.
func envelopeDigest(name string) (envelope.Digest, error) {
	if digest := envelope.Digest(name); digest.Valid() {
		return digest, nil
	}
	file, err := readInput("envelope", name, envelope.MaxEnvelopeSize)
	if err != nil {
		return "", err
	}
	dsse, err := envelope.DecodeText[envelope.DSSE](file)
	if err != nil || dsse.PayloadType != envelope.PayloadType {
		return "", envelope.Refuse(envelope.BadInput, envelope.Quote(name)+" is not an envelope", "name the file that the issuer wrote, or the digest that `talos audit --json` shows")
	}
	return envelope.Sum(dsse.Payload), nil
}
