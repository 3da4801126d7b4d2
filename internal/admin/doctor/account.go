package doctor

import (
	"context"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire/broker"
)

// account compares the limits of the NATS account with the streams as they are, or as migrate would create them.
func (e *exam) account(ctx context.Context) (string, error) {
	commands := broker.Streams{Namespace: e.Namespace, Replicas: broker.ClusterReplicas}.Commands()
	at := slices.IndexFunc(e.streams, func(info *jetstream.StreamInfo) bool { return info.Config.Name == commands.Name })
	if at >= 0 {
		commands = e.streams[at].Config
	}
	err := broker.CheckConsumerRoom(ctx, e.js, commands, broker.PartitioningOf(commands).Count)
	switch {
	case errors.IsRetryable(err):
		e.found(Warning, "Let this user publish to that subject.", "%v", err)
		return "", nil
	case err != nil:
		e.found(Problem, "Until then consumers refuse to start, and those that run may leave partitions unread.", "%v", err)
	}
	limits, err := broker.AccountLimits(ctx, e.js, commands.Replicas)
	if limits.MaxBytesRequired && len(e.streams) < streamCount {
		e.found(Problem, "Run `consumer migrate --stream-max-bytes BYTES`, with what each of the three streams may hold.",
			"the account requires max_bytes of a new stream")
	}
	if limits.MaxStreams > 0 && limits.MaxStreams < streamCount {
		e.found(Problem, "Raise the account's max_streams.", "the account allows %d streams, and Settle needs %d", limits.MaxStreams, streamCount)
	}
	return "its limits leave room for the streams and a consumer for each partition", err
}
