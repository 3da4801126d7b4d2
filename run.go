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
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/server/service"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// Options configure [Run] and [New]. Only the two servers are required. Unless a field says
// otherwise, its zero value gives the default of the matching flag.
type Options struct {
	// PostgreSQL, as a URL or as a pool that stays yours to close. Leases are renewed
	// on connections of their own, which are opened with the settings of that pool.
	// If it has several hosts, give it target_session_attrs=read-write.
	DatabaseURL string
	Pool        *pgxpool.Pool

	// NATS, as a URL or as a connection that stays yours to close. Give yours
	// nats.MaxReconnects(-1), since Run fails once it is closed for good, and
	// nats.ReconnectBufSize(-1), so that nothing is sent late. Commands are
	// delivered to its inbox, so give it a nats.CustomInboxPrefix that producers
	// cannot read, such as "settle.inbox".
	NATSURL string
	NATS    *nats.Conn

	// NATSDomain is the JetStream domain of the streams, as behind a leaf node.
	// NATSAPIPrefix is the prefix under which the account imports JetStream's API. Set one at most.
	NATSDomain    string
	NATSAPIPrefix string

	Namespace string
	Build     string

	// Relay publishes the outbox from this process, so that no outbox-relay is
	// needed. Any number of processes may set it: one works, and the rest stand by.
	Relay bool

	// SkipMigrate only checks the schema and the streams, and creates nothing.
	SkipMigrate    bool
	Partitions     int
	Replicas       int // of each stream in NATS
	EventMaxAge    time.Duration
	StreamMaxBytes int64 // of each stream, for an account that requires a limit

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

// Run is [New] followed by [Service.Run].
func Run(ctx context.Context, app *App, options Options) error {
	s, err := New(app, options)
	if err != nil {
		return err
	}
	return s.Run(ctx)
}

func (o Options) consumer() (service.Consumer, error) {
	config, err := consumer.Config{
		MaxAttempts: o.MaxAttempts, BackoffInitial: o.BackoffInitial, BackoffMax: o.BackoffMax, Retry: o.Retry.forService(),
		HandlerTimeout: o.HandlerTimeout, DrainTimeout: o.DrainTimeout,
		MaxBody: o.MaxBody, CacheBytes: o.CacheBytes, RecordRejections: o.RecordRejections, InboxPrefix: o.InboxPrefix,
	}.Complete()
	policy := retention.Policy{
		Journal: timespec.Age(o.RetainJournal), Bodies: timespec.Age(o.RetainBodies), DeadLetters: timespec.Age(o.RetainDeadLetters),
	}
	return service.Consumer{Config: config, AutoRepair: o.AutoRepair, Retention: policy, Relay: o.Relay}, errors.Join(err, policy.Validate())
}

func (o Options) server() (server.Config, error) {
	namespace, err := wire.ParseNamespace(o.Namespace)
	api, apiErr := broker.ParseAPI(o.NATSDomain, o.NATSAPIPrefix)
	switch {
	case err != nil, apiErr != nil:
		err = errors.Join(err, apiErr)
	case (o.DatabaseURL == "") == (o.Pool == nil):
		err = errors.New("set one of Options.DatabaseURL and Options.Pool")
	case (o.NATSURL == "") == (o.NATS == nil):
		err = errors.New("set one of Options.NATSURL and Options.NATS")
	case o.Partitions < 0 || o.Partitions > broker.MaxPartitions:
		err = fmt.Errorf("the count of partitions must be from 1 to %d", broker.MaxPartitions)
	case o.Replicas < 0 || o.EventMaxAge < 0:
		err = errors.New("neither Options.Replicas nor Options.EventMaxAge may be negative")
	case o.StreamMaxBytes != 0 && o.StreamMaxBytes < broker.MinStreamBytes:
		err = fmt.Errorf("a limit in Options.StreamMaxBytes must be at least %d", broker.MinStreamBytes)
	default:
		err = server.CheckBuildID(o.Build)
	}
	if o.Build == "" {
		o.Build = server.BuildID()
	}
	return server.Config{
		Name: "settle", Build: o.Build, Logger: cmp.Or(o.Logger, slog.Default()),
		Servers: server.Servers{DatabaseURL: o.DatabaseURL, Pool: o.Pool, NATS: server.NATS{URL: o.NATSURL}, Conn: o.NATS, API: api},
		Streams: broker.Streams{Namespace: namespace, Partitions: o.Partitions, Replicas: o.Replicas, EventMaxAge: o.EventMaxAge, MaxBytes: o.StreamMaxBytes},
		Migrate: !o.SkipMigrate, OpsAddr: o.OpsAddr, Metrics: o.Metrics, OnReady: o.OnReady,
	}, err
}
