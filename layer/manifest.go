// Package layer holds an agent's changes until policy merges them. A Layer is a set of Changes under
// a Manifest, and its id is the digest of both. A Stack of layers composes into a Tree.
//
// It trusts nothing that it reads back from the Store: manifests and changes are checked against the
// id when a layer is opened, and content against its digest when it is read. Who made a layer is not
// its question: the ledger's log says that. docs/formats.md is the specification.
package layer

import (
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer/report"
)

// Version is the version of the layer format.
const Version = 1

// The kinds of author.
const (
	Agent = "agent" // the layer came of an envelope
	Human = "human" // the layer was signed by a trusted key
)

// The flags. They are part of the id, so they never go away.
const (
	OutsideGrant = "outside_grant" // the layer can never merge
	OutsideClaim = "outside_claim" // the layer needs review
	SuspectEdits = "suspect_edits" // so it does when a call that wrote in its draft was revoked or cut off
)

// An Author is taken from a verified key or envelope, never from what a caller says.
type Author = report.Author

// A Manifest says who made a layer, on what, and with which authority.
type Manifest struct {
	Version int             `json:"version"`
	Ref     string          `json:"ref"`
	Base    envelope.Digest `json:"base"` // the hash of the stack that the changes were made on
	Author  Author          `json:"author"`
	Time    int64           `json:"time"` // Unix milliseconds
	Intent  string          `json:"intent"`

	// For an agent's layer. The lists hold layer capabilities only.
	Envelope           envelope.Digest `json:"envelope"`
	InstructionsDigest envelope.Digest `json:"instructions_digest"`
	Grant              []string        `json:"grant"`
	Denies             []string        `json:"denies"`
	ScopeClaim         []string        `json:"scope_claim"`

	// Calls are the nonces of the earlier calls that could change its lasting draft, unless it has SuspectEdits.
	Calls []string `json:"calls,omitempty"`

	Flags   []string        `json:"flags"`
	Dropped []string        `json:"dropped"` // what was left out: scratch paths and special files
	Changes envelope.Digest `json:"changes"`

	// RebaseOf names the reviewed layer that this one stands for in a stack. It has that one's manifest,
	// and its changes as they came out of merging models with what the ref had gained.
	RebaseOf envelope.Digest `json:"rebase_of,omitzero"`
}

// A Stack is the ids of a ref's layers, the oldest first.
type Stack []envelope.Digest

// Hash covers every id and their order.
func (s Stack) Hash() envelope.Digest {
	hash := envelope.Sum(nil)
	for _, id := range s {
		hash = envelope.Stacked(hash, id)
	}
	return hash
}

func errCorrupt(id envelope.Digest, cause string) error {
	return envelope.Refuse(envelope.LayerCorrupt, "layer "+string(id)+" "+cause, "restore its file in the state folder from a backup")
}
