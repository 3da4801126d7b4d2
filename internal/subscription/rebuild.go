package subscription

import (
	"context"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/wire"
)

const (
	firstPatience   = 200 * time.Millisecond
	maxProblemBytes = 2 << 10
)

// ErrRollout means that a rebuild must wait for replicas of another build to stop.
var ErrRollout = errors.New("a running replica has another declaration of it, or none")

// errFinished means that another process has completed the same rebuild.
var errFinished = errors.New("finished")

// Progress says how far a rebuild has got, in positions of the event log.
type Progress struct {
	Done, Total int64
	Waiting     error // what is in the way just now, if anything
}

// RebuildOptions adjust [Store.Rebuild].
type RebuildOptions struct {
	Build    string // an interrupted rebuild is resumed only by the build that began it
	Restart  bool   // do not resume
	IfStale  bool   // do nothing to a model that is up to date
	Progress func(Progress)
}

// A rebuild is one process's part in filling a model's new tables.
//
// Its position is committed with each page, under a lock. So it can be
// interrupted anywhere, and several processes that work on it simply take turns.
type rebuild struct {
	Store
	model   *engine.Subscriber
	options RebuildOptions

	id         int // of the subscription
	generation int64
	origin     int64
	attempt    string
	scratch    target
	progress   Progress
	patience   time.Duration
}

// Rebuild fills new tables for a read model from the events in PostgreSQL, and
// swaps them for the live ones, which serve and are written until then. It sends
// nothing, rides out outages, and leaves the live tables alone if it fails.
func (s Store) Rebuild(ctx context.Context, name string, options RebuildOptions) error {
	r := &rebuild{Store: s, model: s.Registry.Subscriber(name), options: options, patience: firstPatience}
	switch {
	case r.model == nil:
		return refuse("this build has no read model %.80q", name)
	case r.model.Kind == engine.Reaction:
		return refuse("%s is a reaction, and running it again would repeat its effects", name)
	}
	err := backoff.Retry(func() error {
		err := r.run(ctx)
		if errors.Is(err, errFinished) || !errors.IsRetryable(err) {
			return backoff.Permanent(err)
		}
		r.report(err)
		return err
	}, backoff.WithContext(wait.Backoff(50*time.Millisecond, 5*time.Second), ctx))
	switch {
	case errors.Is(err, errFinished):
		return nil
	case ctx.Err() == nil && !errors.Is(err, ErrRollout):
		// The caller has the error, whether or not this note of it is stored.
		_, _ = s.Pool.Exec(ctx, s.Schema.SQL(`UPDATE settle.subscriptions SET problem = $2::text WHERE name = $1::text`),
			name, wire.Printable(err.Error(), maxProblemBytes))
	}
	return err
}

// run always returns an error, which is errFinished for success.
func (r *rebuild) run(ctx context.Context) error {
	if r.attempt == "" {
		if err := r.begin(ctx); err != nil {
			return err
		}
	}
	for more := true; more; r.report(nil) {
		err := r.inTurn(ctx, func(tx pgx.Tx, position int64) (err error) {
			more, err = r.page(ctx, tx, position)
			return err
		})
		if err != nil {
			return err
		}
	}
	if err := r.inTurn(ctx, func(tx pgx.Tx, position int64) error { return r.swap(ctx, tx, position) }); err != nil {
		r.patience = min(2*r.patience, maxPatience)
		return err
	}
	return errFinished
}

func (r *rebuild) report(waiting error) {
	if r.progress.Waiting = waiting; r.options.Progress != nil {
		r.options.Progress(r.progress)
	}
}

func (r *rebuild) transact(ctx context.Context, work func(pgx.Tx) error) error {
	return r.Store.transact(ctx, "rebuild "+r.model.Name, func(tx pgx.Tx) error {
		// A process that freezes must not keep its turn. The lock's second key is
		// never 0, which is the gate's.
		b := &pgx.Batch{}
		b.Queue(`SELECT set_config('idle_in_transaction_session_timeout', '30s', true)`)
		b.Queue(r.Schema.SQL(`
			SELECT pg_advisory_xact_lock('settle.subscriptions'::regclass::oid::integer, id) FROM settle.subscriptions WHERE name = $1::text`),
			r.model.Name)
		if err := tx.SendBatch(ctx, b).Close(); err != nil {
			return err
		}
		return work(tx)
	})
}

// begin joins the rebuild that is under way, or starts one.
func (r *rebuild) begin(ctx context.Context) error {
	var attempt string
	err := r.transact(ctx, func(tx pgx.Tx) error {
		var current bool
		err := tx.QueryRow(ctx, r.Schema.SQL(`
			SELECT s.id, s.generation, s.origin, NOT s.stale AND s.fingerprint = $2::text, coalesce(r.attempt::text, ''), coalesce(r.tables, 'null')
			FROM settle.subscriptions s
			LEFT JOIN settle.rebuilds r ON r.subscription = s.id AND r.fingerprint = $2::text AND r.build = $3::text
			WHERE s.name = $1::text`), r.model.Name, r.model.Fingerprint, r.options.Build,
		).Scan(&r.id, &r.generation, &r.origin, &current, &attempt, &r.scratch.tables)
		switch {
		case errors.Is(err, pgx.ErrNoRows):
			return notRegistered(r.model.Name)
		case err != nil:
			return err
		case current && r.options.IfStale:
			return errFinished
		case r.model.Kind == engine.Inline:
			r.origin = 0
		}
		r.scratch.model, r.scratch.schema = r.model.Name, r.scratchSchema(r.id)
		if err := r.checkReplicas(ctx, tx); err != nil || attempt != "" && !r.options.Restart {
			return err
		}
		attempt, err = r.start(ctx, tx)
		return err
	})
	if err == nil {
		r.attempt = attempt
	}
	return err
}

func (r *rebuild) start(ctx context.Context, tx pgx.Tx) (attempt string, err error) {
	if err := r.dropScratch(ctx, tx, r.id); err != nil {
		return "", err
	}
	if err := createSchema(ctx, tx, r.scratch.schema); err != nil {
		return "", err
	}
	if r.scratch.tables, err = createTables(ctx, tx, r.scratch.schema, r.model); err != nil {
		return "", err
	}
	err = tx.QueryRow(ctx, r.Schema.SQL(`
		INSERT INTO settle.rebuilds (subscription, fingerprint, build, tables, position)
		VALUES ($1::integer, $2::text, $3::text, $4::text::json, $5::bigint) RETURNING attempt::text`),
		r.id, r.model.Fingerprint, r.options.Build, encodeTables(r.scratch.tables), r.origin).Scan(&attempt)
	return attempt, err
}

// scratchSchema has a space in its name, so it cannot be another namespace's.
func (s Store) scratchSchema(id int) string { return fmt.Sprintf("%s rebuild %d", s.Schema.Name(), id) }

func (s Store) dropScratch(ctx context.Context, tx pgx.Tx, id int) error {
	if _, err := tx.Exec(ctx, s.Schema.SQL(`DELETE FROM settle.rebuilds WHERE subscription = $1::integer`), id); err != nil {
		return err
	}
	return execDDL(ctx, tx, "DROP SCHEMA IF EXISTS "+quote(s.scratchSchema(id))+" CASCADE")
}

// inTurn runs work in a transaction in which no other process moves the rebuild on.
func (r *rebuild) inTurn(ctx context.Context, work func(tx pgx.Tx, position int64) error) error {
	return r.transact(ctx, func(tx pgx.Tx) error {
		var (
			position *int64
			finished bool
		)
		err := tx.QueryRow(ctx, r.Schema.SQL(`
			SELECT (SELECT position FROM settle.rebuilds WHERE attempt = $2::uuid),
			       EXISTS (SELECT FROM settle.subscriptions WHERE id = $1::integer AND generation > $3::bigint AND fingerprint = $4::text)`),
			r.id, r.attempt, r.generation, r.model.Fingerprint).Scan(&position, &finished)
		switch {
		case err != nil:
			return err
		case position != nil:
			return work(tx, *position)
		case finished:
			return errFinished
		}
		return refuse("another process has restarted the rebuild of %s", r.model.Name)
	})
}
