package server

import (
	"context"

	"github.com/settle/settle/internal/relay"
)

// Relay is the [Factory] of the service that publishes the outbox.
func Relay(_ context.Context, h *Host) (Service, error) {
	return relay.New(h.Pool, h.NATS, relay.Config{
		Namespace: h.Namespace, API: h.API, Logger: h.Logger, Build: h.Build, Metrics: h.Metrics, EnsureStreams: h.EnsureStreams,
	})
}
