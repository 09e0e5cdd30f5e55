package gitguard

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// FuzzConfigIsReadAsGitReadsIt also checks that a rewritten file means what was kept.
func FuzzConfigIsReadAsGitReadsIt(f *testing.F) {
	for _, seed := range []string{
		"[core]\n\tbare = false\n[remote \"o\\\"x\"]\n\turl = \"a b\" c ; d\n",
		"\ufeff[Core] fsmonitor=x\r\n[a.B]c\n", "[user]\nname = a\\\n[core]\nfsmonitor = x\n",
		"[user]\nname = a # \\\n[core]pager=x", "[user]\rname=a\r[core]\rpager=x", "[a]b=\\", "[a]b=\"\\n\\t\\b\" \"\"\n",
		"[a \"b\x00\"]c=d", "[a.b \"c\"]d=\te\tf\t", "x=y", "[a \"\\", "[a]b=\v\f\r\r\n",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		all, ok := parseConfig(text)
		var want string
		for _, s := range all {
			if want += s.section + "." + s.name; !s.bare {
				want += "\n" + s.value
			}
			want += "\x00"
		}
		list := func(text string) string {
			cmd := exec.Command("git", "config", "--list", "-z", "--file", put(t, t.TempDir()+"/config", text))
			out, err := cmd.Output()
			if err != nil {
				t.Fatalf("git refuses %q: %v", text, err)
			}
			return string(out)
		}
		// Some versions of Git turn the blanks inside a value into spaces.
		spaces := strings.NewReplacer("\t", " ", "\r", " ").Replace
		if ok && spaces(list(text)) != spaces(want) {
			t.Fatalf("git reads %q as %q, we as %q", text, list(text), want)
		}
		rewritten := string(formatConfig(all))
		if again, ok := parseConfig(rewritten); !ok || !slices.Equal(again, all) || len(all) > 0 && list(rewritten) != want {
			t.Fatalf("%q does not mean %q", rewritten, want)
		}
	})
}

func TestOnlyBuiltInTransportsAreAllowed(t *testing.T) {
	for url, want := range map[string]bool{
		"https://example.com/a": true, "git@example.com:a/b": true, "ssh://[::1]/a": true, "../a": true, "origin": true,
		"ext::sh -c x": false, "https::x": false, "::x": false, "odd://x": false, "-oProxyCommand=x": false,
	} {
		if plainURL(url) != want {
			t.Errorf("plainURL(%q) = %v", url, !want)
		}
	}
}
