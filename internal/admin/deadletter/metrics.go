package deadletter

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// scrapeTimeout bounds the query of one scrape.
const scrapeTimeout = 2 * time.Second

var repairsDesc = prometheus.NewDesc("settle_repairs_total", "Dead letters that a repair strategy was used on, in the whole service.",
	[]string{"stage", "strategy", "result"}, nil)

// Collector exports the repair counts. It reads them at each scrape, so they
// include what operators do, and are the same on every replica.
func (s *Service) Collector() prometheus.Collector { return collector{s} }

type collector struct{ *Service }

func (collector) Describe(out chan<- *prometheus.Desc) { out <- repairsDesc }

func (c collector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	counts, _ := c.RepairCounts(ctx) // an outage must not hide the other metrics
	for _, n := range counts {
		out <- prometheus.MustNewConstMetric(repairsDesc, prometheus.CounterValue, float64(n.Count), string(n.Stage), string(n.Strategy), string(n.Result))
	}
}
