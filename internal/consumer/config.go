package consumer

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/wire"
)

// Defaults of [Config].
const (
	DefaultMaxAttempts    = 10
	DefaultBackoffInitial = 200 * time.Millisecond
	DefaultBackoffMax     = 30 * time.Second
	DefaultHandlerTimeout = 30 * time.Second
	DefaultCacheBytes     = 32 << 20
	DefaultDrainTimeout   = time.Second
)

// Config describes a Runner. Pool, NATS and Registry are required.
type Config struct {
	Namespace wire.Namespace
	Pool      *pgxpool.Pool
	NATS      *nats.Conn
	Registry  *engine.Registry
	Build     string
	Logger    *slog.Logger
	Metrics   prometheus.Registerer

	MaxAttempts    int
	BackoffInitial time.Duration
	BackoffMax     time.Duration
	HandlerTimeout time.Duration

	// Retry, if set, has the last word on a retryable failure that has attempts
	// left: when to try again, or that it is dead-lettered now.
	Retry func(err error, attempt int, proposed time.Duration) (delay time.Duration, retry bool)

	// RecordRejections answers business rejections without dead-lettering them.
	RecordRejections bool

	MaxBody     int
	InboxPrefix string
	CacheBytes  int64

	// DrainTimeout is how long a partition that is being given up waits for its
	// commits. Handlers are not waited for: the next owner runs them again.
	DrainTimeout time.Duration

	// LeaseTTL must be the same for every replica. See lease.Config.
	LeaseTTL time.Duration
}

func (c Config) withDefaults() (Config, error) {
	c.Namespace = cmp.Or(c.Namespace, wire.DefaultNamespace)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.Build = wire.Printable(cmp.Or(c.Build, "unknown"), wire.MaxNameBytes)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, DefaultMaxAttempts)
	c.BackoffInitial = cmp.Or(c.BackoffInitial, DefaultBackoffInitial)
	c.BackoffMax = cmp.Or(c.BackoffMax, max(DefaultBackoffMax, c.BackoffInitial))
	c.HandlerTimeout = cmp.Or(c.HandlerTimeout, DefaultHandlerTimeout)
	c.MaxBody = cmp.Or(c.MaxBody, wire.DefaultMaxBody)
	c.InboxPrefix = cmp.Or(c.InboxPrefix, wire.DefaultInboxPrefix)
	c.CacheBytes = cmp.Or(c.CacheBytes, DefaultCacheBytes)
	c.DrainTimeout = cmp.Or(c.DrainTimeout, DefaultDrainTimeout)
	switch {
	case c.Pool == nil || c.NATS == nil || c.Registry == nil:
		return c, errors.New("a runner needs a pool, a NATS connection and a registry")
	case c.MaxAttempts < 0 || c.MaxBody < 0 || c.CacheBytes < 0 || min(c.BackoffInitial, c.HandlerTimeout, c.DrainTimeout) < 0:
		return c, errors.New("attempts, sizes and durations must be positive")
	case c.BackoffMax < c.BackoffInitial:
		return c, fmt.Errorf("the maximum backoff, %s, is below the initial one, %s", c.BackoffMax, c.BackoffInitial)
	}
	return c, nil
}
