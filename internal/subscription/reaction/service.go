// Package reaction passes committed events on to reactions through the command
// stream, where the consumer treats them like any command.
package reaction

import (
	"context"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
)

// role is that of the lease which picks the one replica that feeds.
const role = "feeder"

// A Service is one replica's part in feeding the reactions.
type Service struct {
	feeder *feeder
	keeper *lease.Keeper
}

// New returns the service for a registry whose reactions are registered in the database.
func New(h *server.Host, registry *engine.Registry) (*Service, error) {
	store := Store{Pool: h.Pool, Schema: postgres.Schema(h.Namespace)}
	f, err := newFeeder(h, store)
	return &Service{feeder: f, keeper: lease.NewKeeper(h.Pool, store.Schema, lease.Config{
		Role: role, Slots: 1, Build: h.Build, Catalog: registry.Catalog(), Logger: h.Logger, Able: h.NATS.IsConnected,
	})}, err
}

// Run implements [server.Service].
func (s *Service) Run(ctx context.Context) error {
	defer s.feeder.client.Close()
	s.keeper.Run(ctx, s.feeder.run)
	return nil
}

// Alive implements [server.Service]. Each step has a time limit, so none can stick.
func (*Service) Alive() error { return nil }

// Ready implements [server.Service]. The consumer reports outages.
func (*Service) Ready() error { return nil }
