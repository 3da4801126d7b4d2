package consumer

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/consumer/partitions"
	"github.com/settle/settle/internal/consumer/pull"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// suspectAfter is how many owners in a row must die on a partition before
	// the commands that they had taken are run one at a time.
	suspectAfter = 2

	// A partition has a problem once unstableAfter sessions in a row have
	// failed, until a session has lasted for stableAfter.
	unstableAfter = 3
	stableAfter   = 10 * time.Second

	checkEvery = time.Second

	// maxReplaceTimeout is the longest that one try at replacing a consumer may take.
	maxReplaceTimeout = 8 * requestTimeout
)

// A partition is one term of ownership, served by one session after another.
// It belongs to the goroutine that runs serve.
type partition struct {
	*replica
	lease    lease.Lease
	opened   bool // a consumer of this epoch may exist
	restarts int  // sessions in a row that failed before they were stable

	layout  layout.Record       // as the latest session found it
	steward *partitions.Steward // of the latest session, on the partition for strays

	replaceTimeout time.Duration // of the next try at replacing its consumer

	// While the lease is unclean, inherited is the last sequence that its dead
	// owners were given.
	unclean   bool
	inherited uint64
}

func newPartition(r *replica, l lease.Lease) *partition {
	return &partition{replica: r, lease: l, replaceTimeout: requestTimeout, unclean: l.Unclean > 0}
}

// serve consumes the partition until ctx ends. Whenever a session is in doubt it
// is replaced, just as a new owner would replace it.
func (p *partition) serve(ctx context.Context) {
	defer p.health.report(p.lease.Slot, nil)
	for delays := outageBackoff(); ctx.Err() == nil; wait.Sleep(ctx, delays.NextBackOff(), nil) {
		s, err := p.open(ctx)
		if err == nil {
			var reporting sync.WaitGroup
			reporting.Go(newReporter(s).run)
			err = p.watch(s)
			s.close()
			reporting.Wait()
		}
		switch {
		case ctx.Err() != nil:
		case mustStop(err):
			p.stop(err)
			return
		case s != nil && errors.Is(err, partitions.ErrStreamChanged):
			delays.Reset()
		case s != nil:
			p.noteRestart(err)
			if p.restarts == 1 {
				delays.Reset()
			}
		case errors.CodeOf(err) != errors.CodeLockExpired:
			p.health.report(p.lease.Slot, err)
		}
	}
}

func (p *partition) noteRestart(reason error) {
	p.restarts++
	p.metrics.restarts.Inc()
	p.Logger.Debug("replacing a consumer", "partition", p.lease.Slot, "reason", reason)
	if p.restarts >= unstableAfter {
		p.health.report(p.lease.Slot, errors.Transport(errors.Retryable, "",
			fmt.Errorf("partition %d has been restarted %d times in a row: %w", p.lease.Slot, p.restarts, reason)))
	}
}

// watch checks on a session once a second, and returns why the session cannot go on.
func (p *partition) watch(s *session) error {
	for began := time.Now(); ; {
		if time.Since(began) >= stableAfter {
			p.restarts = 0
		}
		if p.restarts < unstableAfter {
			p.health.report(p.lease.Slot, nil)
		}
		// All sessions check at the same instants, so that an idle process wakes
		// once for all of them. Two checks are at least half a period apart.
		wait.Sleep(s.ctx, checkEvery*3/2-(clock()+checkEvery/2)%checkEvery, nil)
		if s.ctx.Err() != nil {
			return context.Cause(s.ctx)
		}
		if err := s.check(); err != nil {
			return err
		}
		p.clearSuspects(s)
		if p.steward == nil {
			continue
		}
		switch err := p.steward.Look(s.ctx); {
		case errors.Is(err, partitions.ErrStreamChanged):
			return err
		case err != nil:
			p.Logger.Debug("cannot compare the partitions' layout with the stream", "error", err)
		}
	}
}

// open replaces the partition's consumer with one under a new name. That cuts
// off any earlier reader, and delivers every unacked command again, in order.
func (p *partition) open(ctx context.Context) (*session, error) {
	opening, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	reconnects := p.NATS.Stats().Reconnects
	stream, err := p.servers.Stream(opening)
	if err != nil {
		return nil, err
	}
	// PostgreSQL is the one that was admitted, but NATS may be another. If the check itself fails, commands need not wait for it.
	if err := relay.CheckEvents(opening, p.Pool, p.js, p.Namespace); errors.CodeOf(err) == errors.CodeInvalidState {
		return nil, err
	}
	if err := p.readLayout(opening, stream); err != nil {
		return nil, err
	}
	consumer, err := p.replaceConsumer(ctx, stream)
	if err != nil {
		return nil, err
	}
	if p.lease.Slot == p.layout.Partitions() {
		p.steward = p.servers.NewSteward(p.layout, partitions.Of(stream), consumer, p.Logger)
	}
	var suspectsThrough uint64
	if p.unclean && p.lease.Unclean >= suspectAfter && p.inherited > 0 && consumer.CachedInfo().NumPending > 0 {
		suspectsThrough = p.inherited
		p.Logger.Warn("earlier owners died on this partition; running their commands one at a time",
			"partition", p.lease.Slot, "deaths", p.lease.Unclean)
	}
	return openSession(ctx, p.replica, p.lease, stream.CachedInfo(), consumer, p.layout.Partitions(), reconnects, suspectsThrough)
}

// readLayout reads the layout, which is the lease's if the lease still holds afterwards. A layout that does
// not read what the stream now stores, as after NATS has lost its tail, is widened. That ends the lease.
func (p *partition) readLayout(ctx context.Context, stream jetstream.Stream) (err error) {
	p.layout, err = p.servers.Layout().Read(ctx)
	if err != nil || slices.Contains(p.layout.Whole, partitions.Of(stream)) {
		return err
	}
	if err := relay.CheckEpochs(ctx, p.Pool, p.js, p.Namespace); err != nil {
		return err
	}
	if err := p.servers.Widen(ctx, partitions.Of(stream)); err != nil {
		return err
	}
	return newerr.Lock(errors.CodeLockExpired, "", partitions.ErrStreamChanged)
}

// replaceConsumer gets twice the time after each try that ran out of it. A cluster makes
// such changes one by one, also for a client that has given up. If all partitions kept
// asking again sooner than it can answer them, none would ever get a consumer.
func (p *partition) replaceConsumer(ctx context.Context, stream jetstream.Stream) (consumer jetstream.Consumer, err error) {
	ctx, cancel := context.WithTimeout(ctx, p.replaceTimeout)
	defer cancel()
	err = p.removeConsumers(ctx, stream)
	if err == nil {
		consumer, err = pull.CreateConsumer(ctx, stream, p.layout.Filters(p.Namespace, p.lease.Slot), p.lease.Slot, p.lease.Epoch)
	}
	switch {
	case err == nil:
		p.replaceTimeout = requestTimeout
	case ctx.Err() != nil:
		p.replaceTimeout = min(2*p.replaceTimeout, maxReplaceTimeout)
	}
	return consumer, err
}

func (p *partition) removeConsumers(ctx context.Context, stream jetstream.Stream) error {
	consumers, err := broker.ListConsumers(ctx, stream)
	if err != nil {
		return err
	}
	// NATS is read before PostgreSQL, so a higher epoch in NATS cannot be a successor's.
	b := &pgx.Batch{}
	lease.Fence(&postgres.Calls{}, p.lease).Queue(b, p.db.schema)
	if err := p.db.send(ctx, "check the lease", b); err != nil {
		return err
	}
	anyOutdated := slices.ContainsFunc(consumers, p.isOutdated)
	earlier := slices.DeleteFunc(consumers, func(c broker.ConsumerName) bool { return c.Partition != p.lease.Slot || p.isOutdated(c) })
	for _, c := range earlier {
		if c.Epoch > p.lease.Epoch || c.Epoch == p.lease.Epoch && !p.opened {
			return relay.AheadError(c)
		}
	}
	p.opened = true
	for _, c := range earlier {
		if p.unclean && p.inherited == 0 {
			if consumer, err := stream.Consumer(ctx, c.Name); err == nil {
				p.inherited = consumer.CachedInfo().Delivered.Stream
			}
		}
	}
	if err := pull.DeleteConsumers(ctx, stream, earlier); err != nil || !anyOutdated {
		return err
	}
	return p.removeOutdated(ctx, stream)
}

// isOutdated reports whether a consumer was made under an earlier layout. It may read any partition's commands.
func (p *partition) isOutdated(c broker.ConsumerName) bool { return c.Epoch <= p.layout.Epoch }

// removeOutdated lets the replica's partitions take turns, or each of them would ask for every deletion.
func (p *partition) removeOutdated(ctx context.Context, stream jetstream.Stream) error {
	if err := p.clearing.Acquire(ctx, 1); err != nil {
		return broker.Classify("delete the consumers of an earlier layout", err)
	}
	defer p.clearing.Release(1)
	consumers, err := broker.ListConsumers(ctx, stream)
	if err != nil {
		return err
	}
	return pull.DeleteConsumers(ctx, stream, slices.DeleteFunc(consumers, func(c broker.ConsumerName) bool { return !p.isOutdated(c) }))
}

// clearSuspects resets the lease's count of deaths once this owner has survived
// the commands that the dead owners had taken.
func (p *partition) clearSuspects(s *session) {
	if !p.unclean || !s.source.Reached(p.inherited) {
		return
	}
	var survived bool
	p.dispatcher.input(func(sch *schedule, _ scheduler.Time) { survived = sch.ClearSuspects(s, p.inherited) })
	if survived {
		ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
		defer cancel()
		p.unclean = p.keeper.MarkProgress(ctx, p.lease) != nil
	}
}
