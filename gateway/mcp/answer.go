package mcp

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/policy"
)

// An Answer is the structured content of a tool's result. It holds the output too, since some
// clients show the model nothing else.
type Answer struct {
	envelope.Result
	Lacking     string   `json:"lacking,omitzero"` // the capability that a refused call would need
	Notices     []string `json:"notices,omitempty"`
	Stdout      string   `json:"stdout"`
	Stderr      string   `json:"stderr"`
	StdoutBytes int64    `json:"stdout_bytes"` // before any cut
	StderrBytes int64    `json:"stderr_bytes"`
	Cut         bool     `json:"cut"` // Stdout or Stderr is not exactly what was written
}

// answer words a result. A command's own exit status is no tool error; any other failure is.
func (s *server) answer(t tool, request envelope.Request, result envelope.Result, notices []string, stdout, stderr *excerpt) (*sdk.CallToolResult, error) {
	a := Answer{Result: result, Notices: notices}
	var stdoutCut, stderrCut bool
	a.Stdout, a.StdoutBytes, stdoutCut = stdout.text(t.rest)
	a.Stderr, a.StderrBytes, stderrCut = stderr.text(t.rest)
	a.Cut = stdoutCut || stderrCut
	if result.Reason == envelope.OutsideGrant {
		a.Lacking = policy.Capability{Name: t.needs, Target: cmp.Or(request.Path, request.Cwd)}.String()
		if result.Refused != nil {
			a.Lacking = result.Refused.Lacking
		}
		a.Notices = append(a.Notices, "the grant lacks "+envelope.Quote(a.Lacking)+", and only the user can change it")
	}
	for _, event := range slices.Concat(result.Flags, []string{result.EndedBy}) {
		if notice := s.Notices[event]; notice != "" {
			a.Notices = append(a.Notices, notice)
		}
	}
	if slices.Contains(result.Flags, layer.OutsideGrant) {
		a.Notices = append(a.Notices, "the layer holds changes outside the grant, so it can never merge; undo those that the output lists, and publish again")
	}
	if slices.Contains(result.Flags, layer.OutsideClaim) {
		a.Notices = append(a.Notices, "the layer holds changes outside the claim, so it cannot merge without a reviewer's approval")
	}
	if slices.Contains(result.Flags, layer.SuspectEdits) {
		a.Notices = append(a.Notices, "a call in this draft was revoked or cut off, so the layer cannot merge without a reviewer's approval")
	}
	for _, u := range result.Unreached {
		a.Notices = append(a.Notices, fmt.Sprintf("a connection to %s was not carried (%s); only the user can change the grant's network.fetch", envelope.Quote(u.Endpoint), u.Cause))
	}
	failed := result.Verdict != envelope.Allow || result.EndedBy != "exit" || result.ExitCode != 0 && request.Kind != envelope.KindArgv

	structured, err := json.Marshal(a, jsontext.AllowInvalidUTF8(true))
	if err != nil {
		return nil, err
	}
	reply := &sdk.CallToolResult{StructuredContent: jsontext.Value(structured), IsError: failed}
	for _, text := range a.texts(request, failed) {
		reply.Content = append(reply.Content, &sdk.TextContent{Text: text})
	}
	return reply, nil
}

// texts are the blocks for a client that reads no structured content. Output never shares a block with
// talos's own status.
func (a Answer) texts(request envelope.Request, failed bool) (texts []string) {
	if a.Verdict != envelope.Allow {
		texts = append(texts, fmt.Sprintf("talos: %s: %s", a.Reason, a.Message))
	}
	if a.Stdout != "" {
		texts = append(texts, a.Stdout)
	}
	if a.Stderr != "" {
		texts = append(texts, "stderr:\n"+a.Stderr)
	}
	for _, notice := range a.Notices {
		texts = append(texts, "talos: "+notice)
	}
	switch {
	case failed:
		result, _ := json.Marshal(a.Result, jsontext.AllowInvalidUTF8(true)) // it was marshalled as part of a
		texts = append(texts, string(result))
	case request.Kind == envelope.KindArgv:
		texts = append(texts, fmt.Sprintf("talos: exit status %d", a.ExitCode))
	case request.Kind == envelope.KindWriteFile:
		texts = append(texts, fmt.Sprintf("talos: wrote %d bytes to %s", request.Size(), envelope.Quote(request.Path)))
	case request.Kind == envelope.KindDeleteFile:
		texts = append(texts, "talos: deleted "+envelope.Quote(request.Path))
	case request.Kind.EditsModel():
		texts = append(texts, "talos: changed "+envelope.Quote(request.Path)+" in the draft")
	case request.Kind == envelope.KindQueryModel && a.Stdout == "":
		texts = append(texts, "talos: no entity that you may read matches")
	case a.Layer != "":
		texts = append(texts, "talos: published layer "+string(a.Layer)+", which waits for review; the draft stays as you left it")
	case a.Stdout == "" && request.Path != "":
		texts = append(texts, "talos: "+envelope.Quote(request.Path)+" is empty")
	}
	return texts
}
