package main

import (
	"bytes"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

var trueCommand = []string{"/usr/bin/true"}

// oneShot times `talos exec` as a whole process.
func oneShot(h *host) {
	heading("command", "talos exec", "bubblewrap", "ratio", "talos p99", "unconfined", "peak resident")
	for _, argv := range [][]string{trueCommand, {"/usr/bin/python3", "-c", "pass"}, {"/usr/bin/node", "-e", "0"}} {
		if _, err := exec.LookPath(argv[0]); err != nil {
			row(argv[0], "NOT_RUN: it is not installed")
			continue
		}
		folders, n := h.folders(1), *rounds
		if len(argv) > 1 {
			n /= 3
		}
		times := interleave(n,
			func() time.Duration { return whole(h.exec(argv, folders)) },
			func() time.Duration { return whole(bubblewrap(argv, folders)) },
			func() time.Duration { return whole(unconfined(argv)) },
		)
		row("`"+strings.Join(argv, " ")+"`", ms(times[0].median()), ms(times[1].median()), ratio(times[0].median(), times[1].median()),
			ms(times[0].at(0.99)), ms(times[2].median()), resident(h.exec(argv, folders)))
	}
}

// resident returns a command's peak memory. GNU time starts it, because a child of this process would
// begin with this process's peak.
func resident(command *exec.Cmd) string {
	var report bytes.Buffer
	measured := exec.Command("/usr/bin/time", append([]string{"-f", "%M"}, command.Args...)...)
	measured.Stderr = &report
	check(measured.Run())
	return fmt.Sprintf("%.1f MB", float64(must(strconv.Atoi(strings.TrimSpace(report.String()))))*1024/1e6)
}
