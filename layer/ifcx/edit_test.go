package ifcx

import (
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json/jsontext"
)

func TestEditsKeepTheRestByteForByte(t *testing.T) {
	file := "\ufeff" + strings.ReplaceAll(house, "\n", "\r\n") + "\r\n"
	m := parse(file)
	for want, got := range map[string][]byte{
		swap(file, "RATING: 'R30'", "RATING: 'R90'"): must(m.Set("site/Ground/A", "Pset_FireSafety.Rating", jsontext.Value(`"R90"`))).Bytes(),
		swap(file, ", RATING: 'R30'", ""):            must(m.Set("a", "Pset_FireSafety.Rating", nil)).Bytes(),
		swap(file, "[1, 2]}}", "[1, 2]}},\r\n {'path': 'b', 'attributes': {'bsi::ifc::prop::FireRating': null}}"): must(m.Set("b", "FireRating", nil)).Bytes(),
		swap(without(file, "door"), ", 'Door': 'door'", ""):                                                       must(m.Delete("door")).Bytes(),
	} {
		if string(got) != expand(want) {
			t.Errorf("got\n%s\nwant\n%s", got, expand(want))
		}
	}
}

func TestEachEditNeedsOnlyItsOwnCapability(t *testing.T) {
	shared := with(house, `{'path': 'site', 'children': {'Roof': 'roof'}}, {'path': 'roof', 'inherits': {'s': 'eg'}, 'attributes': {NAME: 'Roof'}}`)
	for _, before := range []string{house, shared} {
		m := parse(before)
		for capability, after := range map[string][]byte{
			fireSafety:                             must(m.Set("site/Ground/B", "Pset_FireSafety.Rating", jsontext.Value("1"))).Bytes(),
			"model.delete@IfcAnnotation&storey=EG": must(m.Delete("site/Ground/Note")).Bytes(),
			"model.delete@IfcAnnotation":           must(m.Delete("note")).Bytes(),
			"model.delete@IfcWall&storey=OG":       must(m.Delete("up")).Bytes(),
			"model.create:IfcDoor@*&storey=EG":     must(m.Create("site/Ground/A", "IfcDoor", "D")).Bytes(),
		} {
			verdicts(t, grant(capability), before, true, map[string]string{capability: string(after)})
		}
	}
}

func TestEditsRefuseWhatTheyCannotDo(t *testing.T) {
	m := parse(house)
	errorOf := func(_ *Model, err error) error { return err }
	for want, err := range map[string]error{
		"no entity":      errorOf(m.Set("a/x", "P", nil)),
		"not a property": errorOf(m.Set("a", "class", nil)),
		"not JSON":       errorOf(m.Set("a", "P", []byte(`1}, "children": {`))),
		"already has":    errorOf(m.Create("eg", "IfcWall", "A")),
		`without "/"`:    errorOf(m.Create("eg", "IfcWall", "og/Wall U")),
		"its inheritors": errorOf(m.Delete("type")),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func merge(base, ours, theirs string) (string, []string) {
	merged, conflicts, err := Join(parse(base), parse(ours), parse(theirs))
	if must(merged, err) == nil {
		return "", conflicts
	}
	return string(merged.Bytes()), conflicts
}

func TestChangesToDifferentThingsMerge(t *testing.T) {
	changes := []func(string) string{
		func(s string) string { return with(s, rateA) },
		func(s string) string { return with(s, `{'path': 'a', 'attributes': {SMOKE: true}}`) },
		func(s string) string { return with(s, newNote) },
		func(s string) string { return with(s, `{'path': 'type', 'attributes': {'x': 1}}`) },
		func(s string) string { return with(s, `{'path': 'b', 'inherits': {'u': null}}`) },
		func(s string) string { return with(s, `{'path': 'up', 'x': [1.50,  2]}, {'path': 'up', 'x': 2}`) },
		func(s string) string { return swap(without(s, "door"), ", 'Door': 'door'", "") },
		func(s string) string { return swap(s, "'imports': []", "'imports': [ 1 ], 'x': 1e0", "then", "now") },
	}
	for i, ours := range changes {
		for j, theirs := range changes {
			want := ours(house)
			if i != j {
				want = theirs(want)
			}
			merged, conflicts := merge(house, ours(house), theirs(house))
			if conflicts != nil {
				t.Errorf("%d and %d: %q", i, j, conflicts)
			} else if ops := opsOf(want, merged); len(ops) > 0 {
				t.Errorf("%d and %d:\n%s", i, j, sentences(ops))
			} else if j == 5 && !strings.Contains(merged, "[1.50,  2]") {
				t.Errorf("%d and %d: the unknown member is respelled", i, j)
			}
		}
	}
}

func TestConflictsAreNamedInWords(t *testing.T) {
	const unlinkA, markA = `{'path': 'eg', 'children': {'A': null}}`, `{'path': 'a', 'attributes': {'ifclite::deleted': true}}`
	const moveA, byPath = unlinkA + `, {'path': 'og', 'children': {'A': 'a'}}`, `{'path': 'eg/A', 'attributes': {RATING: 'R60'}}`
	for _, c := range []struct{ ours, theirs, want string }{
		{rateA, swap(rateA, "R90", "R60"), "Wall A in EG: Pset_FireSafety.Rating is R90 on one side and R60 on the other"},
		{rateA, byPath, "is R90 on one side and R60 on the other"},
		{rateA, swap(rateA, "'R90'", "null"), "is R90 on one side and removed on the other"},
		{rateA, unlinkA, "Wall A in EG: Pset_FireSafety.Rating R30 to R90, but the other side deletes or moves Wall A in EG"},
		{rateA, markA, "deletes or moves Wall A"},
		{byPath, moveA, "deletes or moves Wall A"},
		{markA, moveA, "deletes or moves Wall A"},
		{`{'path': 'body', 'attributes': {'x': 1}}`, markA, "deletes or moves Body of Wall A"},
		{swap(newNote, "'eg'", "'a'"), markA, "created, with 1 part, but the other side deletes"},
		{moveA, swap(moveA, "'og'", "'door'"), "different places"},
		{`{'path': 'door', 'inherits': {'x': 'note'}}`, `{'path': 'note', 'inherits': {'x': 'door'}}`, "inherits from itself"},
		{`{'path': 'door', 'inherits': {'x': 'a'}}`, markA, `links to "a", which the other side deletes`},
		{`{'path': 'door', 'inherits': {'x': 'type'}}`, `{'path': 'door', 'inherits': {'y': 'egtype'}}`, "what it inherits"},
	} {
		ours, theirs := with(house, c.ours), with(house, c.theirs)
		merged, conflicts := merge(house, ours, theirs)
		if _, reverse := merge(house, theirs, ours); merged != "" || reverse == nil || !slices.ContainsFunc(conflicts, func(s string) bool { return strings.Contains(s, c.want) }) {
			t.Errorf("%s and %s: got %q and %q, want %s", c.ours, c.theirs, conflicts, reverse, c.want)
		}
	}
}

func TestAnIDSetsEveryInstanceOrNone(t *testing.T) {
	m := parse(with(house, `{'path': 'og', 'children': {'A': 'a'}}, {'path': 'eg/A', 'attributes': {RATING: 'R60'}}`))
	for _, value := range []string{`"R30"`, `"R90"`} { // the first is what the instance upstairs has
		if _, err := m.Set("a", "Pset_FireSafety.Rating", jsontext.Value(value)); err == nil {
			t.Errorf("%s is set, though the instance in EG keeps R60", value)
		}
	}
}
