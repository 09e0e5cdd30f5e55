package progress

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// shown returns what work of that length writes, on a clock of the test's own.
func shown(t *testing.T, length time.Duration, room int) string {
	var terminal strings.Builder
	synctest.Test(t, func(*testing.T) {
		counts[Bundles].Store(0)
		start(&terminal, "talos job", func() int { return room })
		Count(Bundles)
		time.Sleep(length)
		Stop()
		time.Sleep(time.Minute)
	})
	return terminal.String()
}

func TestOnlySlowWorkInTheForegroundShowsALineWhichFitsAndIsErased(t *testing.T) {
	for _, c := range []struct {
		length time.Duration
		room   int
		want   string
	}{
		{delay - 1, 79, ""},
		{delay + 1, 79, "\rtalos job: 1 s, 1 bundles done\r" + strings.Repeat(" ", 30) + "\r"},
		{delay + interval + 1, 5, "\rtalos\rtalos\r     \r"},
		{time.Minute, 0, ""},
	} {
		if got := shown(t, c.length, c.room); got != c.want {
			t.Errorf("%v with room for %d: got %q, want %q", c.length, c.room, got, c.want)
		}
	}
}
