package envelope

import (
	"bytes"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"
)

func digestOf(r Request) Digest { return must(must(r.Public(nonce)).Digest()) }

func TestEveryPartOfARequestChangesItsDigest(t *testing.T) {
	argv, secret := []string{"a", "b"}, "token=x"
	requests := []Request{
		{Argv: argv}, {Argv: []string{"a b"}}, {Argv: []string{"a", "b", ""}}, {Argv: argv, Cwd: "/"}, {Argv: argv, Draft: "d"},
		{Argv: []string{"a", secret}}, {Argv: []string{"a", secret + "y"}}, {Argv: []string{"a", string(Salted(nonce, []byte(secret)))}},
		{Argv: []string{"a", "\xfe"}}, {Argv: []string{"a", "\xff"}},
		{Argv: argv, Env: map[string]string{"A": ""}}, {Argv: argv, Env: map[string]string{"A": "1"}}, {Argv: argv, Env: map[string]string{"B": "1"}},
		{Argv: argv, Stdin: StdinStream}, {Argv: argv, TTY: true}, {Argv: argv, Stdin: StdinPinned}, {Argv: argv, Stdin: StdinPinned, Input: []byte("1")},
		{Kind: KindReadFile, Path: "/a"}, {Kind: KindReadFile, Path: "/b"}, {Kind: KindListDir, Path: "/a"}, {Kind: KindWriteFile, Path: "/a", Content: new("")},
		{Kind: KindWriteFile, Path: "/a", Content: new("1")}, {Kind: KindWriteFile, Path: "/a", ContentBase64: Base64("2")},
		{Kind: KindQueryModel, Path: "/a"}, {Kind: KindQueryModel, Path: "/a", Model: ModelRequest{Offset: 1}},
		{Kind: KindSetProperty, Path: "/a", Model: ModelRequest{Entity: "e", Property: "p", Value: []byte("1")}},
		{Kind: KindSetProperty, Path: "/a", Model: ModelRequest{Entity: "e", Property: "p", Value: []byte("null")}},
	}
	for i, r := range requests {
		p := payload()
		p.RequestDigest = digestOf(r)
		e := opened(p)
		for j, other := range requests {
			if _, err := e.Covers(other); i == j && err != nil || i != j && reasonOf(err) != RequestMismatch {
				t.Errorf("%+v against %+v: %v", r, other, err)
			}
		}
	}
	for i := range reflect.TypeFor[Request]().NumField() {
		if !slices.ContainsFunc(requests, func(r Request) bool { return !reflect.ValueOf(r).Field(i).IsZero() }) {
			t.Errorf("no case sets %s", reflect.TypeFor[Request]().Field(i).Name)
		}
	}
}

func TestDefaultsAndSavingDoNotChangeTheDigest(t *testing.T) {
	want := digestOf(Request{Argv: []string{"é"}})
	for _, file := range resaved([]byte("{\n\"argv\": [\"é\"], \"kind\": \"argv\", \"env\": {}, \"stdin\": \"none\"\n}\n")) {
		if digestOf(must(ParseRequest(file))) != want {
			t.Errorf("%q has another digest", file)
		}
	}
}

func TestPublicFormHoldsNoSecret(t *testing.T) {
	const secret = "hunter2"
	for _, r := range []Request{
		{Argv: []string{"a", "--token", secret, "password=" + secret}, Env: map[string]string{"A": secret}, Stdin: StdinPinned, Input: []byte(secret)},
		{Kind: KindWriteFile, Path: "/a", Content: new(secret)},
	} {
		public := must(Canonical(must(r.Public(nonce))))
		if bytes.Contains(public, []byte(secret)) || bytes.Contains(public, []byte(Sum([]byte(secret)))) || bytes.Equal(public, must(Canonical(must(r.Public(NewID()))))) {
			t.Errorf("%s gives it away", public)
		}
	}
}

func TestMalformedRequestIsRefusedWithoutQuotingItsValues(t *testing.T) {
	long := `"` + strings.Repeat("a", MaxArgumentSize) + `",`
	for _, file := range []string{
		``, `null`, `[]`, `{}`, `{"argv":[]}`, `{"argv":[""]}`, `{"argv":"hunter2"}`, `{"argv":[1]}`, `{"Argv":["a"]}`, `{"argv":["a"],"argv":["b"]}`,
		`{"argv":["a"],"input":"hunter2"}`, `{"argv":["a"]} x`, `{"argv":["hunter2\u0000"]}`, "{\"argv\":[\"\xff\"]}", "\ufeff{\"argv\":[\"\xff\"]}",
		"\ufffd", string(replace(resaved([]byte(`{"argv":["x"]}`))[3], "x\x00", "\x00\xd8")), // half a surrogate pair in UTF-16
		`{"argv":["a"],"cwd":"../b"}`, `{"argv":["a"],"cwd":"/b/../c"}`, `{"argv":["a"],"cwd":"/b/"}`, `{"argv":["a"],"cwd":"/token=hunter2"}`,
		`{"argv":["a"],"env":{"":"hunter2"}}`, `{"argv":["a"],"env":{"A=B":""}}`, `{"argv":["a"],"env":{"A":"hunter2\u0000"}}`, `{"argv":["a"],"env":{"A":"","A":""}}`,
		`{"argv":["a"],"stdin":"file"}`, `{"argv":["a"],"stdin":"none","tty":true}`, `{"argv":["a"],"path":"/a"}`, `{"kind":"rm","path":"/a"}`,
		`{"kind":"publish"}`, `{"kind":"publish","draft":"d","path":"a"}`, `{"kind":"delete_file","path":"a/../b"}`, `{"argv":["a"],"draft":"token=hunter2"}`,
		`{"kind":"read_file"}`, `{"kind":"read_file","path":"/a","content":"x"}`, `{"kind":"list_dir","path":"/a","argv":["a"]}`,
		`{"kind":"write_file","path":"/a","content":"x","content_base64":"eA=="}`, `{"kind":"write_file","path":"/a","content_base64":"eB=="}`,
		`{"argv":["a` + long[1:] + `"a"]}`, `{"argv":[` + strings.Repeat(long, 16) + `"a"]}`,
	} {
		r, err := ParseRequest([]byte(file))
		if err == nil {
			_, err = r.Public(nonce)
		}
		if reasonOf(err) != MalformedRequest || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.80s: %v", file, err)
		}
	}
	if (Request{Argv: []string{"a"}, Input: []byte("x")}).Check() == nil {
		t.Error("input that no digest covers passes")
	}
}

func FuzzRequest(f *testing.F) {
	for _, v := range requestVectors() {
		f.Add([]byte(v.Request))
	}
	e := opened(payload())
	f.Fuzz(func(t *testing.T, file []byte) {
		var public PublicRequest
		r, err := ParseRequest(file)
		if err == nil {
			public, err = r.Public(nonce)
		}
		if err != nil {
			if ReasonOf(err) != MalformedRequest || Escape(err.Error()) != err.Error() {
				t.Errorf("not a refusal in one line: %q", err)
			}
			return
		}
		if digestOf(must(ParseRequest(must(json.Marshal(r))))) != must(must(DecodeCanonical[PublicRequest](must(Canonical(public)))).Digest()) {
			t.Error("the digest does not survive a round trip")
		}
		if slices.ContainsFunc(public.Argv, LooksSecret) {
			t.Errorf("a credential is left in %q", public.Argv)
		}
		for line := range strings.SplitSeq(string(ApprovalText(e, public)), "\n") {
			if Escape(line) != line {
				t.Errorf("unsafe on a terminal: %q", line)
			}
		}
	})
}

func TestEmptyContentInBase64EmptiesTheFile(t *testing.T) {
	request, err := ParseRequest([]byte(`{"kind": "write_file", "path": "/a", "content_base64": ""}`))
	if err != nil || request.Check() != nil {
		t.Error(err, request.Check())
	}
}
