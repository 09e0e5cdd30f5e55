package evidence

import (
	"bytes"
	"crypto/ed25519"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

// history returns a host with two runs and a refusal, its evidence folder, and the files in it.
func history(t *testing.T) (h *host, dir string, files []string) {
	h, dir = newHost(), t.TempDir()
	for i, file := range [][]byte{h.run(approved(1)), h.verdict(refusal(envelope.Expired)), h.run(approved(2))} {
		files = append(files, write(t, filepath.Join(dir, "day", fmt.Sprint(i, ".json")), file))
	}
	return h, dir, files
}

func against(t *testing.T, h *host) Verifier {
	return Verifier{Trust: trust, LogDirs: []string{h.export(t)}}
}

func TestMissingBundleIsIncomplete(t *testing.T) {
	h, dir, files := history(t)
	expectPaths(t, against(t, h), Verified, "Every verdict has its bundle", dir)
	if err := os.Rename(files[1], files[1]+".gone"); err != nil {
		t.Fatal(err)
	}
	expectPaths(t, against(t, h), Incomplete, "entry 2 of the log is a verdict whose bundle is missing", dir)
	expectPaths(t, against(t, h), Incomplete, "entry 2", dir, files[0]) // a copy fills no gap
	expectPaths(t, against(t, h), Verified, "not looked for", files[0])
}

func TestUnclosedConsumptionIsIncomplete(t *testing.T) {
	h, dir, _ := history(t)
	h.consume(approved(3))
	expectPaths(t, against(t, h), Incomplete, "entry 5 of the log is a consumption", dir)
}

func TestBundleFromAForkIsContradictory(t *testing.T) {
	h, dir, _ := history(t)
	fork := h.fork()
	write(t, filepath.Join(dir, "3.json"), h.run(approved(3)))
	write(t, filepath.Join(dir, "4.json"), fork.run(approved(4)))
	expectPaths(t, against(t, h), Contradictory, "forked", dir)

	// The same leaf at the same place, after a different past.
	same := refusal(envelope.Replayed)
	h.verdict(same)
	expect(t, against(t, h).Verify(fork.verdict(same)), Contradictory, "forked")
	expect(t, against(t, h).Verify(h.verdict(same)), Incomplete, "ends before")
}

func TestKeptCheckpointShowsARollback(t *testing.T) {
	h, dir, files := history(t)
	older := h.fork()
	latest := h.run(approved(3))
	withKept := func(v Verifier) Verifier { v.Checkpoints = []Kept{{Content: h.checkpoint()}}; return v }

	expectPaths(t, withKept(against(t, older)), Stale, "rolled back", dir)
	rewritten := older.run(approved(4))
	expectPaths(t, withKept(against(t, older)), Contradictory, "did not grow", files...)
	expect(t, withKept(against(t, older)).Verify(rewritten), Contradictory, "did not grow")

	expect(t, withKept(verifier).Verify(latest), Verified, "")
	expect(t, withKept(verifier).Verify(rewritten), Contradictory, "forked")
	expectPaths(t, withKept(verifier), Incomplete, "--log", files[0])

	v := withKept(verifier)
	h.run(approved(5))
	v.LogDirs = []string{h.export(t)}
	expectPaths(t, v, Verified, "grew from the kept checkpoint of 7", files...)
}

func TestLaterRevocationIsToldAndStillVerifies(t *testing.T) {
	for _, key := range []*envelope.PrivateKey{issuerKey, aliceKey} {
		h, dir, _ := history(t)
		h.revoke(envelope.Leaf{Key: key.Public().ID()})
		expectPaths(t, against(t, h), Verified, key.Public().ID()+`", on which this run rests, was revoked at 2027-01-02T13:00:00Z`, dir)
	}
}

func TestLogThatNoLedgerWritesIsContradictory(t *testing.T) {
	next := approved(3)
	for i, c := range []struct {
		says   string
		change func(*host)
	}{
		{"a second time", func(h *host) { h.run(approved(1)) }},
		{"not open", func(h *host) { h.verdict(approved(1)) }},
		{"not open", func(h *host) { h.verdict(next) }},
		{"after its revocation", func(h *host) { h.revoke(envelope.Leaf{Key: aliceKey.Public().ID()}); h.run(next) }},
		{"after its revocation", func(h *host) { h.revoke(envelope.Leaf{Envelope: next.EnvelopeDigest}); h.run(next) }},
		{"after its revocation", func(h *host) { h.revoke(envelope.Leaf{Decision: "d-" + next.Salt[:4]}); h.run(next) }},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			h, _, files := history(t)
			c.change(h)
			expectPaths(t, against(t, h), Contradictory, c.says, files...)
		})
	}
}

func TestAlteredExportNeverVerifies(t *testing.T) {
	h, dir, _ := history(t)
	leaves := func(lines ...[]byte) []byte { return append(bytes.Join(lines, []byte("\n")), '\n') }
	whole := leaves(h.leaves...)
	for _, c := range []struct {
		file    string
		content []byte
		status  Status
	}{
		{leavesFile, bytes.ReplaceAll(whole, []byte("\n"), []byte("\r\n")), Verified},
		{leavesFile, bytes.Replace(whole, []byte("DENY"), []byte("DENT"), 1), Tampered},
		{leavesFile, bytes.Replace(whole, []byte("{"), []byte("["), 1), Tampered},
		{leavesFile, leaves(whole[:len(whole)-1], h.leaves[2]), Tampered},
		{leavesFile, leaves(h.leaves[:4]...), Incomplete},
		{leavesFile, make([]byte, maxLeafSize+1), Unreadable},
		{checkpointFile, bytes.Replace(h.checkpoint(), []byte("\n5\n"), []byte("\n4\n"), 1), Tampered},
		{checkpointFile, (&host{strangerKey, h.tree, nil}).checkpoint(), NotRun},
		{checkpointFile, nil, Unreadable},
		{formatFile, []byte("talos log 2\n"), Unreadable},
	} {
		v := against(t, h)
		write(t, filepath.Join(v.LogDirs[0], c.file), c.content)
		expectPaths(t, v, c.status, "", dir)
	}
	expectPaths(t, Verifier{Trust: trust, LogDirs: []string{filepath.Join(dir, "absent")}}, Unreadable, "ledger export", dir)
}

func TestOldBundlesVerifyAfterTheHostsKeyChanges(t *testing.T) {
	h, dir, _ := history(t)
	h.key = strangerKey
	write(t, filepath.Join(dir, "new.json"), h.run(approved(3)))
	v := against(t, h)
	v.Trust.Keys = append(slices.Clone(trust.Keys), policy.Root{Role: policy.RoleEvidence, Name: "build-1", Key: strangerKey.Public()})
	expectPaths(t, v, Verified, "", dir)
}

func TestFailedExportHasNoCheckpointAndNoneIsOverwritten(t *testing.T) {
	h, dir, _ := history(t)
	if _, err := WriteLog(h.export(t), hostKey, audience, h.all); !errors.Is(err, os.ErrExist) {
		t.Errorf("a second export gave %v", err)
	}
	for _, last := range []error{os.ErrClosed, nil} {
		out := t.TempDir()
		if _, err := WriteLog(out, hostKey, audience, func(yield func([]byte, error) bool) { _ = yield(h.leaves[0], nil) && yield([]byte("a\nb"), last) }); err == nil {
			t.Error("a broken log was exported")
		}
		expectPaths(t, Verifier{Trust: trust, LogDirs: []string{out}}, Incomplete, "checkpoint", dir)
	}
}

func TestEmptyLogExports(t *testing.T) {
	h := newHost()
	expect(t, against(t, h).Verify(h.run(approved(1))), Incomplete, "ends before")
}

func TestApprovalsAndWaiversInTheLogAreVerified(t *testing.T) {
	id := envelope.Sum([]byte("layer"))
	text := "talos layer waive, version 1\n\nref:        \"main\"\ncheck:      test\nlayer:      " + string(id) + "\n"
	signedBy := func(key byte) string {
		return string(must(envelope.SignText(must(ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(seed(key)))), "talos-layer-waive", []byte(text))))
	}
	for name, c := range map[string]struct {
		status Status
		forge  func(*envelope.Leaf)
	}{
		"as signed":       {Verified, func(*envelope.Leaf) {}},
		"another layer":   {Contradictory, func(l *envelope.Leaf) { l.Layer = envelope.Sum(nil) }},
		"another ref":     {Contradictory, func(l *envelope.Leaf) { l.Ref = "dev" }},
		"more checks":     {Contradictory, func(l *envelope.Leaf) { l.Check = "lint test" }},
		"another person":  {Contradictory, func(l *envelope.Leaf) { l.Principal = "bob" }},
		"another act":     {Contradictory, func(l *envelope.Leaf) { l.Type = envelope.LeafApproved }},
		"another text":    {Contradictory, func(l *envelope.Leaf) { l.Text += "\n" }},
		"another signer":  {Contradictory, func(l *envelope.Leaf) { l.Signature = signedBy(4) }},
		"an unknown key":  {NotRun, func(l *envelope.Leaf) { l.Signature, l.Key = signedBy(4), strangerKey.Public().ID() }},
		"no text to test": {NotRun, func(l *envelope.Leaf) { l.Text = "" }},
	} {
		t.Run(name, func(t *testing.T) {
			h, _, files := history(t)
			leaf := envelope.Leaf{
				Version: envelope.LeafVersion, Type: envelope.LeafWaived, Time: noon, Ref: "main", Layer: id, Check: "test",
				Principal: "alice", Key: aliceKey.Public().ID(), Signature: signedBy(2), Text: text,
			}
			c.forge(&leaf)
			h.append(leaf)
			expect(t, against(t, h).Verify(must(os.ReadFile(files[0]))), c.status, "")
		})
	}
}
