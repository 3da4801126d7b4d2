package settle

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/retention"
	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server/host"
	"github.com/settle/settle/internal/server/service"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// Options configure [Run]. Only the two servers are required. Unless a field says
// otherwise, its zero value gives the default of the matching flag.
type Options struct {
	// PostgreSQL, as a URL or as a pool that stays yours to close.
	DatabaseURL string
	Pool        *pgxpool.Pool

	// NATS, as a URL or as a connection that stays yours to close. Give yours
	// nats.MaxReconnects(-1), since Run fails once it is closed for good, and
	// nats.ReconnectBufSize(-1), so that nothing is sent late. Commands are
	// delivered to its inbox, so give it a nats.CustomInboxPrefix that producers
	// cannot read, such as "settle.inbox".
	NATSURL string
	NATS    *nats.Conn

	Namespace string
	Build     string

	// Relay publishes the outbox from this process, so that no outbox-relay is
	// needed. Any number of processes may set it: one works, and the rest stand by.
	Relay bool

	// SkipMigrate only checks the schema and the streams, and creates nothing.
	SkipMigrate bool
	Partitions  int
	Replicas    int // of each stream in NATS
	EventMaxAge time.Duration

	MaxAttempts      int
	BackoffInitial   time.Duration
	BackoffMax       time.Duration
	HandlerTimeout   time.Duration
	DrainTimeout     time.Duration
	MaxBody          int
	CacheBytes       int64
	InboxPrefix      string
	RecordRejections bool // record and answer a business rejection, with no dead letter
	Retry            RetryFunc

	// AutoRepair applies conservative repairs to new dead letters, without approval.
	AutoRepair bool

	// The ages at which old records are pruned: at least an hour, or zero to keep
	// them for good. A command that has left the journal applies again if it is
	// sent again.
	RetainJournal     time.Duration
	RetainBodies      time.Duration
	RetainDeadLetters time.Duration

	// OpsAddr serves /healthz, /readyz and /metrics. If it is empty, no port is opened.
	OpsAddr string
	// Metrics, if set, takes Settle's metrics, for one call of Run. OpsAddr then
	// has /metrics only if this is a [prometheus.Gatherer] too, as a Registry is.
	Metrics prometheus.Registerer
	// Logger is [slog.Default] if nil.
	Logger *slog.Logger
	// OnReady, if set, is called once, when commands are first being consumed.
	OnReady func()
}

// Run consumes commands until ctx ends, finishes the work in hand, and returns
// nil. It waits for a server that is down, at start and later, and fails only
// for what waiting cannot cure. It reads no flags and handles no signals.
//
// It serves no console. To redrive dead letters, replay or rebuild, give the same
// App to [Main] in a second program.
func Run(ctx context.Context, app *App, options Options) error {
	config, err := options.host()
	if err != nil {
		return fmt.Errorf("settle: %w", err)
	}
	registry, err := engine.NewRegistry(app)
	if err != nil {
		return err
	}
	return host.Serve(ctx, config, service.Consumer{
		Registry: registry, Retry: options.Retry.forService(), Relay: options.Relay,
		AutoRepair: options.AutoRepair, Retention: options.retention(),
		MaxAttempts: options.MaxAttempts, BackoffInitial: options.BackoffInitial, BackoffMax: options.BackoffMax,
		HandlerTimeout: options.HandlerTimeout, DrainTimeout: options.DrainTimeout,
		MaxBody: options.MaxBody, CacheBytes: options.CacheBytes, RecordRejections: options.RecordRejections, InboxPrefix: options.InboxPrefix,
	}.Services()...)
}

func (o Options) retention() retention.Policy {
	return retention.Policy{
		Journal: timespec.Age(o.RetainJournal), Bodies: timespec.Age(o.RetainBodies), DeadLetters: timespec.Age(o.RetainDeadLetters),
	}
}

func (o Options) host() (host.Config, error) {
	namespace, err := wire.ParseNamespace(o.Namespace)
	switch {
	case err != nil:
	case (o.DatabaseURL == "") == (o.Pool == nil):
		err = errors.New("set one of Options.DatabaseURL and Options.Pool")
	case (o.NATSURL == "") == (o.NATS == nil):
		err = errors.New("set one of Options.NATSURL and Options.NATS")
	case o.Partitions < 0 || o.Partitions > broker.MaxPartitions:
		err = fmt.Errorf("the count of partitions must be from 1 to %d", broker.MaxPartitions)
	case min(o.Replicas, o.MaxAttempts, o.MaxBody) < 0 || o.CacheBytes < 0 ||
		min(o.EventMaxAge, o.BackoffInitial, o.BackoffMax, o.HandlerTimeout, o.DrainTimeout) < 0:
		err = errors.New("no option may be negative")
	case o.InboxPrefix != "" && !service.IsInboxPrefix(o.InboxPrefix):
		err = errors.New("the inbox prefix must be the start of a subject, such as _INBOX, with no wildcard")
	default:
		err = errors.Join(host.CheckBuildID(o.Build), o.retention().Validate())
	}
	if o.Build == "" {
		o.Build = host.BuildID()
	}
	return host.Config{
		Name: "settle", Build: o.Build, Logger: cmp.Or(o.Logger, slog.Default()),
		Servers: host.Servers{DatabaseURL: o.DatabaseURL, Pool: o.Pool, NATS: host.NATS{URL: o.NATSURL}, Conn: o.NATS},
		Streams: broker.Streams{Namespace: namespace, Partitions: o.Partitions, Replicas: o.Replicas, EventMaxAge: o.EventMaxAge},
		Migrate: !o.SkipMigrate, OpsAddr: o.OpsAddr, Metrics: o.Metrics, OnReady: o.OnReady,
	}, err
}
