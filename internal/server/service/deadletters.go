package service

import (
	"context"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/server/host"
)

// deadLetters is the background service that exports the repair counts, and repairs if asked to.
func (c Consumer) deadLetters(ctx context.Context, h *host.Host) (host.Service, error) {
	letters := deadletter.New(deadletter.Config{
		Namespace: h.Namespace, Pool: h.Pool, NATS: h.NATS, HandlerTimeout: c.HandlerTimeout, MaxBody: c.MaxBody,
		Registry: LimitEvents(ctx, c.Registry, h.NATS, h.Namespace, c.MaxBody),
	})
	work := sideline(func(ctx context.Context) { <-ctx.Done() })
	if c.AutoRepair {
		work = letters.NewAutoRepairer(h.Build, h.Logger).Run
	}
	return work, h.Metrics.Register(letters.Collector())
}

// A sideline is a service that commands do not depend on, so it never fails a probe.
type sideline func(context.Context)

func (s sideline) Run(ctx context.Context) error {
	s(ctx)
	return nil
}

func (sideline) Alive() error { return nil }
func (sideline) Ready() error { return nil }
