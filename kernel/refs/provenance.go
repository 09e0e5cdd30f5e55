package refs

import (
	"bytes"
	"cmp"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
)

// maxPublishing is how long after the end of its run a layer may be dated. It is never dated before the start.
const maxPublishing = time.Hour

func errForged(cause string) error {
	return envelope.Refuse(envelope.ForgedLayer, "the layer is not what it says: "+cause, "make it again, and find out who wrote to the state folder")
}

// attest finds the leaf that the layer came of, and holds the manifest against it.
func (c *candidate) attest() error {
	for _, m := range c.mentions {
		var attested layer.Manifest
		var err error
		switch m.Leaf.Type {
		case envelope.LeafVerdict:
			attested, err = c.ofRun(m)
		case envelope.LeafAuthored:
			attested, err = c.ofPerson(m)
		default:
			continue
		}
		if c.origin = m.Entry; m.Revoked != nil {
			return envelope.Refuse(envelope.ReasonOf(m.Revoked), "the layer is void: "+lackOf(m.Revoked).Cause, "make the layer again")
		}
		if err != nil {
			return err
		}
		return agrees(c.layer.Manifest, attested)
	}
	return errForged("the log has no run and no person that made it")
}

func agrees(stated, attested layer.Manifest) error {
	// Other checks derive these again, or the id covers them and nothing rests on them.
	attested.Version, attested.Base, attested.Flags, attested.Dropped, attested.Changes = stated.Version, stated.Base, stated.Flags, stated.Dropped, stated.Changes
	attested.Calls = stated.Calls // the id covers them, and the log attests the id
	switch {
	case stated.Author != attested.Author:
		return errForged("the log has " + attested.Author.Kind + " " + envelope.Quote(attested.Author.Principal) + " as its author")
	case stated.Time != attested.Time:
		return errForged("the log has another time for it")
	case !same(stated, attested):
		return errForged("its ref, envelope, intent, grant or claim is not the one that the log attests")
	}
	return nil
}

func same[T layer.Manifest | envelope.Leaf](a, b T) bool {
	first, firstErr := envelope.Canonical(a)
	second, secondErr := envelope.Canonical(b)
	return cmp.Or(firstErr, secondErr) == nil && bytes.Equal(first, second)
}

// ofRun returns the manifest that a run's signed bundle and its envelope give.
func (c *candidate) ofRun(m ledger.Mention) (attested layer.Manifest, err error) {
	signed, decodeErr := envelope.Decode[envelope.DSSE](m.DSSE)
	record, err := evidence.ReadRecord(m.DSSE)
	if cmp.Or(decodeErr, err) != nil || !same(record.Leaf, m.Leaf) || !record.Consumed || record.Envelope == nil {
		return attested, errForged("the ledger has no bundle of a run that names it")
	}
	if host, trusted := c.host.Trust.Find(policy.RoleEvidence, record.Signer); !trusted || !signed.SignedBy(host.Key) {
		return attested, errForged("its bundle is not signed by a trusted evidence key")
	}
	e, err := envelope.OpenDSSE(*record.Envelope, c.host.Trust.Issuers())
	if err != nil {
		return attested, err
	}
	if e.Payload().Audience != c.host.Audience || e.Digest() != m.Leaf.Envelope {
		return attested, errForged("its envelope is for another ledger or another run")
	}
	attested = layer.ManifestOf(e)
	attested.Time = min(max(c.layer.Time, record.Time), m.Leaf.Time+maxPublishing.Milliseconds())
	return attested, c.Log.CheckKey(record.Signer)
}

// ofPerson returns the manifest that an authored leaf and its signature give.
func (c *candidate) ofPerson(m ledger.Mention) (attested layer.Manifest, err error) {
	opened, err := envelope.OpenText([]byte(m.Leaf.Signature), Sign.Namespace(), text(Sign, c.layer, m.Leaf.Ref, nil, c.host.Audience))
	if err != nil || opened.Key.ID() != m.Leaf.Key {
		return attested, errForged("its author's signature is not valid")
	}
	root, err := signer(c.host.Trust, m.Leaf.Key)
	return layer.Manifest{Ref: m.Leaf.Ref, Author: layer.Author{Kind: layer.Human, Principal: root.Name}, Time: m.Leaf.Time, Intent: c.layer.Intent}, err
}
