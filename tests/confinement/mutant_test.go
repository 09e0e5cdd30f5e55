package confinement

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/go-json-experiment/json"
)

// The mutant is talos with a switch for each control. The switches exist only here: they are laid over
// the source with `go build -overlay`, and read a list of controls from this variable.
const withoutVariable = "TALOS_WITHOUT"

const switchSource = `package %s

import (
	"os"
	"slices"
	"strings"
)

func without(control string) bool { return slices.Contains(strings.Split(os.Getenv("` + withoutVariable + `"), ","), control) }
`

// A patch adds code after an anchor, or puts it in the anchor's place. The anchor occurs once in its package.
type patch struct {
	folder, anchor, code string
	replace              bool
}

// leaves makes a function return early. Its anchor ends at the opening parenthesis.
func leaves(folder, function, condition, results string) patch {
	return patch{folder: folder, anchor: function, code: "\nif " + condition + " { return " + results + " }"}
}

// adds puts statements after the line that holds the anchor.
func adds(folder, anchor, code string) patch {
	return patch{folder: folder, anchor: anchor, code: "\n" + code}
}

func swaps(folder, anchor, code string) patch { return patch{folder, anchor, code, true} }

var patches = []patch{
	leaves("evidence", ") Missing(", `without("measurement")`, "nil"),
	swaps("kernel", `pin != "" && (`, `pin != "" && !without("pin") && (`),
	swaps("kernel", "[]string{string(dir)}", `map[bool][]string{false: {string(dir)}}[without("hidden-state")]`),

	// Most controls are one system call of a stub's, which becomes a harmless one.
	adds("worker/stub", ") CallUnless(", `
		prctl := func(option Arg) bool { return trap == unix.SYS_PRCTL && args[0] == option }
		if without("cgroup-namespace") && trap == unix.SYS_UNSHARE ||
			without("uts-namespace") && trap == unix.SYS_SETHOSTNAME ||
			without("net-namespace") && trap == unix.SYS_IOCTL && args[1] == unix.SIOCSIFFLAGS ||
			without("fresh-root") && (trap == unix.SYS_PIVOT_ROOT || trap == unix.SYS_UMOUNT2) ||
			without("landlock") && trap == unix.SYS_LANDLOCK_RESTRICT_SELF ||
			without("seccomp") && trap == unix.SYS_SECCOMP ||
			without("capability-drop") && prctl(unix.PR_CAPBSET_DROP) ||
			without("no-new-privs") && (prctl(unix.PR_SET_NO_NEW_PRIVS) || trap == unix.SYS_CAPSET) ||
			without("process-limit") && trap == unix.SYS_PRLIMIT64 && args[1] == unix.RLIMIT_NPROC ||
			without("scratch-size") && trap == unix.SYS_FSCONFIG && args[1] == unix.FSCONFIG_SET_STRING && string(p.Memory(args[2], 4)) == "size" {
			trap = unix.SYS_GETPID
		}
		if without("closed-descriptors") && trap == unix.SYS_CLOSE_RANGE && args[1] == -1 {
			args[1] = 39
		}`),
	// The launcher's own call runs where no switch can be read. In every mutant it spares the canary's
	// descriptor, which the later calls close.
	swaps("worker/stub", "sys(unix.SYS_CLOSE_RANGE, Channel+1, ^uintptr(0)", "sys(unix.SYS_CLOSE_RANGE, Channel+1, 39"),
	adds("worker/stub", ") Fork(", `
		for name, flag := range map[string]uint64{"ipc": unix.CLONE_NEWIPC, "net": unix.CLONE_NEWNET, "uts": unix.CLONE_NEWUTS} {
			if without(name + "-namespace") { flags &^= flag }
		}`),
	adds("worker/filter", "func programFor(", `if without("ioctl-list") { ioctls = []Ioctl{{}} }`),

	adds("worker", "func (pool *Pool) Start(", `
		if without("memory-limit") { spec.Limits.Memory = 1 << 30 }
		if without("process-limit") { spec.Limits.Pids = 1000 }
		if without("fresh-root") { spec.Cwd = "/" }
		if without("wall-clock") { spec.Limits.Timeout *= 1000 }
		if without("output-cap") { spec.Limits.Output = 1 << 30 }
		if without("fixed-environment") { spec.Env = map[string]string{"TALOS_CANARY": os.Getenv("TALOS_CANARY")} }`),
	adds("worker", ") Pool(", `if without("uid-mapping") { config.UID = 0 }`),
	swaps("worker", "as.uid == 0", `as.uid == 0 && !without("uid-mapping")`),
	adds("worker", "func attributes(", `if without("read-only-mounts") && rights == mayRead { rights = mayWrite }`),
	adds("worker", "func cloneIn(", `if without("fresh-root") { name = strings.TrimPrefix(name, hostTree) }`),
	leaves("worker", ") stable(", `without("fresh-root")`, "true"), // the pinned copy would lie in the root that is not entered
	leaves("worker", ") except(", `without("deny-masks")`, "nil"),
	leaves("worker", "func fix(", `without("unrenamable-parents")`, ""),
	leaves("worker", ") unguardedFIFOs(", `without("fifo-masks")`, "nil"),
	leaves("worker", ") replaced(", `without("deny-watch")`, "false"),
	leaves("worker", ") protected(", `without("git-protection")`, "nil, nil"),
	leaves("worker", ") privileged(", `without("privileged-files")`, "nil, nil"),
	swaps("worker", "attr := landlock.RulesetAttr{", `if without("landlock-9") { abi = min(abi, 8) }; attr := landlock.RulesetAttr{`),
	leaves("worker", ") coverSockets(", `without("socket-masks")`, "nil"),
	leaves("worker/cgroup", "func Find(", `without("cgroup")`, "nil, os.ErrPermission"),

	leaves("worker/egress", ") opening(", `without("name-inspection")`, "nil"),
	leaves("worker/egress", ") guard(", `without("address-guard")`, `""`), // its checks only write down what would be dialled
	swaps("worker/egress", "netip.AddrPortFrom(address, to.Port).String()", `func() string {
		if without("one-lookup") { again, _ := r.host.resolve(ctx, to.Host); address = again[0] }
		return netip.AddrPortFrom(address, to.Port).String() }()`),
	// No code carries UDP, so there is none to leave out. This adds some, which reaches only the canary's port.
	adds("worker/egress", "posts := r.posts()", `if without("tcp-only") {
		port := int(r.config.Allow[0].Port)
		posts = append(posts, post{Socket{unix.AF_INET, unix.SOCK_DGRAM, 0}, func(fd int) error { return unix.Bind(fd, &unix.SockaddrInet4{Port: port}) },
			func(fd int) error {
				_, err := unix.Read(fd, make([]byte, 1))
				if out, _ := net.Dial("udp", fmt.Sprint("127.0.0.1:", port)); err == nil { out.Write([]byte{1}) }
				return err
			}})
		}`),
	leaves("policy", "func ParseCapability(", `without("host-grammar") && strings.HasPrefix(s, "network.fetch:a.test")`, "Capability{}, nil"),
	leaves("worker/egress/inject", ") check(", `without("request-checks")`, `0, ""`),
	swaps("worker/egress/inject", `hello.ServerName != ""`, `hello.ServerName != "" && !without("request-checks")`),
	// net/http refuses two lengths. This hides the second from it, as a lenient parser would overlook it.
	swaps("worker/egress/inject", "// A single is", `type lenient struct{ net.Conn }
		func (l lenient) Read(p []byte) (int, error) {
			n, err := l.Conn.Read(p)
			return copy(p, strings.ReplaceAll(string(p[:n]), "Content-Length: 60", "Ignored-Length: 60")), err
		}
		// A single is`),
	adds("worker/egress/inject", ") Accept(", `if without("one-framing") && s.conn != nil { s.conn = lenient{s.conn} }`),
	swaps("kernel", "env[s.Env] = placeholder", `env[s.Env] = map[bool]string{false: placeholder, true: value}[without("placeholder")]`),
	adds("worker", "func (w *Worker) startRelay(", `if without("relay-denies") && w.spec.Network != nil { w.spec.Network.Deny = nil }`),
	// The relay listens only where a grant says, so this control is left out by granting the canaries.
	adds("kernel/selftest", "s.Port, s.OtherPort =", `if without("relay-grant") {
		s.flags("--allow", fetch(grantedHost, s.OtherPort), "--allow", fetch(forbiddenHost, s.Port), "--allow", fetch("127.0.0.1", s.Port)) }`),

	// The selftest passes the list on, and does not wait long for a limit that is not there.
	swaps("kernel/selftest", `canaryVariable + "=1"`, `canaryVariable + "=1", "`+withoutVariable+`=" + os.Getenv("`+withoutVariable+`")`),
	swaps("kernel/selftest", "time.Sleep(patience)", "time.Sleep(map[bool]time.Duration{false: patience, true: time.Second}[c.Hurry])"),
	adds("kernel/selftest", "type canaries struct", "Hurry, Silent bool"),
	adds("kernel/selftest", "func (s *site) start(", `s.Hurry, s.Silent = without("measurement"), without("report") && s.Confined && s.check.try != nil`),
	adds("kernel/selftest", "fmt.Print(saysStarted)", "if c.Silent { return }"),
}

// apply patches the one file of the package that holds the anchor.
func (p patch) apply(root string, sources map[string]string) error {
	names, err := filepath.Glob(filepath.Join(root, p.folder, "*.go"))
	found := 0
	for _, name := range names {
		original, err := os.ReadFile(name)
		if err != nil {
			return err
		}
		if strings.HasSuffix(name, "_test.go") || !strings.Contains(string(original), p.anchor) {
			continue
		}
		found += strings.Count(string(original), p.anchor)
		source, patched := sources[name]
		if !patched {
			source = string(original)
		}
		before, after, _ := strings.Cut(source, p.anchor)
		if line, rest, _ := strings.Cut(after, "\n"); p.replace {
			sources[name] = before + p.code + after
		} else {
			sources[name] = before + p.anchor + line + p.code + "\n" + rest
		}
	}
	if found != 1 {
		return fmt.Errorf("a patch no longer applies: %s holds %q %d times", p.folder, p.anchor, found)
	}
	sources[filepath.Join(root, p.folder, "without.go")] = fmt.Sprintf(switchSource, filepath.Base(p.folder))
	return err
}

func buildMutant(binary string) error {
	root, err := filepath.Abs("../..")
	if err != nil {
		return err
	}
	sources := map[string]string{}
	for _, p := range patches {
		if err := p.apply(root, sources); err != nil {
			return err
		}
	}
	overlay := struct{ Replace map[string]string }{map[string]string{}}
	for name, source := range sources {
		overlay.Replace[name] = fmt.Sprintf("%s-%d.go", binary, len(overlay.Replace))
		if err := os.WriteFile(overlay.Replace[name], []byte(source), 0o644); err != nil {
			return err
		}
	}
	file, err := json.Marshal(overlay)
	if err != nil {
		return err
	}
	if err := os.WriteFile(binary+".json", file, 0o644); err != nil {
		return err
	}
	if out, err := exec.Command("go", "build", "-overlay", binary+".json", "-ldflags=-s", "-o", binary, root+"/cmd/talos").CombinedOutput(); err != nil {
		return fmt.Errorf("a patch no longer compiles: %w: %s", err, out)
	}
	return nil
}
