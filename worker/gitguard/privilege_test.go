package gitguard

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// The files are empty, so their bits give nobody anything.
func TestPrivilegedFilesAreFoundWhateverAWalkRemembers(t *testing.T) {
	for _, resident := range []bool{true, false} {
		s := newScene(t)
		s.sh("mkdir -p a/leaf b/leaf many; touch many/{1..1000} a/leaf/plain; install /dev/null a/leaf/x; install /dev/null x")
		for _, c := range []struct{ run, between, want string }{
			{"", "", ""},
			{"", "chmod u+s a/leaf/x; chmod g+s x", "a/leaf/x x"}, // no folder changes
			{"", "chmod -x a/leaf/x; chmod g-s x", "a/leaf/x"},
			{"install /dev/null b/leaf/built", "chmod u+s b/leaf/built", "a/leaf/x b/leaf/built"},
			{"", "rm a/leaf/x b/leaf/built; mkdir a/leaf/x; install -m 4600 /dev/null a/leaf/x/y; ln a/leaf/x/y many/y; ln -s a/leaf/x/y link", "a/leaf/x/y many/y"},
			{"", "", "a/leaf/x/y many/y"},
		} {
			g := s.survey()
			s.sh(c.run)
			s.survey().Close()
			s.disarm(g, false)
			s.sh(c.between)
			for i := range kept {
				if !resident {
					kept[i].Store(nil)
				}
			}
			g = s.survey()
			var found []string
			for _, file := range g.Privileged() {
				found = append(found, strings.TrimPrefix(file.Path, s.w+"/"))
			}
			if g.Close(); strings.Join(slices.Sorted(slices.Values(found)), " ") != c.want {
				t.Errorf("resident %v, %+v: found %q", resident, c, found)
			}
		}
		if remembers(s.w) && len(must(filepath.Glob(s.dir+"/baselines.walk*"))) == 0 {
			t.Error("each process would look at the thousand files again")
		}
	}
}
