package ids

import (
	"fmt"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
)

func document(specifications ...string) string {
	return `<ids xmlns="` + idsSpace + `" xmlns:xs="` + schemaSpace + `"><info><title>T</title></info><specifications>` +
		strings.Join(specifications, "\n") + `</specifications></ids>`
}

func spec(occurs, applicability, requirements string) string {
	return `<specification name="S" ifcVersion="IFC4"><applicability ` + occurs + `>` + applicability +
		`</applicability><requirements>` + requirements + `</requirements></specification>`
}

// parameter takes text as a simple value, and leaves markup as it is.
func parameter(name, value string) string {
	if value == "" {
		return ""
	}
	if value[0] != '<' {
		value = "<simpleValue>" + value + "</simpleValue>"
	}
	return "<" + name + ">" + value + "</" + name + ">"
}

// restrict takes constraints such as "pattern=R.*".
func restrict(base string, constraints ...string) string {
	text := `<xs:restriction base="xs:` + base + `">`
	for _, constraint := range constraints {
		name, value, _ := strings.Cut(constraint, "=")
		text += `<xs:` + name + ` value="` + value + `"/>`
	}
	return text + "</xs:restriction>"
}

func matching(source string) string { return restrict("string", "pattern="+source) }

func class(name, predefined string) string {
	return "<entity>" + parameter("name", name) + parameter("predefinedType", predefined) + "</entity>"
}

func property(attributes, set, name, value string) string {
	return "<property " + attributes + ">" + parameter("propertySet", set) + parameter("baseName", name) + parameter("value", value) + "</property>"
}

func attribute(attributes, name, value string) string {
	return "<attribute " + attributes + ">" + parameter("name", name) + parameter("value", value) + "</attribute>"
}

// model expands @ to the prefix of a bare property, and # to that of a set.
func model(nodes ...string) string {
	return strings.NewReplacer(`"@`, `"bsi::ifc::prop::`, `"#`, `"bsi::ifc::v5a::`).Replace(`{"data":[` + strings.Join(nodes, ",") + `]}`)
}

func node(path, class, links, attributes string) string {
	if class != "" {
		attributes = strings.TrimSuffix(`"bsi::ifc::class":{"code":"`+class+`"},`+attributes, ",")
	}
	return `{"path":"` + path + `",` + links + `"attributes":{` + attributes + `}}`
}

func wall(attributes string) string {
	return model(node("s", "IfcBuildingStorey", `"children":{"North":"w"},`, `"@Name":"EG"`), node("w", "IfcWall", "", attributes))
}

func check(t testing.TB, ids, model string) Report {
	t.Helper()
	d, err := Parse([]byte(ids))
	if err != nil {
		t.Fatal(err)
	}
	report, err := d.Check([]byte(model), TextFindings)
	if err != nil {
		t.Fatal(err)
	}
	return report
}

func expect(t *testing.T, want Status, specification, model string) {
	t.Helper()
	if report := check(t, document(specification), model); report.Status != want {
		t.Errorf("want %s for\n%s\n%s\n%s", want, specification, model, report)
	}
}

const (
	mayOccur   = `minOccurs="0" maxOccurs="unbounded"`
	isOptional = `cardinality="optional"`
	forbidden  = `cardinality="prohibited"`
)

var walls = class("IFCWALL", "")

func TestValuesCompareAsIDSSays(t *testing.T) {
	for _, c := range []struct{ dataType, want, fit, misfit string }{
		{"", "", `"x" 0 false ["a"]`, `"" null [] {} [""]`},
		{"", "R90", `"R90" "\u005290" ["R30","R90"]`, `"r90" "R90\u0020" "R900" 90 ["R30"] {"v":"R90"} [["R90"]]`},
		{"", "Стена♫", `"Стена♫"`, `"стена♫"`},
		{"", "1", `1 1.0 "1" true 1.0000015`, `"1.0" 2 false 1.000003`},
		{"", "2000000", `2000000 2000001.0`, `2000001`},
		{"", "9007199254740993", `9007199254740993`, `9007199254740992`},
		{"", "0x10", `"0x10"`, `16`},
		{"", "1_0", `"1_0"`, `10`},
		{"IFCBOOLEAN", "true", `true`, `false "true" 1`},
		{"IFCBOOLEAN", "FALSE", ``, `false true`},
		{"IFCLOGICAL", "", `false`, `"UNKNOWN"`},
		{"IFCLABEL", "1", `"1"`, `1`},
		{"IFCDATE", "", `"2030-12-31"`, `"31.12.2030" 2030`},
		{"IFCINTEGER", "42", `42 42.0`, `42.00001 "42" 43`},
		{"IFCINTEGER", "42.0", ``, `42`},
		{"IFCREAL", "1.2345E3", `1234.5 1234.501`, `1234.502 1e999`},
		{"IFCREAL", "42,3", ``, `42.3 423 42`},
		{"IFCREAL", "0", `0 -0 0.0000009 -0.0000009`, `0.0000011 -0.0000011`},
		{"IFCREAL", "-100000", `-100000.1 -99999.9`, `-100000.100002 -99999.899998`},
		{"IFCPOSITIVELENGTHMEASURE", "", `0.1`, `0 -1 "1"`},
		{"IFCNORMALISEDRATIOMEASURE", "", `0 1`, `1.1`},
		{"", restrict("string", "enumeration=A", "enumeration=42"), `"A" 42 "42"`, `"a" "B"`},
		{"", restrict("double", "enumeration=42"), `42.00001`, `"42"`},
		{"", restrict("double", "minInclusive=1", "maxExclusive=2"), `1 1.99999999 [1,1.5]`, `0.99999999 2 "1.5" [1,3] [] true`},
		{"", restrict("double", "minExclusive=1", "maxInclusive=2"), `1.00000001 2`, `1 2.00000001`},
		{"", restrict("integer", "minInclusive=1"), `1`, `1.5`},
		{"", restrict("string", "length=2"), `"ab" "äß" "😀😀"`, `"a" "abc" 12`},
		{"", restrict("string", "minLength=2", "maxLength=3"), `"ab" "abc"`, `"a" "abcd"`},
		{"", restrict("string", "pattern=A.", "pattern=B.", "enumeration=A1", "enumeration=B1", "enumeration=C1"), `"A1" "B1"`, `"C1" "A2"`},
		{"", matching(".*"), `"x"`, `1 true "" "a\nb" "a\rb"`},
		{"", matching("R30|R60"), `"R30" "R60"`, `"R300" "xR60" "R60\n"`},
		{"", matching(`\d{2,3}`), `"12" "١٢٣"`, `"1" "1234"`},
		{"", matching(`\w+`), `"Türß9+"`, `"a_b" "a-b"`},
		{"", matching(`a\sb\S`), `"a\tb\f"`, `"a\fbc" "a\tb\t"`},
		{"", matching(`[\s-x]`), `"-" "x" "\t"`, `"a"`},
		{"", matching(`a^b$c[^\d.]\p{Lu}\/`), `"a^b$c-Ä/"`, `"a^b$c.Ä/" "a^b$c-ä/"`},
		{"", matching(`(ä|ö)+[:a:]`), `"äö:"`, `"äöb"`},
	} {
		if c.dataType != "" {
			c.dataType = `dataType="` + c.dataType + `"`
		}
		for status, values := range map[Status]string{Pass: c.fit, Fail: c.misfit} {
			for value := range strings.FieldsSeq(values) {
				expect(t, status, spec("", walls, property(c.dataType, "S", "P", c.want)), wall(`"#S::P":`+value))
			}
		}
	}
}

func TestFacetsFindTheirFields(t *testing.T) {
	rating := func(attributes, set string) string { return property(attributes, set, "FireRating", "R90") }
	for _, c := range []struct {
		want            Status
		facet, entities string
	}{
		{Pass, rating("", "Pset_WallCommon"), `"@FireRating":"R90"`},
		{Pass, rating("", matching("Pset_.*Common")), `"@FireRating":"R90","#Pset_WallCommon::Status":"NEW"`},
		{Fail, rating("", "Pset_WallCommon"), `"@FireRating":"R90","#Pset_WallCommon::FireRating":"R30"`},
		{Fail, rating("", "Pset_WallCommon"), `"@FireRating":"R30","#Pset_WallCommon::FireRating":"R90"`},
		{Fail, rating("", "Pset_WallCommon"), `"#Pset_DoorCommon::FireRating":"R90"`},
		{NotRun, rating("", "Own"), `"@FireRating":"R90"`},
		{Fail, rating("", "Own"), `"@FireRating":"R30"`},
		{NotRun, rating("", "Own"), `"@FireRating":"R30","#Own::FireRating":"R90"`},
		{Pass, rating("", "Own"), `"@FireRating":"R90","#Own::FireRating":"R90"`},
		{Fail, rating("", matching("Own.")), `"#Own1::FireRating":"R90","#Own2::Other":1`},
		{Fail, rating("", matching("Own.")), `"#Own1::FireRating":"R90","#Own2::FireRating":"R30"`},
		{Pass, property("", "S", matching("P."), "x"), `"#S::P1":"x","#S::P2":"x","#S::Q":"y"`},
		{Fail, property("", "S", matching("P."), "x"), `"#S::P1":"x","#S::P2":"y"`},
		{NotRun, property("", "Pset_WallCommon", "Name", ""), `"@Name":"A"`},

		{Pass, rating(isOptional, "Own"), ``},
		{Pass, rating(isOptional, "Own"), `"@FireRating":"R90"`},
		{NotRun, rating(isOptional, "Own"), `"@FireRating":"R30"`},
		{Fail, rating(isOptional, "Own"), `"#Own::FireRating":""`},
		{Pass, rating(forbidden, "Own"), ``},
		{Pass, rating(forbidden, "Own"), `"#Own::FireRating":"R30"`},
		{Fail, rating(forbidden, "Own"), `"#Own::FireRating":"R90"`},
		{NotRun, rating(forbidden, "Own"), `"@FireRating":"R90"`},
		{NotRun, rating(forbidden, "Own"), `"#Own::FireRating":{"value":"R90"}`},
		{NotRun, rating(forbidden, "Pset_WallCommon"), `"@FireRating":"R30","#Pset_WallCommon::FireRating":"R90"`},

		{Pass, attribute("", "Name", "A"), `"@Name":"A"`},
		{Fail, attribute("", "Name", "North"), `"@Name":"A"`},
		{NotRun, attribute("", "Name", "North"), ``},
		{Fail, attribute("", "Name", "A"), `"#S::Name":"A"`},
		{Fail, attribute("", "Description", ""), ``},
		{Fail, attribute(forbidden, "Tag", ""), `"@Tag":"1"`},
		{Pass, attribute("", restrict("string", "enumeration=Tag", "enumeration=Description"), ""), `"@Tag":"1"`},

		{Pass, class("IFCWALL", "SHEAR"), `"@PredefinedType":"SHEAR"`},
		{Fail, class("IFCWALL", "SHEAR"), ``},
		{Fail, class("IFCWALL", "SHEAR"), `"@PredefinedType":"PARAPET","@ObjectType":"SHEAR"`},
		{Pass, class("IFCWALL", "Lehm"), `"@PredefinedType":"USERDEFINED","@ObjectType":"Lehm"`},
		{Pass, class("IFCWALL", "USERDEFINED"), `"@PredefinedType":"USERDEFINED","@ObjectType":"Lehm"`},
		{Fail, class("IFCBUILTELEMENT", ""), ``},
	} {
		expect(t, c.want, spec("", walls, c.facet), wall(c.entities))
	}
}

func TestNoEntitySlipsOutOfAnApplicability(t *testing.T) {
	external, tagged := walls+property(`dataType="IFCBOOLEAN"`, "Pset_WallCommon", "IsExternal", "true"), attribute("", "Tag", "")
	for attributes, want := range map[string]Status{
		``:                             Pass,
		`"@IsExternal":false`:          Pass,
		`"@IsExternal":true`:           Fail,
		`"@IsExternal":true,"@Tag":1`:  Pass,
		`"@IsExternal":"true"`:         NotRun,
		`"@IsExternal":{"value":true}`: NotRun,
		`"@IsExternal":false,"#Pset_WallCommon::IsExternal":true`: NotRun,
	} {
		expect(t, want, spec(mayOccur, external, tagged), wall(attributes))
	}
	expect(t, NotRun, spec(mayOccur, class(matching("IfcWall.*"), ""), tagged), wall(""))
	site := node("s", "IfcSite", "", "")
	expect(t, Pass, spec(mayOccur, walls, tagged), model(site, node("t", "IfcWallType", "", ""), node("m", "IfcMaterial", "", ""), node("r", "IfcRelSpaceBoundary", "", "")))
	for _, m := range []string{
		model(), model(site, node("w", "IfcWall ", "", "")), model(site, node("w", "", "", `"bsi::ifc::class":"IfcWall"`)),
		model(site, node("w", "", `"inherits":{"type":"elsewhere"},`, "")), model(site, node("w", "IfcWal", "", "")),
		model(node("s", "IfcSite", `"children":{"W":"w"},`, ""), node("w", "IfcWallType", "", "")),
	} {
		if report := check(t, document(spec(mayOccur, walls, tagged)), m); report.Status != NotRun || report.Specifications[0].Status != NotRun {
			t.Errorf("%s\n%s", m, report)
		}
	}
}

func TestInheritedAttributesCountThoughTheyAreNoProperties(t *testing.T) {
	nodes := []string{node("t", "IfcWall", "", `"`+strings.Repeat("k", 1<<20)+`":1`)}
	for i := range 2100 {
		nodes = append(nodes, node(fmt.Sprint(i), "", `"inherits":{"t":"t"},`, ""))
	}
	d, _ := Parse([]byte(document(spec("", walls, walls))))
	if _, err := d.Check([]byte(model(nodes...)), 1); err == nil || !strings.Contains(err.Error(), "with those they inherit") {
		t.Errorf("got %v", err)
	}
}

func TestTypesAreCheckedThroughTheirInheritors(t *testing.T) {
	tagged, inherits := spec(mayOccur, walls, attribute("", "Tag", "A")), `"inherits":{"t":"t"},`
	expect(t, Pass, tagged, model(node("t", "IfcWall", "", ""), node("w", "", inherits, `"@Tag":"A"`)))
	expect(t, Fail, tagged, model(node("t", "IfcWall", "", `"@Tag":"A"`), node("w", "", inherits, `"@Tag":"B"`)))
	// Inheriting from a site must not hide what stands on it.
	expect(t, Fail, tagged, model(node("t", "IfcSite", `"children":{"W":"w"},`, ""), node("w", "IfcWall", "", ""),
		node("x", "", inherits+`"children":{"W":null},`, "")))
}

func TestOccurrencesAreCounted(t *testing.T) {
	for occurs, want := range map[string][3]Status{ // for 0, 1 and 2 walls
		``:                                    {Fail, Pass, Pass},
		mayOccur:                              {Pass, Pass, Pass},
		`minOccurs="0" maxOccurs="0"`:         {Pass, Fail, Fail},
		`maxOccurs="0"`:                       {Pass, Fail, Fail},
		`maxOccurs="1"`:                       {Fail, Pass, Fail},
		`minOccurs="2" maxOccurs="unbounded"`: {Fail, Fail, Pass},
		`minOccurs="2" maxOccurs="1"`:         {NotRun, NotRun, NotRun},
		`minOccurs="-1"`:                      {NotRun, NotRun, NotRun},
	} {
		nodes := []string{node("s", "IfcSite", "", "")}
		for i, status := range want {
			expect(t, status, spec(occurs, walls, walls), model(nodes...))
			nodes = append(nodes, node(fmt.Sprint(i), "IfcWall", "", ""))
		}
	}
}

func TestWhatCannotBeEvaluatedNeverPasses(t *testing.T) {
	valued := func(value string) string { return property("", "S", "P", value) }
	facets := []string{
		"<partOf/>", "<classification/>", "<material/>", "<colour/>", `<entity xmlns="urn:other"/>`, "<entity/>", "IFCWALL",
		class("IFCWAL", ""), class("IFCBUILDINGELEMENT", ""), class("IFCCARTESIANPOINT", ""), class(matching("IFCWAL"), ""), class(matching(".*TYPE"), ""),
		class("IfcWall", ""), class("IFCWALLTYPE", ""), class("IFCRELNESTS", ""), strings.Replace(walls, "<entity", "<entity "+forbidden, 1),
		attribute("", "GlobalId", ""), attribute("", matching(".*"), ""), property("", "", "P", ""),
		property(`dataType="IFCBINARY"`, "S", "P", ""), property(`cardinality="Optional"`, "S", "P", ""), property(`minOccurs="0"`, "S", "P", ""),
		valued("<simpleValue>a</simpleValue><simpleValue>b</simpleValue>"), valued("<simpleValue>a<b/></simpleValue>"), valued("\n a\n"),
		valued(restrict("double", "totalDigits=2")), valued(restrict("date", "minInclusive=2030-01-01")), valued(restrict("double", "maxInclusive=1,5")),
		valued(restrict("double", "maxInclusive=NaN")), valued(restrict("anyURI")), valued(restrict("string", "length=x")),
	}
	for source := range strings.FieldsSeq(`[a-z-[aeiou]] \i\c* \p{IsGreek} \p{Greek} (?i)a a*? a)(b \bx ^a a$ a{,2} a{2 a{1001} []a] [a \ [[:alpha:]]`) {
		facets = append(facets, valued(matching(source)))
	}
	for _, facet := range facets {
		for _, applicable := range []string{walls, class("IFCDOOR", "")} {
			expect(t, NotRun, spec(mayOccur, applicable, walls+facet), wall(""))
			expect(t, NotRun, spec(mayOccur, applicable+facet, attribute("", "Tag", "")), wall(""))
		}
		expect(t, Fail, spec("", walls, facet+attribute("", "Tag", "")), wall(""))
	}
	good := spec("", walls, walls)
	for _, specifications := range []string{"", good + "<other/>", spec("", "", walls), spec(mayOccur, walls, ""),
		good + "</specifications><specifications>", strings.Replace(good, "</requirements>", "</requirements><requirements/>", 1)} {
		expect(t, NotRun, specifications, wall(""))
	}
}

func must(text string, err error) string {
	if err != nil {
		panic(err)
	}
	return text
}

func TestFilesAsPeopleSaveThemReadAlike(t *testing.T) {
	plain, m := document(spec("", walls, "\n"+attribute("", "Name", "Tür"))), wall(`"@Name":"Tür"`)
	declared := func(name string) string { return `<?xml version="1.0" encoding="` + name + `"?>` + plain }
	utf16 := func(order unicode.Endianness, text string) string {
		return must(unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text))
	}
	prefixed := strings.NewReplacer("</", "</a:", "<", "<a:", "xmlns=", "xmlns:a=").Replace(plain)
	for _, ids := range []string{
		"\ufeff" + plain, "\ufeff" + declared("windows-1252"), declared("utf-16"), strings.ReplaceAll(plain, "\n", "\r\n"), prefixed,
		utf16(unicode.LittleEndian, declared("UTF-16")), utf16(unicode.BigEndian, plain),
		must(charmap.ISO8859_1.NewEncoder().String(declared("ISO-8859-1"))), must(charmap.Windows1252.NewEncoder().String(declared("windows-1252"))),
		strings.Replace(plain, "Tür", "T&#252;<!-- -->r", 1), strings.Replace(plain, "Tür", "<![CDATA[Tür]]>", 1),
		strings.NewReplacer("xs:", "xsd:", ":xs", ":xsd").Replace(document(spec("", walls, attribute("", "Name", matching("T.r"))))),
	} {
		for _, m := range []string{m, "\ufeff" + m, utf16(unicode.LittleEndian, m)} {
			if report := check(t, ids, m); report.Status != Pass {
				t.Errorf("%q\n%s", ids, report)
			}
		}
	}
}

func TestARefusalNamesItsCause(t *testing.T) {
	for _, c := range [][2]string{
		{"", "not one XML document"},
		{document() + document(), "not one XML document"},
		{document()[:150], "unexpected EOF"},
		{"<ids/>", "namespace"},
		{document("\xfc"), "UTF-8"},
		{`<?xml version="1.0" encoding="Shift_JIS"?>` + document(), "Shift_JIS"},
		{`<!DOCTYPE ids [<!ENTITY a "b">]>` + document("&a;"), "DOCTYPE"},
		{document("&a;"), "entity"},
		{document(spec(`minOccurs="1" minOccurs="0"`, walls, "")), "twice"},
		{document(strings.Repeat("<a>", maxDepth)), "nest"},
		{document(strings.Repeat("<specification/>", maxSpecifications+1)), "specifications"},
		{document(strings.Repeat(" ", MaxSize)), "larger"},
	} {
		if _, err := Parse([]byte(c[0])); err == nil || envelope.ReasonOf(err) != envelope.BadInput || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("want a refusal that says %q, got %v", c[1], err)
		}
	}
}

func TestPatternsAreBoundedTogether(t *testing.T) {
	spent := maxProgram - 1500
	if _, err := compilePattern("a{1000}", &spent); err != nil {
		t.Fatal(err)
	}
	if _, err := compilePattern("a{1000}", &spent); err == nil {
		t.Error("the second pattern was compiled")
	}
}

func TestTheTextIsEscapedAndBounded(t *testing.T) {
	var nodes []string
	for i := range 100 {
		nodes = append(nodes, node(fmt.Sprint(i, `\n`), "IfcWall", "", `"@Name":"\u001b[2J\nPASS","@Tag":"\u202e`+strings.Repeat("x", 5000)+`"`))
	}
	text := check(t, document(spec("", walls, attribute("", "Tag", "A"))), model(nodes...)).String()
	if strings.ContainsAny(text, "\x1b\u202e") || strings.Contains(text, "\nPASS") || len(text) > 8000 || !strings.Contains(text, "and 80 more") {
		t.Error(text)
	}
}

func FuzzIDS(f *testing.F) {
	f.Add(document(spec(mayOccur, class(matching(`IFC\w+`), ""), property(`dataType="IFCREAL"`, "S", "P", restrict("double", "minInclusive=1")))), wall(`"#S::P":[1,0]`))
	f.Add(document(spec(`maxOccurs="0"`, class("IFCWALL", "X"), "<material/>")), wall(`"@PredefinedType":"USERDEFINED","@ObjectType":"X"`))
	f.Add(document(spec("", walls, attribute(forbidden, "Name", matching(`[^\s]{1,9}|(a.)*`)))), wall(""))
	f.Fuzz(func(t *testing.T, ids, model string) {
		d, err := Parse([]byte(ids))
		if err != nil {
			return
		}
		report, err := d.Check([]byte(model), 2)
		if err != nil {
			return
		}
		for line := range strings.SplitSeq(report.String(), "\n") {
			if envelope.Escape(line) != line {
				t.Fatalf("not escaped: %q", line)
			}
		}
		if report.Status == Pass && len(report.Specifications) == 0 {
			t.Fatal("nothing was checked, and it passed")
		}
		for _, s := range report.Specifications {
			if (report.Status == Pass || s.Status == Pass) && len(s.Findings)+len(s.NotRun)+s.Omitted+len(s.Count) > 0 {
				t.Fatalf("a pass with findings:\n%s", report)
			}
		}
	})
}

// BenchmarkCheck checks walls with ten properties each against 100 specifications that apply to all of them.
func BenchmarkCheck(b *testing.B) {
	var specifications []string
	for i := range 100 {
		value := []string{matching(`R\d+`), restrict("string", "enumeration=R60", "enumeration=R90"), "R90"}[i%3]
		specifications = append(specifications, spec("", walls, property(`dataType="IFCLABEL"`, "Pset_WallCommon", fmt.Sprint("P", i%10), value)))
	}
	properties := ""
	for i := range 10 {
		properties += fmt.Sprintf(`"#Pset_WallCommon::P%d":"R90",`, i)
	}
	for _, megabytes := range []int{10, 100} {
		b.Run(fmt.Sprint(megabytes, "MB"), func(b *testing.B) {
			nodes := make([]string, megabytes*1900)
			for i := range nodes {
				nodes[i] = node(fmt.Sprintf("%036d", i), "IfcWall", "", properties)
			}
			m := model(nodes...)
			b.SetBytes(int64(len(m)))
			for b.Loop() {
				if report := check(b, document(specifications...), m); report.Status != Pass {
					b.Fatal(report)
				}
			}
		})
	}
}
