package service

import (
	"context"

	"github.com/settle/settle/internal/feeder"
	"github.com/settle/settle/internal/host"
)

func (c Consumer) feeder(ctx context.Context, h *host.Host) (host.Service, error) {
	return feeder.New(ctx, h, c.Registry)
}
