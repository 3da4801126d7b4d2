//go:build unix

package faults

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/test/faults/check"
)

// awaitQuiet waits until there is nothing left to do.
func (r *rig) awaitQuiet(ctx context.Context) error {
	if err := r.awaitBacklog(ctx, 0); err != nil {
		return err
	}
	if err := r.redrive(ctx); err != nil {
		return err
	}
	for _, work := range []struct{ what, count string }{
		{"follow-ups and reactions", `
			SELECT 2 * (SELECT count(*) FROM settle.events WHERE stream LIKE 'job/%') - count(*)
			FROM settle.events WHERE stream LIKE 'tally/%' AND data ->> 'Via' <> 'timer'`},
		{"redrives", `SELECT count(*) FROM settle.dead_letters WHERE status = 'redriving'`},
		{"timers", `
			SELECT (SELECT count(*) FROM settle.outbox_schedule) + (SELECT count(*) FROM settle.outbox) + (SELECT count(*) FROM settle.obligations)`},
	} {
		if err := r.awaitNone(ctx, work.what, work.count); err != nil {
			return err
		}
	}
	for _, wait := range []func(context.Context) error{
		func(ctx context.Context) error { return r.awaitBacklog(ctx, 0) }, r.awaitPublished, r.awaitHolders, r.awaitDeadLetters,
	} {
		if err := wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// awaitHolders waits until the async model has counted what the running release counts.
func (r *rig) awaitHolders(ctx context.Context) error {
	perClaim, perVisit := check.Counts(r.release)
	return r.awaitNone(ctx, "the async model", `
		SELECT abs(coalesce(sum(CASE type WHEN 'claimed' THEN $1::integer ELSE $2::integer END), 0) - (
			SELECT coalesce(sum(turns + visits + coalesce((to_json(h) ->> 'claims')::bigint, 0)), 0) FROM settle_read.holders h))::bigint
		FROM settle.events WHERE stream LIKE 'user/%'`, perClaim, perVisit)
}

// awaitDeadLetters waits until the stream has as many letters as are unresolved.
func (r *rig) awaitDeadLetters(ctx context.Context) error {
	return r.awaitZero(ctx, "dead letters to be published", func(ctx context.Context) (left int64, err error) {
		info, err := r.streamInfo(ctx, namespace.DeadLetterStream())
		if err != nil {
			return 0, err
		}
		err = r.pool.QueryRow(ctx, `
			SELECT abs(count(*) - $1) + (SELECT count(*) FROM settle.dead_letter_outbox) FROM settle.dead_letters WHERE status = 'open'`,
			info.State.Msgs).Scan(&left)
		return left, err
	})
}

// awaitPublished waits until the event stream is as long as all histories are now.
func (r *rig) awaitPublished(ctx context.Context) error {
	var committed int64
	err := await(ctx, "the count of events", func(ctx context.Context) error {
		return r.pool.QueryRow(ctx, `SELECT coalesce(sum(version), 0)::bigint FROM settle.streams`).Scan(&committed)
	})
	if err != nil {
		return err
	}
	return r.awaitZero(ctx, "events to be published", func(ctx context.Context) (int64, error) {
		events, err := r.js.Stream(ctx, namespace.EventStream())
		if err != nil {
			return 0, err
		}
		info, err := events.Info(ctx, jetstream.WithSubjectFilter(strayEventSubject))
		if err != nil {
			return 0, err
		}
		return committed - int64(info.State.Msgs-info.State.Subjects[strayEventSubject]), nil
	})
}

// awaitBacklog waits until at most limit commands lack an ack.
func (r *rig) awaitBacklog(ctx context.Context, limit int) error {
	return r.awaitZero(ctx, "commands to be acked", func(ctx context.Context) (int64, error) {
		info, err := r.streamInfo(ctx, namespace.CommandStream())
		if err != nil {
			return 0, err
		}
		return int64(info.State.Msgs) - int64(limit), nil
	})
}

// awaitNone is awaitZero for a count that a query gives.
func (r *rig) awaitNone(ctx context.Context, what, query string, args ...any) error {
	return r.awaitZero(ctx, what, func(ctx context.Context) (left int64, err error) {
		err = r.pool.QueryRow(ctx, query, args...).Scan(&left)
		return left, err
	})
}

// awaitZero waits for a count to reach 0, and is patient for as long as it falls.
// When NATS has lost data, the count may start again from higher up.
func (r *rig) awaitZero(ctx context.Context, what string, count func(context.Context) (int64, error)) error {
	for lowest, losses := int64(1), int64(-1); lowest > 0; {
		err := await(ctx, what, func(ctx context.Context) error {
			lossesNow := r.losses.Load()
			left, err := count(ctx)
			if err == nil && left >= lowest && lossesNow == losses {
				err = fmt.Errorf("%d are left", left)
			}
			if err == nil {
				lowest, losses = left, lossesNow
			}
			return err
		})
		if err != nil {
			return err
		}
		if lowest > 0 { // a count that falls fast must not be asked without a pause
			if err := sleep(ctx, pollInterval); err != nil {
				return err
			}
		}
	}
	return nil
}
