package merges

import (
	"bytes"
	"io"
	"os"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/refs"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/ledger"
)

// store puts in a layer that creates one file, under any manifest.
func (h host) store(name string, m layer.Manifest) *layer.Layer {
	b := must(h.Store().New())
	defer b.Close()
	check(b.Add(name, layer.Entry{}, layer.File, 0o644, func(io.Writer) error { return nil }))
	return must(b.Finish(m))
}

// attested logs a run that never took place, whose bundle names a layer with an edited manifest.
func (h host) attested(key *envelope.PrivateKey, name string, edit func(*layer.Manifest)) string {
	file := h.Must("authorize", "--ref", "main", "--agent", "bot", "--decision", "d1", "--allow", "file.create:*", "--claim", "file.create:new", "-o", "-", "--", "true")
	e, now := must(envelope.Open([]byte(file), must(h.Refs.Dir.Trust()).Issuers())), time.Now()
	m := layer.ManifestOf(e)
	m.Base, m.Time = must(h.Log.Tip("main")).Hash, now.UnixMilli()
	edit(&m)
	l := h.store(name, m)
	consumption := must(h.Log.Consume(ledger.Claim{Envelope: e, Now: now, Skew: time.Minute, Draft: []byte("{}")}))
	signed := must(evidence.Sign(key, evidence.Execution{
		Time: now.UnixMilli(), Verdict: envelope.Allow, Reason: envelope.Authorized, Consumed: true, Identity: e.Payload().Identity,
		EnvelopeDigest: e.Digest(), Envelope: new(e.DSSE()), Layer: &evidence.Layer{ID: l.ID, Ref: l.Ref, Flags: l.Flags},
	}))
	must(h.Log.Record(signed.Leaf, signed.DSSE, consumption))
	return string(l.ID)
}

func TestAgentsLayerMustAgreeWithItsSignedRun(t *testing.T) {
	h := newHost(t, "")
	key, honest := must(h.Refs.Dir.Key(state.EvidenceKey)), func(*layer.Manifest) {}
	for _, edit := range []func(*layer.Manifest){
		func(m *layer.Manifest) { m.Time-- },
		func(m *layer.Manifest) { m.Time += 2 * time.Hour.Milliseconds() },
		func(m *layer.Manifest) { m.Author.Principal = "ada" },
		func(m *layer.Manifest) { m.Author.Kind = layer.Human },
		func(m *layer.Manifest) { m.Envelope = envelope.Sum(nil) },
		func(m *layer.Manifest) { m.Grant = []string{"file.create:**"} },
		func(m *layer.Manifest) { m.ScopeClaim = m.Grant },
		func(m *layer.Manifest) { m.Intent = "another" },
		func(m *layer.Manifest) { m.Base = envelope.Sum([]byte("another")) },
	} {
		h.blocked(envelope.ForgedLayer, h.attested(key, "new", edit))
	}
	h.wantText(h.blocked(envelope.ForgedLayer, h.attested(must(envelope.GenerateKey()), "new", honest)), "trusted evidence key")
	h.wantText(h.blocked(envelope.ForgedLayer, h.attested(key, "unclaimed", honest)), "flags")
	h.wantText(h.blocked(envelope.ForgedLayer, h.attested(key, ".GIT", honest)), ".git")
	h.merge(h.attested(key, "new", honest))
}

func TestPersonsLayerMustAgreeWithItsSignedLeaf(t *testing.T) {
	h := newHost(t, "")
	// authored logs a layer that says it is by author, made at a time, and that by signs.
	authored := func(author string, age int64, by string, signs bool) string {
		now := time.Now().UnixMilli()
		l := h.store("new", layer.Manifest{Ref: "main", Base: must(h.Log.Tip("main")).Hash, Author: layer.Author{Kind: layer.Human, Principal: author}, Time: now - age})
		leaf := envelope.Leaf{Version: envelope.LeafVersion, Type: envelope.LeafDeclined, Time: now, Ref: "main", Layer: l.ID, Principal: author}
		check(h.Log.Note(leaf))
		h.wantText(h.blocked(envelope.ForgedLayer, string(l.ID)), "no run and no person")
		leaf.Type, leaf.Key = envelope.LeafAuthored, must(envelope.NewPublicKey(h.key(by).PublicKey())).ID()
		if signs {
			leaf.Signature = string(h.signature(by, refs.Step{Act: refs.Sign, Layer: string(l.ID)}))
		}
		check(h.Log.Note(leaf))
		return string(l.ID)
	}
	h.wantText(h.blocked(envelope.ForgedLayer, authored("ada", 0, "bob", true)), `"bob" as its author`)
	h.wantText(h.blocked(envelope.ForgedLayer, authored("ada", 60_000, "ada", true)), "another time")
	h.wantText(h.blocked(envelope.ForgedLayer, authored("ada", 0, "ada", false)), "signature")
	h.merge(authored("ada", 0, "ada", true))
}

func TestLayerFallsWithWhatItRestsOn(t *testing.T) {
	h := newHost(t, "")
	byEnvelope, byDecision := h.agent("echo 1 > a"), h.attested(must(h.Refs.Dir.Key(state.EvidenceKey)), "new", func(*layer.Manifest) {})
	byKey, byFloor := h.agent("echo 3 > a"), h.agent("echo 4 > a")
	h.write("a", "5")
	person := h.imported("--key", h.path("ada"))
	check(h.Log.Revoke(ledger.Revocation{Envelope: must(h.Open(byEnvelope)).Envelope, Decision: "d1"}, time.Now()))
	h.blocked(envelope.EnvelopeRevoked, byEnvelope)
	h.blocked(envelope.DecisionRevoked, byDecision)
	h.Must("revoke", "--key", "ada")
	h.blocked(envelope.KeyRevoked, person)
	h.Must("revoke", "--key", "local")
	h.blocked(envelope.KeyRevoked, byKey)
	h.Must("revoke", "--all")
	h.blocked(envelope.BelowFloor, byFloor)
}

func TestSwappedOrAlteredLayerIsFound(t *testing.T) {
	h := newHost(t, "")
	deep, twin := h.agent("echo first > a"), h.agent("echo other > a")
	h.merge(deep)
	h.merge(h.agent("echo 1 > b"))
	next := h.agent("echo third > b")
	replace := func(id string, data []byte) (old []byte) {
		file := h.State + "/layers/" + id[7:] + ".layer"
		old = must(os.ReadFile(file))
		check(disk.Replace(file, data, false))
		return old
	}
	honest := replace(deep, replace(twin, nil))
	h.wantText(h.refused(envelope.LayerCorrupt, "ref", "log", "main"), deep)
	h.blocked(envelope.LayerCorrupt, next)
	replace(deep, bytes.Replace(honest, []byte("first"), []byte("FIRST"), 1))
	h.refused(envelope.LayerCorrupt, "ref", "log", "main")
	replace(deep, honest)
	h.Must("ref", "log", "main")
	replace(next, bytes.Replace(replace(next, nil), []byte("third"), []byte("THIRD"), 1))
	h.blocked(envelope.LayerCorrupt, next)
}
