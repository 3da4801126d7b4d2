package server

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

func TestScrapesShareReadingsAndOutlastNoOutage(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		desc := prometheus.NewDesc("figure", "", nil, nil)
		var readings atomic.Int64
		var hung atomic.Bool
		cached := newCachedCollector(func(ctx context.Context) ([]prometheus.Metric, error) {
			readings.Add(1)
			if hung.Load() {
				<-ctx.Done()
			}
			return []prometheus.Metric{prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, 1)}, ctx.Err()
		}, desc)
		defer cached.Close()
		scrape := func(when string, wantMetrics int, wantReadings int64) {
			t.Helper()
			out, began := make(chan prometheus.Metric, 1), time.Now()
			cached.Collect(out)
			if took := time.Since(began); len(out) != wantMetrics || readings.Load() != wantReadings || took > scrapeWait {
				t.Errorf("%s: %d metrics after %d readings, in %s", when, len(out), readings.Load(), took)
			}
		}
		scrape("at first", 1, 1)
		scrape("at once again", 1, 1)

		hung.Store(true)
		time.Sleep(freshFor)
		scrape("while the server is slow", 1, 2)
		scrape("while it is still slow", 1, 2)
		time.Sleep(readTimeout)
		scrape("once the reading has failed", 0, 3)

		hung.Store(false)
		time.Sleep(readTimeout + freshFor)
		scrape("after the outage", 1, 4)
	})
}
