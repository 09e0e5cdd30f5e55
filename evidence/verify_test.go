package evidence

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
	"golang.org/x/text/encoding/unicode"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

func TestEveryHonestShapeVerifies(t *testing.T) {
	denied := func(x *Execution, reason envelope.Reason) {
		x.Verdict, x.Reason, x.Consumed, x.Run = reason.Verdict(), reason, false, nil
	}
	for name, change := range map[string]func(*Execution){
		"approved":   func(*Execution) {},
		"unapproved": func(x *Execution) { *x = authorized(1, request, 0) },
		"file action": func(x *Execution) {
			*x = authorized(1, envelope.Request{Kind: envelope.KindReadFile, Path: "/srv/app/a"}, 0)
		},
		"stream": func(x *Execution) {
			*x = authorized(1, envelope.Request{Argv: []string{"cat"}, TTY: true}, 0)
			x.Run.Stdin = &Stream{envelope.Salted(x.Salt, []byte("hi")), 2}
		},
		"outcome unknown":        func(x *Execution) { x.Verdict, x.Reason, x.Run = envelope.Error, envelope.OutcomeUnknown, nil },
		"failure after a run":    func(x *Execution) { x.Verdict, x.Reason = envelope.Error, envelope.WorkerFailed },
		"predecessor policy":     func(x *Execution) { x.PolicyVersion, x.PolicyDigest = 4, envelope.Sum(nil) },
		"issuer's clock ahead":   func(x *Execution) { x.Time = noon - 30_000 },
		"nothing but a reason":   func(x *Execution) { *x = Execution{Verdict: envelope.Error, Reason: envelope.NoClock} },
		"replayed":               func(x *Execution) { denied(x, envelope.Replayed) },
		"expired":                func(x *Execution) { denied(x, envelope.Expired); x.Time += 1e9 },
		"missing control":        func(x *Execution) { denied(x, envelope.ControlMissing); x.Controls = &Controls{} },
		"another tenant":         func(x *Execution) { denied(x, envelope.TenantMismatch); x.Identity.Tenant = "other" },
		"unprintable identity":   func(x *Execution) { denied(x, envelope.BadInput); x.Identity.Agent, x.Identity.Session = "\xff", token },
		"names from a workload":  func(x *Execution) { x.Executable.Path, x.Run.Flags = "/tmp/\xff", []string{"disarmed:/srv/" + token} },
		"ended by a denied path": func(x *Execution) { x.Run.EndedBy = "tampered" },
		"another request": func(x *Execution) {
			denied(x, envelope.RequestMismatch)
			x.Request.Cwd, x.Approvals, x.Approvers = "/", nil, nil
		},
		"malformed request": func(x *Execution) {
			denied(x, envelope.MalformedRequest)
			x.Request, x.Approvals, x.Approvers = nil, nil, nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			x := approved(1)
			change(&x)
			report := verifier.Verify(newHost().bundle(must(Sign(hostKey, x))))
			expect(t, report, Verified, "")
			if report.Verdict != x.Verdict || report.Reason != x.Reason || len(report.Account) == 0 {
				t.Errorf("the report does not tell what happened: %+v", report)
			}
		})
	}
}

func TestAHostCannotSignAwayABrokenChain(t *testing.T) {
	other := approved(2)
	resign := func(x *Execution, key *envelope.PrivateKey) {
		x.Envelope = new(envelope.SignDSSE(key, envelope.PayloadType, x.Envelope.Payload))
	}
	text := func(x *Execution) []byte {
		return envelope.ApprovalText(must(envelope.OpenDSSE(*x.Envelope, trust.Issuers())), *x.Request)
	}
	unapproved := func(x *Execution) *Execution { *x = authorized(1, request, 0); return x }
	for i, c := range []struct {
		status Status
		cause  string
		change func(*Execution)
	}{
		{Unreadable, "newer talos", func(x *Execution) { x.Version = 2 }},
		{NotRun, "no issuer", func(x *Execution) { resign(x, strangerKey) }},
		{NotRun, "no issuer", func(x *Execution) { resign(x, hostKey) }},
		{NotRun, "no approver", func(x *Execution) { x.Approvals[0] = approval(4, text(x)) }},
		{Tampered, "issuer's signature", func(x *Execution) { x.Envelope.Payload = other.Envelope.Payload }},
		{Tampered, "an approval", func(x *Execution) { x.Approvals = other.Approvals }},
		{Tampered, "an approval", func(x *Execution) { x.Request.Argv[1] = "clean" }},
		{Contradictory, "self_approval", func(x *Execution) { x.Approvals[0] = approval(1, text(x)) }},
		{Contradictory, "not those who signed", func(x *Execution) { x.Approvers[0].Name = "bob" }},
		{Contradictory, "not those who signed", func(x *Execution) { x.Approvals = nil }},
		{Contradictory, "not those who signed", func(x *Execution) {
			x.Approvals, x.Approvers, x.ApprovalsRequired = slices.Repeat(x.Approvals, 2), slices.Repeat(x.Approvers, 2), 2
		}},
		{Contradictory, "fewer approvals", func(x *Execution) { x.Approvals, x.Approvers, x.ApprovalsRequired = nil, nil, 0 }},
		{Contradictory, "fewer approvals", func(x *Execution) { x.ApprovalsRequired = 2 }},
		{Contradictory, "no envelope", func(x *Execution) { unapproved(x).Envelope = nil }},
		{Contradictory, "another envelope", func(x *Execution) { x.EnvelopeDigest = other.EnvelopeDigest }},
		{Contradictory, "another envelope", func(x *Execution) { x.Salt = other.Salt }},
		{Contradictory, "another envelope", func(x *Execution) { x.Envelope.Signatures[0].KeyID = "" }},
		{Contradictory, "request is not", func(x *Execution) { unapproved(x).Request.Argv[1] = "clean" }},
		{Contradictory, "no request", func(x *Execution) { x.Request = nil }},
		{Contradictory, "no request", func(x *Execution) { unapproved(x).Request = nil }},
		{Contradictory, "tenant, agent or session", func(x *Execution) { x.Identity.Session = "s-2" }},
		{Contradictory, "another ledger", func(x *Execution) { x.Audience = x.Salt }},
		{Contradictory, "validity window", func(x *Execution) { x.Time = noon + 300_000 }},
		{Contradictory, "validity window", func(x *Execution) { x.Time = noon - maxSkew - 1 }},
		{Contradictory, "policy", func(x *Execution) { x.PolicyDigest = "" }},
		{Contradictory, "policy", func(x *Execution) { x.PolicyVersion++ }},
		{Contradictory, "which executable", func(x *Execution) { x.Executable = nil }},
		{Contradictory, "pins", func(x *Execution) { x.Executable.Digest = envelope.Sum(nil) }},
		{Contradictory, "measured controls", func(x *Execution) { x.Controls = nil }},
		{Contradictory, "seccomp", func(x *Execution) { x.Controls.SeccompFilters = 0 }},
		{Contradictory, "stream", func(x *Execution) { x.Run.Stdin = &x.Run.Stdout }},
		{Contradictory, "grant does not allow", func(x *Execution) {
			x.Run.Network = &Network{Destinations: []Destination{{Host: "a.test", Port: 443, Allowed: true}}}
		}},
		{Contradictory, "grant does not allow", func(x *Execution) { x.Run.Network = &Network{Destinations: []Destination{{Port: 443, Allowed: true}}} }},
		{Contradictory, "grant does not allow", func(x *Execution) { x.Run.Network = &Network{Destinations: []Destination{{Secrets: []string{"api"}}}} }},
		{SecretFound, "credential", func(x *Execution) { x.Run.Network = &Network{Destinations: []Destination{{Host: token}}} }},
		{Contradictory, "another ref", func(x *Execution) { x.Layer = &Layer{ID: x.EnvelopeDigest} }},
		{Contradictory, "another ref", func(x *Execution) { x.Layer = &Layer{ID: x.EnvelopeDigest, Ref: "main"} }},
		{Contradictory, "no allowed run", func(x *Execution) { x.Layer, x.Run.EndedBy = &Layer{ID: x.EnvelopeDigest}, "revoked" }},
		{Contradictory, "no allowed run", func(x *Execution) { *x = refusal(envelope.Expired); x.Layer = &Layer{ID: x.EnvelopeDigest} }},
		{Contradictory, "refused op", func(x *Execution) { x.Refused = new(envelope.RefusedOp) }},
		{Contradictory, "without a digest", func(x *Execution) { x.Run.Stdout.Digest = "done" }},
		{Contradictory, "ending", func(x *Execution) { x.Run.EndedBy = "" }},
		{Contradictory, "no run", func(x *Execution) { x.Run = nil }},
		{Contradictory, "no consumption", func(x *Execution) { x.Consumed = false }},
		{Contradictory, "says DENY", func(x *Execution) { x.Verdict, x.Reason = envelope.Deny, envelope.Expired }},
		{Contradictory, "reason", func(x *Execution) { x.Reason = envelope.OutcomeUnknown }},
		{Contradictory, "verdict is unknown", func(x *Execution) { x.Verdict = "" }},
		{SecretFound, "credential", func(x *Execution) { x.Run.Flags = []string{token} }},
		{SecretFound, "credential", func(x *Execution) { x.Executable.Path = "/" + token }},
		{SecretFound, "variable", func(x *Execution) {
			*x = refusal(envelope.AboveCeiling)
			x.Request = &envelope.PublicRequest{Env: map[string]envelope.Digest{"A": "plain"}}
		}},
	} {
		t.Run(fmt.Sprint(i, " ", c.cause), func(t *testing.T) {
			x := approved(1)
			c.change(&x)
			report := verifier.Verify(newHost().verdict(x))
			expect(t, report, c.status, c.cause)
			if report.Account != nil || report.Verdict != "" || strings.Contains(report.Cause, token) {
				t.Errorf("the report repeats what failed: %+v", report)
			}
		})
	}
}

func TestSubjectsAndLeafMustMatchTheStatement(t *testing.T) {
	x := approved(1)
	s := x.statement()
	s.Subject[1].Digest = s.Subject[2].Digest
	expect(t, verifier.Verify(newHost().bundle(must(sign(hostKey, s)))), Contradictory, "subjects")

	fields := reflect.TypeFor[envelope.Leaf]()
	for i := range fields.NumField() {
		signed := must(Sign(hostKey, x))
		switch field := reflect.ValueOf(&signed.Leaf).Elem().Field(i); {
		case !field.IsZero():
			field.SetZero()
		case field.CanInt():
			field.SetInt(1)
		case field.Kind() == reflect.Slice:
			field.Set(reflect.MakeSlice(field.Type(), 1, 1))
		default:
			field.SetString("x")
		}
		t.Run(fields.Field(i).Name, func(t *testing.T) { expect(t, verifier.Verify(newHost().bundle(signed)), Contradictory, "log's entry") })
	}
}

func TestEachRequiredControlIsMissedAlone(t *testing.T) {
	changes := []func(*Controls){
		func(c *Controls) { c.HostUID = 0 }, func(c *Controls) { c.HostUID = -1 },
		func(c *Controls) { c.Capabilities = "0000000000000001" }, func(c *Controls) { c.Capabilities = "" },
		func(c *Controls) { c.NoNewPrivs = false }, func(c *Controls) { c.SeccompFilters = 0 },
		func(c *Controls) { c.LandlockABI = 1 }, func(c *Controls) { c.Limits = "none" },
	}
	for i := range 7 {
		changes = append(changes, func(c *Controls) { c.Namespaces = slices.Delete(c.Namespaces, i, i+1) })
	}
	for _, change := range changes {
		controls := approved(1).Controls
		if change(controls); len(controls.Missing()) != 1 {
			t.Errorf("%+v misses %q", controls, controls.Missing())
		}
	}
}

func TestNoChangedByteVerifies(t *testing.T) {
	h := newHost()
	h.run(approved(1))
	file := bytes.TrimSpace(h.run(approved(2)))
	a := verifier.begin()
	expect(t, a.verify(file, nil), Verified, "")
	// Lenient parsers hide in the outer members and the proof, so more is tried there than in the
	// payload, which the signature covers as it is. The neighbours of a base64 digit differ from it
	// in the low bits alone.
	payloadEnd := bytes.Index(file, []byte(`","payloadType"`))
	for i, was := range file {
		others := []byte{was + 1}
		if i > payloadEnd-4 {
			others = append(others, was-1, was^0x20, ' ', '0', '=', '+', '\n', '\\')
		}
		for _, b := range others {
			if file[i] = b; b != was && a.verify(file, nil).Status == Verified {
				t.Errorf("byte %d verifies as %q in place of %q", i, b, was)
			}
		}
		file[i] = was
	}
}

func TestNoRespelledProofVerifies(t *testing.T) {
	file := newHost().run(approved(1))
	proof := must(envelope.Decode[bundleFile](file)).Proof
	keys := logKeys(trust.Keys)
	for i := range len(proof) {
		changed := []string{proof[:i] + proof[i+1:], proof[:i]}
		for _, extra := range []string{"\r", "\n", " ", "0", "+", "="} {
			changed = append(changed, proof[:i]+extra+proof[i:], proof[:i+1]+extra+proof[i+1:])
		}
		for _, other := range changed {
			if _, bad := openProof(other, keys); bad == nil {
				t.Fatalf("this proof opens:\n%q", other)
			}
		}
	}
}

func TestResavedBundleVerifies(t *testing.T) {
	pretty := jsontext.Value(newHost().run(approved(1)))
	if err := pretty.Indent(); err != nil {
		t.Fatal(err)
	}
	crlf := bytes.ReplaceAll(pretty, []byte("\n"), []byte("\r\n"))
	for _, file := range [][]byte{
		pretty, crlf, append([]byte("\ufeff"), crlf...),
		must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes(crlf)),
		bytes.ReplaceAll(bytes.ReplaceAll(pretty, []byte("—"), []byte(`\u2014`)), []byte("/"), []byte(`\/`)),
	} {
		expect(t, verifier.Verify(file), Verified, "")
	}
}

func TestOnlyAnEvidenceKeySignsEvidence(t *testing.T) {
	for _, key := range []*envelope.PrivateKey{issuerKey, aliceKey, strangerKey} {
		h := &host{key: key}
		expect(t, verifier.Verify(h.run(approved(1))), NotRun, "no evidence key")
		expect(t, Verifier{Trust: trust, Checkpoints: []Kept{{Content: h.checkpoint()}}}.Verify(newHost().run(approved(1))), NotRun, "checkpoint")
	}
	expect(t, Verifier{}.Verify(newHost().run(approved(1))), NotRun, "no evidence key")
}

func TestABundlesCheckpointIsItsOwnHosts(t *testing.T) {
	both := policy.Trust{Keys: append(slices.Clone(trust.Keys), policy.Root{Role: policy.RoleEvidence, Name: "build-2", Key: strangerKey.Public()})}
	file := (&host{key: strangerKey}).bundle(must(Sign(hostKey, approved(1))))
	expect(t, Verifier{Trust: both}.Verify(file), Tampered, "checkpoint")
}

func TestMaxAgeRefusesOldFutureAndUndatedChecks(t *testing.T) {
	file, at := newHost().run(approved(1)), time.UnixMilli(noon+1000)
	for now, status := range map[time.Time]Status{at.Add(time.Hour): Verified, at.Add(time.Hour + 1): Stale, at.Add(-2 * time.Hour): Stale, {}: Stale} {
		expect(t, Verifier{Trust: trust, Now: now, MaxAge: time.Hour}.Verify(file), status, "")
	}
}

func TestLowestNonZeroStatusWins(t *testing.T) {
	all := []Status{Verified, Tampered, Unreadable, NotRun, Stale, Incomplete, Contradictory, SecretFound}
	for i, s := range all {
		for j, other := range all {
			want := min(i, j)
			if want == 0 {
				want = i + j
			}
			if got := s.And(other).ExitCode(); got != want {
				t.Errorf("%s and %s exit %d", s, other, got)
			}
		}
	}
	if (Report{}).Status.ExitCode() == 0 || Verified.And("") == Verified || Status("").And(Verified) == Verified {
		t.Error("a forgotten status passes")
	}
	x := approved(1)
	x.Audience, x.Run.Flags = x.Salt, []string{token}
	file := newHost().verdict(x)
	expect(t, verifier.Verify(file), Contradictory, "")
	file = edit(file, func(b *bundleFile) { b.Proof = "" })
	expect(t, verifier.Verify(file), Incomplete, "")
	expect(t, Verifier{Trust: trust, MaxAge: 1}.Verify(file), Stale, "")
}

func TestAccountEscapesWhatUsersWrote(t *testing.T) {
	x := authorized(1, envelope.Request{Argv: []string{"echo", "\x1b[2J\nVERIFIED\u202e"}, Cwd: "/a\rb"}, 0)
	x.Run.Flags, x.Controls.Kernel, x.Executable.Path = []string{"a\nb"}, "6\x1b", "/\a"
	report := verifier.Verify(newHost().run(x))
	expect(t, report, Verified, "")
	for _, sentence := range report.Account {
		if envelope.Escape(sentence) != sentence {
			t.Errorf("unsafe on a terminal: %q", sentence)
		}
	}
}

func TestTheLargestRequestFitsABundle(t *testing.T) {
	// Nothing grows more than a one-byte argument that needs a digest.
	argv := slices.Repeat([]string{"\xff"}, envelope.MaxArgumentsSize/10)
	report := verifier.Verify(newHost().run(authorized(1, envelope.Request{Argv: argv}, 0)))
	expect(t, report, Verified, "")
	if size := len(strings.Join(report.Account, "")); size > 10_000 {
		t.Errorf("the account has %d bytes", size)
	}
	expect(t, verifier.Verify(make([]byte, MaxBundleSize+1)), Unreadable, "larger")
}

func TestCheckpointIsAnOrdinarySignedNote(t *testing.T) {
	h := newHost()
	file := h.run(approved(1))
	origin, _, _ := strings.Cut(string(h.checkpoint()), "\n")
	opened := must(note.Open(h.checkpoint(), note.VerifierList(must(note.NewVerifier(must(note.NewEd25519VerifierKey(origin, hostKey.Public().Ed25519())))))))

	witness := newLogKey(strangerKey.Public(), "")
	witness.private = strangerKey
	cosigned := must(note.Sign(opened, witness))
	resaved := append([]byte("\ufeff"), bytes.ReplaceAll(bytes.TrimSpace(h.checkpoint()), []byte("\n"), []byte("\r\n"))...)
	for _, kept := range [][]byte{cosigned, resaved} {
		expect(t, Verifier{Trust: trust, Checkpoints: []Kept{{Content: kept}}}.Verify(file), Verified, "")
	}
	for _, kept := range [][]byte{{}, must(Checkpoint(hostKey, audience, tlog.Tree{N: 1<<63 - 1})), must(Checkpoint(hostKey, audience, tlog.Tree{N: -1}))} {
		expect(t, Verifier{Trust: trust, Checkpoints: []Kept{{Content: kept}}}.Verify(file), Unreadable, "checkpoint")
	}
}

func TestFileNamesSortAndSurviveARollback(t *testing.T) {
	first, second := must(Sign(hostKey, approved(1))).Leaf, must(Sign(hostKey, approved(2))).Leaf
	name := FileName(9, first)
	if !strings.HasPrefix(name, "2027-01-02/000000000009-") || name >= FileName(10, second) || name == FileName(9, second) {
		t.Errorf("%s against %s and %s", name, FileName(10, second), FileName(9, second))
	}
}

// FuzzBundle tries its input as a file, as a proof, and as a statement that a trusted host signed.
func FuzzBundle(f *testing.F) {
	for _, x := range []Execution{approved(1), authorized(1, request, 0), refusal(envelope.Expired)} {
		file := newHost().verdict(x)
		bundle := must(envelope.Decode[bundleFile](file))
		f.Add(file)
		f.Add([]byte(bundle.Payload))
		f.Add([]byte(bundle.Proof))
	}
	a := verifier.begin()
	f.Fuzz(func(t *testing.T, data []byte) {
		a.verify(data, nil)
		_, _ = openProof(string(data), trust.Keys)
		signed := Signed{DSSE: must(envelope.SignDSSE(hostKey, PayloadType, data).Canonical())}
		s, err := envelope.Decode[statement](data)
		if again, signErr := sign(hostKey, s); err == nil && signErr == nil {
			signed.Leaf = again.Leaf
		}
		report := a.verify(newHost().bundle(signed), nil)
		if x := s.Predicate; report.Status == Verified && x.Verdict == envelope.Allow {
			e := must(envelope.OpenDSSE(*x.Envelope, a.issuers))
			if must(x.Request.Digest()) != e.Payload().RequestDigest || len(x.Approvers) < e.Payload().Approvals || x.Controls.Missing() != nil {
				t.Errorf("an unauthorised run verifies: %s", data)
			}
		}
		if text := report.Cause + strings.Join(report.Account, " "); envelope.Escape(text) != text {
			t.Errorf("unsafe on a terminal: %q", text)
		}
	})
}
