package server

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/internal/base/wait"
)

const (
	freshFor    = 2 * time.Second  // how long one reading serves every scrape
	usableFor   = time.Minute      // how long a reading is served while the next one is slow
	scrapeWait  = time.Second      // how long a scrape waits for a new reading
	readTimeout = 10 * time.Second // how long a reading may take before it fails
)

// A cachedCollector collects figures that come from PostgreSQL or NATS. It reads
// only when scraped, with at most one reading in flight. A scrape never waits long.
// After a failed reading the figures are absent, since old ones would mislead.
type cachedCollector struct {
	descs []*prometheus.Desc
	read  func(context.Context) ([]prometheus.Metric, error)

	mu      sync.Mutex
	closed  bool
	metrics []prometheus.Metric
	readAt  time.Time
	reading chan struct{} // closed when the reading under way ends; nil if there is none
	cancel  context.CancelFunc
}

// newCachedCollector returns a collector of what read returns, which the caller must close.
func newCachedCollector(read func(context.Context) ([]prometheus.Metric, error), descs ...*prometheus.Desc) *cachedCollector {
	return &cachedCollector{descs: descs, read: read}
}

// Describe implements [prometheus.Collector].
func (c *cachedCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

// Collect implements [prometheus.Collector].
func (c *cachedCollector) Collect(out chan<- prometheus.Metric) {
	if reading := c.refresh(); reading != nil {
		wait.Sleep(context.Background(), scrapeWait, reading)
	}
	c.mu.Lock()
	metrics, age := c.metrics, time.Since(c.readAt)
	c.mu.Unlock()
	if age > usableFor {
		return
	}
	for _, m := range metrics {
		out <- m
	}
}

func (c *cachedCollector) refresh() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.reading != nil || time.Since(c.readAt) < freshFor {
		return c.reading
	}
	ctx, cancel := context.WithTimeout(context.Background(), readTimeout)
	done := make(chan struct{})
	c.reading, c.cancel = done, cancel
	go func() {
		defer close(done)
		defer cancel()
		metrics, err := c.read(ctx)
		if err != nil {
			metrics = nil // the probes and the log report the outage
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.metrics, c.readAt, c.reading = metrics, time.Now(), nil
	}()
	return done
}

// Close ends the reading under way, and starts no more.
func (c *cachedCollector) Close() {
	c.mu.Lock()
	c.closed = true
	reading, cancel := c.reading, c.cancel
	c.mu.Unlock()
	if reading != nil {
		cancel()
		<-reading
	}
}
