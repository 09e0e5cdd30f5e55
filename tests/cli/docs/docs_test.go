// Package docs holds the reference manual against the code. It reads the checkout, so it has no rig.
package docs

import (
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

const root = "../../.."

// reasons returns the name and the code of each constant.
func reasons(t *testing.T) map[string]string {
	found := map[string]string{}
	for _, match := range regexp.MustCompile(`(\w+) +Reason = "(\w+)"`).FindAllStringSubmatch(rig.Read(t, root+"/envelope/reason.go"), -1) {
		found[match[1]] = match[2]
	}
	if len(found) == 0 {
		t.Fatal("found no reasons")
	}
	return found
}

func TestReferenceListsEachReasonOnce(t *testing.T) {
	listed, all := map[string]string{}, reasons(t)
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` \\| (ALLOW|DENY|ERROR) \\|").FindAllStringSubmatch(rig.Read(t, root+"/docs/reference.md"), -1) {
		listed[row[1]] += row[2]
	}
	for _, code := range all {
		if want := string(envelope.Reason(code).Verdict()); listed[code] != want {
			t.Errorf("docs/reference.md lists %s as %q, want %s", code, listed[code], want)
		}
	}
	if len(listed) != len(all) {
		t.Errorf("docs/reference.md lists %d reasons of %d", len(listed), len(all))
	}
}

func TestSomeTestExpectsEachReason(t *testing.T) {
	var tests strings.Builder
	if err := filepath.WalkDir(root, func(name string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(name, "_test.go") || strings.HasSuffix(name, ".txtar") {
			tests.WriteString(rig.Read(t, name))
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
	for name, code := range reasons(t) {
		if name == "HostUnsupported" || name == "DeviceBusy" {
			continue // these take a host that blocks namespaces, or a device that a run holds
		}
		if !regexp.MustCompile(`\b(envelope|worker)\.` + name + `\b|refused ` + code + ` |"` + code + `"`).MatchString(tests.String()) {
			t.Errorf("no test expects %s", code)
		}
	}
}
