package rig

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/wire"
)

// settleIn lets a system that has just started take all of its partitions.
const settleIn = time.Second

// pace measures latency under a steady load.
func (r *run) pace(ctx context.Context) error {
	if err := r.startAndSettleIn(ctx); err != nil {
		return err
	}
	published := map[string]time.Time{} // by command id
	err := r.metered(ctx, func(sample func()) error {
		began := time.Now()
		err := r.publishSteadily(ctx, func(i int, m *nats.Msg) {
			if i >= len(r.plan.Commands)/10 {
				published[m.Header.Get(wire.HeaderCommandID)] = time.Now()
			}
		})
		if err != nil {
			return err
		}
		ended, err := r.awaitOutput(ctx, sample)
		r.result.Seconds = ended.Sub(began).Seconds()
		return err
	})
	if err != nil {
		return err
	}
	events, err := r.storedEvents(ctx)
	if err != nil {
		return err
	}
	var latencies []float64 // in milliseconds
	for _, e := range events {
		if at, ok := published[e.commandID]; ok {
			latencies = append(latencies, e.at.Sub(at).Seconds()*1000)
		}
	}
	if len(latencies) != len(published) {
		return fmt.Errorf("%d commands were timed, and %d events name them", len(published), len(latencies))
	}
	slices.Sort(latencies)
	r.result.P50, r.result.P99 = latencies[len(latencies)/2], latencies[len(latencies)*99/100]
	return nil
}

func (r *run) startAndSettleIn(ctx context.Context) error {
	if _, err := r.start(ctx); err != nil {
		return err
	}
	return sleep(ctx, settleIn)
}

// publishSteadily publishes the plan on a schedule, whether or not the system keeps up.
func (r *run) publishSteadily(ctx context.Context, beforeEach func(i int, m *nats.Msg)) error {
	began, interval := time.Now(), time.Second/time.Duration(r.workload.Rate)
	for i, c := range r.plan.Commands {
		m := r.message(c)
		if err := sleep(ctx, time.Until(began.Add(time.Duration(i)*interval))); err != nil {
			return err
		}
		beforeEach(i, m)
		if _, err := r.js.PublishMsgAsync(m); err != nil {
			return err
		}
	}
	return nil
}

type storedEvent struct {
	commandID string
	at        time.Time
}

// storedEvents reads the event stream. It is called after a run, so that no reader disturbs the run.
func (r *run) storedEvents(ctx context.Context) (events []storedEvent, _ error) {
	consumer, err := r.js.OrderedConsumer(ctx, r.namespace.EventStream(), jetstream.OrderedConsumerConfig{})
	if err != nil {
		return nil, err
	}
	batch, err := consumer.Fetch(r.plan.Events, jetstream.FetchMaxWait(stallLimit))
	if err != nil {
		return nil, err
	}
	for m := range batch.Messages() {
		meta, err := m.Metadata()
		if err != nil {
			return nil, err
		}
		events = append(events, storedEvent{m.Headers().Get(wire.HeaderCommandID), meta.Timestamp})
	}
	if len(events) != r.plan.Events {
		return nil, errors.Join(fmt.Errorf("read %d events out of %d", len(events), r.plan.Events), batch.Error())
	}
	return events, nil
}
