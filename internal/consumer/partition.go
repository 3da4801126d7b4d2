package consumer

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// ackWait can be long because nothing relies on it: a new consumer gets
	// everything unacked at once.
	ackWait = time.Hour

	// suspectAfter is how many owners in a row must die on a partition before
	// the commands that they had taken are run one at a time.
	suspectAfter = 2

	// openTimeout bounds the opening of a session. A JetStream request that
	// meets a leader election is never answered.
	openTimeout = 3 * time.Second
)

// A partition is one term of ownership, served by one session after another.
type partition struct {
	lease  lease.Lease
	opened bool // a consumer of this epoch may exist

	// While the lease is unclean, inherited is the last sequence that its dead
	// owners were given.
	unclean   bool
	inherited uint64
}

// serve consumes a partition until ctx ends. Whenever a session is in doubt it
// is replaced, just as a new owner would replace it.
func (r *Runner) serve(ctx context.Context, l lease.Lease) {
	p := &partition{lease: l, unclean: l.Unclean > 0}
	defer r.troubles.set(l.Slot, nil)
	for delays := newOutageSchedule(); ; {
		began := time.Now()
		s, err := r.openSession(ctx, p)
		if err == nil {
			r.troubles.set(l.Slot, nil)
			err = s.feed(ctx)
			s.close()
		}
		switch {
		case ctx.Err() != nil:
			return
		case mustStop(err):
			r.stop(err)
			return
		case s == nil && errors.CodeOf(err) != errors.CodeLockExpired:
			r.troubles.set(l.Slot, err)
		case s != nil:
			r.metrics.restarts.Inc()
			r.log.Debug("replacing a consumer", "partition", l.Slot, "reason", err)
			if time.Since(began) > delays.MaxInterval {
				delays.Reset()
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(delays.NextBackOff()):
		}
	}
}

// mustStop reports whether going on would do harm, and only an operator can help.
func mustStop(err error) bool {
	d := errors.Describe(err)
	return d.Code == errors.CodeInvalidState || d.Code == errors.CodeTransport && d.Class == errors.Permanent
}

// openSession replaces the partition's consumer with one under a new name. That
// cuts off any earlier reader, and delivers every unacked command again, in order.
func (r *Runner) openSession(ctx context.Context, p *partition) (*session, error) {
	opening, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	reconnects := r.config.NATS.Stats().Reconnects
	stream, err := r.js.Stream(opening, r.config.Namespace.CommandStream())
	if err != nil {
		return nil, broker.Classify("look up the command stream", err)
	}
	if err := (broker.Streams{Namespace: r.config.Namespace, Partitions: r.partitions}).CheckConfig(stream.CachedInfo().Config); err != nil {
		return nil, err
	}
	// If the check itself fails, the relay will make it: commands need not wait for the event stream.
	if err := relay.CheckNotAhead(opening, r.config.Pool, r.js, r.config.Namespace); errors.CodeOf(err) == errors.CodeInvalidState {
		return nil, err
	}
	if err := r.removeConsumers(opening, stream, p); err != nil {
		return nil, err
	}
	consumer, err := stream.CreateConsumer(opening, jetstream.ConsumerConfig{
		Durable:       newConsumerName(p.lease),
		FilterSubject: r.config.Namespace.PartitionFilter(p.lease.Slot, r.partitions),
		AckPolicy:     jetstream.AckExplicitPolicy,
		AckWait:       ackWait,
		MaxAckPending: -1, // or one blocked aggregate's backlog would stall its neighbours
		MaxDeliver:    -1,
		MemoryStorage: true, // its state is thrown away at the first doubt, so the server need not keep writing it
	})
	if err != nil {
		return nil, broker.Classify("create a consumer", err)
	}
	return r.newSession(ctx, p, consumer, reconnects)
}

func (r *Runner) removeConsumers(ctx context.Context, stream jetstream.Stream, p *partition) error {
	consumers, err := listConsumers(ctx, stream)
	if err != nil {
		return err
	}
	// NATS is read before PostgreSQL, so a higher epoch there cannot be a successor's.
	if err := r.checkOwnership(ctx, p.lease); err != nil {
		return err
	}
	var earlier []string
	for _, c := range consumers {
		if c.slot != p.lease.Slot {
			continue
		}
		if c.epoch > p.lease.Epoch || c.epoch == p.lease.Epoch && !p.opened {
			return r.aheadError(c)
		}
		earlier = append(earlier, c.name)
	}
	p.opened = true
	for _, name := range earlier {
		if p.unclean && p.inherited == 0 {
			consumer, err := stream.Consumer(ctx, name)
			if err == nil {
				p.inherited = consumer.CachedInfo().Delivered.Stream
			}
		}
		if err := stream.DeleteConsumer(ctx, name); err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) {
			return broker.Classify("delete an earlier consumer", err)
		}
	}
	return nil
}

func (r *Runner) checkOwnership(ctx context.Context, l lease.Lease) error {
	b := &pgx.Batch{}
	lease.Fence(b, r.schema, l)
	return postgres.Classify("check the lease", r.config.Pool.SendBatch(ctx, b).Close())
}

// watchSuspects clears the lease's count of deaths once this owner has outlived
// what the others had taken.
func (s *session) watchSuspects(ctx context.Context) {
	p := s.partition
	if !p.unclean {
		return
	}
	if s.lastSeq.Load() < p.inherited && !s.caughtUp.Load() || !s.runner.scheduler.outlived(s, p.inherited) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	p.unclean = s.runner.keeper.MarkProgress(ctx, p.lease) != nil
}
