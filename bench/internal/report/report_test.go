package report

import (
	"encoding/xml"
	"slices"
	"strings"
	"testing"

	"github.com/settle/settle/bench/internal/workload"
)

func sample() *Report {
	rate := func(name, system string, rate, megabytes float64) Run {
		return Run{Workload: name, System: system, Commands: 1, Seconds: 1, Rate: rate, Processes: []Usage{{Name: "consumer", PeakMB: megabytes}}}
	}
	return New(Setup{Machine: "a <small> machine", Scale: 1}, []Run{
		rate(workload.Backlog, workload.Settle, 90_000, 100),
		rate(workload.Backlog, workload.Settle, 10_000, 100),
		rate(workload.Backlog, workload.Settle, 12_000, 100),
		rate(workload.Backlog, workload.Peer, 1000, 0),
		rate(workload.Backlog, workload.Peer, 1400, 0),
		rate(workload.Backlog, workload.PeerOrdered, 300, 0),
		rate(workload.Backlog, workload.Floor, 24_000, 0),
		rate(workload.Backlog, workload.Baseline, 10_000, 100),
		rate(workload.Backlog, workload.Baseline, 20_000, 100),
		rate(workload.Saga, workload.Settle, 4000, 100),
		rate(workload.Saga, workload.Baseline, 5000, 100),
		rate(workload.CatchUp, workload.Settle, 18_000, 100),
		{Workload: workload.Swap, System: workload.Settle, Seconds: 1, Gap: 1000},
		{Workload: workload.Swap, System: workload.Settle, Seconds: 1, Gap: 40},
		rate(workload.Cold, workload.Settle, 6000, 256),
		{Workload: workload.Steady500, System: workload.Settle, Seconds: 1, P50: 4, P99: 10},
		{Workload: workload.Steady500, System: workload.Peer, Seconds: 1, P50: 8, P99: 20},
		{Workload: workload.Steady500, System: workload.PeerOrdered, Seconds: 1, P50: 2, P99: 900},
	})
}

func TestTargets(t *testing.T) {
	want := []Target{
		{workload.Backlog, "rate / fastest peer's", 10, AtLeast, 10, true, 0, 0},
		{workload.Backlog, "rate / floor's", 0.5, AtLeast, 0.7, false, 0, 0},
		{workload.Backlog, "rate / baseline's", 0.8, AtLeast, 1.2, false, 0.5, 9},
		{workload.Cold, "rate / backlog's", 0.5, AtLeast, 0.5, true, 0, 0},
		{workload.Cold, "consumer's peak MB", 256, Under, 256, false, 0, 0},
		{workload.Saga, "rate / baseline's", 0.8, AtLeast, 1, false, 0.8, 0.8},
		{workload.CatchUp, "rate / backlog's", 1.5, AtLeast, 2, false, 0, 0},
		{workload.Swap, "longest gap, ms", 1000, Under, 1000, false, 0, 0},
		{workload.Steady500, "p50 / best peer's", 2, AtMost, 1, false, 0, 0},
		{workload.Steady500, "p99 / best peer's", 0.5, AtMost, 1, true, 0, 0},
	}
	if got := sample().Targets; !slices.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestChart(t *testing.T) {
	var chart struct {
		Texts []string `xml:"text"`
	}
	if err := xml.Unmarshal(sample().SVG(), &chart); err != nil {
		t.Fatal(err)
	}
	got := strings.Join(chart.Texts, "|")
	for _, want := range []string{"Settle|12,000", "unordered|1,200", "cold cache|6,000", "a <small> machine"} {
		if !strings.Contains(got, want) {
			t.Errorf("%q is not in %q", want, got)
		}
	}
}
