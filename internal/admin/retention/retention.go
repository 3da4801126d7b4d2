// Package retention prunes old commands from the journal, and closed dead letters.
//
// It never touches events, an unresolved dead letter, the decisions behind one,
// or a command that is still retrying. It works in small transactions, each of
// which checks those rules for itself, so it can be stopped at any point and can
// run beside a live service.
package retention

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// batchTimeout bounds one batch, and so how long it can hold its locks.
	batchTimeout = time.Minute

	// notableWait is how far in the past Report.AsOf must be for HeldBy to be set.
	notableWait = time.Minute
)

// A Pruner applies a Policy to one namespace.
type Pruner struct {
	Pool      *pgxpool.Pool
	JetStream jetstream.JetStream
	Namespace wire.Namespace
	Policy    Policy
	DryRun    bool

	// Subscriptions names this build's read models and reactions. A subscription
	// that only an earlier build had must not hold pruning back for good.
	Subscriptions []string

	// Begin, if set, is called before each kind of work, and Step after each batch.
	Begin func(what string, batches int)
	Step  func()

	// Waiting, if set, is told when a pass must first wait for commands in flight.
	Waiting func(atMost time.Duration)

	waitTimeout time.Duration // how long a pass waits for commands in flight; zero for the default
}

// A Report says what a pass did, or would do.
type Report struct {
	DryRun bool `json:"dry_run"`

	// AsOf is the time from which ages were counted. HeldBy says why, if that
	// is not the present.
	AsOf   time.Time `json:"as_of"`
	HeldBy string    `json:"held_by,omitempty"`

	DeadLetters int64 `json:"dead_letters"`
	Commands    int64 `json:"commands"`
	Decisions   int64 `json:"decisions"` // of those commands
	Bodies      int64 `json:"bodies"`
	Actions     int64 `json:"actions,omitempty"` // of operators
}

// Prune makes one pass. After an error, the report has what was done until then.
func (p Pruner) Prune(ctx context.Context) (Report, error) { return p.pruneSince(ctx, time.Time{}) }

// pruneSince leaves out the commands that were already due as of an earlier pass.
func (p Pruner) pruneSince(ctx context.Context, earlier time.Time) (report Report, err error) {
	report.DryRun = p.DryRun
	if err := p.Policy.Validate(); err != nil {
		return report, err
	}
	report.AsOf, report.HeldBy, err = p.horizon(ctx)
	if err != nil {
		return report, err
	}
	if !p.DryRun {
		if err := p.awaitCommands(ctx); err != nil {
			return report, err
		}
	}
	due := func(age timespec.Age) period {
		if earlier.IsZero() {
			return period{until: report.AsOf.Add(-time.Duration(age))}
		}
		return period{earlier.Add(-time.Duration(age)), report.AsOf.Add(-time.Duration(age))}
	}
	if age := p.Policy.DeadLetters; age > 0 {
		if err := p.pruneDeadLetters(ctx, due(age).until, &report.DeadLetters); err != nil {
			return report, err
		}
	}
	if age := p.Policy.Journal; age > 0 {
		if err := p.pruneJournal(ctx, deletion, due(age), &report.Commands, &report.Decisions); err != nil {
			return report, err
		}
		if err := p.pruneActions(ctx, due(age).until, &report.Actions); err != nil {
			return report, err
		}
	}
	if age := p.Policy.Bodies; age > 0 {
		bodies := due(age)
		if deleted := due(p.Policy.Journal).until; p.Policy.Journal > 0 && deleted.After(bodies.from) {
			bodies.from = deleted // or a dry run would count these twice
		}
		err = p.pruneJournal(ctx, erasure, bodies, new(int64), &report.Bodies)
	}
	return report, err
}

// horizon returns the time to count ages from: now, or when the oldest message
// that is still in flight was stored. That message may repeat a command whose
// ack was lost, and only the journal stops it from applying twice, however long
// the service was down.
func (p Pruner) horizon(ctx context.Context) (asOf time.Time, heldBy string, err error) {
	// The database comes first, since messages move from it to NATS. The events
	// after a reaction's position may have been delivered, by a release that recorded so afterwards.
	var now time.Time
	err = p.Pool.QueryRow(ctx, p.schema().SQL(`
		SELECT now(), at, what FROM (
			SELECT now() AS at, '' AS what
			UNION ALL
			(SELECT created_at, 'the oldest message in the outbox' FROM settle.outbox WHERE NOT held ORDER BY id LIMIT 1)
			UNION ALL
			(SELECT created_at, 'the oldest command that a commit owes' FROM settle.obligations ORDER BY id LIMIT 1)
			UNION ALL
			SELECT coalesce(e.imported_at, e.recorded_at), 'the next event for ' || s.name FROM settle.subscriptions s
			CROSS JOIN LATERAL (SELECT * FROM settle.event_log WHERE last_position > s.position ORDER BY last_position LIMIT 1) log
			JOIN settle.events e ON e.stream = log.streams[1] AND e.version = log.versions[1]
			WHERE s.kind = 'reaction' AND s.name = ANY ($1::text[])
		) waiting ORDER BY at LIMIT 1`), p.Subscriptions).Scan(&now, &asOf, &heldBy)
	if err != nil {
		return asOf, "", postgres.Classify("look at the waiting messages", err)
	}
	stream, err := p.JetStream.Stream(ctx, p.Namespace.CommandStream())
	if err != nil {
		return asOf, "", broker.Classify("look at the waiting commands", err)
	}
	if state := stream.CachedInfo().State; state.Msgs > 0 && state.FirstTime.Before(asOf) {
		asOf, heldBy = state.FirstTime, "the oldest command that still waits in NATS"
	}
	if now.Sub(asOf) < notableWait {
		heldBy = ""
	}
	return asOf.UTC(), heldBy, nil
}

func (p Pruner) schema() postgres.Schema { return postgres.Schema(p.Namespace) }

func (p Pruner) begin(what string, batches int) {
	if p.Begin != nil {
		p.Begin(what, batches)
	}
}

// batch runs one statement in a transaction of its own, and then sleeps for as
// long as that took, which leaves the database at least half of its time.
func (p Pruner) batch(ctx context.Context, op, statement string, args []any, into ...any) error {
	began := time.Now()
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('lock_timeout', '10s', true), set_config('jit', 'off', true),
		set_config('plan_cache_mode', 'force_custom_plan', true)`)
	if !p.DryRun {
		// Pruners take turns, and so cannot deadlock. Redrives take the same
		// lock, so that none adds a row to a command whose earlier rows are going.
		journal.QueueLockActions(b, p.schema())
	}
	b.Queue(p.schema().SQL(statement), args...).QueryRow(func(row pgx.Row) error { return row.Scan(into...) })
	limited, cancel := context.WithTimeout(ctx, batchTimeout)
	defer cancel()
	if err := p.Pool.SendBatch(limited, b).Close(); err != nil {
		return postgres.Classify(op, err)
	}
	if p.Step != nil {
		p.Step()
	}
	if !p.DryRun {
		wait.Sleep(ctx, time.Since(began), nil)
	}
	return nil
}
