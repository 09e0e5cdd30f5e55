//go:build unix

package evidence

import (
	"fmt"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/talos/talos/envelope"
)

// cpuTime counts the whole process, so the garbage collector and the kernel are paid for too.
func cpuTime(work func()) time.Duration {
	used := func() time.Duration {
		var usage syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before := used()
	work()
	return used() - before
}

// BenchmarkVerify compares the CPU time of verifying a folder, files and accounts included, with that
// of the three signatures in each bundle: the host's, the issuer's and the checkpoint's.
func BenchmarkVerify(b *testing.B) {
	const bundles = 2000
	h, dir := newHost(), b.TempDir()
	var file []byte
	for i := range bundles {
		file = h.run(authorized(i, request, 0))
		write(b, filepath.Join(dir, fmt.Sprint(i, ".json")), file)
	}
	outer, inner := must(envelope.Decode[bundleFile](file)).DSSE, authorized(0, request, 0).Envelope
	outerPAE, innerPAE := outer.PAE(), inner.PAE()
	text := []byte(checkpointText(newLogKey(hostKey.Public(), audience).origin, h.tree.at(h.tree.size)))
	signature := hostKey.Sign(text)
	var whole, bare time.Duration
	for b.Loop() {
		whole += cpuTime(func() {
			if status := verifier.VerifyPaths([]string{dir}, func(Report) {}); status != Verified {
				b.Fatal(status)
			}
		})
		bare += cpuTime(func() {
			for range bundles {
				if !hostKey.Public().Verify(outerPAE, outer.Signatures[0].Sig) || !issuerKey.Public().Verify(innerPAE, inner.Signatures[0].Sig) ||
					!hostKey.Public().Verify(text, signature) {
					b.Fatal("a signature fails")
				}
			}
		})
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(len(file)), "bytes/bundle")
	b.ReportMetric(float64(whole.Microseconds())/float64(b.N*bundles), "cpu-µs/bundle")
	b.ReportMetric(float64(whole)/float64(bare), "x-signatures")
}

func BenchmarkSignAndBundle(b *testing.B) {
	x := authorized(1, request, 0)
	in := newHost().append(must(Sign(hostKey, x)).Leaf)
	for b.Loop() {
		must(Bundle(hostKey, must(Sign(hostKey, x)).DSSE, in))
	}
}
