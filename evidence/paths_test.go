//go:build unix

package evidence

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/talos/talos/envelope"
)

func TestReportsComeInAStableOrder(t *testing.T) {
	h, dir := newHost(), t.TempDir()
	var want, got []string
	for i := range 200 {
		file := []byte("quick to refuse")
		if i%3 == 0 {
			file = h.verdict(refusal(envelope.Expired))
		}
		want = append(want, write(t, filepath.Join(dir, fmt.Sprintf("%d/%03d.json", i/50, i)), file))
	}
	status := verifier.VerifyPaths([]string{want[7], dir}, func(r Report) { got = append(got, r.Path) })
	if status != Unreadable || !slices.Equal(got, append([]string{want[7]}, want...)) {
		t.Errorf("%s, in the order %q", status, got)
	}
}

func TestNothingToVerifyIsNeverAPass(t *testing.T) {
	_, full, _ := history(t)
	empty := t.TempDir()
	write(t, filepath.Join(empty, "day", "notes.txt"), nil)
	expectPaths(t, verifier, Unreadable, "no bundle")
	expectPaths(t, verifier, Incomplete, "holds no bundle", full, empty)
	expectPaths(t, against(t, newHost()), Incomplete, "holds no bundle", empty)
	expectPaths(t, verifier, Unreadable, "no such file", full, filepath.Join(empty, "absent.json"))
}

func TestOddFilesAreReportedAndHangNothing(t *testing.T) {
	_, full, _ := history(t)
	dir := t.TempDir()
	fifo, huge, link := filepath.Join(dir, "fifo.json"), write(t, filepath.Join(dir, "huge.json"), nil), filepath.Join(t.TempDir(), "link")
	if err := errors.Join(syscall.Mkfifo(fifo, 0o600), os.Truncate(huge, 1<<36), os.Symlink(full, link)); err != nil {
		t.Fatal(err)
	}
	expectPaths(t, verifier, Unreadable, "not a regular file", fifo)
	expectPaths(t, verifier, Unreadable, "not a regular file", dir)
	expectPaths(t, verifier, Unreadable, "larger than 32 MiB", huge)
	expectPaths(t, verifier, Verified, "entry 4", link)
	expectPaths(t, verifier, Unreadable, "not a regular file", filepath.Dir(link))
}
