package policy

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"slices"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/talos/talos/envelope"
)

// The keys of sampleTrust are testKey(1) and up, in this order.
func sampleTrust() Trust {
	var trust Trust
	for i, who := range []string{"issuer local", "approver Zoë", "approver Zoë", "approver bob", "approver local", "approver agent", "evidence host"} {
		role, name, _ := strings.Cut(who, " ")
		must(0, trust.Add(Root{Role(role), name, testKey(byte(i + 1)).Public()}))
	}
	return trust
}

func TestKeyHasOneRoleAndOneName(t *testing.T) {
	trust, fresh := sampleTrust(), testKey(9).Public()
	private := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	p256 := must(envelope.NewPublicKey(must(ssh.NewPublicKey(&private.PublicKey))))
	for clue, root := range map[string]Root{
		"belongs to issuer":   {RoleApprover, "local", testKey(1).Public()},
		"belongs to approver": {RoleApprover, "eve", testKey(4).Public()},
		"not plain Ed25519":   {RoleIssuer, "ci", p256},
		"empty":               {RoleApprover, "", fresh},
		`"*"`:                 {RoleApprover, "*", fresh},
		"space":               {RoleApprover, "agent ", fresh},
		"invisible":           {RoleApprover, "a\u200b", fresh},
		"role":                {"admin", "a", fresh},
		"no key":              {Role: RoleApprover, Name: "a"},
	} {
		wantRefusal(t, trust.Add(root), envelope.BadInput, clue)
	}
	if err := trust.Add(trust.Keys[0]); err != nil || len(trust.Keys) != len(sampleTrust().Keys) {
		t.Errorf("a refused or repeated root changed the list: %v", err)
	}
	if err := trust.Add(Root{RoleApprover, "ann", p256}); err != nil || len(trust.Issuers()) != 1 {
		t.Errorf("an approver's ECDSA key: %v", err)
	}
}

func TestTrustFileSurvivesAnEditorAndRefusesMistakes(t *testing.T) {
	file := must(sampleTrust().Marshal())
	saved := append([]byte("\ufeff\r\n"), bytes.ReplaceAll(file, []byte("\n"), []byte("\r\n"))...)
	if again := must(must(ParseTrust(saved)).Marshal()); !bytes.Equal(again, file) {
		t.Errorf("got %s", again)
	}
	key := func(n byte) string { return string(must(testKey(n).Public().MarshalText())) }
	for _, c := range [][3]string{
		{`"format": 1,`, ``, "format 1"}, {`"role"`, `"Role"`, "line 5"}, {key(2), key(1), "already belongs"},
		{key(1), "ssh-ed25519 AAAA", "line 7"}, {"{", strings.Repeat(" ", MaxTrustSize) + "{", "1 MiB"},
	} {
		_, err := ParseTrust(bytes.Replace(file, []byte(c[0]), []byte(c[1]), 1))
		wantRefusal(t, err, envelope.BadState, c[2])
	}
}

func TestApproversAreDistinctTrustedAndIndependent(t *testing.T) {
	trust, x := sampleTrust(), exportOf(policyWith(""))
	proposal := Proposal{Identity: envelope.Identity{Agent: "agent"}}
	e := issue(x, proposal)
	public := must(e.Covers(envelope.Request{Argv: []string{"true"}}))
	by := func(keys ...byte) (files [][]byte) {
		for _, n := range keys {
			files = append(files, must(envelope.SignApproval(must(ssh.ParsePrivateKey(must(testKey(n).Marshal()))), envelope.ApprovalText(e, public))))
		}
		return files
	}
	signers, armored, err := trust.Approvers(e, public, by(2, 2, 3, 4))
	want := []envelope.Signer{{Name: "Zoë", Key: testKey(2).Public().ID()}, {Name: "bob", Key: testKey(4).Public().ID()}}
	if err != nil || !slices.Equal(signers, want) || !slices.Equal(armored, []string{string(by(2)[0]), string(by(4)[0])}) {
		t.Errorf("got %v, %q, %v", signers, armored, err)
	}
	for key, reason := range map[byte]envelope.Reason{
		1: envelope.SelfApproval, 5: envelope.SelfApproval, 6: envelope.SelfApproval, 7: envelope.UntrustedApprover, 9: envelope.UntrustedApprover,
	} {
		_, _, err := trust.Approvers(e, public, by(2, key))
		wantRefusal(t, err, reason, "")
	}
	_, _, err = trust.Approvers(issue(x, proposal), public, by(2))
	wantRefusal(t, err, envelope.BadApproval, "does not sign")
	_, _, err = trust.Approvers(e, public, slices.Repeat(by(2), envelope.MaxApprovals+1))
	wantRefusal(t, err, envelope.BadApproval, "more than 16")
}

func FuzzTrust(f *testing.F) {
	f.Add(must(sampleTrust().Marshal()))
	f.Add([]byte(`{"format":1,"keys":[{"role":"issuer","name":"a","key":null}]}`))
	f.Fuzz(func(t *testing.T, file []byte) {
		trust, err := ParseTrust(file)
		if err != nil {
			wantRefusal(t, err, envelope.BadState, "")
			return
		}
		written := must(trust.Marshal())
		if again := must(must(ParseTrust(written)).Marshal()); !bytes.Equal(again, written) {
			t.Fatalf("%s came back as %s", written, again)
		}
	})
}
