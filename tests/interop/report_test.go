package interop

import (
	"encoding/csv"
	"html"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/talos/talos/tests/rig"
)

var hostileNames = []string{
	`<script>document.title="owned"</script>`, `"><img src=x onerror=document.title='owned'>`, `</td></table><h2>x`, `<!--`, `&lt;`,
	`=1+1`, `+1`, `-1`, `@SUM(1)`, ` =1+1`, `a;=1+1`, `a,"=1+1`, `＝1+1`,
}

// hostileDesk has each name in every place where a user's text reaches an audit.
func hostileDesk(t *testing.T, tools ...string) desk {
	d := newDesk(t, tools...)
	for _, name := range hostileNames {
		d.Must("run", "--tenant", name, "--agent", name, "--session", name, "--allow", "fs.read:"+d.Work, "--", "true", name, "\x1b[2J\r\n\u202e\t")
		d.Talos("exec", "--envelope", "/dev/null", "--", name)
		d.Must("revoke", "--decision", name, "--note", name+"\x1b[2J\n")
	}
	return d
}

func TestHostileNamesStayTextInABrowser(t *testing.T) {
	rig.NeedRoot(t) // only to start the browser once
	d := hostileDesk(t, "chromium")
	page := d.Must("audit", "--format", "html")
	// The page's content security policy is a second line of defence. The first must hold without it.
	policy := regexp.MustCompile(`<meta http-equiv="Content-Security-Policy" content="default-src 'none';.*`)
	if !policy.MatchString(page) {
		t.Fatal("the page has no content security policy")
	}
	rig.Write(t, d.Work+"/report.html", policy.ReplaceAllString(page, "")+d.Must("audit", "--format", "html", "--principal", "<script>"))
	dom := d.accepts(d.offline(`timeout 120 chromium --headless --no-sandbox --disable-gpu --dump-dom "file://$PWD/report.html"`))
	ours := strings.Fields("html head meta title style body h1 p ul li i b figure div figcaption span table thead tbody tr th td details summary code dl dt dd")
	for _, tag := range regexp.MustCompile(`<([a-z][a-z0-9]*)`).FindAllStringSubmatch(dom, -1) {
		if !slices.Contains(ours, tag[1]) {
			t.Errorf("the page has an element %s", tag[1])
		}
	}
	if rows := strings.Count(dom, "<tr>"); rows != 1+3*len(hostileNames) || strings.Contains(dom, "<title>owned") || !strings.Contains(dom, `class="bars"`) {
		t.Fatalf("%d rows in\n%s", rows, dom)
	}
	for _, name := range hostileNames {
		if !strings.Contains(html.UnescapeString(dom), `<td class="name">`+name+`</td>`) {
			t.Errorf("%s is not shown as it is", name)
		}
	}
}

func TestHostileNamesStayTextInASpreadsheetAndOnATerminal(t *testing.T) {
	d := hostileDesk(t)
	sheet := d.Must("audit", "--format", "csv")
	rows, err := csv.NewReader(strings.NewReader(sheet)).ReadAll()
	if err != nil || len(rows) != 1+3*len(hostileNames) {
		t.Fatal(err, sheet)
	}
	formula := regexp.MustCompile(`(^|;)[\s"]*[=+@＝-]`)
	for _, cell := range slices.Concat(rows...) {
		if formula.MatchString(cell) {
			t.Errorf("%q could be a formula", cell)
		}
	}
	for _, text := range []string{sheet, d.Must("audit")} {
		if strings.ContainsAny(text, "\x1b\r\t\u202e") || strings.Count(text, "\n") != len(rows) {
			t.Errorf("%q", text)
		}
	}
}
