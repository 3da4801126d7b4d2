package pull

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire/broker"
)

// ackWait can be long because nothing relies on it: a new consumer gets
// everything unacked at once.
const ackWait = time.Hour

// A ConsumerName is the name of one of Settle's durable consumers, taken apart.
type ConsumerName struct {
	Name      string
	Partition int
	Epoch     int64 // of the lease under which the consumer was made
}

// ParseConsumerName reports false for a consumer that is not Settle's.
func ParseConsumerName(name string) (_ ConsumerName, ok bool) {
	c := ConsumerName{Name: name}
	_, err := fmt.Sscanf(strings.ReplaceAll(name, "_", " "), "p%d e%d", &c.Partition, &c.Epoch)
	return c, err == nil
}

// ListConsumers returns Settle's consumers of the command stream.
func ListConsumers(ctx context.Context, stream jetstream.Stream) ([]ConsumerName, error) {
	var ours []ConsumerName
	names := stream.ConsumerNames(ctx)
	for name := range names.Name() {
		if c, ok := ParseConsumerName(name); ok {
			ours = append(ours, c)
		}
	}
	return ours, broker.Classify("list consumers", names.Err())
}

// CreateConsumer makes a consumer under a new name, which delivers every unacked
// command of a partition again, in order. Any earlier one must have been deleted.
func CreateConsumer(ctx context.Context, stream jetstream.Stream, filters []string, partition int, epoch int64) (jetstream.Consumer, error) {
	config := jetstream.ConsumerConfig{
		Durable:       fmt.Sprintf("p%d_e%d_%s", partition, epoch, rand.Text()[:4]),
		AckPolicy:     jetstream.AckExplicitPolicy,
		AckWait:       ackWait,
		MaxAckPending: -1, // or one blocked aggregate's backlog would stall its neighbours
		MaxDeliver:    -1,
		MemoryStorage: true, // its state is thrown away at the first doubt, so the server need not keep writing it
	}
	if len(filters) == 1 {
		config.FilterSubject = filters[0]
	} else {
		config.FilterSubjects = filters
	}
	consumer, err := stream.CreateConsumer(ctx, config)
	return consumer, broker.Classify(fmt.Sprintf("create the consumer of partition %d", partition), broker.ExplainConsumerLimit(err))
}

// DeleteConsumers deletes those of the consumers that still exist. Their commands stay in the stream.
func DeleteConsumers(ctx context.Context, stream jetstream.Stream, consumers []ConsumerName) error {
	for _, c := range consumers {
		if err := stream.DeleteConsumer(ctx, c.Name); err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) {
			return broker.Classify("delete an earlier consumer", err)
		}
	}
	return nil
}
