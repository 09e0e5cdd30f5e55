package merges

import (
	"fmt"
	"net"
	"os"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/refs"
	"github.com/talos/talos/tests/rig"
)

func TestChecksRunOnTheMergedResultAndChangeNothing(t *testing.T) {
	h := newHost(t, `[refs.main.checks]
one = { argv = ["sh", "-c", "! cmp -s a b && rm -r src && echo junk > junk"] }
two = { argv = ["sh", "-c", "test -e src/c && test ! -e junk"] }
self = { argv = ["talos", "--version"] }`)
	first, second := h.agent("echo same > a"), h.agent("echo same > b")
	check(h.approve("ada", first))
	check(h.approve("ada", second))
	h.merge(first)
	h.wantText(h.blocked(envelope.CheckFailed, second), "check one: failed")
	h.wantTree("a=same b=b src src/c=src/c")
}

func TestRedCheckBlocksUntilAnEntitledPersonWaivesIt(t *testing.T) {
	h := newHost(t, `[refs.main]
waivers = ["bob"]
checks.absent.argv = ["no-such-program"]
checks.green.argv = ["true"]
checks.slow = { argv = ["sleep", "20"], timeout = "100ms" }`)
	id := h.agent("echo 1 > a")
	h.wantText(h.blocked(envelope.CheckFailed, id), "check absent: NOT_RUN", "check slow: failed (ended by timeout)")
	if step, _, _ := h.Text(refs.Step{Act: refs.Waive, Layer: id}); fmt.Sprint(step.Checks) != "[absent slow]" {
		t.Errorf("a waiver is by default for %v", step.Checks)
	}
	slow := refs.Step{Act: refs.Waive, Layer: id, Checks: []string{"slow"}}
	h.wantReason(h.submit("ada", slow), envelope.NotEntitled)
	_, err := h.Submit(refs.Step{Act: refs.Waive, Layer: id}, h.signature("bob", slow))
	h.wantReason(err, envelope.BadSignature)
	check(h.submit("bob", slow))
	h.blocked(envelope.CheckNotRun, id)
	check(h.submit("bob", refs.Step{Act: refs.Waive, Layer: id}))
	h.merge(id)
	h.blocked(envelope.CheckFailed, h.agent("echo 2 > a"))
}

func TestCheckStaysInItsConfinement(t *testing.T) {
	h := newHost(t, "")
	canary, granted := rig.Write(t, h.path("outside/canary"), "canary"), rig.Write(t, h.path("granted/tool"), "tool")
	check(os.Chmod(granted, 0o666))
	server := must(net.Listen("tcp", "127.0.0.1:0"))
	defer server.Close()
	h.EditPolicy("", fmt.Sprintf("[refs.main.checks.script]\nargv = ['bash', 'check.sh']\nread = [%q]", h.path("granted")))
	approved := func(script string) string {
		h.write("check.sh", script)
		id := h.imported()
		check(h.approve("ada", id))
		return id
	}
	for _, script := range []string{
		"cat " + canary, "cat " + h.State + "/keys/evidence", "echo changed > " + granted,
		fmt.Sprint("echo > /dev/tcp/127.0.0.1/", server.Addr().(*net.TCPAddr).Port),
	} {
		h.wantText(h.blocked(envelope.CheckFailed, approved(script)), "exit status 1")
	}
	h.merge(approved("grep -qx tool " + granted))
}

func TestALayerThatRewritesWhatACheckNamesNeedsReview(t *testing.T) {
	h := newHost(t, `[refs.main.checks]
one.argv = ["sh", "-c", "true || make || ./ci/lint.sh; true src"]
two.argv = ["true", "/talos/ref/my test", "--config=b"]`)
	for _, script := range []string{"mkdir ci; echo >ci/lint.sh", "ln -s src ci", "echo >GNUmakefile", "echo >'my test'", "echo >b"} {
		h.wantText(h.blocked(envelope.ReviewRequired, h.agent(script)), "protected")
	}
	h.merge(h.agent("echo 1 >src/c"))
}

func TestACheckSeesNoTenantsCache(t *testing.T) {
	h := newHost(t, "")
	cached := rig.Write(t, h.Home+"/.cache/talos/other/go/canary", "")
	beside := rig.Write(t, h.Home+"/.cache/beside", "")
	h.EditPolicy("", fmt.Sprintf("[refs.main.checks.build]\nargv = ['test', '-e', %q, '-a', '!', '-e', %q]\nread = [%q]", beside, cached, h.Home+"/.cache"))
	h.merge(h.agent("echo 1 >a"))
}

func TestACheckGetsBlankTokenFiles(t *testing.T) {
	h := newHost(t, "")
	token := rig.Write(t, h.Home+"/.cargo/credentials.toml", "canary")
	h.EditPolicy("", fmt.Sprintf("[refs.main.checks.build]\nargv = ['grep', 'talos hides', %q]\nread = [%q]", token, h.Home+"/.cargo"))
	h.merge(h.agent("echo 1 >a"))
}
