package wire

import (
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer/report"
)

// The paths for reviewing layers. Each takes a Review.
const (
	LayersPath       = "/v1/layers/"
	ListPath         = LayersPath + "list"
	ShowPath         = LayersPath + "show"
	DiffPath         = LayersPath + "diff"
	TextPath         = LayersPath + "text"
	SubmitPath       = LayersPath + "submit"
	MergePath        = LayersPath + "merge"
	InstructionsPath = LayersPath + "instructions"
)

// A Review is a question about a layer, or a step that is taken for it.
type Review struct {
	Layer     string   `json:"layer,omitzero"` // its id, or the start of it
	Ref       string   `json:"ref,omitzero"`   // by default the layer's own
	Act       string   `json:"act,omitzero"`   // sign, approve, waive or merge
	Checks    []string `json:"checks,omitempty"`
	Signature string   `json:"signature,omitzero"` // an armoured SSHSIG over the step's text
	Format    string   `json:"format,omitzero"`    // of a diff: patch, color or html
	Binary    bool     `json:"binary,omitzero"`    // a diff shows binary files as lines too
}

// A Signable is a step with its defaults filled in, and what to sign for it.
type Signable struct {
	Step      Review `json:"step"`
	Namespace string `json:"namespace"`
	Text      string `json:"text"`
}

type (
	// A Summary is a layer in a list.
	Summary = report.Summary
	// An Author is an agent or a human.
	Author = report.Author
	// A Status is how a layer stands with a ref.
	Status = report.Status
	// An Op is one thing that a layer does.
	Op = report.Op
	// A Mark is a signature, an approval or a waiver.
	Mark = report.Mark
	// A Check is one that the ref requires.
	Check = report.Check
	// A Lack is a refusal of a merge.
	Lack = report.Lack
	// A Merge says where the ref now stands, or why it has not moved.
	Merge = report.Merge
)

// Instructions are the prompt behind a layer.
type Instructions struct {
	Digest envelope.Digest `json:"digest"`
	Text   string          `json:"text"`
}
