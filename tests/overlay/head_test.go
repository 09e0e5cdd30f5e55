package overlay

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/tests/rig"
)

const heads = "heads/*/head-*"

func TestIdleHeadIsAdvancedByTheNewLayerAlone(t *testing.T) {
	s := newSite(t, "echo 1 >f")
	s.commit("echo 2 >g")
	for _, id := range s.stack[:2] {
		check(os.Remove(fmt.Sprintf("%s/%s.layer", s.Store, id.Hex())))
	}
	expect(t, "the tree", s.last(s.fresh(), shell("cat f g")), "1\n2\n")
	expect(t, "heads", len(s.folders(heads)), 1)
	s.Stack = nil // a head that is ready needs no stack
	s.fresh().Close()
}

func TestBusyHeadNeverChangesAndSpareOnesGo(t *testing.T) {
	s := newSite(t, "echo 0 >f")
	var busy []*layer.Draft
	for i := range 6 {
		busy = append(busy, s.fresh())
		s.commit(fmt.Sprint("echo ", i+1, " >f"))
	}
	for i, d := range busy {
		expect(t, "an earlier tip", s.last(d, shell("cat f")), fmt.Sprintln(i))
	}
	s.fresh().Close()
	expect(t, "heads", len(s.folders(heads)), 3)
}

func TestRacingCallersEachGetTheirTip(t *testing.T) {
	s := newSite(t, "echo 2 >f")
	for i := range 5 {
		s.commit(fmt.Sprint("echo ", i+3, " >f"))
	}
	var callers sync.WaitGroup
	for caller := range 6 {
		callers.Go(func() {
			for round := range 30 {
				tip := s.tip()
				tip.Height = int64(2 + (caller+round)%6)
				tip.Hash = s.stack[:tip.Height].Hash()
				d := must(s.Fresh(t.Context(), "main", tip))
				if got := string(must(os.ReadFile(d.View().Locate("f")))); got != fmt.Sprintln(tip.Height) {
					t.Errorf("tip %d shows %s", tip.Height, got)
				}
				d.Close()
			}
		})
	}
	callers.Wait()
}

func TestHeadOfAKillOrAnotherBootIsNotUsed(t *testing.T) {
	s := newSite(t, "echo 1 >f")
	for _, damage := range []func(marker string){
		func(marker string) { check(os.Remove(marker)) },
		func(marker string) { check(os.Truncate(marker, 100)) },
		func(marker string) { rig.Write(t, marker, "x"+rig.Read(t, marker)) },
	} {
		s.fresh().Close()
		head := s.folders(heads)[0]
		rig.Write(t, head+"/tree/f", "torn")
		damage(head + "/marker")
		expect(t, "the tree", s.last(s.fresh(), shell("cat f")), "1\n")
		expect(t, "heads", len(s.folders(heads)), 1)
	}
}

func TestChangedContentNeverReachesAHead(t *testing.T) {
	s := newSite(t, "echo genuine >f")
	file := fmt.Sprintf("%s/%s.layer", s.Store, s.stack[1].Hex())
	data := must(os.ReadFile(file))
	check(os.Remove(file))
	check(os.WriteFile(file, bytes.Replace(data, []byte("genuine"), []byte("swapped"), 1), 0o400))
	for range 2 {
		_, err := s.Head(t.Context(), "main", s.tip())
		expect(t, "reason", envelope.ReasonOf(err), envelope.LayerCorrupt)
	}
}

func TestLayerCannotWriteThroughALinkOfTheTree(t *testing.T) {
	outside := t.TempDir()
	s := newSite(t, "ln -s "+outside+" link")
	b := must(s.Store.New())
	defer b.Close()
	check(b.Add("link/planted", layer.Entry{}, layer.Folder, 0o755, nil))
	l := must(b.Finish(layer.Manifest{}))
	d := s.fresh()
	expect(t, "as a candidate", envelope.ReasonOf(d.Apply(l)), envelope.LayerCorrupt)
	d.Close()
	s.stack = append(s.stack, l.ID)
	_, err := s.Head(t.Context(), "main", s.tip())
	expect(t, "in a stack", envelope.ReasonOf(err), envelope.LayerCorrupt)
	expect(t, "files outside", len(must(os.ReadDir(outside))), 0)
}

func TestLaterFilesAreNewerAlsoInAHeadMadeAgain(t *testing.T) {
	s := newSite(t, "echo 1 >a; echo 1 >b; echo 1 >c")
	s.commit("echo 2 >b")
	s.last(s.lasting("k"), shell("echo 3 >c"))
	times := func() string {
		return s.last(s.lasting("k"), shell("stat -c '%y %n' * | sort -r | cut -d' ' -f4; stat -c %y *"))
	}
	before := times()
	check(os.Remove(s.folders(heads)[0] + "/marker"))
	expect(t, "times", times(), before)
	expect(t, "order", strings.HasPrefix(before, "c\nb\na\n"), true)
}

func TestLastingDraftKeepsItsBaseItsScratchAndItsTerms(t *testing.T) {
	s := newSite(t, "echo old >f")
	s.last(s.lasting("k"), shell("echo kept >scratch"))
	s.commit("echo new >f")
	s.fresh().Close()
	expect(t, "the draft", s.last(s.lasting("k"), shell("cat f scratch")), "old\nkept\n")
	for _, terms := range [][2]string{{"main", "others"}, {"other", "terms"}} {
		_, err := s.Lasting(t.Context(), terms[0], s.tip(), "k", terms[1])
		expect(t, "other terms", err, layer.ErrDraftBound)
	}
	marker := s.folders("drafts/*")[0] + "/marker"
	rig.Write(t, marker, strings.Replace(rig.Read(t, marker), "/", "/9", 1))
	_, err := s.Lasting(t.Context(), "main", s.tip(), "k", "terms")
	expect(t, "another account", err, layer.ErrDraftLost)
	check(s.Remove(t.Context(), "k"))
	expect(t, "a new draft of that key", s.last(s.lasting("k"), shell("cat *")), "new\n")
	expect(t, "what the mount left", len(s.folders("drafts/*/work/*")), 0)
}

func TestCallsOnOneDraftTakeTurns(t *testing.T) {
	s := newSite(t, "true")
	d := s.lasting("k")
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	defer cancel()
	_, err := s.Lasting(ctx, "main", s.tip(), "k", "terms")
	expect(t, "a call out of turn waits", errors.Is(err, context.DeadlineExceeded), true)
	d.Close()
	var calls sync.WaitGroup
	for range 4 {
		calls.Go(func() { s.last(s.lasting("k"), shell("echo x >>f")) })
	}
	calls.Wait()
	expect(t, "their writes", s.last(s.lasting("k"), shell("cat f")), "x\nx\nx\nx\n")
}

func TestAbandonedDraftsAreRemovedAndHeldOnesAreNot(t *testing.T) {
	s := newSite(t, "true")
	s.last(s.lasting("abandoned"), shell("mkdir -p a/b; chmod 0 a/b a"))
	rig.Write(t, string(s.Store)+"/drafts/fresh-killed/upper/f", "")
	held, heldFresh := s.lasting("held"), s.fresh()
	defer held.Close()
	defer heldFresh.Close()
	for _, step := range []struct {
		age  time.Duration
		left int
	}{{time.Hour, 3}, {layer.DraftLife + time.Hour, 2}} {
		for _, name := range s.folders("drafts/*") {
			check(os.Chtimes(name, time.Time{}, time.Now().Add(-step.age)))
		}
		s.fresh().Close()
		expect(t, "drafts", len(s.folders("drafts/*")), step.left)
	}
	must(os.Stat(filepath.Dir(held.Notes())))
	must(os.Stat(filepath.Dir(heldFresh.Notes())))
}

func TestAskingForAnOldDraftDoesNotRemoveIt(t *testing.T) {
	s := newSite(t, "true")
	s.last(s.lasting("k"), shell("echo x >f"))
	check(os.Chtimes(s.folders("drafts/*")[0], time.Time{}, time.Now().Add(-2*layer.DraftLife)))
	expect(t, "its file", s.last(s.lasting("k"), shell("cat f || true")), "x\n")
}

func TestFreeRoomEmptiesFilesOfAnyMode(t *testing.T) {
	s := newSite(t, "true")
	d := s.fresh()
	defer d.Close()
	s.run(d, shell("mkdir closed; echo x >closed/f; chmod 444 closed/f; chmod 0 closed"))
	d.FreeRoom()
	check(os.Chmod(d.View().Upper+"/closed", 0o700))
	expect(t, "its content", string(must(os.ReadFile(d.View().Upper+"/closed/f"))), "")
}
