package broker

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// A ConsumerName is the name of one of Settle's consumers of the command stream, taken apart.
type ConsumerName struct {
	Name      string
	Partition int
	Epoch     int64 // of the lease under which the consumer was made
}

// NewConsumerName returns a name that the partition's other consumers have not had.
func NewConsumerName(partition int, epoch int64) string {
	return fmt.Sprintf("p%d_e%d_%s", partition, epoch, rand.Text()[:4])
}

// ParseConsumerName reports false for a consumer that is not Settle's.
func ParseConsumerName(name string) (_ ConsumerName, ok bool) {
	c := ConsumerName{Name: name}
	_, err := fmt.Sscanf(strings.ReplaceAll(name, "_", " "), "p%d e%d", &c.Partition, &c.Epoch)
	return c, err == nil
}

// ListConsumers returns Settle's consumers.
func ListConsumers(ctx context.Context, stream jetstream.Stream) ([]ConsumerName, error) {
	var ours []ConsumerName
	names := stream.ConsumerNames(ctx)
	for name := range names.Name() {
		if c, ok := ParseConsumerName(name); ok {
			ours = append(ours, c)
		}
	}
	return ours, Classify("list consumers", names.Err())
}
