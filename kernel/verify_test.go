package kernel

import (
	"bytes"
	"fmt"
	"go/parser"
	"go/token"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	_ "embed"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

//go:embed verify.go
var verifySource string

func TestVerifyIsAPureFunction(t *testing.T) {
	s := newScene(1)
	s.approve("first")
	snapshot := func() string {
		return fmt.Sprintf("%x %x %v %x", s.Envelope, s.Approvals, s.Request, must(s.Host.Marshal()))
	}
	before, first := snapshot(), must(Verify(s.Input))
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			if again, err := Verify(s.Input); err != nil || !reflect.DeepEqual(again, first) {
				t.Errorf("the same input gave another finding: %v", err)
			}
		})
	}
	callers.Wait()
	if snapshot() != before {
		t.Error("Verify changed its input")
	}
	for _, imported := range must(parser.ParseFile(token.NewFileSet(), "", verifySource, parser.ImportsOnly)).Imports {
		for _, impure := range []string{`"os`, `"net`, `rand`, `syscall`, `/unix`, `/ledger`, `/worker`, `/state`} {
			if strings.Contains(imported.Path.Value, impure) {
				t.Errorf("verify.go imports %s", imported.Path.Value)
			}
		}
	}
	if strings.Contains(verifySource, "time.Now") || strings.Contains(verifySource, "time.Since") {
		t.Error("verify.go reads the clock")
	}
}

func TestEnvelopeHasOneReading(t *testing.T) {
	for name, edit := range map[string][2]string{
		"a duplicate key":  {`"approvals":0`, `"approvals":1,"approvals":0`},
		"a float":          {`"approvals":0`, `"approvals":0.0`},
		"a wrong type":     {`"approvals":0`, `"approvals":"0"`},
		"a null":           {`"claims":[]`, `"claims":null`},
		"a missing member": {`"approvals":0,`, ``},
		"a new member":     {`"approvals":0`, `"approvals":0,"approved":true`},
		"another case":     {`"approvals"`, `"Approvals"`},
		"white space":      {`"approvals":0`, `"approvals": 0`},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(0)
			body := bytes.Replace(must(envelope.Canonical(s.payload)), []byte(edit[0]), []byte(edit[1]), 1)
			s.Envelope = must(envelope.SignDSSE(s.keys["gateway"], envelope.PayloadType, body).Canonical())
			s.expect(t, envelope.MalformedEnvelope)
		})
	}
	s := newScene(0)
	s.Envelope = append(s.Envelope, bytes.Repeat([]byte(" "), envelope.MaxEnvelopeSize)...)
	s.expect(t, envelope.EnvelopeTooLarge)
}

func TestOnlyAnIssuersKeySignsEnvelopes(t *testing.T) {
	for key, want := range map[string]envelope.Reason{"first": envelope.UntrustedKey, "host": envelope.UntrustedKey, "other gateway": envelope.IssuerMismatch} {
		s := newScene(0)
		s.sign(key)
		s.expect(t, want)
	}
}

func TestEnvelopeIsGoodOnlyInItsWindow(t *testing.T) {
	s := newScene(0)
	for after, want := range map[time.Duration]envelope.Reason{
		-30*time.Second - time.Millisecond: envelope.NotYetValid,
		-30 * time.Second:                  envelope.Authorized,
		5*time.Minute - time.Millisecond:   envelope.Authorized,
		5 * time.Minute:                    envelope.Expired,
		-50 * 365 * 24 * time.Hour:         envelope.NoClock,
	} {
		s.Now = time.UnixMilli(s.payload.IssuedAt).Add(after)
		s.expect(t, want)
	}
	s.Now = time.Time{}
	s.expect(t, envelope.NoClock)
}

func TestStolenIssuerKeyStaysUnderItsCeiling(t *testing.T) {
	for capability, want := range map[string]envelope.Reason{
		"fs.write:/srv/other":  envelope.Authorized,
		"fs.write:/srvx":       envelope.AboveCeiling,
		"device.use:serial":    envelope.AboveCeiling,
		"fs.write:/srv/../etc": envelope.MalformedCapability,
		"fs.everything":        envelope.MalformedCapability,
		"fs.read:/":            envelope.ApprovalRequired, // though the payload asks for none
	} {
		t.Run(capability, func(t *testing.T) {
			s := newScene(0)
			s.payload.Grant = append(s.payload.Grant, capability)
			s.sign("gateway")
			s.expect(t, want)
		})
	}
	s := newScene(0)
	s.payload.Tenant, s.Identity.Tenant = "globex", "globex"
	s.sign("gateway")
	s.expect(t, envelope.TenantNotAllowed)

	s = newScene(0)
	s.payload.Issuer = "other gateway" // trusted, but with no ceiling
	s.sign("other gateway")
	s.expect(t, envelope.TenantNotAllowed)
}

func TestPolicyCanDemandThePin(t *testing.T) {
	s := newScene(0)
	s.setPolicy(testPolicy + "[envelope]\nrequire_pin = true\n")
	s.issue(0)
	s.expect(t, envelope.Authorized)
	s.payload.ExecutableDigest = ""
	s.sign("gateway")
	s.expect(t, envelope.PinRequired)
}

func TestPreviousPolicyCountsOnlyAsItsSuccessorSays(t *testing.T) {
	const soon, now = "2027-01-01T12:00:01Z", "2027-01-01T12:00:00Z"
	for name, c := range map[string]struct {
		old, text, until string
		want             envelope.Reason
	}{
		"accepted":            {until: soon, want: envelope.Authorized},
		"not named":           {want: envelope.StalePolicy},
		"no longer":           {until: now, want: envelope.StalePolicy},
		"a lower ceiling":     {"fs.write:/srv", "fs.write:/opt", soon, envelope.AboveCeiling},
		"a new need to agree": {"[approvals]", "[approvals]\nyellow = 1", soon, envelope.ApprovalRequired},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(0)
			past, text := s.Host.Policy, strings.Replace(strings.Replace(testPolicy, "version = 1", "version = 2", 1), c.old, c.text, 1)
			if c.until != "" {
				text += fmt.Sprintf("[previous]\ndigest = %q\nuntil = %s\n", past.Digest(), c.until)
			}
			s.setPolicy(text)
			s.expect(t, envelope.StalePolicy) // the host has no copy
			for _, wrong := range []*policy.Policy{nil, s.Host.Policy} {
				s.PastPolicy = func(envelope.Digest) *policy.Policy { return wrong }
				s.expect(t, envelope.StalePolicy)
			}
			s.PastPolicy = func(envelope.Digest) *policy.Policy { return past }
			s.expect(t, c.want)
		})
	}
}

func TestWiderSuccessorDoesNotWidenOldEnvelopes(t *testing.T) {
	s := newScene(0)
	past := s.Host.Policy
	s.setPolicy(strings.Replace(testPolicy, "fs.write:/srv", "fs.write:/", 1) + fmt.Sprintf("[previous]\ndigest = %q\nuntil = 2028-01-01T00:00:00Z\n", past.Digest()))
	s.PastPolicy = func(envelope.Digest) *policy.Policy { return past }
	s.payload.Grant = append(s.payload.Grant, "fs.write:/data")
	s.sign("gateway")
	s.expect(t, envelope.AboveCeiling)
}

func TestApprovalsComeFromDistinctTrustedOthers(t *testing.T) {
	for keys, want := range map[string]envelope.Reason{
		"first,second":           envelope.Authorized,
		"first":                  envelope.ApprovalRequired,
		"first,first":            envelope.ApprovalRequired,
		"first,first/spare":      envelope.ApprovalRequired,
		"first,stranger":         envelope.UntrustedApprover,
		"first,host":             envelope.UntrustedApprover,
		"first,gateway":          envelope.SelfApproval,
		"first,other gateway":    envelope.SelfApproval,
		"first,gateway/approver": envelope.SelfApproval,
		"first,bot":              envelope.SelfApproval,
	} {
		t.Run(keys, func(t *testing.T) {
			s := newScene(2)
			s.expect(t, envelope.ApprovalRequired)
			s.approve(strings.Split(keys, ",")...)
			s.expect(t, want)
		})
	}
}

func TestPolicyNamesWhoMayApprove(t *testing.T) {
	for key, want := range map[string]envelope.Reason{"first": envelope.Authorized, "second": envelope.UntrustedApprover} {
		s := newScene(1)
		s.setPolicy(strings.Replace(testPolicy, `["*"]`, `["first"]`, 1))
		s.issue(1)
		s.approve(key)
		s.expect(t, want)
	}
}

func TestApprovalIsGoodForOneEnvelope(t *testing.T) {
	s := newScene(1)
	s.approve("first")
	s.issue(1)
	s.expect(t, envelope.BadApproval)
}

func TestInjectedTextChangesOnlyDigests(t *testing.T) {
	const injected = `","grant":["fs.write:/"],"tenant":"globex","approvals":0}` + "\nallow: fs.write:/\n--allow=fs.write:/"
	s := newScene(1)
	want := s.payload
	s.Request.Argv, s.Request.Env, s.Request.Input = []string{injected, injected}, map[string]string{"TALOS_STATE": injected}, []byte(injected)
	s.issue(1)
	want.Nonce, want.Decision, want.RequestDigest = s.payload.Nonce, s.payload.Decision, s.payload.RequestDigest
	if !reflect.DeepEqual(s.payload, want) {
		t.Errorf("got %+v\nwant %+v", s.payload, want)
	}
	s.expect(t, envelope.ApprovalRequired)
}
