package evidence

import (
	"bytes"
	"crypto/ed25519"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"
	"golang.org/x/mod/sumdb/tlog"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/policy"
)

const (
	noon     = 1798891200000 // 2027-01-02T12:00:00Z
	audience = "a0a1a2a3a4a5a6a7a8a9aaabacadaeaf"
	token    = "token=not-a-real-one"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func seed(b byte) []byte { return bytes.Repeat([]byte{b}, 32) }

var (
	issuerKey   = must(envelope.KeyFromSeed(seed(1)))
	aliceKey    = must(envelope.KeyFromSeed(seed(2)))
	hostKey     = must(envelope.KeyFromSeed(seed(3)))
	strangerKey = must(envelope.KeyFromSeed(seed(4)))

	trust = policy.Trust{Format: policy.Format, Keys: []policy.Root{
		{Role: policy.RoleIssuer, Name: "gateway", Key: issuerKey.Public()},
		{Role: policy.RoleApprover, Name: "alice", Key: aliceKey.Public()},
		{Role: policy.RoleEvidence, Name: "build-1", Key: hostKey.Public()},
	}}
	verifier = Verifier{Trust: trust}
	request  = envelope.Request{Argv: []string{"make", "deploy", token}, Cwd: "/srv/app", Env: map[string]string{"STAGE": "prod"}}
)

// authorized returns the execution of a request that ran, with or without alice's approval.
func authorized(n int, request envelope.Request, approvals int) Execution {
	nonce := envelope.Sum([]byte{byte(n), byte(n >> 8)}).Hex()[:32]
	public := must(request.Public(nonce))
	p := envelope.Payload{
		Version: envelope.Version, Nonce: nonce, Issuer: "gateway", Audience: audience,
		Identity: envelope.Identity{Tenant: "acme", Agent: "builder", Session: "s-1"}, Decision: "d-" + nonce[:4],
		PolicyVersion: 3, PolicyDigest: envelope.Sum([]byte("policy")), IssuedAt: noon, ExpiresAt: noon + 300_000,
		RequestDigest: must(public.Digest()), Grant: []string{"fs.write:/srv/app"}, Denies: []string{"fs.read:/srv/app/.env"},
		Limits: envelope.Limits{TimeoutMS: 60_000, MemoryBytes: 1 << 30, Pids: 256, OutputBytes: 16 << 20}, Approvals: approvals,
	}
	var executable *Executable
	if public.Kind == envelope.KindArgv {
		executable = &Executable{Path: "/usr/bin/make", Digest: envelope.Sum([]byte("make"))}
		p.ExecutableDigest = executable.Digest
	}
	e := must(envelope.Open(must(envelope.Sign(issuerKey, p)), trust.Issuers()))
	x := Execution{
		Version: Version, Time: noon + 1000, Audience: audience, Verdict: envelope.Allow, Reason: envelope.Authorized, Consumed: true,
		Identity: p.Identity, PolicyVersion: p.PolicyVersion, PolicyDigest: p.PolicyDigest,
		EnvelopeDigest: e.Digest(), Envelope: new(e.DSSE()), Salt: nonce, Request: &public, ApprovalsRequired: approvals, Executable: executable,
		Controls: &Controls{
			Kernel: "6.12.0", Namespaces: strings.Fields("cgroup ipc mnt net pid user uts"), HostUID: 1000, Capabilities: "0000000000000000",
			NoNewPrivs: true, SeccompFilters: 1, SeccompDigest: string(envelope.Sum([]byte("filter"))), LandlockABI: 6, Limits: "cgroup2",
		},
		Run: &Run{
			StartedAt: noon + 1001, EndedAt: noon + 1251, EndedBy: "exit", CPUMicros: 180_000, PeakMemoryBytes: 9 << 20,
			Stdout: Stream{envelope.Sum([]byte("done\n")), 5}, Stderr: Stream{envelope.Sum(nil), 0},
		},
	}
	if approvals > 0 {
		x.Approvals, x.Approvers = []string{approval(2, envelope.ApprovalText(e, public))}, []envelope.Signer{{Name: "alice", Key: aliceKey.Public().ID()}}
	}
	return x
}

func approval(key byte, text []byte) string {
	return string(must(envelope.SignApproval(must(ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(seed(key)))), text)))
}

func approved(n int) Execution { return authorized(n, request, 1) }

func refusal(reason envelope.Reason) Execution {
	return Execution{Version: Version, Time: noon, Audience: audience, Verdict: reason.Verdict(), Reason: reason, EnvelopeDigest: envelope.Sum(nil), Salt: audience}
}

// A host is a log in memory. It signs whatever it is given, as a faulty or dishonest one would.
type host struct {
	key    *envelope.PrivateKey
	tree   merkleTree
	leaves [][]byte
}

func newHost() *host { return &host{key: hostKey} }

func (h *host) fork() *host {
	return &host{h.key, merkleTree{h.tree.size, slices.Clone(h.tree.hashes)}, slices.Clone(h.leaves)}
}

func (h *host) append(leaf envelope.Leaf) Inclusion {
	index, data := h.tree.size, must(envelope.Canonical(leaf))
	h.leaves = append(h.leaves, data)
	h.tree.add(data)
	return Inclusion{index, data, must(tlog.ProveRecord(h.tree.size, index, &h.tree)), h.tree.at(h.tree.size), audience}
}

func (h *host) consume(x Execution) {
	h.append(must(envelope.OpenDSSE(*x.Envelope, trust.Issuers())).Leaf(envelope.LeafConsumed, x.Time, x.Approvers))
}

func (h *host) revoke(leaf envelope.Leaf) {
	leaf.Version, leaf.Type, leaf.Time = envelope.LeafVersion, envelope.LeafRevoked, noon+3_600_000
	h.append(leaf)
}

func (h *host) bundle(signed Signed) []byte {
	return must(Bundle(h.key, signed.DSSE, h.append(signed.Leaf)))
}

// verdict logs x alone; run logs its consumption first.
func (h *host) verdict(x Execution) []byte { return h.bundle(must(sign(h.key, x.statement()))) }

func (h *host) run(x Execution) []byte {
	h.consume(x)
	return h.verdict(x)
}

func (h *host) checkpoint() []byte { return must(Checkpoint(h.key, audience, h.tree.at(h.tree.size))) }

func (h *host) all(yield func([]byte, error) bool) {
	for _, leaf := range h.leaves {
		if !yield(leaf, nil) {
			return
		}
	}
}

func (h *host) export(t *testing.T) string {
	dir := filepath.Join(t.TempDir(), "log")
	must(WriteLog(dir, h.key, audience, h.all))
	return dir
}

func write(t testing.TB, path string, content []byte) string {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, content, 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

// edit changes a bundle file without signing it again.
func edit(file []byte, change func(*bundleFile)) []byte {
	bundle := must(envelope.Decode[bundleFile](file))
	change(&bundle)
	return must(envelope.Canonical(bundle))
}

func expect(t *testing.T, report Report, status Status, cause string) {
	t.Helper()
	if report.Status != status || !strings.Contains(report.Cause, cause) {
		t.Errorf("got %s (%s), want %s (%s)", report.Status, report.Cause, status, cause)
	}
}

// expectPaths checks the status of all paths together, and that the reports say what is wanted.
func expectPaths(t *testing.T, v Verifier, status Status, says string, paths ...string) {
	t.Helper()
	var said []string
	got := v.VerifyPaths(paths, func(r Report) { said = append(append(said, r.Cause), r.Account...) })
	if text := strings.Join(said, "\n"); got != status || !strings.Contains(text, says) {
		t.Errorf("got %s, want %s and %q in:\n%s", got, status, says, text)
	}
}
