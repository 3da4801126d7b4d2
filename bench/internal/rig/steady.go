package rig

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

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
	for i := range r.plan.Commands {
		m := r.message(i)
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
