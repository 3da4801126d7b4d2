package consumer

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/base/testclock"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/consumer/pull"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/internal/wire"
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

	partitions int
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
	partitions, err := r.awaitServers(running)
	if err != nil || ctx.Err() != nil {
		return err
	}

	// Batches are not cancelled with ctx, so that commits under way can finish.
	working, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	rep := r.newReplica(working, partitions, stop)
	r.dispatcher.Store(rep.dispatcher)
	rep.keeper.Run(running, func(ctx context.Context, l lease.Lease) { newPartition(rep, l).serve(ctx) })
	abandon()
	rep.dispatcher.close()

	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(running)
}

func (r *Runner) newReplica(ctx context.Context, partitions int, stop context.CancelCauseFunc) *replica {
	config, registry := r.config, *r.config.Registry // a copy, since others share the original
	lookup, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	registry.MaxEventBytes = broker.MaxEventBytes(lookup, r.js, config.Namespace, config.MaxBody)
	registry.ReuseStates = true
	config.Registry = &registry

	sessions := partitions + 1 // the last is for stray subjects
	rep := &replica{
		Config: config, js: r.js, db: r.db, health: r.health, metrics: r.metrics, tracer: telemetry.Global(), clock: testclock.From(ctx),
		states: newStates(ctx, eventsql.Loader{DB: r.db.pool, Schema: r.db.schema, Registry: &registry}, config.CacheBytes, config.Logger),
		policy: policy.Policy{
			MaxAttempts: config.MaxAttempts, BackoffInitial: config.BackoffInitial, BackoffMax: config.BackoffMax,
			RecordRejections: config.RecordRejections,
		},
		partitions: partitions, maxPayload: int(config.NATS.MaxPayload()), failureLog: rate.NewLimiter(1, 20), stop: stop,
		reporting: make(chan struct{}, 1),
	}
	rep.parser = parser{Config: &rep.Config, allowed: registry.AllowedHeaders(), maxPayload: rep.maxPayload}
	rep.dispatcher = newDispatcher(schedulerLimits(sessions, rep.maxPayload), func(plan *plan) { runBatch(ctx, rep, plan) })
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
		Role: lease.RoleConsumer, Slots: sessions, Build: config.Build, Catalog: registry.Catalog(), Logger: config.Logger,
		TTL: config.LeaseTTL, Able: config.NATS.IsConnected, Trouble: r.trouble, Standby: config.Standby,
		Beat: func(paused bool, err error) { rep.heartbeat(ctx, paused, err) },
	})
	return rep
}

// heartbeat hears how each renewal of the leases went.
func (r *replica) heartbeat(ctx context.Context, paused bool, err error) {
	r.health.note(sourceLeases, err) // the keeper logs it
	r.health.note(sourceStartUp, nil)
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

// awaitServers returns the number of partitions once the servers have been
// inspected. It also returns when ctx ends, or it is clear that work must not start.
func (r *Runner) awaitServers(ctx context.Context) (partitions int, err error) {
	for delays := outageBackoff(); ctx.Err() == nil; wait.Sleep(ctx, delays.NextBackOff(), nil) {
		partitions, err := r.inspectServers(ctx)
		if err == nil || mustStop(err) {
			return partitions, err
		}
		if ctx.Err() == nil { // being told to stop is no outage
			r.health.report(sourceStartUp, err)
		}
	}
	return 0, nil
}

// inspectServers returns an error if a consumer is of an epoch that PostgreSQL
// has not reached. That check must come before any lease is taken: taking one
// raises the epoch, so enough restarts would hide the fault.
func (r *Runner) inspectServers(ctx context.Context) (partitions int, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := commandStream(ctx, r.js, broker.Streams{Namespace: r.config.Namespace})
	if err != nil {
		return 0, err
	}
	consumers, err := pull.ListConsumers(ctx, stream)
	if err != nil {
		return 0, err
	}
	epochs, err := lease.Epochs(ctx, r.db.pool, r.db.schema, lease.RoleConsumer)
	if err != nil {
		return 0, err
	}
	for _, c := range consumers {
		if c.Epoch > epochs[c.Partition] {
			return 0, aheadError(r.config.Namespace, c)
		}
	}
	return broker.PartitionCount(stream.CachedInfo().Config), nil
}

// commandStream looks the command stream up, and checks its configuration.
func commandStream(ctx context.Context, js jetstream.JetStream, want broker.Streams) (jetstream.Stream, error) {
	stream, err := js.Stream(ctx, want.Namespace.CommandStream())
	if err != nil {
		return nil, broker.Classify("look up the command stream", err)
	}
	return stream, want.CheckConfig(stream.CachedInfo().Config)
}

func aheadError(namespace wire.Namespace, c pull.ConsumerName) error {
	return newerr.Repository(errors.CodeInvalidState, "", fmt.Errorf(
		"NATS is ahead of PostgreSQL: the database has no record of the lease that made consumer %s. "+
			"If it was restored or replaced, the commands acked since are not in it. "+
			"To go on without them, delete the consumers of stream %s and start again; see docs/operations.md",
		c.Name, namespace.CommandStream()))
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
