package report

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/settle/settle/bench/internal/workload"
)

// A Report is the outcome of a benchmark.
type Report struct {
	Setup   Setup    `json:"setup"`
	Medians []Median `json:"medians"`
	Targets []Target `json:"targets"`
	Runs    []Run    `json:"runs"`
}

// Setup is what runs must share to be compared.
type Setup struct {
	Machine  string  `json:"machine"`
	Scale    float64 `json:"scale"`
	Peer     string  `json:"peer"`
	Baseline string  `json:"baseline,omitempty"` // its commit or directory
	Env      string  `json:"env,omitempty"`      // Settle's settings that were not at their defaults
}

// A Median sums up the runs of one system on one workload. Each figure is the
// median of its own kind, except that Gap is the longest of all runs. A figure
// is 0 where it does not apply.
type Median struct {
	Workload    string  `json:"workload"`
	System      string  `json:"system"`
	Runs        int     `json:"runs"`
	Commands    int     `json:"commands"`
	Rate        float64 `json:"commands_per_second,omitempty"`
	Slowest     float64 `json:"slowest,omitempty"`
	Fastest     float64 `json:"fastest,omitempty"`
	P50         float64 `json:"p50_ms,omitempty"`
	P99         float64 `json:"p99_ms,omitempty"`
	Gap         float64 `json:"longest_gap_ms,omitempty"`
	CPU         float64 `json:"cpu_us_per_command,omitempty"`
	ConsumerMB  float64 `json:"consumer_peak_rss_mb,omitempty"`
	ConsumerCPU float64 `json:"consumer_percent_of_core,omitempty"`
	RelayCPU    float64 `json:"relay_percent_of_core,omitempty"`
}

// New sums up the runs.
func New(setup Setup, runs []Run) *Report {
	r := &Report{Setup: setup, Runs: runs}
	for _, w := range workload.All(setup.Scale) {
		for _, system := range w.Systems {
			same := slices.DeleteFunc(slices.Clone(runs), func(run Run) bool { return run.Workload != w.Name || run.System != system })
			if len(same) > 0 {
				r.Medians = append(r.Medians, summarize(same))
			}
		}
	}
	r.Targets = r.judge()
	return r
}

func summarize(runs []Run) Median {
	sorted := func(figure func(Run) float64) []float64 {
		values := make([]float64, len(runs))
		for i, run := range runs {
			values[i] = figure(run)
		}
		slices.Sort(values)
		return values
	}
	median := func(figure func(Run) float64) float64 {
		values := sorted(figure)
		return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
	}
	rate := func(r Run) float64 { return r.Rate }
	return Median{
		Workload: runs[0].Workload, System: runs[0].System, Runs: len(runs), Commands: runs[0].Commands,
		Rate: median(rate), Slowest: sorted(rate)[0], Fastest: sorted(rate)[len(runs)-1],
		P50:         median(func(r Run) float64 { return r.P50 }),
		P99:         median(func(r Run) float64 { return r.P99 }),
		Gap:         slices.Max(sorted(func(r Run) float64 { return r.Gap })),
		CPU:         median(func(r Run) float64 { return r.perCommand(r.cpuSeconds()) }),
		ConsumerMB:  median(func(r Run) float64 { return r.process("consumer").PeakMB }),
		ConsumerCPU: median(func(r Run) float64 { return r.percentOfCore(r.process("consumer").CPUSeconds) }),
		RelayCPU:    median(func(r Run) float64 { return r.percentOfCore(r.process("relay").CPUSeconds) }),
	}
}

// median returns the zero Median for what was not run.
func (r *Report) median(name, system string) Median {
	for _, m := range r.Medians {
		if m.Workload == name && m.System == system {
			return m
		}
	}
	return Median{}
}

// WriteText writes the medians and the targets as Markdown tables, and the notes
// that go with them.
func (r *Report) WriteText(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 1, ' ', 0)
	row := func(cells ...string) { fmt.Fprintf(w, "| %s\t|\n", strings.Join(cells, "\t| ")) }
	head := func(cells ...string) {
		fmt.Fprintln(w)
		row(cells...)
		row(slices.Repeat([]string{"---"}, len(cells))...)
	}
	fmt.Fprintf(w, "Machine: %s.\nPeer: %s.\n", r.Setup.Machine, r.Setup.Peer)
	if r.Setup.Baseline != "" {
		fmt.Fprintf(w, "Baseline: %s.\n", r.Setup.Baseline)
	}
	if r.Setup.Scale != 1 {
		fmt.Fprintf(w, "Sizes are at scale %g. The targets are set for scale 1.\n", r.Setup.Scale)
	}
	if r.Setup.Env != "" {
		fmt.Fprintf(w, "Settle ran with %s. The targets are set for its defaults.\n", r.Setup.Env)
	}

	head("Workload", "System", "Runs", "Commands", "Median", "Range", "CPU µs/command", "Consumer MB")
	for _, m := range r.Medians {
		figure, spread := fmt.Sprintf("consumer %.1f%%, relay %.1f%%", m.ConsumerCPU, m.RelayCPU), ""
		switch {
		case m.Rate > 0:
			figure, spread = grouped(m.Rate)+"/s", grouped(m.Slowest)+" to "+grouped(m.Fastest)
		case m.Gap > 0:
			figure = "longest gap " + grouped(m.Gap) + " ms"
		case m.P50 > 0:
			figure = fmt.Sprintf("p50 %.2f ms, p99 %.2f ms", m.P50, m.P99)
		}
		row(m.Workload, m.System, fmt.Sprint(m.Runs), optional(float64(m.Commands)), figure, spread, optional(m.CPU), optional(m.ConsumerMB))
	}

	head("Workload", "Measure", "Result", "Target", "Verdict")
	for _, t := range r.Targets {
		verdict := "MISSED"
		if t.Met {
			verdict = "met"
		}
		result := fmt.Sprintf("%.2f", t.Value)
		if t.High > 0 {
			result += fmt.Sprintf(" (%.2f to %.2f)", t.Low, t.High)
		}
		row(t.Workload, t.Measure, result, fmt.Sprintf("%s %g", t.Relation, t.Limit), verdict)
	}

	fmt.Fprintln(w)
	for _, each := range workload.All(r.Setup.Scale) {
		if each.Note != "" && slices.ContainsFunc(r.Medians, func(m Median) bool { return m.Workload == each.Name }) {
			fmt.Fprintf(w, "- %s: %s\n", each.Name, each.Note)
		}
	}
	return w.Flush()
}

func optional(n float64) string {
	if n == 0 {
		return ""
	}
	return grouped(n)
}
