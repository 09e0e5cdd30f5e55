package ledger

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
)

// rot runs two envelopes, and flips one bit in each copy of some bytes in ledger.db.
func rot(t *testing.T, target []byte) *Ledger {
	l := open(t, newDir(t))
	runs(l, 0, 2)
	check(l.Close())
	files, flipped := copyFiles(l.dir), bytes.Clone(target)
	flipped[len(flipped)-1] ^= 1
	files[dbName] = bytes.ReplaceAll(files[dbName], target, flipped)
	files.put(l.dir, dbName)
	return open(t, l.dir)
}

func TestFailedVerificationRefusesEverythingUntilRecovery(t *testing.T) {
	id := identity("local", nonce(0))
	l := rot(t, id[:])
	_, err := open(t, l.dir).Verify()
	wantReason(t, err, envelope.LedgerCorrupt)
	wantReason(t, run(l, claim(l.Audience(), 0)), envelope.LedgerCorrupt)
	_, err = Open(l.dir)
	wantReason(t, err, envelope.LedgerCorrupt)
	wantWorkAfterRecovery(t, l.dir, l.Audience())
}

func TestDamagedBundleIsNotBackedUpAndCostsNoLog(t *testing.T) {
	l, backup := rot(t, []byte(nonce(1)+nonce(1))), filepath.Join(t.TempDir(), "backup")
	wantReason(t, l.Backup(backup), envelope.LedgerCorrupt)
	r := wantWorkAfterRecovery(t, l.dir, l.Audience())
	if holds(filepath.Split(backup)) || !r.Kept || r.LogSize != 4 || !strings.Contains(r.Note, "bundles dropped: 1") {
		t.Fatalf("got %+v", r)
	}
}

func TestLostCopyOfARevocationIsWrittenAgain(t *testing.T) {
	for _, mend := range []func(*Ledger){func(l *Ledger) { must(l.Verify()) }, func(l *Ledger) { must(Recover(l.dir, epoch)) }} {
		for _, left := range []copySet{{}, {revokedName: []byte("noise")}} {
			l := open(t, newDir(t))
			check(l.Revoke(Revocation{Key: approverKey, All: true}, epoch))
			left.put(l.dir, revokedName)
			mend(l)
			mend(l)
			if kept, _, _ := readOutside(l.dir); len(kept) != 1 {
				t.Fatalf("got %+v", kept)
			}
			check(os.Remove(l.path(dbName)))
			r := must(Recover(l.dir, epoch))
			wantReason(t, run(open(t, l.dir), claim(r.Audience, 1)), envelope.KeyRevoked)
		}
	}
}

func TestRecoveryOfALongerForkSaysThatLeavesWereLost(t *testing.T) {
	dir := newDir(t)
	both := ages(dir, 1)
	both[0].put(dir, dbName, walName, markName)
	oneShot(dir, 8)
	oneShot(dir, 9)
	both[1].put(dir, markName)
	if r := must(Recover(dir, epoch)); !r.Kept || !r.InDoubt || !strings.Contains(r.Note, "another history; up to 2 leaves lost") {
		t.Fatalf("got %+v", r)
	}
	if r := must(Recover(dir, epoch)); r.Forked || r.InDoubt {
		t.Fatalf("got %+v", r)
	}
}

func TestTheManualsRestoreOverwritesNothing(t *testing.T) {
	steps := regexp.MustCompile(`(?s)\(umask.*?talos ledger recover`).Find(must(os.ReadFile("../docs/ledger.md")))
	dir, backups := t.TempDir(), t.TempDir()
	copySet{"FILE": []byte("backup"), revokedName: []byte("r")}.put(backups, "FILE", revokedName)
	for _, live := range []copySet{{}, {dbName: []byte("live")}, {dbName: []byte("live")}} {
		live.put(dir, dbName)
		command := exec.Command("sh", "-c", "talos() { :; }; "+strings.ReplaceAll(string(steps), "/backups", backups))
		command.Env = append(os.Environ(), "TALOS_STATE="+dir)
		check(command.Run())
	}
	aside, revoked := must(filepath.Glob(dir+"/*/"+dbName)), must(os.ReadFile(filepath.Join(dir, revokedName)))
	if len(aside) != 2 || string(copyFiles(dir)[dbName]) != "backup" || string(revoked) != "rrr" {
		t.Fatalf("aside: %q, revoked: %q", aside, revoked)
	}
}
