package envelope

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"pgregory.net/rapid"
)

// tricky draws strings from the pieces that an encoder could confuse.
func tricky(more ...string) *rapid.Generator[string] {
	pieces := append(strings.Fields(`\ " , : { } [ ] a b ! / < n u x ff \n \u{a} é`),
		" ", "\n", "\t", "\x00", "\x1b", "\x7f", "\u2028", "\u202e", "\ud7ff", "\ue000", "\ufffd", "\U00010000", "\U0010ffff")
	return rapid.Map(rapid.SliceOfN(rapid.SampledFrom(append(pieces, more...)), 0, 5), func(s []string) string { return strings.Join(s, "") })
}

func TestCanonicalAgreesWithTheLibrary(t *testing.T) {
	type node struct {
		Text     string            `json:"z"`
		Number   int64             `json:"a"`
		Flag     *bool             `json:"a b"`
		Children map[string][]node `json:"m"`
	}
	var draw func(t *rapid.T, depth int) node
	draw = func(t *rapid.T, depth int) node {
		n := node{tricky().Draw(t, ""), rapid.Int64Range(-maxInteger, maxInteger).Draw(t, ""), rapid.Ptr(rapid.Bool(), true).Draw(t, ""), map[string][]node{}}
		for _, name := range rapid.SliceOfN(tricky(), 0, depth*depth*depth).Draw(t, "") {
			n.Children[name] = nil
			for range rapid.IntRange(0, 2).Draw(t, "") {
				n.Children[name] = append(n.Children[name], draw(t, depth/2))
			}
		}
		return n
	}
	rapid.Check(t, func(t *rapid.T) {
		value := draw(t, 4)
		want := jsontext.Value(must(json.Marshal(value)))
		if err := want.Canonicalize(); err != nil || !bytes.Equal(must(Canonical(value)), want) {
			t.Fatalf("got  %s\nwant %s (%v)", must(Canonical(value)), want, err)
		}
	})
	if got := string(must(Canonical(map[string]int{"\ue000": 2, "\U00010000": 1, "\n": 0}))); got != "{\"\\n\":0,\"\U00010000\":1,\"\ue000\":2}" {
		t.Errorf("not in UTF-16 order: %s", got)
	}
	if got := string(must(Canonical(12))); got != "12" {
		t.Errorf("12 is %s", got)
	}
	if dsse := SignDSSE(issuerKey, "<a>", []byte("b")); !bytes.Equal(must(dsse.Canonical()), must(Canonical(dsse))) {
		t.Error("the members of DSSE are not declared in canonical order")
	}
}

// An inverse exists, so no two strings are quoted alike.
func TestQuoteIsInjective(t *testing.T) {
	escapes := regexp.MustCompile(`\\(u\{[0-9a-f]+\}|x..|.)|"`)
	unquote := func(quoted string) string {
		return escapes.ReplaceAllStringFunc(quoted[1:len(quoted)-1], func(escape string) string {
			switch {
			case escape == `"`:
				return "a bare quote"
			case escape[1] == 'u':
				return string(rune(must(strconv.ParseInt(escape[3:len(escape)-1], 16, 32))))
			}
			return must(strconv.Unquote(`"` + escape + `"`))
		})
	}
	rapid.Check(t, func(t *rapid.T) {
		for _, s := range rapid.SliceOfN(tricky("\xff", "\xe2\x80", "\xae"), 20, 20).Draw(t, "") {
			if quoted := Quote(s); unquote(quoted) != s || !utf8.ValidString(quoted) {
				t.Fatalf("%q is quoted as %s", s, quoted)
			}
		}
	})
}

func TestEscapeShowsEveryControlAndInvisibleCharacter(t *testing.T) {
	for r := range unicode.MaxRune {
		hidden := unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control, unicode.Join_Control, unicode.Variation_Selector,
			unicode.Other_Default_Ignorable_Code_Point)
		if hidden && Escape(string(r)) == string(r) {
			t.Errorf("%U is not escaped", r)
		}
	}
	if text := "naïve 日本語 שלום 🙂"; Escape(text) != text {
		t.Errorf("%s became %s", text, Escape(text))
	}
}

// The credentials are put together here, so that no scanner finds one in this file.
func TestEachCredentialPatternMatchesAndOrdinaryTextDoesNot(t *testing.T) {
	x := func(n int) string { return strings.Repeat("X", n) }
	secrets := []string{
		"-----BEGIN OPENSSH " + "PRIVATE KEY-----", "id=AKIA" + x(16), "ghp_" + x(36), "github_pat_" + x(30), "glpat-" + x(20), "xoxb-" + x(10),
		"sk-" + x(20), "sk-ant-api03-" + x(20), "rk_live_" + x(16), "AIza" + x(35), "eyJ" + x(8) + ".eyJ" + x(8) + ".X",
		"postgres://user:" + "X@db/app", "Authorization: Bearer X", "--password=X", "PASSWD=X", "AWS_SECRET_ACCESS_KEY=X", "?token=X",
		"X-Api-Key: X", "\xff\napikey=X",
	}
	for _, secret := range secrets {
		if !LooksSecret(secret) {
			t.Errorf("%q passes", secret)
		}
	}
	for _, p := range secretPatterns {
		if !p.expression().MatchString(strings.ToLower(strings.Join(secrets, " "))) {
			t.Errorf("no case for %s", p.expression())
		}
	}
	for _, text := range []string{
		"", "-----BEGIN PUBLIC KEY-----", "slovakia" + x(16), "AKIA" + x(17), "ghp_short", "task-" + x(20), "sk-learn", "https://example.com:8443/a@b",
		"ssh://git@example.com/a", "Authorization: Bearer $TOKEN", "password=$PASSWORD", "password=", "/etc/passwd", "--max-tokens=5", "secrets.txt",
		"to\u212aen=X", string(Sum(nil)),
	} {
		if LooksSecret(text) {
			t.Errorf("%q is taken for a credential", text)
		}
	}
}
