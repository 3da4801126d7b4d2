package rig

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"
)

const (
	undefinedTable = "42P01"

	// swapMargin is how long the load runs before the rebuild, and after it.
	swapMargin = time.Second
)

// catchUp times a new async model, from the start of its process until its table shows the whole history.
func (r *run) catchUp(ctx context.Context) error {
	if _, err := r.start(ctx); err != nil {
		return err
	}
	r.result.Commands = r.workload.StoredEvents()
	return r.metered(ctx, func(sample func()) error {
		err := r.await(ctx, progressPoll, "the model to catch up", func() (events uint64, _ bool, _ error) {
			sample()
			err := r.pool.QueryRow(ctx, r.sql(`SELECT coalesce(sum(events), 0)::bigint FROM settle_read.totals`)).Scan(&events)
			if failure, ok := errors.AsType[*pgconn.PgError](err); ok && failure.Code == undefinedTable {
				return 0, false, nil
			}
			return events, events >= uint64(r.result.Commands), err
		})
		r.result.Seconds = time.Since(r.consumerStarted).Seconds()
		r.result.Rate = float64(r.result.Commands) / r.result.Seconds
		return err
	})
}

// swap finds the longest gap between verdicts while the ledger's inline model is rebuilt under a steady load.
func (r *run) swap(ctx context.Context) error {
	if err := r.startAndSettleIn(ctx); err != nil {
		return err
	}
	var began time.Time // of the rebuild
	err := r.metered(ctx, func(sample func()) (err error) {
		began, err = r.rebuildUnderLoad(ctx)
		if err == nil {
			_, err = r.awaitOutput(ctx, sample)
		}
		return err
	})
	if err != nil {
		return err
	}
	events, err := r.storedEvents(ctx)
	last := began
	for _, e := range events {
		if e.at.After(last) {
			r.result.Gap, last = max(r.result.Gap, e.at.Sub(last).Seconds()*1000), e.at
		}
	}
	return err
}

// rebuildUnderLoad sends commands until the rebuild is over, and cuts the plan to those that it sent.
func (r *run) rebuildUnderLoad(ctx context.Context) (began time.Time, err error) {
	r.result.Commands = 0
	group, ctx := errgroup.WithContext(ctx)
	load, endLoad := context.WithCancel(ctx)
	defer endLoad()
	group.Go(func() error {
		err := r.publishSteadily(load, func(int, *nats.Msg) { r.result.Commands++ })
		if load.Err() != nil {
			return nil //nolint:nilerr // The load is meant to be stopped.
		}
		return errors.Join(errors.New("the load ended before the rebuild"), err)
	})
	group.Go(func() error {
		defer endLoad()
		if err := sleep(ctx, swapMargin); err != nil {
			return err
		}
		began = time.Now()
		if err := r.rebuild(ctx); err != nil {
			return err
		}
		r.result.Notes = append(r.result.Notes, fmt.Sprintf("the rebuild took %.1f s", time.Since(began).Seconds()))
		return sleep(ctx, swapMargin)
	})
	err = group.Wait()
	r.result.Seconds = (time.Since(began) + swapMargin).Seconds()
	r.workload.Commands = r.result.Commands
	r.plan = r.workload.Plan()
	return began, err
}

// rebuild fails unless another table has taken the place of the model's.
func (r *run) rebuild(ctx context.Context) error {
	var before, after uint32
	table := r.sql(`SELECT 'settle_read.balances'::text::regclass::oid`)
	if err := r.pool.QueryRow(ctx, table).Scan(&before); err != nil {
		return err
	}
	if err := r.operate(ctx, "consumer", "projections", "rebuild", "balances"); err != nil {
		return err
	}
	if err := r.pool.QueryRow(ctx, table).Scan(&after); err != nil {
		return err
	}
	if after == before {
		return errors.New("the rebuild has swapped no table")
	}
	return nil
}
