package relay

import (
	"context"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const reconcileAdvice = "Check that DATABASE_URL, NATS_URL and the namespace belong together. If PostgreSQL was restored from a backup, " +
	"recover it to a later point if you can. To see what is lost, and to go on without it, run `consumer reconcile`"

// CheckNotAhead returns a permanent invalid_state error, which says how to reconcile the two, if NATS holds
// a trace of commits that PostgreSQL has lost. Any other code means that the check could not be made.
func CheckNotAhead(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) error {
	if err := CheckEvents(ctx, db, js, namespace); err != nil {
		return err
	}
	return CheckEpochs(ctx, db, js, namespace)
}

// CheckEvents is the part of [CheckNotAhead] that fails if the event stream ends with events that PostgreSQL has not
// published. A stream that is behind or missing passes, and so do strays. It is safe to call while a relay is publishing.
func CheckEvents(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) error {
	stream, err := lookUpIfAny(ctx, js, namespace.EventStream())
	if stream == nil {
		return err
	}
	check, err := newStreamCheck(ctx, db, js, namespace, stream.CachedInfo())
	if err == nil {
		_, err = check.lastInPlace(ctx)
	}
	return err
}

// CheckEpochs is the part of [CheckNotAhead] that fails if a consumer is ahead. It must come before
// a lease is taken or the layout is changed: both raise epochs, and so would hide the fault.
func CheckEpochs(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) error {
	ahead, err := ConsumersAhead(ctx, db, js, namespace)
	if len(ahead) > 0 {
		return AheadError(ahead[0])
	}
	return err
}

// ConsumersAhead returns the command stream's consumers that are of an epoch which PostgreSQL has
// not reached. It reads NATS first, so that a consumer which is made meanwhile is not one.
func ConsumersAhead(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) ([]broker.ConsumerName, error) {
	stream, err := lookUpIfAny(ctx, js, namespace.CommandStream())
	if stream == nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	consumers, err := broker.ListConsumers(ctx, stream)
	if err != nil {
		return nil, err
	}
	epochs, err := lease.Epochs(ctx, db, postgres.Schema(namespace), lease.RoleConsumer)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(consumers, func(c broker.ConsumerName) bool { return c.Epoch <= epochs[c.Partition] }), nil
}

// AheadError says that PostgreSQL has lost the lease under which a consumer was made.
func AheadError(c broker.ConsumerName) error {
	return halt("NATS is ahead of PostgreSQL: the database has no record of the lease that made consumer %s, "+
		"nor of the commands acked since. "+reconcileAdvice, c.Name)
}

// lookUpIfAny returns neither a stream nor an error if there is no such stream.
func lookUpIfAny(ctx context.Context, js jetstream.JetStream, name string) (jetstream.Stream, error) {
	stream, err := broker.LookUp(ctx, js, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, nil
	}
	return stream, broker.Classify("look up stream "+name, err)
}
