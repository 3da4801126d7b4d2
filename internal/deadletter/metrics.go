package deadletter

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/internal/status"
)

// scrapeTimeout bounds the queries of one scrape.
const scrapeTimeout = 3 * time.Second

var (
	lettersDesc = prometheus.NewDesc("settle_dead_letters", "Unresolved dead letters of the whole service.", []string{"status"}, nil)
	oldestDesc  = prometheus.NewDesc("settle_dead_letters_oldest_age_seconds", "Since the oldest unresolved dead letter last failed.", nil, nil)
	repairsDesc = prometheus.NewDesc("settle_repairs_total", "Dead letters that a repair strategy was used on, in the whole service.",
		[]string{"stage", "strategy", "result"}, nil)
)

// Collector returns metrics that are read from PostgreSQL at each scrape, so
// they include what operators do, and are the same on every replica. They are
// absent during an outage.
func (s *Service) Collector() prometheus.Collector { return collector{s} }

type collector struct{ *Service }

func (collector) Describe(out chan<- *prometheus.Desc) {
	out <- lettersDesc
	out <- oldestDesc
	out <- repairsDesc
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	letters, err := status.CountDeadLetters(ctx, c.config.Pool, c.config.Namespace)
	if err != nil {
		return
	}
	var age float64
	if !letters.OldestAt.IsZero() {
		age = max(time.Since(letters.OldestAt).Seconds(), 0)
	}
	out <- prometheus.MustNewConstMetric(lettersDesc, prometheus.GaugeValue, float64(letters.Open), string(Open))
	out <- prometheus.MustNewConstMetric(lettersDesc, prometheus.GaugeValue, float64(letters.Redriving), string(Redriving))
	out <- prometheus.MustNewConstMetric(oldestDesc, prometheus.GaugeValue, age)

	counts, _ := c.RepairCounts(ctx) // there are none after an error
	for _, n := range counts {
		out <- prometheus.MustNewConstMetric(repairsDesc, prometheus.CounterValue, float64(n.Count), string(n.Stage), string(n.Strategy), string(n.Result))
	}
}
