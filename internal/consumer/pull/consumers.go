package pull

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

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

// ListConsumers returns Settle's consumers of the command stream.
func ListConsumers(ctx context.Context, stream jetstream.Stream) ([]ConsumerName, error) {
	var ours []ConsumerName
	names := stream.ConsumerNames(ctx)
	for name := range names.Name() {
		c := ConsumerName{Name: name}
		if _, err := fmt.Sscanf(strings.ReplaceAll(name, "_", " "), "p%d e%d", &c.Partition, &c.Epoch); err == nil {
			ours = append(ours, c)
		}
	}
	return ours, broker.Classify("list consumers", names.Err())
}

// CreateConsumer makes a consumer under a new name, which delivers every unacked
// command of a partition again, in order. Any earlier one must have been deleted.
func CreateConsumer(ctx context.Context, stream jetstream.Stream, filter string, partition int, epoch int64) (jetstream.Consumer, error) {
	consumer, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		Durable:       fmt.Sprintf("p%d_e%d_%s", partition, epoch, rand.Text()[:4]),
		FilterSubject: filter,
		AckPolicy:     jetstream.AckExplicitPolicy,
		AckWait:       ackWait,
		MaxAckPending: -1, // or one blocked aggregate's backlog would stall its neighbours
		MaxDeliver:    -1,
		MemoryStorage: true, // its state is thrown away at the first doubt, so the server need not keep writing it
	})
	return consumer, broker.Classify(fmt.Sprintf("create the consumer of partition %d", partition), broker.ExplainConsumerLimit(err))
}
