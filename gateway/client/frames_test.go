package client

import (
	"bytes"
	"errors"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/gateway/wire"
)

func TestAnAnswerThatIsCutAnywhereIsNoResult(t *testing.T) {
	var answer, stdout bytes.Buffer
	if err := errors.Join(wire.WriteFrame(&answer, wire.StdoutFrame, []byte("out")), wire.WriteFrame(&answer, wire.BundleFrame, []byte("{}")),
		wire.WriteFrame(&answer, wire.ResultFrame, []byte(`{"verdict":"ALLOW"}`+"\n"))); err != nil {
		t.Fatal(err)
	}
	for n := range answer.Len() {
		if result, err := receive(bytes.NewReader(answer.Bytes()[:n]), sink{}, sink{}); err == nil || result.Verdict == envelope.Allow {
			t.Errorf("its first %d bytes give %+v", n, result)
		}
	}
	if result, err := receive(&answer, sink{to: &stdout}, sink{}); err != nil || result.Verdict != envelope.Allow || string(result.Bundle) != "{}" || stdout.String() != "out" {
		t.Errorf("%+v, %q, %v", result, stdout.String(), err)
	}
}
