package ledger

import (
	"bytes"
	"encoding/base64"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/disk"
)

const maxNoteSize = 1024

// A Revocation voids whatever matches any of its members.
type Revocation struct {
	Key      string          `json:"key,omitzero"` // the fingerprint of an issuer's or an approver's key
	Envelope envelope.Digest `json:"envelope,omitzero"`
	Decision string          `json:"decision,omitzero"`
	All      bool            `json:"all,omitzero"` // everything issued so far
	Note     string          `json:"note,omitzero"`
}

// String says what r voids.
func (r Revocation) String() string {
	var parts []string
	if r.All {
		parts = append(parts, "everything issued so far")
	}
	for _, s := range subjects(envelope.Leaf{Key: r.Key, Envelope: r.Envelope, Decision: r.Decision}) {
		parts = append(parts, envelope.Escape(s.String()))
	}
	return strings.Join(parts, ", ")
}

func (r Revocation) check() error {
	encoded, prefixed := strings.CutPrefix(r.Key, "SHA256:")
	sum, err := base64.RawStdEncoding.DecodeString(encoded)
	var cause string
	switch {
	case r == Revocation{Note: r.Note}:
		cause = "the revocation names no key, envelope or decision"
	case r.Key != "" && (!prefixed || err != nil || len(sum) != 32 || base64.RawStdEncoding.EncodeToString(sum) != encoded):
		cause = "the key is not named by its SHA256 fingerprint"
	case r.Envelope != "" && !r.Envelope.Valid():
		cause = "the envelope is not named by its digest"
	case len(r.Note) > maxNoteSize || envelope.LooksSecret(r.Note):
		cause = "the note is longer than 1 KiB or looks like a credential"
	default:
		if err = envelope.CheckName("decision", r.Decision); err == nil {
			return nil
		}
		cause = err.Error()
	}
	return envelope.Refuse(envelope.BadInput, cause, "correct it and revoke again")
}

func (r Revocation) leaf(now time.Time) envelope.Leaf {
	return envelope.Leaf{
		Version: envelope.LeafVersion, Type: envelope.LeafRevoked, Time: now.UnixMilli(),
		Key: r.Key, Envelope: r.Envelope, Decision: r.Decision, Note: r.Note,
	}
}

// A subject is one thing that can be revoked.
type subject struct {
	kind, name string
	reason     envelope.Reason
}

func (s subject) String() string { return s.kind + " " + s.name }

// subjects lists what a revocation's leaf voids, or what a consumption's leaf rests on.
func subjects(leaf envelope.Leaf) (list []subject) {
	add := func(kind, name string, reason envelope.Reason) {
		if name != "" {
			list = append(list, subject{kind, name, reason})
		}
	}
	add("key", leaf.Key, envelope.KeyRevoked)
	for _, approver := range leaf.Approvers {
		add("key", approver.Key, envelope.KeyRevoked)
	}
	add("envelope", string(leaf.Envelope), envelope.EnvelopeRevoked)
	add("decision", leaf.Decision, envelope.DecisionRevoked)
	return list
}

func (t *tx) checkRevoked(leaf envelope.Leaf) error {
	for _, s := range subjects(leaf) {
		if _, revoked := t.revocation(s); revoked {
			return envelope.Refuse(s.reason, "the "+s.kind+" "+envelope.Quote(s.name)+" is revoked", authorizeAgain+" with another "+s.kind)
		}
	}
	return nil
}

// Revoke logs a revocation durably. With All it returns once the clock has passed the new floor, so
// that the next envelope is good, unless that would take more than a second.
func (l *Ledger) Revoke(r Revocation, now time.Time) error {
	leaf := r.leaf(now)
	if err := r.check(); err != nil {
		return err
	}
	if err := checkLeaf(leaf); err != nil {
		return err
	}
	keep, present := sync.OnceValue(func() error { return keepOutside(l.dir, leaf) }), leaf.Time
	err := l.write(func(t *tx) error {
		if err := keep(); err != nil {
			return refusal(err)
		}
		if r.All {
			leaf.Floor, present = t.nextFloor(t.head, leaf.Time)
		}
		t.revoke(leaf)
		return nil
	})
	if err == nil && r.All {
		time.Sleep(min(time.UnixMilli(leaf.Floor+1).Sub(time.UnixMilli(present)), time.Second))
	}
	return err
}

func (t *tx) revoke(leaf envelope.Leaf) {
	index := t.append(leaf).Index
	for _, s := range subjects(leaf) {
		t.addRevocation(s, index)
	}
}

// keepOutside appends a revocation to ledger.revoked, where it survives the loss of the database.
// The line break comes first, so that a write that was cut short spoils no later one.
func keepOutside(dir string, leaf envelope.Leaf) error {
	if len(subjects(leaf)) == 0 {
		return nil // a recovery voids all earlier envelopes anyway
	}
	data, err := envelope.Canonical(leaf)
	if err != nil {
		return err
	}
	if err := writeSynced(filepath.Join(dir, revokedName), os.O_APPEND, append([]byte("\n"), data...)); err != nil {
		return err
	}
	return disk.Sync(dir)
}

// readOutside returns the revocations in ledger.revoked, and how many of its lines are none.
func readOutside(dir string) (revoked []envelope.Leaf, damaged int, err error) {
	data, err := os.ReadFile(filepath.Join(dir, revokedName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, 0, err
	}
	for line := range bytes.FieldsFuncSeq(data, func(c rune) bool { return c == '\n' }) {
		if leaf, err := envelope.ParseLeaf(line); err == nil && leaf.Type == envelope.LeafRevoked && leaf.Floor == 0 {
			revoked = append(revoked, leaf)
		} else {
			damaged++
		}
	}
	return revoked, damaged, nil
}

// lacks reports whether no log holds all of a revocation.
func (t *tx) lacks(revoked envelope.Leaf) bool {
	return slices.ContainsFunc(subjects(revoked), func(s subject) bool {
		index, found := t.revocation(s)
		return !found || index == unlogged
	})
}

// keepRevocations appends to ledger.revoked those of a verified log that it lacks.
func (t *tx) keepRevocations(dir string) error {
	revoked, _, err := readOutside(dir)
	if err != nil {
		return err
	}
	kept := map[subject]bool{}
	for _, leaf := range revoked {
		for _, s := range subjects(leaf) {
			kept[s] = true
		}
	}
	for _, leaf := range t.allRevocations() {
		leaf.Floor = 0
		if slices.ContainsFunc(subjects(leaf), func(s subject) bool { return !kept[s] }) {
			if err := keepOutside(dir, leaf); err != nil {
				return err
			}
		}
	}
	return nil
}

// Revoked reports whether a run must end: something that it rests on was revoked, or everything
// was, or the ledger was recovered. With an error it reports true.
func (l *Ledger) Revoked(c *Consumption) (bool, error) {
	if f := l.fleet.Load(); f != nil {
		if version, err := f.poll(); err != nil || version == c.checked.Load() {
			return err != nil, err
		}
	}
	var revoked bool
	var version int64
	err := l.read(func(t *tx) error {
		revoked, version = t.audience != c.audience || c.Index < t.halt || t.checkRevoked(c.Leaf) != nil, t.version()
		return nil
	})
	if err == nil && !revoked {
		c.checked.Store(version)
	}
	return revoked || err != nil, err
}
