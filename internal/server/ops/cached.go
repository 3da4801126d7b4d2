package ops

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const (
	freshFor       = 2 * time.Second  // a reading serves every scrape for this long
	usableFor      = time.Minute      // and stands in for a slow successor for this long
	scrapePatience = time.Second      // how long a scrape waits for a new reading
	readTimeout    = 10 * time.Second // after which a reading has failed
)

// Cached is a collector of figures that a server must be asked for. It asks only
// when scraped, and has one question under way at most. A scrape never waits long,
// and after a failed reading the figures are absent, since old ones would mislead.
type Cached struct {
	descs []*prometheus.Desc
	read  func(context.Context) ([]prometheus.Metric, error)

	mu      sync.Mutex
	closed  bool
	metrics []prometheus.Metric
	readAt  time.Time
	reading chan struct{} // closed when the reading under way ends; nil if there is none
	cancel  context.CancelFunc
}

// NewCached returns a collector of what read returns, which the caller must close.
func NewCached(read func(context.Context) ([]prometheus.Metric, error), descs ...*prometheus.Desc) *Cached {
	return &Cached{descs: descs, read: read}
}

// Describe implements [prometheus.Collector].
func (c *Cached) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

// Collect implements [prometheus.Collector].
func (c *Cached) Collect(out chan<- prometheus.Metric) {
	if reading := c.refresh(); reading != nil {
		select {
		case <-reading:
		case <-time.After(scrapePatience):
		}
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

func (c *Cached) refresh() <-chan struct{} {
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
func (c *Cached) Close() {
	c.mu.Lock()
	c.closed = true
	reading, cancel := c.reading, c.cancel
	c.mu.Unlock()
	if reading != nil {
		cancel()
		<-reading
	}
}
