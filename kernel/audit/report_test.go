package audit

import (
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/talos/talos/envelope"
)

func TestTimelineCountsEachEntryInItsBarWhateverTheOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		times := rapid.SliceOfN(rapid.Int64Range(0, 253402300799999), 1, 200).Draw(t, "times")
		var line timeline
		for _, time := range times {
			line.add(time, "DENY")
		}
		want := map[int64]int{}
		for _, time := range times {
			want[time/1000/line.width]++
		}
		for at, n := range want {
			if line.bars[at].sum() != n || len(line.bars) != len(want) || at-line.first/line.width >= maxBars {
				t.Fatalf("bar %d of %+v, want %d", at, line, n)
			}
		}
	})
}

func TestLongReportCountsAllAndSaysThatItListsTheLatest(t *testing.T) {
	var page strings.Builder
	r := report{out: &page}
	for i := range int64(maxRows + 7) {
		_ = r.add(&Entry{Index: i, Leaf: envelope.Leaf{Time: i * 1000, Verdict: envelope.Allow}})
	}
	_ = r.end()
	rows := strings.Split(page.String(), "<tr><td><td>")[1:]
	if len(rows) != maxRows || !strings.HasPrefix(rows[0], "7<") || !strings.HasPrefix(rows[maxRows-1], fmt.Sprint(maxRows+6)) {
		t.Errorf("%d rows, from %.20s", len(rows), rows[0])
	}
	for _, want := range []string{fmt.Sprintf("<b>%d</b> ALLOW", maxRows+7), "only the latest"} {
		if !strings.Contains(page.String(), want) {
			t.Errorf("it does not say %q", want)
		}
	}
}

func TestNoTwoCommandsReadAlikeUnlessCut(t *testing.T) {
	seen := map[string]bool{}
	for _, argv := range [][]string{{"a", "b"}, {"a b"}, {`"a b"`}, {"a", "", "b"}, {"a\nb"}, {`a\nb`}} {
		if seen[words(argv)] {
			t.Errorf("%q reads as another", argv)
		}
		seen[words(argv)] = true
	}
	if long := words([]string{"x" + strings.Repeat("ü", maxCell)}); len(long) > maxCell+40 || !strings.Contains(long, "ü [cut") {
		t.Error(long)
	}
}
