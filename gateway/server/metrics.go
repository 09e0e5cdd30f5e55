package server

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/talos/talos/envelope"
)

var bounds = [...]float64{0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10, 60, 600} // seconds

// metrics are few enough to write in Prometheus's text format directly. Its client library would add
// to the start-up of every `talos exec`.
type metrics struct {
	mu      sync.Mutex
	reasons map[envelope.Reason]int64
	buckets [len(bounds)]int64
	allowed int64
	seconds float64
}

func (m *metrics) count(reason envelope.Reason, took time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.reasons == nil {
		m.reasons = map[envelope.Reason]int64{}
	}
	if m.reasons[reason]++; reason != envelope.Authorized {
		return
	}
	m.allowed, m.seconds = m.allowed+1, m.seconds+took.Seconds()
	for i, bound := range bounds {
		if took.Seconds() <= bound {
			m.buckets[i]++
		}
	}
}

func (m *metrics) write(page *bytes.Buffer) {
	m.mu.Lock()
	defer m.mu.Unlock()
	describe(page, "talos_calls_total", "counter", "Calls answered.")
	for _, reason := range slices.Sorted(maps.Keys(m.reasons)) {
		fmt.Fprintf(page, "talos_calls_total{verdict=%q,reason=%q} %d\n", reason.Verdict(), reason, m.reasons[reason])
	}
	describe(page, "talos_call_seconds", "histogram", "Time from an allowed call's arrival to its evidence.")
	for i, bound := range bounds {
		fmt.Fprintf(page, "talos_call_seconds_bucket{le=\"%g\"} %d\n", bound, m.buckets[i])
	}
	fmt.Fprintf(page, "talos_call_seconds_bucket{le=\"+Inf\"} %d\ntalos_call_seconds_sum %g\ntalos_call_seconds_count %[1]d\n", m.allowed, m.seconds)
}

func describe(page *bytes.Buffer, name, kind, help string) {
	fmt.Fprintf(page, "# HELP %s %s\n# TYPE %[1]s %[3]s\n", name, help, kind)
}

func (s *server) writeMetrics(w http.ResponseWriter, _ *http.Request) error {
	var page bytes.Buffer
	s.metrics.write(&page)
	gauge := func(name, help string, value int) {
		describe(&page, name, "gauge", help)
		fmt.Fprintln(&page, name, value)
	}
	running := len(s.queue.running)
	descriptors, _ := os.ReadDir("/proc/self/fd")
	gauge("talos_calls_running", "Calls in the kernel.", running)
	gauge("talos_calls_waiting", "Calls in the queue.", max(0, len(s.queue.admitted)-running))
	gauge("process_open_fds", "Open descriptors.", len(descriptors))
	gauge("go_goroutines", "Goroutines.", runtime.NumGoroutine())
	w.Header().Set("Content-Type", "text/plain; version=0.0.4")
	_, _ = page.WriteTo(w)
	return nil
}
