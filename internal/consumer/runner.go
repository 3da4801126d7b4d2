package consumer

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// A Runner is one replica of the consumer.
type Runner struct {
	config   Config
	schema   postgres.Schema
	registry *engine.Registry
	allowed  []string // headers
	policy   policy
	js       jetstream.JetStream
	log      *slog.Logger

	scheduler scheduler
	states    *states
	orphans   orphans
	metrics   *metrics
	tracer    *telemetry.Tracer
	troubles  troubles

	deadLetterLogs *rate.Limiter
	unsnapshotted  sync.Map // names of the aggregates that have been warned about

	// Run sets these before it starts any work.
	partitions int
	maxPayload int
	keeper     *lease.Keeper
	stop       context.CancelCauseFunc
}

// New checks the configuration. The schema and the streams must exist.
func New(config Config) (*Runner, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	js, err := jetstream.New(config.NATS)
	if err != nil {
		return nil, broker.Classify("use JetStream", err)
	}
	r := &Runner{
		config: config, schema: postgres.Schema(config.Namespace), js: js, log: config.Logger,
		registry: config.Registry, allowed: config.Registry.AllowedHeaders(),
		policy: policy{
			maxAttempts: config.MaxAttempts, initial: config.BackoffInitial, max: config.BackoffMax,
			recordRejections: config.RecordRejections, choose: config.Retry,
		},
		scheduler:      scheduler{running: map[*batch]bool{}, probes: newOutageSchedule()},
		deadLetterLogs: rate.NewLimiter(1, 20),
	}
	r.troubles.log = r.log
	r.troubles.note(troubleStarting, errors.New("starting"))
	r.states, r.metrics, r.tracer = newStates(r), newMetrics(r), telemetry.Global()
	return r, nil
}

// Run consumes commands until ctx ends, then hands its partitions on and returns
// nil. It rides out outages, and returns an error only if going on would do harm.
func (r *Runner) Run(ctx context.Context) error {
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	r.stop = stop
	if err := r.awaitServers(running); err != nil || ctx.Err() != nil {
		return err
	}
	r.keeper = lease.NewKeeper(r.config.Pool, r.schema, lease.Config{
		Role: lease.RoleConsumer, Slots: r.partitions + 1, // the last is for stray subjects
		Build: r.config.Build, Catalog: r.registry.Catalog(), Logger: r.log, TTL: r.config.LeaseTTL,
		Able: r.config.NATS.IsConnected, Beat: r.beat,
	})

	// Batches are not cancelled with ctx, so that commits under way can finish.
	working, abandon := context.WithCancel(context.WithoutCancel(ctx))
	var work sync.WaitGroup
	r.scheduler.start = func(b *batch) {
		work.Go(func() {
			err := r.process(working, b)
			if errors.CodeOf(err) != errors.CodeLockExpired && working.Err() == nil {
				r.troubles.set(troubleBatches, err)
			}
			r.scheduler.finish(b, err)
		})
	}
	r.scheduler.detached = func(l *lane, k *call) {
		work.Go(func() {
			k.await(r)
			r.scheduler.rejoin(l, k)
		})
	}
	r.keeper.Run(running, r.serve)
	abandon()
	r.scheduler.setHeld(true) // no timer may start a batch from here on
	work.Wait()

	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(running)
}

// beat hears how each heartbeat went.
func (r *Runner) beat(paused bool, err error) {
	r.troubles.note(troubleLeases, err) // the keeper logs it
	r.troubles.note(troubleStarting, nil)
	if err == nil {
		r.scheduler.setHeld(paused)
	}
	if r.scheduler.status().outage == nil {
		r.troubles.set(troubleBatches, nil)
	}
}

// awaitServers returns once the servers have been inspected, ctx has ended, or
// it is clear that work must not start.
func (r *Runner) awaitServers(ctx context.Context) error {
	for delays := newOutageSchedule(); ; {
		err := r.inspectServers(ctx)
		if err == nil || mustStop(err) {
			return err
		}
		if ctx.Err() == nil { // being told to stop is no outage
			r.troubles.set(troubleStarting, err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(delays.NextBackOff()):
		}
	}
}

func (r *Runner) inspectServers(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	stream, err := r.js.Stream(ctx, r.config.Namespace.CommandStream())
	if err != nil {
		return broker.Classify("look up the command stream", err)
	}
	config := stream.CachedInfo().Config
	if err := (broker.Streams{Namespace: r.config.Namespace}).CheckConfig(config); err != nil {
		return err
	}
	r.partitions, r.maxPayload = broker.PartitionCount(config), int(r.config.NATS.MaxPayload())
	// An event that its stream refused would hold up all later ones.
	largest := r.maxPayload
	if events, err := r.js.Stream(ctx, r.config.Namespace.EventStream()); err == nil && events.CachedInfo().Config.MaxMsgSize > 0 {
		largest = min(largest, int(events.CachedInfo().Config.MaxMsgSize))
	}
	// It may say a little more than the largest command did.
	r.registry.MaxEventBytes = min(r.config.MaxBody+wire.HeaderRoom, max(largest-wire.HeaderRoom, largest/2))
	return r.checkEpochs(ctx, stream)
}
