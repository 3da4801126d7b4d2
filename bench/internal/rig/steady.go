package rig

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/wire"
)

// settleIn lets a system that has just started take all of its partitions.
const settleIn = time.Second

// pace publishes on a schedule, whether or not the system keeps up.
func (r *run) pace(ctx context.Context) error {
	if _, err := r.start(ctx); err != nil {
		return err
	}
	if err := sleep(ctx, settleIn); err != nil {
		return err
	}
	published := map[string]time.Time{} // by command id
	err := r.metered(ctx, func(sample func()) error {
		began, interval := time.Now(), time.Second/time.Duration(r.workload.Rate)
		for i, c := range r.plan.Commands {
			m := r.message(c)
			if err := sleep(ctx, time.Until(began.Add(time.Duration(i)*interval))); err != nil {
				return err
			}
			if i >= len(r.plan.Commands)/10 {
				published[m.Header.Get(wire.HeaderCommandID)] = time.Now()
			}
			if _, err := r.js.PublishMsgAsync(m); err != nil {
				return err
			}
		}
		ended, err := r.awaitOutput(ctx, sample)
		r.result.Seconds = ended.Sub(began).Seconds()
		return err
	})
	if err != nil {
		return err
	}
	latencies, err := r.latencies(ctx, published)
	if err != nil {
		return err
	}
	slices.Sort(latencies)
	r.result.P50, r.result.P99 = latencies[len(latencies)/2], latencies[len(latencies)*99/100]
	return nil
}

// latencies reads the events only now, so that no reader has disturbed the run.
// They are in milliseconds.
func (r *run) latencies(ctx context.Context, published map[string]time.Time) ([]float64, error) {
	consumer, err := r.js.OrderedConsumer(ctx, r.namespace.EventStream(), jetstream.OrderedConsumerConfig{})
	if err != nil {
		return nil, err
	}
	events, err := consumer.Fetch(r.plan.Events, jetstream.FetchMaxWait(stallLimit))
	if err != nil {
		return nil, err
	}
	var latencies []float64
	for m := range events.Messages() {
		meta, err := m.Metadata()
		if err != nil {
			return nil, err
		}
		if at, ok := published[m.Headers().Get(wire.HeaderCommandID)]; ok {
			latencies = append(latencies, meta.Timestamp.Sub(at).Seconds()*1000)
		}
	}
	if err := events.Error(); err != nil {
		return nil, err
	}
	if len(latencies) != len(published) {
		return nil, fmt.Errorf("%d commands were timed, and %d events name them", len(published), len(latencies))
	}
	return latencies, nil
}
