package policy

import (
	"bytes"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"
	"golang.org/x/text/encoding/unicode"

	"github.com/talos/talos/envelope"
)

const head = "format = 1\nversion = 1\n"

// policyWith returns the starter's issuer with these tables, and defaults for the rest.
func policyWith(tables string) *Policy {
	issuer, _, _ := strings.Cut(starter, "[approvals]")
	return must(Parse([]byte(issuer + tables)))
}

func TestStarterStatesOnlyDefaults(t *testing.T) {
	p := must(Parse(Starter()))
	if p.Digest() != policyWith("").Digest() || p.Digest() != envelope.Sum(p.JSON()) {
		t.Errorf("the starter is %s", p.JSON())
	}
	if w := p.Worker; p.Version != 1 || p.Skew() != 30*time.Second || w.ScratchBytes != 4<<30 || w.UID != 65530 || w.MinLandlockABI != 2 || !slices.Contains(w.Base, "/usr") {
		t.Errorf("got %+v", w)
	}
}

func TestDigestIgnoresHowTheFileWasWritten(t *testing.T) {
	want := must(Parse(Starter())).Digest()
	replace := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(starter) }
	for name, text := range map[string]string{
		"crlf":     replace("\n", "\r\n"),
		"bom":      "\ufeff" + starter,
		"utf-16":   must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(starter)),
		"comments": "\n\n# Größe 政策\n" + replace("\n", "\n\n"),
		"units":    replace(`"30m"`, `"1800s"`, `"8GiB"`, `"8192 mib"`),
		"order":    replace(`"model.read",`, ``, `"device.use:*",`, `"model.read : *", "device.use:*", "fs.write: /",`),
		"repeats":  replace(`base = ["default"]`, `base = ["/usr", "default"]`) + "[devices.serial]\nioctls = ['default', '0X05401/0xffffffff']",
	} {
		if got := must(Parse([]byte(text))).Digest(); got != want {
			t.Errorf("%s changes the digest", name)
		}
	}
}

var changes = []string{
	"[issuers.B]", "[issuers.B]\ntenants=['t']", "[issuers.B]\nceiling=['model.read']",
	"[approvals]\ngreen=1", "[approvals]\nyellow=1", "[approvals]\nred=2", "[approvals]\napprovers=[]", "[approvals]\nallow_streams=true",
	"[envelope]\nttl='1s'", "[envelope]\napproval_ttl='1s'", "[envelope]\nmax_lifetime='1s'", "[envelope]\nskew='0s'", "[envelope]\nrequire_pin=true",
	"[limits.default]\ntimeout='1s'", "[limits.default]\nmemory='1MB'", "[limits.max]\npids=1", "[limits]\nmax={output='1MB'}",
	"[risk]\nsensitive=['~/x']", "[risk]\ncontrol_ports=[1]",
	"[worker]\nbase=[]", "[worker]\npath='/bin'", "[worker]\nscratch='1MB'", "[worker]\nuid=7", "[worker]\nrequire_cgroup=true",
	"[worker]\ncgroup_parent='/sys/fs/cgroup/t'", "[worker]\nmin_landlock_abi=9",
	"[devices.x]", "[devices.serial]\nnodes=[]", "[devices.serial]\nread=['/sys/class/tty']", "[devices.serial]\nioctls=[]",
	"[devices.serial]\nexclusive=true", "[devices.serial]\nblock=true",
	"[previous]\nuntil=2030-01-01T01:00:00+01:00\ndigest='" + string(envelope.Sum(nil)) + "'",
}

func TestEveryKeyChangesTheDigestAndSurvivesJSON(t *testing.T) {
	seen := map[envelope.Digest]string{policyWith("").Digest(): "nothing"}
	for _, change := range changes {
		p := policyWith(change)
		if other, ok := seen[p.Digest()]; ok {
			t.Errorf("%q has the digest of %q", change, other)
		}
		seen[p.Digest()] = change
		if again := must(ParseJSON(p.JSON())); again.Digest() != p.Digest() || !reflect.DeepEqual(again.Worker, p.Worker) {
			t.Errorf("%q came back as %s", change, again.JSON())
		}
	}
}

func TestBadPolicyNamesLineAndCause(t *testing.T) {
	for text, clue := range map[string]string{
		"":                                             "format 1",
		"format = 2\nversion = 1":                      "format 1",
		"format = 1":                                   "version: it must be",
		strings.Repeat("#", 1<<20+1):                   "1 MiB",
		head + "version = 2":                           "line 3",
		head + "x = ":                                  "line 3",
		head + "x =\u00a01":                            `line 3: unexpected character "\u{a0}"`,
		head + "# \xff":                                "line 3",
		head + "[worker]\nbsae = []":                   `line 4: unknown key "worker.bsae"`,
		head + "\"a\\nb\" = 1":                         `unknown key "a\nb"`,
		head + "approvals = {red=1, Red=0}":            `line 3: unknown key "approvals.Red"`,
		head + "[approvals]\nred = '1'":                "line 4: the key takes no string",
		head + "[approvals]\nred = -1":                 "line 4: approvals.red: it must be from 0 to 16",
		head + "[envelope]\nttl = 60":                  "line 4: ttl takes a number and its unit",
		head + "[envelope]\nttl = '1d'":                `line 4: "1d" is not a duration`,
		head + "[envelope]\nskew = '-1s'":              "line 4: envelope.skew",
		head + "[limits.max.memory]":                   "line 3: memory takes",
		head + "limits.max.memory='1,5GB'":             `line 3: "1,5GB" is not a size`,
		head + "limits.max.pids = 0":                   "line 3: limits.max.pids",
		head + "[issuers.'*']":                         "line 3",
		head + "issuers.a.ceiling=['fs.r']":            "line 3: issuers.a.ceiling: there is no capability",
		head + "issuers.a.ceiling=[{}]":                "line 3",
		head + "risk.sensitive = []":                   "line 3: risk.sensitive: an empty list",
		head + "risk.sensitive = ['~a/x']":             "absolute",
		head + "risk.control_ports = []":               "an empty list",
		head + "worker.uid = 0":                        "worker.uid",
		head + "worker.path = '/bin:'":                 "worker.path",
		head + "worker.base = ['/']":                   "overlaps",
		head + "worker.base = ['/t*']":                 "overlaps",
		head + "worker.base = ['/proc/1']":             "overlaps /proc",
		head + "worker.base = ['/*/x']":                "last element",
		head + "worker.base = ['/a[']":                 "complete",
		head + "devices.x.nodes=['/etc/x']":            "below /dev",
		head + "devices.x.read=['/proc/1']":            "overlaps /proc",
		head + "devices.x.ioctls=['5401']":             "in hex",
		head + "devices.x.ioctls=['0x1/0x2']":          "outside its mask",
		head + "devices.x.ioctls=['0x5400/0xff00']":    "TIOCSTI",
		head + "[previous]":                            "line 3: previous: it needs a digest",
		head + "previous.until = 2030-01-01T00:00:00":  "with its zone",
		head + "x = " + strings.Repeat("{x=", 100_000): "line 3",
	} {
		_, err := Parse([]byte(text))
		wantRefusal(t, err, envelope.BadPolicy, clue)
	}
}

func TestPolicyJSONMustBeWholeAndValid(t *testing.T) {
	for old, next := range map[string]string{`"red":1,`: ``, `"uid":65530`: `"uid":0`, `"/usr"`: `"default"`, `"format":1`: `"format":1,"x":1`, `"read":[]`: `"read":null`} {
		_, err := ParseJSON(bytes.Replace(policyWith("").JSON(), []byte(old), []byte(next), 1))
		wantRefusal(t, err, envelope.BadPolicy, "")
	}
}

func TestBuiltInListsPassTheChecksOfAFile(t *testing.T) {
	if _, err := ParseJSON(policyWith("").JSON()); err != nil {
		t.Error(err)
	}
}

func TestListsExtendOrReplaceTheirDefault(t *testing.T) {
	for list, want := range map[string]int{"[]": 0, "['/opt/x']": 1, "['default', '/opt/x']": len(defaultBase) + 1} {
		if got := policyWith("[worker]\nbase = " + list).Worker.Base; len(got) != want {
			t.Errorf("%s gives %q", list, got)
		}
	}
}

func TestOnlyListedApproversCount(t *testing.T) {
	named := policyWith("[approvals]\napprovers = ['ann']")
	if !policyWith("").MayApprove("bob") || !named.MayApprove("ann") || named.MayApprove("bob") || policyWith("[approvals]\napprovers = []").MayApprove("ann") {
		t.Error("the wrong approvers count")
	}
}

func TestPreviousPolicyIsAcceptedUntilItsTime(t *testing.T) {
	p, old, until := policyWith(changes[len(changes)-1]), envelope.Sum(nil), time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	before := until.Add(-time.Millisecond)
	if !p.AcceptsPrevious(old, before) || p.AcceptsPrevious(old, until) || p.AcceptsPrevious(p.Digest(), before) || policyWith("").AcceptsPrevious("", time.Time{}) {
		t.Error("the wrong policy is accepted")
	}
}

func TestSizesAreExactOrRefused(t *testing.T) {
	for s, want := range map[string]int64{
		"4096": 4096, "1B": 1, " 512 MiB ": 512 << 20, "1.5gb": 1.5e9, "2.01MB": 2_010_000, "2Gi": 2 << 30, "1k": 1000, "9007199254740991": maxInteger,
		"": 0, "0": 0, "-1": 0, "0.1": 0, "1,5GB": 0, "1e3": 0, "GiB": 0, "1 potato": 0, "8PiB": 0, "1.2.3": 0, "1bb": 0, "inf": 0, strings.Repeat("9", 400) + "x": 0,
	} {
		if got, err := ParseSize(s); got != want || (err != nil) != (want == 0) {
			t.Errorf("%q gives %d, %v", s, got, err)
		}
	}
}

func TestTiers(t *testing.T) {
	p := policyWith("[worker]\nbase = ['default', '/opt/tool', '/usr/src/sdk']\n[devices.disk]\nnodes = ['/dev/loop*']\nblock = true")
	for want, list := range map[Tier]string{
		Green: `fs.read:/etc fs.read:/usr fs.read:/home/b/w fs.read:/data/a[1]/w fs.read:/root/.sshx fs.read:/root/.m2 fs.read:/root/.config/nvim model.read`,
		Yellow: `fs.write:/tmp fs.write:/var/tmp fs.write:/var/www/x fs.write:/usr/src/app fs.write:/srv fs.write:/opt/x fs.write:/root/w fs.write:/library
			device.use:nvidia device.use:/dev/ttyUSB0 network.fetch:a.test secret.use:x file.create:** model.mutate:P* model.create`,
		Red: `fs.read:/ fs.read:/home/b/.m2/settings.xml fs.read:/home fs.read:/home/b fs.read:/root fs.read:/data fs.read:/data/a[1] fs.read:/data/a[1]/.ssh/id fs.read:/home/b/.config
			fs.read:/root/.bashrc fs.read:/run/x fs.read:/var/run fs.read:/var fs.read:/sys/class fs.write:/etc/x fs.write:/usr/local fs.write:/lib64
			fs.write:/var/spool/cron fs.write:/opt fs.write:/opt/tool/x fs.write:/usr/src fs.write:/usr/src/sdk/x fs.write:/home/b/.local
			device.use:disk device.use:/dev/loop0 device.use:/dev/sda device.use:* device.use:unknown file.delete:a model.mutate:* model.delete
			network.fetch:*.a.test network.fetch:a.test:* network.fetch:a.test:2375 network.fetch:169.254.0.1 network.fetch:[fe80::1]`,
	} {
		for s := range strings.FieldsSeq(list) {
			if got := p.Risk(one(s), "/data/a[1]"); got != want {
				t.Errorf("%s is %s, want %s", s, got, want)
			}
		}
	}
	if work := one("fs.write:/var/lib/ci/job"); p.Risk(work, "/var/lib/ci") != Yellow || p.Risk(work, "/root") != Red || p.Risk(Capability{}, "") != Red {
		t.Error("only a service's own home is ordinary")
	}
}

func TestHigherTierNeverNeedsFewerApprovals(t *testing.T) {
	p := policyWith("[approvals]\nyellow = 2")
	for s, want := range map[string]int{"fs.read:/w": 0, "fs.write:/w": 2, "fs.write:/": 2} {
		if got := p.ApprovalsFor(Grant{Allow: many(s)}, "/root"); got != want {
			t.Errorf("%s needs %d", s, got)
		}
	}
}

func TestNodeGetsTheRulesOfItsSet(t *testing.T) {
	p := policyWith("[devices.nvidia]\nexclusive = true\n[devices.zigbee]\nnodes = ['/dev/ttyUSB7']\nioctls = ['0x5401', '0x4600/0xff00']")
	set := must(p.Device("nvidia"))
	if !set.Exclusive || len(set.Nodes) != len(nvidia.Nodes) || len(set.Ioctls) != len(nvidia.Ioctls) {
		t.Errorf("nvidia is %+v", set)
	}
	for node, want := range map[string]Device{
		"/dev/nvidia1": {Nodes: []string{"/dev/nvidia1"}, Read: set.Read, Ioctls: set.Ioctls, Exclusive: true},
		"/dev/ttyUSB7": {Nodes: []string{"/dev/ttyUSB7"}, Ioctls: []Ioctl{{0x4600, 0xff00}, {0x5401, 0xffffffff}}},
		"/dev/sd*":     {Nodes: []string{`/dev/sd\*`}, Block: true},
	} {
		if got := must(p.Device(node)); !reflect.DeepEqual(got, want) {
			t.Errorf("%s is %+v", node, got)
		}
	}
}

func TestDocsListEveryKeyAndDefault(t *testing.T) {
	docs := string(must(os.ReadFile("../docs/policy.md")))
	words := slices.Concat(defaultBase, defaultSensitive, systemPaths, workPaths, livePaths, nvidia.Nodes, nvidia.Read, nvidia.Ioctls, serial.Nodes)
	for _, entry := range catalogue {
		words = append(words, string(entry.Name))
	}
	for _, change := range changes {
		eachKey([]byte(change), func(key []string, kind unstable.Kind, _ func() int) {
			if kind != unstable.Table && kind != unstable.InlineTable {
				words = append(words, key[len(key)-1])
			}
		})
	}
	for _, word := range words {
		if !strings.Contains(docs, "`"+word+"`") {
			t.Errorf("docs/policy.md lacks %s", word)
		}
	}
}

func FuzzPolicy(f *testing.F) {
	f.Add(Starter())
	for _, change := range changes {
		f.Add([]byte(head + change))
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		p, err := Parse(file)
		if err != nil {
			wantRefusal(t, err, envelope.BadPolicy, "")
			return
		}
		if again, err := ParseJSON(p.JSON()); err != nil || again.Digest() != p.Digest() {
			t.Fatalf("%s: %v", p.JSON(), err)
		}
	})
}

func BenchmarkParseStarter(b *testing.B) {
	for b.Loop() {
		must(Parse(Starter()))
	}
}
