// Package report turns runs into medians, ratios and verdicts, and writes them
// as text and as a chart. Its types are the JSON output.
package report

import (
	"fmt"
	"strings"
)

// A Run is one measurement of a system that gave the right answers.
type Run struct {
	Workload  string   `json:"workload"`
	System    string   `json:"system"`
	Commands  int      `json:"commands"`
	Accounts  int      `json:"accounts"`
	Seconds   float64  `json:"seconds"`
	Rate      float64  `json:"commands_per_second,omitempty"`
	P50       float64  `json:"p50_ms,omitempty"`
	P99       float64  `json:"p99_ms,omitempty"`
	Gap       float64  `json:"longest_gap_ms,omitempty"`
	Processes []Usage  `json:"processes"`
	Notes     []string `json:"notes,omitempty"`
}

// Usage is what one process used during a run.
type Usage struct {
	Name       string  `json:"name"`
	CPUSeconds float64 `json:"cpu_seconds"`
	PeakMB     float64 `json:"peak_rss_mb"`
}

func (r Run) process(name string) Usage {
	for _, u := range r.Processes {
		if u.Name == name {
			return u
		}
	}
	return Usage{}
}

func (r Run) cpuSeconds() (total float64) {
	for _, u := range r.Processes {
		total += u.CPUSeconds
	}
	return total
}

// perCommand spreads CPU time over the commands, in microseconds.
func (r Run) perCommand(seconds float64) float64 {
	if r.Commands == 0 {
		return 0
	}
	return seconds * 1e6 / float64(r.Commands)
}

func (r Run) percentOfCore(seconds float64) float64 { return 100 * seconds / r.Seconds }

// String describes the run in a few lines.
func (r Run) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%s, %s: %s commands in %.2f s", r.Workload, r.System, grouped(float64(r.Commands)), r.Seconds)
	if r.Rate > 0 {
		fmt.Fprintf(&out, ", %s a second", grouped(r.Rate))
	}
	if r.P50 > 0 {
		fmt.Fprintf(&out, ", p50 %.2f ms, p99 %.2f ms", r.P50, r.P99)
	}
	if r.Gap > 0 {
		fmt.Fprintf(&out, ", longest gap %.0f ms", r.Gap)
	}
	line := func(name string, seconds float64) {
		fmt.Fprintf(&out, "\n  %-12s %7.2f CPU s %6.1f%% of a core", name, seconds, r.percentOfCore(seconds))
		if r.Commands > 0 {
			fmt.Fprintf(&out, " %7.1f µs/command", r.perCommand(seconds))
		}
	}
	for _, u := range r.Processes {
		line(u.Name, u.CPUSeconds)
		fmt.Fprintf(&out, " %6.0f MB peak", u.PeakMB)
	}
	line("all", r.cpuSeconds())
	for _, note := range r.Notes {
		out.WriteString("\n  " + note)
	}
	return out.String()
}

// grouped writes a whole number with commas between its thousands.
func grouped(n float64) string {
	digits := fmt.Sprintf("%.0f", n)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}
