package report

import (
	"cmp"

	"github.com/settle/settle/bench/internal/workload"
)

// A Relation says on which side of its limit a figure must be.
type Relation string

// The relations.
const (
	AtLeast Relation = "at least"
	AtMost  Relation = "at most"
	Under   Relation = "under"
)

// sameMemory is how far two peaks may differ and count as the same: the peak of
// a garbage-collected process depends on when its collections fall.
const sameMemory = 1.2

// A Target is one of Settle's goals, with what was measured.
type Target struct {
	Workload string   `json:"workload"`
	Measure  string   `json:"measure"`
	Value    float64  `json:"value"`
	Relation Relation `json:"relation"`
	Limit    float64  `json:"limit"`
	Met      bool     `json:"met"`

	// A ratio to the baseline ranges from Settle's slowest run over the baseline's fastest, to the reverse.
	Low  float64 `json:"low,omitempty"`
	High float64 `json:"high,omitempty"`
}

// judge leaves out the targets whose runs are missing.
func (r *Report) judge() (targets []Target) {
	// Settle's figure is divided by base, which is 0 if it was not measured.
	add := func(name, measure string, figure func(Median) float64, base float64, relation Relation, limit float64) {
		m := r.median(name, workload.Settle)
		if m.Runs == 0 || base == 0 {
			return
		}
		value := figure(m) / base
		met := map[Relation]bool{AtLeast: value >= limit, AtMost: value <= limit, Under: value < limit}[relation]
		targets = append(targets, Target{Workload: name, Measure: measure, Value: value, Relation: relation, Limit: limit, Met: met})
	}
	rate := func(m Median) float64 { return m.Rate }
	memory := func(m Median) float64 { return m.ConsumerMB }
	backlog := r.median(workload.Backlog, workload.Settle)
	share := func(name string, limit float64) { add(name, "rate / backlog's", rate, backlog.Rate, AtLeast, limit) }
	againstBaseline := func(name string, limit float64) {
		m, base := r.median(name, workload.Settle), r.median(name, workload.Baseline)
		if m.Runs > 0 && base.Runs > 0 {
			add(name, "rate / baseline's", rate, base.Rate, AtLeast, limit)
			added := &targets[len(targets)-1]
			added.Low, added.High = m.Slowest/base.Fastest, m.Fastest/base.Slowest
		}
	}
	bestPeer := func(name string, figure func(Median) float64) float64 {
		a, b := figure(r.median(name, workload.Peer)), figure(r.median(name, workload.PeerOrdered))
		return min(cmp.Or(a, b), cmp.Or(b, a))
	}
	p50, p99, cpu := func(m Median) float64 { return m.P50 }, func(m Median) float64 { return m.P99 }, func(m Median) float64 { return m.CPU }

	if peer := r.median(workload.Backlog, workload.Peer); peer.Runs > 0 {
		add(workload.Backlog, "rate / fastest peer's", rate, max(peer.Rate, r.median(workload.Backlog, workload.PeerOrdered).Rate), AtLeast, 10)
	}
	add(workload.Backlog, "rate / floor's", rate, r.median(workload.Backlog, workload.Floor).Rate, AtLeast, 0.7)
	againstBaseline(workload.Backlog, 1.2)
	share(workload.Hot, 0.5)
	againstBaseline(workload.Hot, 1)
	share(workload.Cold, 0.5)
	add(workload.Cold, "consumer's peak MB", memory, 1, Under, 256)
	share(workload.Failures, 0.7)
	share(workload.Transfers, 0.5)
	share(workload.Tenfold, 0.8)
	add(workload.Tenfold, "consumer's peak / backlog's", memory, backlog.ConsumerMB, AtMost, sameMemory)
	share(workload.SlowDB, 0.7)
	againstBaseline(workload.Saga, 1)
	share(workload.CatchUp, 2)
	add(workload.Swap, "longest gap, ms", func(m Median) float64 { return m.Gap }, 1, Under, 1000)
	for _, name := range []string{workload.Failures, workload.Transfers, workload.SlowDB, workload.Retries} {
		againstBaseline(name, 1)
	}
	againstBaseline(workload.BigState, 50)
	for _, name := range []string{workload.Steady50, workload.Steady300, workload.Steady500} {
		add(name, "p50 / best peer's", p50, bestPeer(name, p50), AtMost, 1)
		add(name, "p99 / best peer's", p99, bestPeer(name, p99), AtMost, 1)
		add(name, "CPU / best peer's", cpu, bestPeer(name, cpu), AtMost, 1)
	}
	add(workload.Steady5000, "p99 / best peer's at 500", p99, bestPeer(workload.Steady500, p99), Under, 2)
	add(workload.Idle, "consumer, % of a core", func(m Median) float64 { return m.ConsumerCPU }, 1, Under, 1)
	add(workload.Idle, "relay, % of a core", func(m Median) float64 { return m.RelayCPU }, 1, Under, 1)
	return targets
}
