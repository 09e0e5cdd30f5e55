package merges

import (
	"os"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/refs"
)

func TestDefaultPolicyWantsReviewOnlyForFlagsAndRedOps(t *testing.T) {
	h := newHost(t, "")
	plain := h.agent("echo 1 > a")
	h.merge(plain[7:15])
	h.blocked(envelope.AlreadyMerged, plain)
	for _, id := range []string{h.agent("echo 2 > b", "--claim", "file.mutate:a"), h.agent("rm src/c", "--allow", "file.delete:**"), h.agent(": > a")} {
		h.blocked(envelope.ReviewRequired, id)
		check(h.approve("ada", id))
		h.merge(id)
	}
	beyond := h.agent("rm a")
	check(h.approve("ada", beyond))
	h.wantText(h.blocked(envelope.OutsideGrant, beyond), "file.delete:a")
	h.wantText(h.blocked(envelope.UnknownLayer, "0000000000"), "no layer")
	h.blocked(envelope.UnknownRef, "--into", "absent", beyond)
	h.wantTree("a b=2 src")
}

func TestRefPolicyJudgesKindTierSignatureAndProtectedPaths(t *testing.T) {
	h := newHost(t, "[refs.main]\nauthors = ['agent']\nforbid = { agent = 'red' }\nrequire_signature = true\nprotected = ['ci/*.sh']")
	h.write("a", "mine")
	h.blocked(envelope.AuthorNotAllowed, h.imported())
	red := h.agent("rm a", "--allow", "file.delete:**")
	check(h.approve("ada", red))
	h.blocked(envelope.TierForbidden, red)
	for _, script := range []string{"mkdir ci; echo true > ci/test.sh", "ln -s src ci"} {
		id := h.agent(script)
		h.blocked(envelope.SignatureRequired, id)
		h.wantReason(h.submit("ada", refs.Step{Act: refs.Sign, Layer: id}), envelope.NotEntitled)
		check(h.submit("state/keys/issuer", refs.Step{Act: refs.Sign, Layer: id}))
		h.wantText(h.blocked(envelope.ReviewRequired, id), "protected")
	}
}

func TestApprovalsAreOfDistinctEntitledOthersWhoStillCount(t *testing.T) {
	h := newHost(t, "[refs.main]\napprovals = 2\nreviewers = ['ada', 'bob', 'cy', 'dee', 'bot', 'local']")
	for _, name := range []string{"cy", "dee", "eve", "bot"} {
		h.Approver(name)
	}
	id := h.agent("echo 1 > a")
	h.wantReason(h.approve("bot", id), envelope.SelfApproval)
	h.wantReason(h.approve("state/keys/issuer", id), envelope.SelfApproval)
	h.wantReason(h.approve("eve", id), envelope.NotEntitled)
	h.wantReason(h.approve("state/keys/evidence", id), envelope.NotEntitled)
	check(h.approve("ada", id))
	check(os.Rename(h.path("ada"), h.path("ada-first")))
	h.Approver("ada")
	check(h.approve("ada", id))
	h.wantText(h.blocked(envelope.ReviewRequired, id), "1 of the 2")
	check(h.approve("bob", id))
	h.Must("revoke", "--key", "bob")
	h.wantReason(h.approve("bob", id), envelope.KeyRevoked)
	check(h.approve("cy", id))
	h.Must("trust", "remove", "--role", "approver", "--name", "cy")
	h.wantText(h.blocked(envelope.ReviewRequired, id), "1 of the 2")
	check(h.approve("dee", id))
	h.merge(id)
}

func TestSignatureBindsItsActLayerAndRef(t *testing.T) {
	h := newHost(t, "[refs.'*']\napprovals = 1")
	h.Must("ref", "create", "--from", ".", "next")
	id, other := h.agent("echo 1 > a"), h.agent("echo 1 > b")
	approval := refs.Step{Act: refs.Approve, Layer: id}
	for _, step := range []refs.Step{{Act: refs.Approve, Layer: other}, {Act: refs.Approve, Layer: id, Ref: "next"}, {Act: refs.Merge, Layer: id}} {
		_, err := h.Submit(approval, h.signature("ada", step))
		h.wantReason(err, envelope.BadSignature)
	}
	check(h.submit("ada", approval))
	h.blocked(envelope.ReviewRequired, "--into", "next", id)
	check(h.submit("ada", refs.Step{Act: refs.Approve, Layer: id, Ref: "next"}))
	h.EditPolicy(`refs = ["*"]`, `refs = ["main"]`)
	h.blocked(envelope.WrongRef, "--into", "next", id)
	h.EditPolicy(`refs = ["main"]`, `refs = ["main", "next"]`)
	h.merge("--into", "next", id)
}

func TestOnlyTheOwnerOrAMergerMayAskAndNoAuthorMergesAlone(t *testing.T) {
	h := newHost(t, "[refs.main]\nmergers = ['ada']")
	ask := func(by, id string) error {
		a := refs.Ask{Layer: id}
		if by != "" {
			a.Signature = h.signature(by, refs.Step{Act: refs.Merge, Layer: id})
		}
		_, err := h.Merge(t.Context(), a)
		return err
	}
	id := h.agent("echo 1 > a")
	h.wantReason(ask("", id), envelope.NotEntitled)
	h.wantReason(ask("bob", id), envelope.NotEntitled)
	check(ask("ada", id))
	h.write("b", "2")
	own := h.imported("--key", h.path("ada"))
	h.wantReason(ask("ada", own), envelope.ReviewRequired)
	h.wantReason(h.approve("ada", own), envelope.SelfApproval)
	check(h.approve("bob", own))
	check(ask("ada", own))
	h.wantTree("a=1 b=2 src src/c=src/c")
}

func TestAuditTellsEachStepAndTheLogStillVerifies(t *testing.T) {
	h := newHost(t, "[refs.main.checks.red]\nargv = ['false']")
	id := h.agent("echo 1 > a", "--claim", "file.mutate:b", "--tenant", "acme")
	h.blocked(envelope.ReviewRequired, id)
	check(h.approve("ada", id))
	h.blocked(envelope.CheckFailed, id)
	check(h.submit("bob", refs.Step{Act: refs.Waive, Layer: id}))
	h.Must("ledger", "archive", "--before", "2999-01-01", h.path("archive"))
	h.merge(id)
	layer := "layer " + id[7:19] + " by bot, flagged outside_claim, "
	approved, waived := "ada approved "+layer+"for ref main", "bob waived check red of "+layer+"for ref main"
	merged := "local merged " + layer + "into ref main, with check red waived"
	for _, filter := range [][]string{{"--principal", "bot"}, {"--tenant", "acme"}} {
		h.wantText(h.Must("audit", filter[0], filter[1]), "[made layer", "local could not merge "+layer, "review_required", approved, "exit status 1", waived, merged)
	}
	h.wantText(h.Must("audit", "--principal", "ada"), approved, merged)
	if bobs := h.Must("audit", "--principal", "bob"); !strings.Contains(bobs, waived) || strings.Count(bobs, "\n") != 2 {
		t.Errorf("bob did:\n%s", bobs)
	}
	h.Must("ledger", "verify")
	h.Must("ledger", "backup", h.path("backup"))
	h.Must("ledger", "export", h.path("log"))
	h.Must("verify-bundle", "--log", h.path("log"), h.path("archive"))
}
