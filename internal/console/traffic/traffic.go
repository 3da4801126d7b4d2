// Package traffic keeps the last minutes of a service's throughput, lag and
// failures, for charts.
//
// It reads counters that all replicas share and that cost the same at any size:
// the state of the command stream, and the highest dead-letter id. The stream
// is a work queue, so what it has stored and no longer holds is settled.
package traffic

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// How often the counters are read, and how long the points are kept.
const (
	Interval = 2 * time.Second
	Window   = 15 * time.Minute
)

// A Point covers the interval that ends at Time. A figure is nil if its server
// did not answer.
type Point struct {
	Time        time.Time `json:"time"`
	Settled     *float64  `json:"settled_per_second"`
	Lag         *float64  `json:"lag"` // commands stored and not yet settled
	DeadLetters *float64  `json:"dead_letters_per_second"`
}

// A reading holds the counters at one time. One that could not be read is unknown.
type reading struct {
	time                    time.Time
	settled, lag, lastDeath int64
}

const unknown = -1

// A Meter samples one service.
type Meter struct {
	DB        postgres.Querier
	JS        jetstream.JetStream
	Namespace wire.Namespace

	mu     sync.Mutex
	points []Point
}

// Run samples until ctx ends.
func (m *Meter) Run(ctx context.Context) {
	tick := time.NewTicker(Interval)
	defer tick.Stop()
	for previous := m.read(ctx); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			current := m.read(ctx)
			m.add(between(previous, current))
			previous = current
		}
	}
}

// Points returns the points of the last [Window], oldest first.
func (m *Meter) Points() []Point {
	m.mu.Lock()
	defer m.mu.Unlock()
	return append([]Point{}, m.points...)
}

func (m *Meter) add(p Point) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.points = append(slices.DeleteFunc(m.points, func(old Point) bool { return p.Time.Sub(old.Time) > Window }), p)
}

// read logs no failure: the consumer reports outages, and here they show as gaps.
func (m *Meter) read(ctx context.Context) reading {
	ctx, cancel := context.WithTimeout(ctx, Interval)
	defer cancel()
	r := reading{time: time.Now(), settled: unknown, lag: unknown, lastDeath: unknown}
	var both sync.WaitGroup
	both.Go(func() {
		if stream, err := m.JS.Stream(ctx, m.Namespace.CommandStream()); err == nil {
			state := stream.CachedInfo().State
			r.settled, r.lag = int64(state.LastSeq-state.Msgs), int64(state.Msgs)
		}
	})
	b, last := postgres.NewPinnedBatch(), int64(0)
	b.Queue(postgres.Schema(m.Namespace).SQL(`SELECT coalesce(max(id), 0) FROM settle.dead_letters`)).
		QueryRow(func(row pgx.Row) error { return row.Scan(&last) })
	if m.DB.SendBatch(ctx, b).Close() == nil {
		r.lastDeath = last
	}
	both.Wait()
	return r
}

func between(a, b reading) Point {
	rate := func(before, after int64) *float64 {
		if before == unknown || after < before { // also when a counter starts again, as in a new stream
			return nil
		}
		return new(float64(after-before) / b.time.Sub(a.time).Seconds())
	}
	p := Point{Time: b.time.UTC(), Settled: rate(a.settled, b.settled), DeadLetters: rate(a.lastDeath, b.lastDeath)}
	if b.lag != unknown {
		p.Lag = new(float64(b.lag))
	}
	return p
}
