package envelope

import (
	"bytes"
	"encoding/hex"
	"flag"
	"os"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

var update = flag.Bool("update", false, "write testdata again")

func write(t *testing.T, path string, content []byte) {
	t.Helper()
	if err := os.WriteFile(path, content, 0o644); err != nil {
		t.Fatal(err)
	}
}

type requestVector struct {
	Request string `json:"request"`
	Input   string `json:"input,omitzero"`
	Public  string `json:"public"`
	Digest  Digest `json:"digest"`
}

func requestVectors() []requestVector {
	vectors := []requestVector{
		{Request: string(must(json.Marshal(deploy)))},
		{Request: `{"argv":["true"]}`},
		{Request: `{"argv":["login","--token","x","--tokens","y"],"tty":true}`},
		{Request: `{"argv":["wc","<é\n\u001f\u2028\"\\/"],"env":{"\ue000":"","\ud83d\ude42":"","b":"","B":"é","10":"","9":""},"stdin":"pinned"}`, Input: "hello\n"},
		{Request: `{"kind":"list_dir","path":"/srv/app"}`},
		{Request: `{"kind":"write_file","path":"/srv/app/a","content_base64":"AP8="}`},
	}
	for i, v := range vectors {
		r := must(ParseRequest([]byte(v.Request)))
		r.Input = []byte(v.Input)
		vectors[i].Public, vectors[i].Digest = string(must(Canonical(must(r.Public(nonce))))), digestOf(r)
	}
	return vectors
}

func TestFormatsMatchThePublishedVectors(t *testing.T) {
	const path = "testdata/vectors.json"
	trusted := map[string]PublicKey{}
	for _, issuer := range issuers {
		trusted[issuer.Name] = issuer.Key
	}
	content := append(must(json.Marshal(struct {
		Nonce        string               `json:"nonce"`
		Requests     []requestVector      `json:"requests"`
		IssuerSeed   string               `json:"issuer_seed"`
		Issuers      map[string]PublicKey `json:"issuers"`
		Payload      string               `json:"payload"`
		Envelopes    []envelopeVector     `json:"envelopes"`
		ApprovalText string               `json:"approval_text"`
		Approvals    []approvalVector     `json:"approvals"`
	}{
		nonce, requestVectors(), hex.EncodeToString(seed(1)), trusted, string(must(Canonical(payload()))), envelopeVectors(),
		string(approvalText()), approvalVectors(),
	}, json.Deterministic(true), jsontext.WithIndent("  "))), '\n')
	if *update {
		write(t, path, content)
	}
	if !bytes.Equal(must(os.ReadFile(path)), content) {
		t.Errorf("%s differs; if the format was meant to change, run go test -update", path)
	}
}
