package service

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/admin/retention"
	"github.com/settle/settle/internal/server/host"
	"github.com/settle/settle/internal/wire"
)

// Pruner applies the consumer's retention, and keeps what its read models and
// reactions have still to be given.
func (c Consumer) Pruner(namespace wire.Namespace, pool *pgxpool.Pool, conn *nats.Conn) (retention.Pruner, error) {
	js, err := jetstream.New(conn)
	p := retention.Pruner{Pool: pool, JetStream: js, Namespace: namespace, Policy: c.Retention}
	for _, s := range c.Registry.Subscribers() {
		p.Subscriptions = append(p.Subscriptions, s.Name)
	}
	return p, err
}

func (c Consumer) retention(_ context.Context, h *host.Host) (host.Service, error) {
	pruner, err := c.Pruner(h.Namespace, h.Pool, h.NATS)
	if err != nil {
		return nil, err
	}
	return retention.NewService(pruner, h.Build, h.Logger, h.Metrics)
}
