package consumer

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/wire"
)

type metrics struct {
	verdicts   *prometheus.CounterVec
	retries    *prometheus.CounterVec
	recoveries *prometheus.CounterVec
	duplicates prometheus.Counter
	restarts   prometheus.Counter
	latency    prometheus.Histogram
	batchSize  prometheus.Histogram
}

func newMetrics(registerer prometheus.Registerer, status func() scheduler.Status, ready func() error) *metrics {
	with := promauto.With(registerer)
	gauge := func(name, help string, value func() int) {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	gauge("settle_partitions_served", "Partitions that this replica is consuming.", func() int { return status().Sessions })
	gauge("settle_held_bytes", "Weight of the commands in memory.", func() int { return status().CommandBytes })
	gauge("settle_slow_handlers", "Handlers still running after their batch went on without them.", func() int { return status().DetachedCalls })
	gauge("settle_paused", "1 while an operator has paused the service.", func() int { return flag(status().Paused) })
	gauge("settle_outage", "1 while this replica cannot use PostgreSQL or NATS.", func() int { return flag(ready() != nil) })
	return &metrics{
		verdicts: with.NewCounterVec(prometheus.CounterOpts{
			Name: "settle_verdicts_total", Help: "Commands that got a verdict.",
		}, []string{"aggregate", "command", "outcome", "code"}),
		retries: with.NewCounterVec(prometheus.CounterOpts{
			Name: "settle_retries_total", Help: "Failures after which a command waits to be tried again.",
		}, []string{"aggregate", "command", "code"}),
		recoveries: with.NewCounterVec(prometheus.CounterOpts{
			Name: "settle_batch_recoveries_total", Help: "Batches that could not be committed as decided, by what was done about it.",
		}, []string{"action"}),
		duplicates: with.NewCounter(prometheus.CounterOpts{
			Name: "settle_duplicates_total", Help: "Commands that already had a verdict.",
		}),
		restarts: with.NewCounter(prometheus.CounterOpts{
			Name: "settle_partition_restarts_total", Help: "Consumers replaced because a delivery or an ack may have been lost.",
		}),
		latency: with.NewHistogram(prometheus.HistogramOpts{
			Name: "settle_command_latency_seconds", Help: "From a command being stored in the stream to its verdict.",
			Buckets: []float64{.002, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10, 60, 300},
		}),
		batchSize: with.NewHistogram(prometheus.HistogramOpts{
			Name: "settle_batch_commands", Help: "Commands in a batch.", Buckets: prometheus.ExponentialBuckets(1, 4, 7),
		}),
	}
}

func flag(set bool) int {
	if set {
		return 1
	}
	return 0
}

func (m *metrics) observe(steps []*step, registry *engine.Registry) {
	type labels struct{ aggregate, command, outcome, code string }
	verdicts := map[labels]float64{}
	at := time.Now().UnixNano()
	for _, s := range steps {
		if s.kind == stepDuplicate {
			m.duplicates.Inc()
		}
		if s.kind != stepDecide {
			continue
		}
		// No label may take its value from a producer's text.
		l := labels{aggregate: "unknown", command: "unknown", outcome: string(s.entry.Outcome)}
		if registry.Knows(s.entry.Stream.Aggregate, s.entry.Command) {
			l.aggregate, l.command = s.entry.Stream.Aggregate, s.entry.Command
		}
		if registry.Source(s.entry.Stream.Aggregate) != nil {
			l.aggregate, l.command = s.entry.Stream.Aggregate, wire.SourceCommand
		}
		if reaction, source := registry.Inbox(s.entry.Stream.Aggregate); reaction != nil {
			l.aggregate = s.entry.Stream.Aggregate
			if reaction.Handles(&event.Record{Stream: event.StreamID{Aggregate: source}, Type: s.entry.Command}) {
				l.command = s.entry.Command
			}
		}
		if s.entry.Failure != nil {
			l.code = string(s.entry.Failure.Code)
		}
		if !s.acks() {
			m.retries.WithLabelValues(l.aggregate, l.command, l.code).Inc()
			continue
		}
		verdicts[l]++
		m.latency.Observe(time.Duration(at - s.command.stored).Seconds())
	}
	for l, n := range verdicts {
		m.verdicts.WithLabelValues(l.aggregate, l.command, l.outcome, l.code).Add(n)
	}
	m.batchSize.Observe(float64(len(steps)))
}
