package service

import (
	"context"

	"github.com/settle/settle/internal/server/host"
	"github.com/settle/settle/internal/subscription/feeder"
)

func (c Consumer) feeder(ctx context.Context, h *host.Host) (host.Service, error) {
	return feeder.New(ctx, h, c.Registry)
}
