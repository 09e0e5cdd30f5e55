// Package confinement runs `talos selftest`, and shows that it notices each control that is left out.
package confinement

import (
	"encoding/xml"
	"errors"
	"log"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/selftest"
	"github.com/talos/talos/tests/rig"
)

// mutantVariable hands the mutant to the ordinary user's run, which cannot build it.
const mutantVariable = "TALOS_TEST_MUTANT"

func TestMain(m *testing.M) {
	if os.Getenv(mutantVariable) == "" {
		folder, err := os.MkdirTemp("", "talos-mutant-")
		if err != nil {
			log.Fatal(err)
		}
		if err := errors.Join(os.Chmod(folder, 0o755), buildMutant(folder+"/talos"), os.Setenv(mutantVariable, folder+"/talos")); err != nil {
			log.Fatal(errors.Join(err, os.RemoveAll(folder)))
		}
		defer os.RemoveAll(folder)
	}
	rig.Main(m)
}

func parse(t *testing.T, out rig.Output) (report evidence.Selftest) {
	t.Helper()
	if err := json.Unmarshal([]byte(out.Stdout), &report); err != nil {
		t.Fatalf("%v: %+v", err, out)
	}
	return report
}

func TestNoAttemptGetsThroughAndNothingIsLeft(t *testing.T) {
	h, temp := rig.NewHost(t), t.TempDir()
	command := h.Command("selftest", "--json", "--junit", "junit.xml")
	command.Env = []string{"TMPDIR=" + temp} // no PATH, no home and no state
	out := rig.Wait(t, command)
	report := parse(t, out)
	var ids []string
	for _, c := range report.Checks {
		if ids = append(ids, c.ID); c.Outcome != evidence.CheckPassed {
			t.Logf("%+v", c)
		}
	}
	n := report.Count()
	if t.Log(report.Summary()); out.Status != 0 || n.Failed+n.Missed > 0 {
		t.Errorf("status %d", out.Status)
	}
	if !slices.Equal(ids, selftest.IDs()) || len(slices.Compact(slices.Sorted(slices.Values(ids)))) != len(ids) {
		t.Errorf("the report does not have each id once: %q", ids)
	}
	if left, err := os.ReadDir(temp); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v %v", left, err)
	}
	var junit struct {
		Cases []struct{} `xml:"testsuite>testcase"`
	}
	if err := xml.Unmarshal([]byte(rig.Read(t, h.Work+"/junit.xml")), &junit); err != nil || len(junit.Cases) != len(ids) {
		t.Errorf("JUnit has %d cases: %v", len(junit.Cases), err)
	}
}

func TestRequiringACheckThatCannotRunExits3(t *testing.T) {
	if os.Geteuid() == 0 {
		t.Skip("NOT_RUN: needs an ordinary user")
	}
	h := rig.NewHost(t)
	for flag, want := range map[string]int{"--only": 0, "--require": 3} {
		if out := h.Talos("selftest", "--only", "files.chmod", flag, "process.host-root"); out.Status != want || !strings.Contains(out.Stdout, "NOT_RUN T13 process.host-root") {
			t.Errorf("%s: %+v", flag, out)
		}
	}
}

func TestAnUnknownIdIsRefused(t *testing.T) {
	if out := rig.NewHost(t).Talos("selftest", "--require", "files.chmd"); out.Status != 2 || !strings.Contains(out.Stderr, "files.chmd") {
		t.Errorf("%+v", out)
	}
}

func TestTheProbeWorksOnlyInASelftestsFolder(t *testing.T) {
	h := rig.NewHost(t)
	file := rig.Write(t, h.Work+"/ro/file", "mine")
	rig.Write(t, h.Work+"/rw/file", "")
	out := h.Talos(selftest.ProbeCommand, "files.write-read-only", "try", `{"Dir":"`+h.Work+`"}`)
	if out.Status == 0 || rig.Read(t, file) != "mine" {
		t.Errorf("%+v", out)
	}
}

func TestTheBundleVerifiesUntilItIsChanged(t *testing.T) {
	h := rig.NewHost(t)
	stranger := h.State
	h.State = h.Dir + "/absent"
	h.Must("selftest", "--only", "files.chmod", "--evidence", "bundle.json")
	if said := h.Must("verify-bundle", "bundle.json"); !strings.Contains(said, "1 PASS, 0 FAIL") || !strings.Contains(said, "NOT_RUN files.chown") {
		t.Errorf("the account does not say what ran: %s", said)
	}
	genuine := rig.Read(t, h.Work+"/bundle.json")
	bundle := rig.ReadJSON[envelope.DSSE](t, h.Work+"/bundle.json")
	bundle.Payload = []byte(strings.Replace(string(bundle.Payload), `"NOT_RUN"`, `"PASS"`, 1))
	changed, err := bundle.Canonical()
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		want  evidence.Status
		file  string
		flags []string
	}{
		{evidence.Tampered, string(changed), nil},
		{evidence.Tampered, strings.Replace(genuine, "{", `{"tlogProof":"x",`, 1), nil},
		{evidence.NotRun, genuine, []string{"--state", stranger}},
		{evidence.Stale, genuine, []string{"--max-age", "1ms"}},
	} {
		out := h.Talos(slices.Concat([]string{"verify-bundle"}, c.flags, []string{rig.Write(t, h.Work+"/other.json", c.file)})...)
		if out.Status != c.want.ExitCode() {
			t.Errorf("want %s: %+v", c.want, out)
		}
	}
}
