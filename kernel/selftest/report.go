package selftest

import (
	"fmt"
	"html"
	"strings"

	"github.com/talos/talos/evidence"
)

// Status returns the exit status of `talos selftest`.
func Status(report evidence.Selftest) int {
	switch counts := report.Count(); {
	case counts.Failed > 0:
		return 1
	case counts.Missed > 0:
		return 3
	}
	return 0
}

// Text returns a line for each check that was tried, and the summary.
func Text(report evidence.Selftest) []byte {
	var text []byte
	for _, c := range report.Checks {
		if report.Cause != "" || c.Detail == NotSelected {
			continue
		}
		text = fmt.Appendf(text, "%-7s %-3s %-28s %s", c.Outcome, c.Threat, c.ID, c.Promise)
		if c.Outcome == evidence.CheckNotRun && !c.Required {
			text = fmt.Appendf(text, " (optional; %s)", c.Detail)
		} else if c.Outcome != evidence.CheckPassed {
			text = fmt.Appendf(text, " (%s)", c.Detail)
		}
		text = append(text, '\n')
	}
	return fmt.Appendln(text, strings.Join(report.Summary(), "\n"))
}

// JUnit returns the report as JUnit XML. A required check that did not run is an error, so that no CI
// shows it as fine.
func JUnit(report evidence.Selftest) []byte {
	n := report.Count()
	text := fmt.Appendf(nil, `<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
<testsuite name="talos selftest" tests="%d" failures="%d" errors="%d" skipped="%d">
`, len(report.Checks), n.Failed, n.Missed, n.Skipped)
	for _, c := range report.Checks {
		text = fmt.Appendf(text, `<testcase classname="%s" name="%s">`, c.Threat, c.ID)
		if c.Outcome != evidence.CheckPassed {
			element := "skipped"
			if c.Outcome == evidence.CheckFailed {
				element = "failure"
			} else if c.Required {
				element = "error"
			}
			text = fmt.Appendf(text, `<%s message="%s"/>`, element, html.EscapeString(strings.TrimSpace(c.Promise+": "+c.Detail+" "+report.Cause)))
		}
		text = append(text, "</testcase>\n"...)
	}
	return append(text, "</testsuite>\n</testsuites>\n"...)
}
