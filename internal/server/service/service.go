// Package service says what a consumer process runs, whether `run`, `dev` or
// settle.Run started it. It is apart from package server so that outbox-relay
// does not link the consumer.
package service

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/retention"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/subscription/follower"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// Retry chooses between another attempt, after a delay, and a dead letter.
type Retry = func(err error, attempt int, proposed time.Duration) (delay time.Duration, retry bool)

// Consumer holds the settings of a consumer process. The tags make them flags,
// and zero values give the defaults. The [server.Host] supplies the connections,
// the namespace, the build, the logger and the metrics.
type Consumer struct {
	consumer.Config `embed:""`

	AutoRepair bool             `group:"Commands" help:"Apply conservative repairs to new dead letters, without approval."`
	Retention  retention.Policy `embed:""`
	Relay      bool             `kong:"-"` // publish the outbox from this process too
}

// Services lists the process's background services. They stop in reverse order,
// so the relay still publishes what the consumer commits while it drains.
func (c Consumer) Services() []server.Factory {
	var services []server.Factory
	if c.Relay {
		services = append(services, server.Relay)
	}
	services = append(services, c.readModels)
	services = append(services, c.consumer, c.deadLetters)
	if !c.Retention.Off() {
		services = append(services, c.retention)
	}
	return services
}

// readModels also registers the reactions. A build without read models needs it too, to take over from one with some.
func (c *Consumer) readModels(ctx context.Context, h *server.Host) (server.Service, error) {
	config, err := c.Complete()
	if err != nil {
		return nil, err
	}
	models, err := follower.New(ctx, h, subscription.Store{
		Pool: h.Pool, Schema: postgres.Schema(h.Namespace), Registry: c.Registry, Build: h.Build, Logger: h.Logger, Timeout: config.HandlerTimeout,
		Policy:    policy.Policy{MaxAttempts: config.MaxAttempts, BackoffInitial: config.BackoffInitial, BackoffMax: config.BackoffMax},
		JetStream: func() (jetstream.JetStream, error) { return h.JetStream(), nil },
	})
	c.Standby = models
	return models, err
}

// Admit is for [server.Config]. It refuses a database whose events this build would misread.
func (c Consumer) Admit(ctx context.Context, h *server.Host) error { return c.releases(h).Admit(ctx) }

func (c Consumer) releases(h *server.Host) releases.Store {
	return releases.Store{DB: h.Pool, Schema: postgres.Schema(h.Namespace), Registry: c.Registry}
}

func (c *Consumer) consumer(ctx context.Context, h *server.Host) (server.Service, error) {
	if err := c.releases(h).Start(ctx); err != nil {
		return nil, err
	}
	config := c.Config
	config.Namespace, config.Pool, config.NATS, config.API = h.Namespace, h.Pool, h.NATS, h.API
	config.Build, config.Logger, config.Metrics = h.Build, h.Logger, h.Metrics
	return consumer.New(config)
}

// deadLetters exports the repair counts, and repairs new letters if AutoRepair is set.
func (c Consumer) deadLetters(ctx context.Context, h *server.Host) (server.Service, error) {
	letters := deadletter.New(deadletter.Config{
		Namespace: h.Namespace, Pool: h.Pool, NATS: h.NATS, HandlerTimeout: c.HandlerTimeout, MaxBody: c.MaxBody,
		Registry: LimitEvents(ctx, c.Registry, h.JetStream(), h.Namespace, c.MaxBody),
	})
	work := background(func(ctx context.Context) { <-ctx.Done() })
	if c.AutoRepair {
		work = letters.NewAutoRepairer(h.Build, h.Logger).Run
	}
	return work, h.Metrics.Register(letters.Collector())
}

func (c Consumer) retention(_ context.Context, h *server.Host) (server.Service, error) {
	pruner := Pruner(c.Registry, c.Retention, h.Namespace, h.Pool, h.JetStream())
	return retention.NewService(pruner, h.Build, h.Logger, h.Metrics)
}

// Pruner returns a pruner that keeps whatever the registry's read models and
// reactions have not received yet.
func Pruner(registry *engine.Registry, keep retention.Policy, namespace wire.Namespace, pool *pgxpool.Pool, js jetstream.JetStream) retention.Pruner {
	p := retention.Pruner{Pool: pool, JetStream: js, Namespace: namespace, Policy: keep}
	for _, s := range registry.Subscribers() {
		p.Subscriptions = append(p.Subscriptions, s.Name)
	}
	return p
}

// LimitEvents returns a copy of registry whose limit on events follows from the
// limit on bodies and from the limits of NATS. The handle may be nil.
func LimitEvents(ctx context.Context, registry *engine.Registry, js jetstream.JetStream, namespace wire.Namespace, maxBody int) *engine.Registry {
	limited := *registry
	limited.MaxEventBytes = broker.MaxEventBytes(ctx, js, namespace, cmp.Or(maxBody, wire.DefaultMaxBody))
	return &limited
}

// A background service is one that commands do not depend on, so it never fails a probe.
type background func(context.Context)

func (b background) Run(ctx context.Context) error {
	b(ctx)
	return nil
}

func (background) Alive() error { return nil }
func (background) Ready() error { return nil }
