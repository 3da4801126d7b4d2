package pull

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire/broker"
)

// ackWait can be long because nothing relies on it: a new consumer gets
// everything unacked at once.
const ackWait = time.Hour

// CreateConsumer makes a consumer under a new name, which delivers every unacked
// command of a partition again, in order. Any earlier one must have been deleted.
func CreateConsumer(ctx context.Context, stream jetstream.Stream, filters []string, partition int, epoch int64) (jetstream.Consumer, error) {
	config := jetstream.ConsumerConfig{
		Durable:       broker.NewConsumerName(partition, epoch),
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
func DeleteConsumers(ctx context.Context, stream jetstream.Stream, consumers []broker.ConsumerName) error {
	for _, c := range consumers {
		if err := stream.DeleteConsumer(ctx, c.Name); err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) {
			return broker.Classify("delete an earlier consumer", err)
		}
	}
	return nil
}
