package broker

import (
	"context"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/wire"
)

// MaxEventBytes returns the limit on an event's data. An event may be a little
// larger than the largest command, and must fit the server and the event stream,
// since one that NATS refused would hold up all later ones. A nil js, or a
// stream that cannot be looked up, sets no limit of its own.
func MaxEventBytes(ctx context.Context, js jetstream.JetStream, namespace wire.Namespace, maxBody int) int {
	limit := maxBody + wire.HeaderRoom
	if js == nil {
		return limit
	}
	largest := int(js.Conn().MaxPayload())
	if events, err := LookUp(ctx, js, namespace.EventStream()); err == nil && events.CachedInfo().Config.MaxMsgSize > 0 {
		largest = min(largest, int(events.CachedInfo().Config.MaxMsgSize))
	}
	return min(limit, max(largest-wire.HeaderRoom, largest/2))
}
