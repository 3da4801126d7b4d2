// Package service says what a consumer process runs, whether `run`, `dev` or
// settle.Run started it.
package service

import (
	"cmp"
	"context"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/internal/admin/retention"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server/host"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// Retry chooses between another attempt, after a delay, and a dead letter.
type Retry = func(err error, attempt int, proposed time.Duration) (delay time.Duration, retry bool)

// Consumer holds a consumer's settings. Zero values give the defaults.
type Consumer struct {
	Registry *engine.Registry
	Retry    Retry

	MaxAttempts      int
	BackoffInitial   time.Duration
	BackoffMax       time.Duration
	HandlerTimeout   time.Duration
	DrainTimeout     time.Duration
	MaxBody          int
	CacheBytes       int64
	RecordRejections bool
	InboxPrefix      string

	AutoRepair bool
	Retention  retention.Policy
	Relay      bool // publish the outbox from this process too
}

// Services lists the process's background services. They stop last first, so
// the relay is still there for what the runner commits while it drains.
func (c Consumer) Services() []host.Factory {
	var services []host.Factory
	if c.Relay {
		services = append(services, host.Relay)
	}
	if len(c.Registry.Subscribers()) > 0 {
		services = append(services, c.feeder)
	}
	services = append(services, c.runner, c.deadLetters)
	if !c.Retention.Off() {
		services = append(services, c.retention)
	}
	return services
}

// LimitEvents returns a copy of registry whose limit on events follows from the
// limit on bodies and from the limits of NATS. Conn may be nil.
func LimitEvents(ctx context.Context, registry *engine.Registry, conn *nats.Conn, namespace wire.Namespace, maxBody int) *engine.Registry {
	limited := *registry
	limited.MaxEventBytes = broker.MaxEventBytes(ctx, conn, namespace, cmp.Or(maxBody, wire.DefaultMaxBody))
	return &limited
}
