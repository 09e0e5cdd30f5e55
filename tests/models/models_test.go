// Package models holds the model.* capabilities to their word, through the real binary.
package models

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

const (
	fire   = "model.mutate : Pset_FireSafety* @ IfcWall & storey=EG"
	rating = "Pset_FireSafety.FireRating"
	files  = "file.create:** | file.mutate:** | file.delete:**"
	all    = "model.mutate:* | model.create | model.delete"

	// Edits, as sed makes them.
	raiseA     = `/"path": "wall-a"/s/R30/R90/`
	moveA      = `s/"Wall A": "wall-a", //; s/"Wall C": "wall-c"/&, "Wall A": "wall-a"/`
	dropNote   = `s/, "Note": "note"//; /"path": "note"/d; /"path": "door"/s/,$//`
	raiseDoor  = `s/T30/T90/`
	raiseSound = `s/: 45/: 50/`
)

// record adds a later record, which wins.
func record(path, key, value string) string {
	return fmt.Sprintf(`/"path": "note"/s|$|, {"path": %q, "attributes": {"bsi::ifc::v5a::%s": %q}}|`, path, key, value)
}

type host struct {
	*rig.Host
	reviewer string
}

func newHost(t *testing.T) host {
	h := rig.NewHost(t)
	rig.Write(t, h.Work+"/house.ifcx", rig.Read(t, "testdata/house.ifcx"))
	rig.Write(t, h.Work+"/broken.IFCX", "{")
	rig.Write(t, h.Work+"/UPPER.IFCX", rig.Read(t, "testdata/house.ifcx"))
	h.CreateRef("main")
	return host{h, h.Approver("architect")}
}

// flags spells a grant whose capabilities have " | " between them, and "-" before a deny.
func flags(grant string) []string {
	list := []string{"--ref", "main", "--agent", "bot"}
	for c := range strings.SplitSeq(grant, " | ") {
		if denied, isDeny := strings.CutPrefix(c, "-"); isDeny {
			list = append(list, "--deny", denied)
		} else if c != "" {
			list = append(list, "--allow", c)
		}
	}
	return list
}

func (h host) run(grant string, arguments ...string) (rig.Output, envelope.Result) {
	h.T.Helper()
	return h.Result("run", append(flags(grant), arguments...)...)
}

func (h host) shell(grant, script string) envelope.Result {
	h.T.Helper()
	out, result := h.run(grant, "--", "sh", "-ec", script)
	if out.Status != 0 || result.Layer == "" {
		h.T.Fatalf("%s: %+v", script, out)
	}
	return result
}

func (h host) sed(grant, edit string) envelope.Result {
	h.T.Helper()
	return h.shell(grant, "sed -i '"+edit+"' house.ifcx")
}

func (h host) request(grant, kind, model string, more ...string) (rig.Output, envelope.Result) {
	h.T.Helper()
	file := rig.Write(h.T, h.Dir+"/request.json", fmt.Sprintf(`{"kind": %q, "path": "house.ifcx", "model": {%s}}`, kind, model))
	return h.run(grant, append(more, "--request", file)...)
}

func setting(entity, property, value string) string {
	return fmt.Sprintf(`"entity": %q, "property": %q, "value": %q`, entity, property, value)
}

// merge approves first, so that only what no review can cure refuses it.
func (h host) merge(id envelope.Digest) rig.Output {
	h.Must("layer", "approve", "--key", h.reviewer, "--yes", string(id))
	return h.Talos("layer", "merge", string(id))
}

func (h host) merges(id envelope.Digest) {
	h.T.Helper()
	if out := h.merge(id); out.Status != 0 {
		h.T.Fatalf("%+v", out)
	}
}

func (h host) latest() envelope.Digest {
	lines := strings.Split(strings.TrimSpace(h.Must("layer", "list")), "\n")
	return envelope.Digest(lines[len(lines)-1][:12])
}

func (h host) model() string {
	folder := h.T.TempDir()
	h.Must("ref", "export", "main", folder)
	return rig.Read(h.T, folder+"/house.ifcx")
}

func has(t testing.TB, text string, wanted ...string) {
	t.Helper()
	for _, part := range wanted {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

func hasNone(t testing.TB, text string, unwanted ...string) {
	t.Helper()
	for _, part := range unwanted {
		if strings.Contains(text, part) {
			t.Errorf("%q in:\n%s", part, text)
		}
	}
}

func TestNothingBeyondTheWallsOfOneStoreyMerges(t *testing.T) {
	h := newHost(t)
	for edit, lacking := range map[string]string{
		record("wall-c", "Pset_FireSafety::FireRating", "R90"): rating + "@IfcWall&storey=OG1",
		raiseDoor:                          rating + "@IfcDoor&storey=EG",
		raiseSound:                         "Pset_Acoustics.SoundRating@IfcWall&storey=EG",
		`/"path": "brick"/s/R60/R90/`:      rating + "@IfcWall&storey=OG1",
		raiseDoor + `; s/IfcDoor/IfcWall/`: "model.mutate:class@",
		`s/{"Wall C": "wall-c"}/{}/; s/"Wall B": "wall-b"/&, "Wall C": "wall-c"/; ` + record("wall-c", "Pset_FireSafety::FireRating", "R90"): "model.mutate:containment@",
		`s/"Wall A": "wall-a", //; /"path": "wall-a"/d`: "model.delete:IfcWall",
	} {
		result := h.sed(fire, edit)
		if !slices.Contains(result.Flags, "outside_grant") {
			t.Errorf("%s: %+v", edit, result)
		}
		has(t, h.merge(result.Layer).Stderr, "outside_grant", lacking)
	}
	if h.model() != rig.Read(t, "testdata/house.ifcx") {
		t.Error("the ref has changed")
	}
	h.merges(h.sed(fire, raiseA).Layer)
}

func TestFileCapabilitiesAreNoWayAround(t *testing.T) {
	h := newHost(t)
	for script, lacking := range map[string]string{
		"sed -i s/T30/T90/ house.ifcx":                                           "file.mutate is not enough",
		"sed -i s/T30/T90/ UPPER.IFCX":                                           "@IfcDoor",
		"sed s/T30/T90/ house.ifcx >/tmp/m; rm house.ifcx; cp /tmp/m house.ifcx": "@IfcDoor",
		"rm house.ifcx":                                             `"model.delete"`,
		"mv house.ifcx house.json":                                  `"model.delete"`,
		"cp house.ifcx other.ifcx":                                  `"model.create"`,
		"cp house.ifcx a.json; ln -sf a.json house.ifcx":            `"model.delete"`,
		"cp house.ifcx a.json; ln -s a.json another.ifcx":           `"model.create"`,
		"echo x >>house.ifcx":                                       `"model.delete"`,
		`sed -i 's/"Wall C": "wall-c"/"Loop": "house"/' house.ifcx`: "contains or inherits from itself",
		"cat house.ifcx >broken.IFCX":                               `"model.create"`,
	} {
		has(t, h.merge(h.shell(files+" | "+fire, script).Layer).Stderr, "outside_grant", lacking)
	}
	for _, script := range []string{"chmod 600 house.ifcx", "echo x >>house.ifcx", "echo x >>broken.IFCX"} {
		has(t, h.merge(h.shell(all, script).Layer).Stderr, "outside_grant", "file.mutate:")
	}
	has(t, h.merge(h.shell(files+" | "+all+" | -model.delete@IfcDoor", "rm house.ifcx").Layer).Stderr, "outside_grant", `"model.delete"`)
	h.merges(h.shell(files, "echo x >>broken.IFCX").Layer)
	h.merges(h.shell("", "echo >>house.ifcx").Layer)
	renamed := h.shell(files+" | "+all, "mv house.ifcx home.ifcx").Layer
	has(t, h.Talos("layer", "merge", string(renamed)).Stderr, "review_required", "red")
	h.merges(renamed)
}

func TestTheThreeExampleExpressions(t *testing.T) {
	h := newHost(t)
	const sets, notes = "model.create : IfcPropertySet", "model.delete : @ IfcAnnotation"
	for _, c := range []struct{ grant, kind, model, lacking string }{
		{fire, "set_property", setting("wall-a", rating, "R90"), ""},
		{fire, "set_property", setting("wall-b", rating, "R90"), ""},
		{fire, "set_property", setting("wall-c", rating, "R90"), "model.mutate:" + rating + "@IfcWall&storey=OG1"},
		{fire, "set_property", setting("brick", rating, "R90"), "model.mutate:" + rating + "@IfcWall&storey=OG1"},
		{fire, "delete_entity", `"entity": "wall-a"`, "model.delete:IfcWall@*&storey=EG"},
		{sets, "set_property", setting("door", "Pset_New.Colour", "red"), ""},
		{sets, "set_property", setting("door", rating, "T90"), "model.mutate:" + rating + "@IfcDoor&storey=EG"},
		{sets, "create_entity", `"entity": "eg", "class": "IfcWall", "name": "Wall D"`, "model.create:IfcWall@*&storey=EG"},
		{"model.create:IfcWall", "create_entity", `"entity": "eg", "class": "IfcWall", "name": "Wall D"`, ""},
		{notes, "delete_entity", `"entity": "note"`, ""},
		{notes, "delete_entity", `"entity": "door"`, "model.delete:IfcDoor@*&storey=EG"},
	} {
		out, result := h.request(c.grant, c.kind, c.model)
		if c.lacking == "" && (out.Status != 0 || result.Layer == "" || len(result.Flags) > 0) {
			t.Errorf("%v: %+v %+v", c, out, result)
		} else if c.lacking != "" && (result.Refused == nil || result.Refused.Lacking != c.lacking || result.Consumed || !strings.HasPrefix(c.lacking, result.Refused.Op)) {
			t.Errorf("%v: %+v %+v", c, result, result.Refused)
		}
	}
	has(t, h.Talos("layer", "merge", string(h.sed(notes, dropNote).Layer)).Stderr, "review_required", "red")
	has(t, h.Must("verify-bundle", h.State+"/evidence"), "set_property")
}

func TestTheRefsPolicyJudgesOpsOnEntities(t *testing.T) {
	h := newHost(t)
	h.EditPolicy("", "[refs.main]\nprotected = ['house.ifcx']\nforbid = {agent = 'red'}")
	has(t, h.merge(h.sed(all, dropNote).Layer).Stderr, "tier_forbidden")
	edit := h.sed(all, raiseA).Layer // yellow, although the grant is red
	has(t, h.Talos("layer", "merge", string(edit)).Stderr, "review_required", "protected")
	h.merges(edit)
}

func TestAWholeModelIsJudgedWhenItIsWritten(t *testing.T) {
	h := newHost(t)
	write := func(old, text string) envelope.Result {
		content := strings.Replace(rig.Read(t, "testdata/house.ifcx"), old, text, 1)
		file := rig.Write(t, h.Dir+"/write.json", fmt.Sprintf(`{"kind": "write_file", "path": "house.ifcx", "content": %q}`, content))
		_, result := h.run(fire, "--draft", "d", "--request", file)
		return result
	}
	if result := write("T30", "T90"); result.Consumed || result.Refused == nil || !strings.Contains(result.Message, "Front door in EG") {
		t.Errorf("%+v", result)
	}
	write("R30", "R90")
	listing, _ := h.run(fire, "--draft", "d", "--list-draft")
	has(t, listing.Stdout, `{"op":"model.mutate","path":"house.ifcx","change":"Wall A in EG: `+rating+` R30 to R90"}`)
}

func TestTheDiffReadsAsSentencesAndStillApplies(t *testing.T) {
	h := newHost(t)
	id := string(h.sed(fire, raiseA).Layer)
	const sentence = "Wall A in EG: " + rating + " R30 to R90"
	for _, format := range []string{"--color", "--html"} {
		shown := h.Must("layer", "diff", format, id)
		has(t, shown, sentence)
		hasNone(t, shown, "bsi::ifc")
	}
	has(t, h.Must("layer", "diff", "--color", "--text", id), sentence, "bsi::ifc")
	patch := h.Must("layer", "diff", id)
	has(t, patch+h.Must("layer", "show", id), "#            "+sentence, `model.mutate "house.ifcx"  `+sentence)
	apply := exec.Command("git", "apply")
	apply.Dir, apply.Stdin = h.Work, strings.NewReader(patch)
	if out := rig.Wait(t, apply); out.Status != 0 {
		t.Fatalf("%+v", out)
	}
	has(t, rig.Read(t, h.Work+"/house.ifcx"), "R90")
}

func TestAModelIsNotReadThroughALink(t *testing.T) {
	h := newHost(t)
	outside := rig.Write(t, h.Dir+"/outside/house.ifcx", rig.Read(t, "testdata/house.ifcx"))
	h.run("", "--draft", "d", "--", "sh", "-c", "ln -s "+h.Dir+"/outside out; ln -sf "+outside+" house.ifcx; mkfifo pipe.ifcx")
	for _, name := range []string{"out/house.ifcx", "house.ifcx", "pipe.ifcx", "absent.ifcx"} {
		out, _ := h.run("", "--draft", "d", "--request", rig.Write(t, h.Dir+"/q.json", `{"kind": "query_model", "path": "`+name+`"}`))
		has(t, out.Stderr, "has no building model")
	}
}

func TestADenyOfAFileHoldsForItsEntities(t *testing.T) {
	h := newHost(t)
	const grant = fire + " | " + files + " | -file.mutate:house.*"
	refusal := h.merge(h.sed(grant, raiseA).Layer).Stderr
	has(t, refusal, "outside_grant", "file.mutate:house.ifcx")
	hasNone(t, refusal, "is not enough")
	out, _ := h.request(grant, "set_property", setting("wall-a", rating, "R90"))
	has(t, out.Stderr, "outside_grant", "remove the --deny")
	h.merges(h.shell(grant, "sed -i '"+raiseA+"' UPPER.IFCX").Layer)
}
