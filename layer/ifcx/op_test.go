package ifcx

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/talos/talos/policy"
)

const (
	fireSafety = "model.mutate : Pset_FireSafety* @ IfcWall & storey=EG"
	rateA      = `{'path': 'a', 'attributes': {RATING: 'R90'}}`
	rateUp     = `{'path': 'up', 'attributes': {RATING: 'R90'}}`
	newNote    = `{'path': 'eg', 'children': {'N': 'n'}}, {'path': 'n', 'children': {'C': 'c'}, 'attributes': {CLASS(IfcAnnotation)}}, {'path': 'c', 'attributes': {'usd::curve': [3]}}`
)

func TestFireSafetyGrantPermitsOnlyThatSetOnThoseWalls(t *testing.T) {
	verdicts(t, grant(fireSafety), house, true, map[string]string{
		"appended":            with(house, rateA),
		"in place":            swap(house, "RATING: 'R30'", "RATING: 'R90'"),
		"removed":             swap(house, ", RATING: 'R30'", ""),
		"nulled":              with(house, `{'path': 'a', 'attributes': {RATING: null}}`),
		"by instance path":    with(house, `{'path': 'site/Ground/B', 'attributes': {RATING: 'R90'}}`),
		"a type only EG uses": with(house, `{'path': 'egtype', 'attributes': {RATING: 'R90'}}`),
		"with a schema":       swap(with(house, swap(rateA, "RATING", "SMOKE")), "'schemas': {}", "'schemas': {SMOKE: {}}", "then", "now"),
	})
	verdicts(t, grant(fireSafety), house, false, map[string]string{
		"a wall upstairs":         with(house, rateUp),
		"a door":                  with(house, `{'path': 'door', 'attributes': {RATING: 'R90'}}`),
		"another set":             with(house, `{'path': 'a', 'attributes': {'bsi::ifc::v5a::Pset_Wall::Rating': 1}}`),
		"a shared type":           with(house, `{'path': 'type', 'attributes': {SMOKE: true}}`),
		"shadowed upstairs":       with(house, `{'path': 'type', 'attributes': {RATING: 'R0'}}`),
		"reclassed":               with(house, `{'path': 'door', 'attributes': {CLASS(IfcWall), RATING: 'R90'}}`),
		"reclassed by inherits":   with(house, `{'path': 'body', 'inherits': {'t': 'type'}, 'attributes': {RATING: 'R90'}}`),
		"moved":                   with(house, `{'path': 'og', 'children': {'Wall U': null}}, {'path': 'eg', 'children': {'U': 'up'}}`, rateUp),
		"storeys renamed":         with(house, `{'path': 'eg', 'attributes': {NAME: 'X'}}, {'path': 'og', 'attributes': {NAME: 'EG'}}`, rateUp),
		"unlinked":                with(house, `{'path': 'eg', 'children': {'A': null}}`),
		"dropped":                 without(house, "b"),
		"marked deleted":          with(house, `{'path': 'a', 'attributes': {'ifclite::deleted': true}}`),
		"a part":                  with(house, `{'path': 'body', 'attributes': {RATING: 'R90'}}`),
		"a node nothing reaches":  with(house, `{'path': 'x', 'attributes': {CLASS(IfcWall), RATING: 'R90'}}`),
		"an empty node":           with(house, `{'path': 'x'}`),
		"an empty instance path":  with(house, `{'path': 'a/x'}`),
		"a path to nothing yet":   with(house, `{'path': 'site/Ground/Later', 'attributes': {RATING: 'R90'}}`),
		"an overridden record":    with(house, rateUp, `{'path': 'up', 'attributes': {RATING: 'R30'}}`),
		"what it inherits anyway": with(house, `{'path': 'up', 'attributes': {'bsi::ifc::prop::FireRating': 'R30'}}`),
		"a null over nothing":     with(house, `{'path': 'eg', 'children': {'Imported': null}}`),
		"a link to an import":     with(house, `{'path': 'a', 'children': {'X': 'imported'}}`),
		"a key like the set's":    with(house, `{'path': 'a', 'attributes': {'Pset_FireSafety.Rating': 1}}`),
	})
}

func TestWhatTalosDoesNotUnderstandNeedsFileMutate(t *testing.T) {
	changes := map[string]string{
		"a member of a node":     with(house, `{'path': 'a', 'Attributes': {RATING: 'R0'}}`),
		"a null section":         with(house, `{'path': 'a', 'children': null}`),
		"a member of the file":   swap(house, "'imports'", "'Data': [], 'imports'"),
		"an import":              swap(house, "'imports': []", "'imports': [{'uri': 'x'}]"),
		"an unrelated schema":    swap(house, "'schemas': {}", "'schemas': {RATING: {}}"),
		"the header":             swap(house, "'house'", "'shed'"),
		"a timestamp with cargo": swap(house, "then", strings.Repeat("x", 100)),
	}
	verdicts(t, grant("model.mutate:*", "model.create", "model.delete"), house, false, changes)
	verdicts(t, grant("file.mutate:m.ifcx"), house, true, changes)
}

func TestCreateGrantOfPropertySetsPermitsTheFirstProperty(t *testing.T) {
	const rateB = `{'path': 'b', 'attributes': {RATING: 'R90'}}`
	g := grant("model.create : IfcPropertySet")
	verdicts(t, g, house, true, map[string]string{"a new set": with(house, rateB)})
	verdicts(t, g, house, false, map[string]string{
		"a changed property":     with(house, rateA),
		"a second property":      with(house, `{'path': 'a', 'attributes': {SMOKE: true}}`),
		"two at once":            with(house, `{'path': 'b', 'attributes': {RATING: 'R90', SMOKE: true}}`),
		"an inheritor has it":    with(house, `{'path': 'type', 'attributes': {SMOKE: true}}`),
		"a property with no set": with(house, `{'path': 'b', 'attributes': {'bsi::ifc::prop::Height': 3}}`),
		"an entity":              with(house, newNote),
	})
	for _, g := range []policy.Grant{grant("model.create:IfcPropertySet@IfcDoor"), grant("model.create", "!model.mutate:Pset_Fire*")} {
		verdicts(t, g, house, false, map[string]string{"narrowed": with(house, rateB)})
	}
}

func TestDeleteGrantCoversAnAnnotationItsLinkAndItsGeometry(t *testing.T) {
	g := grant("model.delete : @ IfcAnnotation")
	const unlink = `{'path': 'eg', 'children': {'Note': null}}`
	verdicts(t, g, house, true, map[string]string{
		"nulled":            with(house, unlink),
		"at its instance":   with(house, `{'path': 'site/Ground', 'children': {'Note': null}}`),
		"marked":            with(house, `{'path': 'note', 'attributes': {'ifclite::deleted': true}}`),
		"dropped":           without(swap(house, ", 'Note': 'note'", ""), "note", "curve"),
		"its link dangling": without(house, "note"),
	})
	verdicts(t, g, house, false, map[string]string{
		"a door":            with(house, `{'path': 'eg', 'children': {'Door': null}}`),
		"a wall's body":     without(house, "body"),
		"a storey":          with(house, `{'path': 'site', 'children': {'Ground': null}}`),
		"edited as it goes": with(house, unlink, `{'path': 'note', 'attributes': {CLASS(IfcWall)}}`),
		"edited in hiding":  with(house, `{'path': 'note', 'attributes': {'ifclite::deleted': true, RATING: 1}}`),
		"moved":             with(house, unlink, `{'path': 'og', 'children': {'Note': 'note'}}`),
		"replaced":          with(house, `{'path': 'eg', 'children': {'Note': 'imported'}}`),
	})
	holds := with(house, `{'path': 'note', 'children': {'D': 'door'}}`)
	verdicts(t, g, holds, false, map[string]string{"a door below it": with(holds, unlink)})
	shares := with(house, `{'path': 'a', 'children': {'C': 'curve'}}`)
	verdicts(t, g, shares, false, map[string]string{"geometry that a wall shares": without(shares, "note", "curve")})
}

func TestCreateGrantCoversAnEntityItsLinkAndItsGeometry(t *testing.T) {
	g := grant("model.create:IfcAnnotation@*&storey=EG", "!model.mutate:Pset_Fire*")
	verdicts(t, g, house, true, map[string]string{"in EG": with(house, newNote)})
	verdicts(t, g, house, false, map[string]string{
		"upstairs":           with(house, swap(newNote, "'eg'", "'og'")),
		"a wall":             with(house, swap(newNote, "IfcAnnotation", "IfcWall")),
		"over a door":        with(house, swap(newNote, "'N'", "'Door'")),
		"adopting a wall":    with(house, newNote, `{'path': 'n', 'children': {'U': 'up'}}`),
		"adopting geometry":  with(house, newNote, `{'path': 'n', 'children': {'B': 'body'}}`),
		"inheriting walls":   with(house, newNote, `{'path': 'n', 'inherits': {'s': 'og'}}`),
		"inheriting imports": with(house, newNote, `{'path': 'n', 'inherits': {'s': 'imported'}}`),
		"a denied property":  with(house, newNote, `{'path': 'n', 'attributes': {RATING: 1}}`),
		"a wall's part":      with(house, `{'path': 'a', 'children': {'C': 'c'}}, {'path': 'c'}`),
	})
	spare := with(house, `{'path': 'spare', 'attributes': {'x': 1}}`)
	verdicts(t, g, spare, false, map[string]string{"capturing an unused type": with(spare, newNote, `{'path': 'n', 'inherits': {'s': 'spare'}}`)})
}

func TestRenamingAStoreyIsNoWayIn(t *testing.T) {
	verdicts(t, grant(fireSafety, "model.mutate:Name"), house, false, map[string]string{
		"swapped": with(house, `{'path': 'eg', 'attributes': {NAME: 'X'}}, {'path': 'og', 'attributes': {NAME: 'EG'}}`),
		"rekeyed": swap(house, "'OG': 'og'", "'EG': 'og'"),
	})
}

func TestInheritingNeedsWhatItChanges(t *testing.T) {
	after := map[string]string{"a class and a rating": with(house, `{'path': 'body', 'inherits': {'t': 'type'}}`)}
	verdicts(t, grant("model.mutate:inherits"), house, false, after)
	verdicts(t, grant("model.mutate:*", "!model.mutate:FireRating"), house, false, after)
	verdicts(t, grant("model.mutate:*"), house, true, after)
}

func TestUnknownNeverMatchesAnAllowAndAlwaysADeny(t *testing.T) {
	for name, before := range map[string]string{
		"two storeys of one name": with(house, `{'path': 'og', 'attributes': {NAME: 'EG'}}`),
		"a storey in a storey":    with(house, `{'path': 'site', 'attributes': {CLASS(IfcBuildingStorey)}}`),
		"a name that is no text":  with(house, `{'path': 'eg', 'attributes': {NAME: 0}}`),
		"also outside any storey": with(house, `{'path': 'site', 'children': {'A': 'a'}}`),
	} {
		after := map[string]string{name: with(before, rateA)}
		verdicts(t, grant(fireSafety), before, false, after)
		verdicts(t, grant("model.mutate:*", "!model.mutate:*@*&storey=Roof"), before, false, after)
	}
	after := map[string]string{"an unknown key": with(house, rateA)}
	verdicts(t, grant("model.mutate:*@*&phase=*"), house, false, after)
	verdicts(t, grant("model.mutate:*", "!model.mutate:*@*&phase=new"), house, false, after)
	verdicts(t, grant("model.mutate:*@*&id=a&name=Wall A", "!model.mutate:*@*&storey=OG"), house, true, after)
}

func TestASharedNodeIsJudgedAtEveryInstance(t *testing.T) {
	before := with(house, `{'path': 'og', 'children': {'A': 'a'}}`)
	verdicts(t, grant(fireSafety), before, false, map[string]string{"the node": with(before, rateA)})
	verdicts(t, grant(fireSafety), before, true, map[string]string{"one instance": with(before, swap(rateA, "'a'", "'eg/A'"))})
}

func TestAFilesTextIsNeverAPattern(t *testing.T) {
	for _, name := range []string{"*", "EG&id=a", " EG", `EG\n`, strings.Repeat("é", 300)} {
		before := with(house, `{'path': 'og', 'attributes': {NAME: '`+name+`'}}`)
		verdicts(t, grant(fireSafety), before, false, map[string]string{name: with(before, rateUp)})
	}
	verdicts(t, grant("model.mutate:class"), house, false, map[string]string{"a property named class": with(house, `{'path': 'a', 'attributes': {'bsi::ifc::prop::class': 1}}`)})
}

func TestReformattingIsNoOp(t *testing.T) {
	sorted := jsontext.Value(expand(house))
	if err := sorted.Canonicalize(); err != nil {
		t.Fatal(err)
	}
	for name, after := range map[string]string{
		"sorted and compact": string(sorted),
		"BOM and CRLF":       "\ufeff" + strings.ReplaceAll(house, "\n", "\r\n"),
		"respelled":          swap(house, "[[0, 1.5, 100]]", "[[-0.0, 15E-1, 1.00e+2]]", "'R30'", `'R\u00330'`, "'path': 'a'", `'p\u0061th': '\u0061'`),
		"records reordered":  with(without(house, "site"), `{'path': 'site', 'attributes': {CLASS(IfcBuilding)}}, {'path': 'site', 'children': {'OG': 'og', 'Ground': 'eg'}}`),
		"inherits reordered": swap(house, "'t': 'type', 'u': 'egtype'", "'u': 'egtype', 't': 'type'"),
		"said again":         with(house, `{'path': 'a', 'attributes': {RATING: 'R30'}}`),
	} {
		if ops := opsOf(house, after); len(ops) > 0 {
			t.Errorf("%s:\n%s", name, sentences(ops))
		}
	}
	before := with(house, `{'path': 'type', 'attributes': {'colour': 'blue'}}, {'path': 'b', 'attributes': {'colour': 'green'}}`)
	verdicts(t, grant(fireSafety), before, false, map[string]string{"an order that matters": swap(before, "'t': 'type', 'u': 'egtype'", "'u': 'egtype', 't': 'type'")})
}

func TestDifferentValuesNeverCompareEqual(t *testing.T) {
	values := strings.Split(expand(`0;1;-1;10;0.1;0.10000000000000000001;9007199254740992;9007199254740993;1e400;1e401;1e-400;1e99999999999;1e99999999998;`+
		`'1';'';' ';'a b';'ab';true;false;null;[];{};[[]];[1,2];[12];[2,1];[[1],2];[[1,2]];['a','b'];{'a':'b'};{'a':{'b':1}};{'a':{},'b':1};{'ab':1}`), ";")
	if !sameTokens(expand(`{'a':[1,true],'b':'c'}`), expand(`{ 'a' : [ 1.0 , true ], 'b': 'c' }`)) {
		t.Error("spacing takes the slow way")
	}
	for i, a := range values {
		for j, b := range values {
			if same("[1.0,"+a+"]", "[ 1, "+b+" ]") != (i == j) || same(a, b) != (i == j) {
				t.Errorf("same(%s, %s) should be %v", a, b, i == j)
			}
		}
	}
}

func TestOpsReadAsSentencesAndNameWhatTheyLack(t *testing.T) {
	for record, want := range map[string]string{
		`{'path': 'a', 'attributes': {'bsi::ifc::prop::FireRating': 'R90'}}`:             "Wall A in EG: FireRating R30 to R90 [model.mutate:FireRating@IfcWall&storey=EG]",
		`{'path': 'type', 'attributes': {'bsi::ifc::prop::FireRating': '90'}}`:           `Wall A in EG and 2 more: FireRating R30 to "90" [model.mutate:FireRating@IfcWall&storey=EG model.mutate:FireRating@IfcWall&storey=OG]`,
		`{'path': 'body', 'attributes': {'usd::x': '\u001b[2J'}}`:                        `Body of Wall A in EG: attribute.usd.x set to "\u{1b}[2J" [model.mutate:attribute.usd.x@IfcWall&storey=EG]`,
		`{'path': 'eg', 'children': {'Note': null}}`:                                     "Note in EG: IfcAnnotation deleted [model.delete:IfcAnnotation@*&storey=EG]",
		`{'path': 'a/x', 'attributes': {'y': '` + strings.Repeat("z", 999) + `'}}`:       `Node "a/x": attribute.y set to "` + strings.Repeat("z", 80) + `"... [model.mutate:attribute.y]`,
		`{'path': 'a', 'attributes': {'bsi::ifc::prop::Pset_FireSafety.Rating': 'R90'}}`: "Wall A in EG: Pset_FireSafety.Rating (a name, in no set) set to R90 [model.mutate:Pset_FireSafety.Rating@IfcWall&storey=EG]",
		`{'path': 'door', 'attributes': {'x': { 'a' : [ 1 , 'b  c' ] }}}`:                `Door in EG: attribute.x set to {"a":[1,"b  c"]} [model.mutate:attribute.x@IfcDoor&storey=EG]`,
		`{'path': 'door', 'attributes': {CLASS(IfcWall)}}`:                               "Door in EG: class IfcDoor to IfcWall [model.mutate:class@IfcDoor&storey=EG model.mutate:class@IfcWall&storey=EG]",
		newNote + `, {'path': 'n', 'attributes': {RATING: 'R0'}}`:                        "N in EG: IfcAnnotation created, with Pset_FireSafety.Rating R0, 1 part [model.create:IfcAnnotation@*&storey=EG]",
		newNote: "N in EG: IfcAnnotation created, with 1 part [model.create:IfcAnnotation@*&storey=EG]",
	} {
		if got := sentences(opsOf(house, with(house, record))); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	op := opsOf(house, with(house, `{'path': 'type', 'attributes': {SMOKE: true}}`))[0]
	if c, _ := op.Lacks(grant(fireSafety)); c.String() != "model.mutate:Pset_FireSafety.Smoke@IfcWall&storey=OG" {
		t.Errorf("it lacks %s", c)
	}
	if op := opsOf(house, without(house, "door"))[0]; op.PermittedBy(grant("model.delete", "!model.delete@IfcDoor")) {
		t.Errorf("%s escapes a deny", op)
	}
}

func TestTheQuickComparisonIsNeverLooser(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 3))
	value := func() string {
		for {
			text := make([]byte, 1+r.IntN(5))
			for i := range text {
				text[i] = "0011.e-, "[r.IntN(9)]
			}
			if s := "[" + string(text) + "]"; jsontext.Value(s).IsValid() {
				return s
			}
		}
	}
	for range 10 * *rounds {
		a, b := value(), value()
		x, _ := canonical(nil, a, 0)
		y, _ := canonical(nil, b, 0)
		var first, second []float64 // exact enough for so few digits
		known := json.Unmarshal([]byte(a), &first) == nil && json.Unmarshal([]byte(b), &second) == nil && !strings.Contains(a+b, "e-")
		if equal := string(x) == string(y); sameTokens(a, b) != equal || known && slices.Equal(first, second) != equal {
			t.Fatalf("%s and %s: equal is %v", a, b, equal)
		}
	}
}

func TestALinkIntoTheBuildingMakesNoTypeOfIt(t *testing.T) {
	before := with(house,
		`{'path': 'door', 'inherits': {'like': 'yard/Gate'}}, {'path': 'yard', 'children': {'Gate': 'gate', 'Fence': 'fence'}}, {'path': 'gate'}`,
		`{'path': 'fence', 'inherits': {'v': 'paint'}, 'attributes': {CLASS(IfcWall)}}, {'path': 'paint'}, {'path': 'a', 'inherits': {'v': 'paint'}}`)
	verdicts(t, grant(fireSafety), before, false, map[string]string{"a wall outside": with(before, `{'path': 'paint', 'attributes': {SMOKE: true}}`)})
}

func TestASchemaForAKeyInUseNeedsFileMutate(t *testing.T) {
	verdicts(t, grant(fireSafety, "model.create:IfcAnnotation"), house, false, map[string]string{
		"the class":           swap(with(house, newNote), "'schemas': {}", "'schemas': {'bsi::ifc::class': {'value': {'dataType': 'Integer'}}}"),
		"a property upstairs": swap(with(house, rateA), "'schemas': {}", "'schemas': {RATING: {}}"),
	})
}

func TestMovingOrHidingAnEntityReachesAllThatItContains(t *testing.T) {
	before := with(house, `{'path': 'a', 'children': {'W': 'window'}}, {'path': 'window', 'attributes': {CLASS(IfcWindow)}}`,
		`{'path': 'shifted', 'attributes': {'usd::xformop': 1}}, {'path': 'b', 'inherits': {'s': 'shifted'}}`)
	changes := map[string]string{
		"moved":          with(before, `{'path': 'a', 'attributes': {'usd::xformop': {'transform': [1]}}}`),
		"hidden":         with(before, `{'path': 'a', 'attributes': {'usd::usdgeom::visibility': {'visibility': 'invisible'}}}`),
		"by its type":    with(before, `{'path': 'type', 'attributes': {'usd::xformop': 1}}`),
		"by inheritance": with(before, `{'path': 'a', 'inherits': {'s': 'shifted'}}`),
	}
	verdicts(t, grant("model.mutate:*@IfcWall"), before, false, changes)
	verdicts(t, grant("model.mutate:*", "!model.mutate:*@IfcWindow"), before, false, changes)
	verdicts(t, grant("model.mutate:*@IfcWall", "model.mutate:attribute.usd.*@IfcWindow"), before, true, changes)
	verdicts(t, grant("model.mutate:*@IfcWall"), house, true, map[string]string{"with only its body": with(house, `{'path': 'a', 'attributes': {'usd::xformop': 1}}`)})
	verdicts(t, grant("model.mutate:*", "!model.mutate:*@IfcWindow"), before, false, map[string]string{"from far above": with(before, `{'path': 'site', 'attributes': {'usd::xformop': 1}}`)})
}

func TestANodeOfAnotherFileIsNotCreatedAnew(t *testing.T) {
	for name, record := range map[string]string{
		"linked":    `{'path': 'eg', 'children': {'X': 'n'}}`,
		"addressed": `{'path': 'n/Body', 'attributes': {'x': 1}}`,
	} {
		before := with(house, record)
		after := map[string]string{name: with(before, newNote)}
		verdicts(t, grant("model.create"), before, false, after)
		verdicts(t, grant("model.create", "file.mutate:m.ifcx"), before, true, after)
	}
}
