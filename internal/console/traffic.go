package console

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// How often the counters are read, and how long the points are kept.
const (
	trafficInterval = 2 * time.Second
	trafficWindow   = 15 * time.Minute
)

// A trafficPoint covers the interval that ends at Time. A figure is nil if its server
// did not answer.
type trafficPoint struct {
	Time        time.Time `json:"time"`
	Settled     *float64  `json:"settled_per_second"`
	Lag         *float64  `json:"lag"` // commands stored and not yet settled
	DeadLetters *float64  `json:"dead_letters_per_second"`
}

// A reading holds the counters at one time. One that could not be read is unknown.
type reading struct {
	time                     time.Time
	settled, lag, lastLetter int64
}

const unknown = -1

// A meter keeps the last minutes of a service's throughput, lag and failures.
//
// It reads counters that all replicas share and that cost the same at any size:
// the state of the command stream, and the highest dead-letter id. The stream
// is a work queue, so what it has stored and no longer holds is settled.
type meter struct {
	DB        postgres.Querier
	JS        jetstream.JetStream
	Namespace wire.Namespace

	mu     sync.Mutex
	points []trafficPoint
}

// Run samples until ctx ends.
func (m *meter) Run(ctx context.Context) {
	tick := time.NewTicker(trafficInterval)
	defer tick.Stop()
	for previous := m.read(ctx); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			current := m.read(ctx)
			m.add(pointBetween(previous, current))
			previous = current
		}
	}
}

// Points returns the points of the last trafficWindow, oldest first.
func (m *meter) Points() []trafficPoint {
	m.mu.Lock()
	defer m.mu.Unlock()
	return append([]trafficPoint{}, m.points...)
}

func (m *meter) add(p trafficPoint) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.points = append(slices.DeleteFunc(m.points, func(old trafficPoint) bool { return p.Time.Sub(old.Time) > trafficWindow }), p)
}

// read logs no failure: the consumer reports outages, and here they show as gaps.
func (m *meter) read(ctx context.Context) reading {
	ctx, cancel := context.WithTimeout(ctx, trafficInterval)
	defer cancel()
	r := reading{time: time.Now(), settled: unknown, lag: unknown, lastLetter: unknown}
	var both sync.WaitGroup
	both.Go(func() {
		if stream, err := m.JS.Stream(ctx, m.Namespace.CommandStream()); err == nil {
			state := stream.CachedInfo().State
			r.settled, r.lag = int64(state.LastSeq-state.Msgs), int64(state.Msgs)
		}
	})
	const newest = `SELECT coalesce(max(id), 0) FROM settle.dead_letters`
	if id, err := postgres.SelectValue[int64](ctx, m.DB, "", postgres.Schema(m.Namespace).SQL(newest)); err == nil {
		r.lastLetter = id
	}
	both.Wait()
	return r
}

func pointBetween(a, b reading) trafficPoint {
	rate := func(before, after int64) *float64 {
		if before == unknown || after < before { // also when a counter starts again, as in a new stream
			return nil
		}
		return new(float64(after-before) / b.time.Sub(a.time).Seconds())
	}
	p := trafficPoint{Time: b.time.UTC(), Settled: rate(a.settled, b.settled), DeadLetters: rate(a.lastLetter, b.lastLetter)}
	if b.lag != unknown {
		p.Lag = new(float64(b.lag))
	}
	return p
}
