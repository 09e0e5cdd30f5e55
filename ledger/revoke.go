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
	"time"

	"github.com/talos/talos/envelope"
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

// revocation finds the index of the leaf that first revoked s.
func (t *tx) revocation(s subject) row {
	return t.row("SELECT leaf FROM revocations WHERE subject = ?", s.String())
}

func (t *tx) checkRevoked(leaf envelope.Leaf) error {
	for _, s := range subjects(leaf) {
		if t.revocation(s).found() {
			return envelope.Refuse(s.reason, "the "+s.kind+" "+envelope.Quote(s.name)+" is revoked", authorizeAgain+" with another "+s.kind)
		}
	}
	return nil
}

// Revoke logs a revocation durably. With All it returns once the clock has passed the new floor, so
// that the next envelope is good, unless that would take more than a second.
func (l *Ledger) Revoke(r Revocation, now time.Time) error {
	leaf := envelope.Leaf{
		Version: envelope.LeafVersion, Type: envelope.LeafRevoked, Time: now.UnixMilli(),
		Key: r.Key, Envelope: r.Envelope, Decision: r.Decision, Note: r.Note,
	}
	if err := r.check(); err != nil {
		return err
	}
	if err := checkLeaf(leaf); err != nil {
		return err
	}
	err := l.write(func(t *tx) error {
		if err := keepOutside(l.dir, leaf); err != nil {
			return refusal(err)
		}
		if r.All {
			leaf.Floor = max(leaf.Time, t.clock, t.floor)
		}
		t.revoke(leaf)
		return nil
	})
	if err == nil && r.All {
		time.Sleep(min(time.UnixMilli(leaf.Floor+1).Sub(now), time.Second))
	}
	return err
}

func (t *tx) revoke(leaf envelope.Leaf) {
	index := t.append(leaf).Index
	for _, s := range subjects(leaf) {
		t.exec("INSERT OR IGNORE INTO revocations VALUES(?, ?)", s.String(), index)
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
	return syncDir(dir)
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
	for r := range t.rows("SELECT DISTINCT leaf FROM revocations ORDER BY leaf") {
		leaf := t.leaf(r.int(0))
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
	var revoked bool
	err := l.read(func(t *tx) error {
		revoked = t.audience != c.audience || c.Index < t.halt || t.checkRevoked(c.Leaf) != nil
		return nil
	})
	return revoked || err != nil, err
}
