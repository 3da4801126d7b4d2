package host

import (
	"context"

	"github.com/settle/settle/outbox"
)

// Relay is the [Factory] of the service that publishes the outbox.
func Relay(_ context.Context, h *Host) (Service, error) {
	return outbox.NewRelay(h.Pool, h.NATS, outbox.RelayOptions{
		Namespace: string(h.Namespace), Logger: h.Logger, Build: h.Build, Metrics: h.Metrics, EnsureStreams: h.EnsureStreams,
	})
}
