// Package wire holds the messages between the server and its callers. docs/openapi.yaml is their
// specification.
package wire

import (
	"github.com/go-json-experiment/json/jsontext"
	"github.com/talos/talos/envelope"
)

// The paths of the API, and the media types that ask for a streamed answer.
const (
	ExecPath    = "/v1/exec"
	CancelPath  = "/v1/cancel"
	OutcomePath = "/v1/outcome"
	HealthPath  = "/healthz"
	MetricsPath = "/metrics"
	Lines       = "application/x-ndjson"
	Frames      = "application/vnd.talos.frames"
)

// Exec asks for one operation.
type Exec struct {
	Envelope  jsontext.Value    `json:"envelope"`
	Request   jsontext.Value    `json:"request"`
	Approvals []string          `json:"approvals,omitempty"`
	Identity  envelope.Identity `json:"identity"`
	Stdin     *envelope.Base64  `json:"stdin,omitzero"` // the pinned input, or the start of a stream
	Size      *Size             `json:"size,omitzero"`  // of the terminal, at the start
	Protect   []string          `json:"protect,omitempty"`

	Instructions string `json:"instructions,omitzero"` // the text whose digest the envelope holds
}

// A ParsedExec is the same JSON as an Exec, and takes the request, which may be large, through one pass.
type ParsedExec struct {
	Exec
	Request *envelope.Request `json:"request"`
}

// Input may follow an Exec in the same body, any number of times, when the request declares a stream.
type Input struct {
	Stdin envelope.Base64 `json:"stdin,omitempty"`
	EOF   bool            `json:"eof,omitzero"` // ends the input, as the end of the body does
	Size  *Size           `json:"size,omitzero"`
}

// Size is the size of a terminal.
type Size struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// Answer is the whole answer to an Exec, or the last line of a streamed one, and the body of any
// refusal.
type Answer struct {
	envelope.Result
	Stdout    envelope.Base64 `json:"stdout"`
	Stderr    envelope.Base64 `json:"stderr"`
	Truncated bool            `json:"truncated,omitzero"` // there was more output; stream it
	Bundle    jsontext.Value  `json:"bundle,omitzero"`
}

// Line is one line of a streamed answer. Result is in the last one.
type Line struct {
	Stdout envelope.Base64 `json:"stdout,omitempty"`
	Stderr envelope.Base64 `json:"stderr,omitempty"`
	Result *Answer         `json:"result,omitzero"`
}

// About names an envelope, to ask for its outcome or to cancel it.
type About struct {
	Envelope jsontext.Value `json:"envelope"`
	Signal   int            `json:"signal,omitzero"` // cancelling: record the run as ended by this signal
}

// Outcome says how far an envelope has got.
type Outcome struct {
	Progress string  `json:"progress"` // unused, waiting, running or done
	Result   *Answer `json:"result,omitzero"`
}

// Cancelled says whether there was a call to cancel.
type Cancelled struct {
	Cancelled bool `json:"cancelled"`
}
