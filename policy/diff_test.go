package policy

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
)

func effect(c Changes) string {
	switch {
	case len(c.Widens) > 0:
		return "widens"
	case len(c.Narrows) > 0:
		return "narrows"
	}
	return "same"
}

func TestDiffKnowsWhichWayEachKeyWidens(t *testing.T) {
	previous := "[previous]\ndigest='" + string(envelope.Sum(nil)) + "'\nuntil="
	for _, c := range [][3]string{ // the tighter, the wider, and what the way back does if it does not narrow
		{"", "[issuers.b]"},
		{"issuers.b.tenants=['t']", "issuers.b.tenants=['*']"},
		{"issuers.b.ceiling=['fs.read:/a/b']", "issuers.b.ceiling=['fs.write:/a']"},
		{"issuers.b.ceiling=['network.fetch:a.b.test']", "issuers.b.ceiling=['network.fetch:*.b.test']"},
		{"approvals.green=1", ""}, {"approvals.yellow=1", ""}, {"", "approvals.red=0"},
		{"approvals.approvers=['ann']", ""}, {"", "approvals.allow_streams=true"},
		{"envelope.ttl='90s'", ""}, {"", "envelope.approval_ttl='2h'"}, {"", "envelope.max_lifetime='100h'"},
		{"envelope.skew='0s'", ""}, {"envelope.require_pin=true", ""},
		{"limits.max.memory='999MB'", "limits.max.memory='1GB'"}, {"limits.default.pids=9", ""},
		{"limits.max.timeout='1h'", ""}, {"limits.default.output='1MB'", ""},
		{"risk.sensitive=['default','/srv/keys']", ""}, {"", "risk.control_ports=[2375]"},
		{"", "worker.base=['default','/etc/hosts']"}, {"", "worker.base=['default','/opt/go']", "widens"},
		{"worker.scratch='1MB'", ""}, {"worker.require_cgroup=true", ""}, {"worker.min_landlock_abi=3", ""},
		{"", "worker.uid=7", "widens"}, {"", "worker.path='/bin'", "widens"}, {"", "worker.cgroup_parent='/x'", "widens"},
		{"", "devices.cam.nodes=['/dev/video*']"}, {"", "devices.a.nodes=['/dev/ttyS1']", "widens"},
		{"devices.serial.nodes=['/dev/ttyS*']", ""}, {"devices.serial.ioctls=[]", ""}, {"", "devices.serial.read=['/sys/class']"},
		{"devices.serial.exclusive=true", ""}, {"", "devices.serial.block=true", "widens"},
		{"", previous + "2030-01-01T00:00:00Z"}, {previous + "2030-01-01T00:00:00Z", previous + "2030-01-01T00:00:00.5Z"},
		{"network.close_localhost=true", ""}, {"", "network.ca='/ca.pem'"}, {"", "network.proxy='http://p.test:1'", "widens"},
		{"network.hosts={'a.test'='10.0.0.1'}", "network.hosts={'a.test'='10.0.0.2'}", "widens"},
		{"", "secrets.s.hosts=['a.test']"}, {"secrets.s.hosts=['a.test']", "secrets.s.hosts=['a.test','b.test']"},
		{"secrets={s.hosts=['a.test'],t.hosts=['b.test']}", "secrets={s.hosts=['a.test','b.test'],t.hosts=['b.test']}", "widens"},
		{"secrets.s.hosts=['a.test']", "secrets.s={hosts=['a.test'],header='X-Key'}", "widens"},
		{"", "[profiles.mine]"}, {"profiles.a.allow=['fs.read:src']", "profiles.a.allow=['fs.write:.']"},
		{"profiles.a.allow=['fs.read:.']", "profiles.a.allow=['fs.read:~']", "widens"},
		{"profiles.a.deny=['fs.read:.env']", "profiles.a.deny=['fs.write:.env']"},
		{"profiles.a.pids=1", "profiles.a.pids=2"}, {"profiles.a.pids=1", "[profiles.a]", "widens"},
		{"profiles.go-fetch.allow=[]", ""}, {"profiles.a.env.A='1'", "profiles.a.env.A='2'", "widens"},
	} {
		tight, wide := must(Parse([]byte(head+c[0]))), must(Parse([]byte(head+c[1])))
		if c[2] == "" {
			c[2] = "narrows"
		}
		if there, back := must(DiffPolicies(tight, wide)), must(DiffPolicies(wide, tight)); effect(there) != "widens" || effect(back) != c[2] {
			t.Errorf("%q: there %+v, back %+v", c, there, back)
		}
	}
	same := must(Parse([]byte("format=1\nversion=2\nissuers.b.ceiling=['fs.write:/a','fs.read:/a/b']")))
	if got := must(DiffPolicies(must(Parse([]byte(head+"issuers.b.ceiling=['fs.write:/a']"))), same)); effect(got) != "same" || len(got.Neutral) != 2 {
		t.Errorf("%+v", got)
	}
}

// fill sets every key below v. The one numbered odd gets another value, and fill returns its name.
func fill(t *testing.T, v reflect.Value, key string, odd *int) (changed string) {
	n := int64(1)
	leaf := func() {
		if *odd--; *odd == -1 {
			n, changed = 2, key
		}
	}
	switch value := v.Addr().Interface().(type) {
	case *size:
		leaf()
		value.bytes = n
		return changed
	case *duration:
		leaf()
		value.Duration = time.Duration(n)
		return changed
	case *time.Time:
		leaf()
		*value = time.Unix(n, 0).UTC()
		return changed
	}
	switch v.Kind() {
	case reflect.Struct:
		for i := range v.NumField() {
			if field := v.Type().Field(i); field.IsExported() && field.Tag.Get("toml") != "-" {
				changed += fill(t, v.Field(i), key+"."+field.Tag.Get("toml"), odd)
			}
		}
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		return fill(t, v.Elem(), key, odd)
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		return fill(t, v.Index(0), key, odd)
	case reflect.Map:
		element := reflect.New(v.Type().Elem()).Elem()
		changed = fill(t, element, key+".x", odd)
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(reflect.ValueOf("x").Convert(v.Type().Key()), element)
	case reflect.String:
		leaf()
		v.SetString(fmt.Sprint("/", n))
	case reflect.Bool:
		leaf()
		v.SetBool(n == 2)
	case reflect.Int, reflect.Int64:
		leaf()
		v.SetInt(n)
	default:
		t.Fatalf("teach fill the kind of %s", key)
	}
	return changed
}

func TestNoKeyOfAPolicyCanChangeUnseen(t *testing.T) {
	build := func(odd int) (*Policy, string) {
		var d document
		key := fill(t, reflect.ValueOf(&d).Elem(), "", &odd)
		return must(newPolicy(d)), key
	}
	plain, _ := build(-1)
	for i := 0; ; i++ {
		other, key := build(i)
		if key == "" {
			if i < 50 {
				t.Errorf("found only %d keys", i)
			}
			return
		}
		there, back := must(DiffPolicies(plain, other)), must(DiffPolicies(other, plain))
		if len(there.Widens)+len(back.Widens) == 0 && key != ".version" {
			t.Errorf("%s widens in neither direction", key)
		}
	}
}

func TestAKeyWithoutARuleWidensBothWays(t *testing.T) {
	for _, pair := range [][2]string{{`{}`, `{"refs":{}}`}, {`{"refs":{"a":1}}`, `{"refs":{"a":2}}`}, {`{"version":1}`, `{"refs":{"a":[]},"version":2}`}} {
		for i := range pair {
			var changes Changes
			difference{&changes, nil, []byte(pair[i]), []byte(pair[1-i])}.judge(policyRules(nil, nil))
			if len(changes.Widens) != 1 || !strings.HasPrefix(changes.Widens[0].Key, "refs") {
				t.Errorf("%s: %+v", pair, changes)
			}
		}
	}
}

func TestWithoutWideningTheOldPolicyAsksNoMoreThanTheNew(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	choices := [][]string{
		{"issuers.a.tenants=['*']", "issuers.a.tenants=['t']", "issuers.a.tenants=['t','u']"},
		{"issuers.a.ceiling=['fs.write:/','device.use:*']", "issuers.a.ceiling=['fs.read:/','fs.write:/opt']", "issuers.a.ceiling=['fs.write:/w','device.use:/dev/sda']"},
		{"", "approvals.green=1"}, {"", "approvals.yellow=1", "approvals.yellow=3"}, {"", "approvals.red=0", "approvals.red=2"},
		{"", "approvals.allow_streams=true"}, {"", "envelope.max_lifetime='1m'"}, {"", "envelope.require_pin=true"},
		{"", "limits.max.pids=5"}, {"", "limits.max.memory='1MB'"},
		{"", "risk.sensitive=['/w/keys']", "risk.sensitive=['default','/w/keys']"},
		{"", "worker.base=['default','/opt/go']", "worker.base=['/usr']", "worker.base=['default','/usr/src']"},
		{"", "devices.disk={nodes=['/dev/sd*'],block=true}", "devices.disk={nodes=['/dev/sd*']}", "devices.disk={nodes=[],block=true}"},
		{"", "devices.other={nodes=['/dev/sda*']}"},
	}
	capabilities := []string{"fs.read:/w", "fs.write:/w/keys", "fs.write:/opt/go/x", "fs.read:/home/a/.ssh", "fs.write:/usr/src/x", "fs.write:/etc/fonts", "device.use:disk", "device.use:/dev/sda"}
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	compared := 0
	for range 600 {
		var lines []string
		for _, choice := range choices {
			lines = append(lines, pick(choice...))
		}
		old := must(Parse([]byte(head + strings.Join(lines, "\n"))))
		for range 2 {
			i := random.IntN(len(choices))
			lines[i] = pick(choices[i]...)
		}
		next := must(Parse([]byte(head + strings.Join(lines, "\n"))))
		if old.Digest() == next.Digest() || len(must(DiffPolicies(old, next)).Widens) > 0 {
			continue
		}
		for range 200 {
			p := payload{
				Issuer: "a", Identity: envelope.Identity{Tenant: pick("t", "t", "u", "v")}, Grant: []string{pick(capabilities...)},
				ExpiresAt: random.Int64N(80_000), Limits: envelope.Limits{Pids: random.Int64N(8), MemoryBytes: random.Int64N(1_300_000)},
				ExecutableDigest: envelope.Digest(pick("", "x", "x")),
			}
			r := request{Kind: envelope.KindArgv, Cwd: pick("", "", "/opt/go", "/lib"), TTY: random.IntN(4) == 0}
			after, err := next.Judge(p, r, "/home/a")
			if err != nil {
				continue
			}
			compared++
			if before, err := old.Judge(p, r, "/home/a"); err != nil || before.Approvals > after.Approvals {
				t.Fatalf("%+v, %+v: %v\nold %s\nnew %s", p, r, err, old.JSON(), next.JSON())
			}
		}
	}
	if compared < 2000 {
		t.Errorf("compared only %d", compared)
	}
}

func TestCheckListsEveryMistakeByLine(t *testing.T) {
	_, problems := Check([]byte(head + `[approvals]
red = 99
geen = 1
[issuers.a]
ceiling = ["fs.read:/srv/*"]
[profiles.p]
allow = ["fs.read:../x"]
path = ["/a:/b"]
pids = 0
tols = []
[profiles.p.env]
PATH = "/bin"
A = "{cache}"
API_TOKEN = "abc"
[profiles.".."]
[profiles.q]
tools = ["$HOME/x"]
`))
	var lines []int
	for _, problem := range problems {
		lines = append(lines, problem.Line)
	}
	if !slices.Equal(lines, []int{4, 5, 7, 9, 10, 11, 12, 14, 15, 16, 17, 19}) {
		t.Errorf("%+v", problems)
	}
}

func TestStoredPolicyWithAStarInItsCeilingStillOpens(t *testing.T) {
	stored := strings.Replace(string(policyWith("").JSON()), `"fs.write:/"`, `"fs.write:/srv/*"`, 1)
	if p, err := ParseJSON([]byte(stored)); err != nil || !strings.Contains(string(p.JSON()), "/srv/*") {
		t.Fatal(err)
	}
}

func TestProfilesSurviveJSONAndStartersAreInNoDigest(t *testing.T) {
	if p := policyWith(""); strings.Contains(string(p.JSON()), "profiles") || !must(p.Profile("go")).Cache {
		t.Errorf("%s", p.JSON())
	}
	p := policyWith("[profiles.go]\nallow=['fs.write:.']\npath=['/b','/a']\ntimeout='1m'\nmemory='1MB'\npids=3\nenv={Mixed_Case=''}\n[profiles.Empty]")
	again := must(must(ParseJSON(p.JSON())).Profile("go"))
	if !reflect.DeepEqual(again, must(p.Profile("go"))) || again.Cache || again.Path[0] != "/b" || again.Limits() != (envelope.Limits{TimeoutMS: 60_000, MemoryBytes: 1e6, Pids: 3}) {
		t.Errorf("%+v", again)
	}
}

func TestAnAllowThatCountsByItsNameWidensThoughAnotherCoversIt(t *testing.T) {
	for _, c := range [][3]string{
		{"'fs.write:.'", "'fs.write:.git/hooks'", "widens"},
		{"'fs.write:.'", "'fs.write:.husky'", "widens"},
		{"'fs.write:.'", "'fs.write:scripts/githooks/pre-commit'", "widens"},
		{"'fs.write:.'", "'fs.write:.','fs.write:scripts/lint'", "widens"}, // a hook may link to it
		{"'fs.write:~/.cache'", "'fs.read:~/.cache/talos/tenant/go'", "widens"},
		{"'fs.read:~/.cargo'", "'fs.read:~/.cargo/credentials.toml'", "widens"},
		{"'network.fetch:*:5432'", "'network.fetch:10.0.0.5:5432'", "widens"},
		{"'network.fetch:*'", "'network.fetch:[::1]'", "widens"},
		{"'network.fetch:*'", "'network.fetch:localhost'", "widens"},
		{"'network.fetch:*'", "'network.fetch:a.test'", "narrows"},
		{"'fs.write:~/.app'", "'fs.write:~/.app/src'", "narrows"},
		{"'fs.write:.'", "'fs.read:.git'", "narrows"},
	} {
		old, next := policyWith("[profiles.a]\nallow=["+c[0]+"]"), policyWith("[profiles.a]\nallow=["+c[1]+"]")
		if got := must(DiffPolicies(old, next)); effect(got) != c[2] {
			t.Errorf("%q: %+v", c, got)
		}
	}
	old := Offer{Allow: []string{"fs.write:/a"}}
	if got := must(DiffOffers(old, Offer{Allow: []string{"fs.write:/a/.git/config"}})); effect(got) != "widens" {
		t.Errorf("%+v", got)
	}
}
