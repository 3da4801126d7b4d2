package consumer

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/wire/broker"
)

// A consumerName is the name of one of our durable consumers, taken apart.
type consumerName struct {
	name  string
	slot  int
	epoch int64
}

func newConsumerName(l lease.Lease) string {
	return fmt.Sprintf("p%d_e%d_%s", l.Slot, l.Epoch, rand.Text()[:4])
}

func listConsumers(ctx context.Context, stream jetstream.Stream) ([]consumerName, error) {
	var ours []consumerName
	names := stream.ConsumerNames(ctx)
	for name := range names.Name() {
		c := consumerName{name: name}
		if _, err := fmt.Sscanf(strings.ReplaceAll(name, "_", " "), "p%d e%d", &c.slot, &c.epoch); err == nil {
			ours = append(ours, c)
		}
	}
	return ours, broker.Classify("list consumers", names.Err())
}

// checkEpochs returns an error if a consumer is of an epoch that PostgreSQL has
// not reached. It must run before any lease is taken: that raises the epoch, so
// enough restarts would hide the fault.
func (r *Runner) checkEpochs(ctx context.Context, stream jetstream.Stream) error {
	consumers, err := listConsumers(ctx, stream)
	if err != nil {
		return err
	}
	epochs, err := lease.Epochs(ctx, r.config.Pool, r.schema, lease.RoleConsumer)
	if err != nil {
		return err
	}
	for _, c := range consumers {
		if c.epoch > epochs[c.slot] {
			return r.aheadError(c)
		}
	}
	return nil
}

func (r *Runner) aheadError(c consumerName) error {
	return newerr.Repository(errors.CodeInvalidState, "", fmt.Errorf(
		"NATS is ahead of PostgreSQL: the database has no record of the lease that made consumer %s. "+
			"If it was restored or replaced, the commands acked since are not in it. "+
			"To go on without them, delete the consumers of stream %s and start again; see docs/operations.md",
		c.name, r.config.Namespace.CommandStream()))
}
