package consumer

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/testclock"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/consumer/partitions"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/internal/wire/broker"
)

// A Runner is one replica of the consumer.
type Runner struct {
	config  Config
	js      jetstream.JetStream
	db      *database
	health  *health
	metrics *metrics

	dispatcher atomic.Pointer[dispatcher] // nil until Run has inspected the servers
}

// A replica is what the partitions and batches of a running Runner share. None
// of its fields changes once work has begun.
type replica struct {
	Config
	js         jetstream.JetStream
	db         *database
	health     *health
	metrics    *metrics
	tracer     *telemetry.Tracer
	keeper     *lease.Keeper
	dispatcher *dispatcher
	states     *states
	caution    caution
	policy     policy.Policy
	parser     parser
	clock      *testclock.Clock // nil outside settletest

	servers    partitions.Servers
	clearing   *semaphore.Weighted // held by the one partition that deletes the consumers of earlier layouts
	maxPayload int
	failureLog *rate.Limiter
	reporting  chan struct{} // holds a token while a reporter uses the pool
	stop       context.CancelCauseFunc
}

// New checks the configuration. The schema and the streams must exist.
func New(config Config) (*Runner, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	r := &Runner{
		config: config, js: config.API.Open(config.NATS), health: newHealth(config.Logger),
		db: &database{pool: config.Pool, schema: postgres.Schema(config.Namespace), shapes: releases.NewRecorder(config.Registry)},
	}
	r.metrics = newMetrics(config.Metrics, r.status, r.Ready)
	return r, nil
}

// Run consumes commands until ctx ends, then hands its partitions on and returns
// nil. It rides out outages, and returns an error only if going on would do harm.
func (r *Runner) Run(ctx context.Context) error {
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if err := r.awaitServers(running); err != nil || ctx.Err() != nil {
		return err
	}

	// Batches are not cancelled with ctx, so that commits under way can finish.
	working, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	rep := r.newReplica(working, stop)
	r.dispatcher.Store(rep.dispatcher)
	rep.keeper.Run(running, func(ctx context.Context, l lease.Lease) { newPartition(rep, l).serve(ctx) })
	abandon()
	rep.dispatcher.close()

	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(running)
}

func (r *Runner) newReplica(ctx context.Context, stop context.CancelCauseFunc) *replica {
	config, registry := r.config, *r.config.Registry // a copy, since others share the original
	lookup, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	registry.MaxEventBytes = broker.MaxEventBytes(lookup, r.js, config.Namespace, config.MaxBody)
	registry.ReuseStates = true
	config.Registry = &registry

	rep := &replica{
		Config: config, js: r.js, db: r.db, health: r.health, metrics: r.metrics, tracer: telemetry.Global(), clock: testclock.From(ctx),
		states: newStates(ctx, eventsql.Loader{DB: r.db.pool, Schema: r.db.schema, Registry: &registry}, config.CacheBytes, config.Logger),
		policy: policy.Policy{
			MaxAttempts: config.MaxAttempts, BackoffInitial: config.BackoffInitial, BackoffMax: config.BackoffMax,
			RecordRejections: config.RecordRejections,
		},
		servers: r.servers(), clearing: semaphore.NewWeighted(1),
		maxPayload: int(config.NATS.MaxPayload()), failureLog: rate.NewLimiter(1, 20), stop: stop,
		reporting: make(chan struct{}, 1),
	}
	rep.parser = parser{Config: &rep.Config, allowed: registry.AllowedHeaders(), maxPayload: rep.maxPayload}
	rep.dispatcher = newDispatcher(schedulerLimits(rep.maxPayload), func(plan *plan) { runBatch(ctx, rep, plan) })
	rep.dispatcher.input(func(s *schedule, _ scheduler.Time) {
		for _, reaction := range registry.Subscribers() {
			s.AddGroup(reaction.Name, scheduler.GroupLimits{Concurrency: cmp.Or(reaction.Concurrency, defaultConcurrency), Rate: reaction.Rate, Per: reaction.RatePer})
			s.SetGroupPaused(reaction.Name, true) // until the first heartbeat says otherwise
		}
		for _, source := range registry.Sources() {
			s.AddGroup(source.Name, scheduler.GroupLimits{Concurrency: 1})
			s.SetGroupPaused(source.Name, true)
		}
	})
	rep.keeper = lease.NewKeeper(r.db.pool, r.db.schema, lease.Config{
		Role: lease.RoleConsumer, Build: config.Build, Catalog: registry.Catalog(), Logger: config.Logger,
		TTL: config.LeaseTTL, Able: config.NATS.IsConnected, Trouble: r.trouble, Standby: config.Standby, Admit: rep.admit,
		Beat: func(paused bool, err error) { rep.heartbeat(ctx, paused, err) },
	})
	return rep
}

// admit makes sure that the database has not gone back in time, as far as NATS can tell.
// It may have lost what NATS never heard of, so no cached state is kept.
func (r *replica) admit(ctx context.Context) error {
	r.states.cache.InvalidateAll()
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	err := relay.CheckNotAhead(ctx, r.Pool, r.js, r.Namespace)
	if errors.CodeOf(err) == errors.CodeInvalidState {
		r.stop(err)
	}
	return err
}

// heartbeat hears how each renewal of the leases went.
func (r *replica) heartbeat(ctx context.Context, paused bool, err error) {
	r.health.note(sourceLeases, err) // the keeper logs these two
	r.health.note(sourceTaking, r.keeper.Obstacle())
	r.health.note(sourceStartUp, nil)
	if errors.Is(err, lease.ErrNoSlots) {
		r.stop(err)
	}
	if err == nil {
		r.dispatcher.input(func(s *schedule, now scheduler.Time) { s.SetPaused(now, paused) })
		r.health.report(sourcePauses, cmp.Or(r.readPauses(ctx), r.states.dropErased(ctx)))
	}
	if !r.dispatcher.status().Outage {
		r.health.report(sourceBatches, nil)
	}
}

// readPauses tells the scheduler which reactions and sources an operator has paused.
func (r *replica) readPauses(ctx context.Context) error {
	reactions, sources := r.Registry.Subscribers(), r.Registry.Sources()
	if len(reactions)+len(sources) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	rows, _ := r.keeper.DB().Query(ctx, r.db.schema.SQL(`SELECT name FROM settle.paused_subscriptions`))
	paused, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return postgres.Classify("read the paused reactions", err)
	}
	r.dispatcher.input(func(s *schedule, _ scheduler.Time) {
		for _, reaction := range reactions {
			s.SetGroupPaused(reaction.Name, slices.Contains(paused, reaction.Name))
		}
		for _, source := range sources {
			s.SetGroupPaused(source.Name, slices.Contains(paused, source.Name))
		}
	})
	return nil
}

// awaitServers returns once the servers have been inspected, and the partitions' leases
// exist. It also returns when ctx ends, or it is clear that work must not start.
func (r *Runner) awaitServers(ctx context.Context) error {
	for delays := outageBackoff(); ctx.Err() == nil; wait.Sleep(ctx, delays.NextBackOff(), nil) {
		try, cancel := context.WithTimeout(ctx, statementTimeout)
		err := r.servers().Admit(try)
		cancel()
		if err == nil || mustStop(err) {
			return err
		}
		if ctx.Err() == nil { // being told to stop is no outage
			r.health.report(sourceStartUp, err)
		}
	}
	return nil
}

func (r *Runner) servers() partitions.Servers {
	return partitions.Servers{Namespace: r.config.Namespace, DB: r.db.pool, JS: r.js}
}

// mustStop reports whether going on would do harm, and only an operator can help.
func mustStop(err error) bool {
	d := errors.Describe(err)
	return d.Code == errors.CodeInvalidState || d.Code == errors.CodeTransport && d.Class == errors.Permanent
}

func outageBackoff() *backoff.ExponentialBackOff {
	return wait.Backoff(50*time.Millisecond, time.Second)
}

func (r *Runner) status() scheduler.Status {
	if d := r.dispatcher.Load(); d != nil {
		return d.status()
	}
	return scheduler.Status{}
}

// Alive returns an error if the runner is stuck, so that a restart would help.
// It returns nil during an outage.
func (r *Runner) Alive() error { return r.health.stuck(time.Now(), r.config.HandlerTimeout) }

// Ready returns why the runner cannot do its work, or nil. A replica that has no
// partition, or that an operator has paused, is ready.
func (r *Runner) Ready() error { return cmp.Or(r.connected(), r.health.problem()) }

// trouble is [Runner.Ready] without what a heartbeat that gets through disproves.
func (r *Runner) trouble() error {
	return cmp.Or(r.connected(), r.health.problem(sourceStartUp, sourceLeases))
}

func (r *Runner) connected() error {
	if r.config.NATS.IsConnected() {
		return nil
	}
	return errors.Transport(errors.Retryable, "", errors.New("not connected to NATS"))
}
