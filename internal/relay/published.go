package relay

import (
	"context"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// Published returns the position up to which the event stream has had the events. No relay
// can publish one of those again from what it read earlier, unless NATS loses it.
func Published(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) (int64, error) {
	stream, err := js.Stream(ctx, namespace.EventStream())
	if err != nil {
		return 0, broker.Classify("look up stream "+namespace.EventStream(), err)
	}
	check, err := newStreamCheck(ctx, db, js, namespace, stream.CachedInfo())
	if err != nil {
		return 0, err
	}
	sequence, err := check.lastInPlace(ctx)
	return check.offset.positionAt(sequence), err
}
