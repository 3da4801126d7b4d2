// Package relay publishes what transactions have left in the outbox.
//
// One relay holds the lease and the others stand by. A term is the time for which
// a relay holds it. During a term the relay runs one worker for each job, so that
// a failure with one kind of message never holds up another:
//
//	sequencer      gives the events in the outbox their positions
//	placed         takes up the positions that commits have given their own events
//	events         publishes events at those positions
//	forwarder      copies events to another destination
//	dead letters   keeps their stream equal to the unresolved ones
//	messages       turns commands into obligations, publishes everything else, and holds a key that is refused
//	feeder         turns events into obligations to reactions
//	sources        turns the messages of other streams into obligations to sources
//	sender         publishes obligations, and again if its sweep finds that NATS has lost them
//	holds          tries held keys again
//	schedule       moves due messages to the outbox
//	poller         wakes the workers that have work
//	watermarks     keeps scans away from deleted rows
package relay

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/telemetry"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// Config is outbox.RelayOptions, which documents it, and the timing.
type Config struct {
	Namespace     wire.Namespace
	API           broker.API
	Build         string
	Logger        *slog.Logger
	Metrics       prometheus.Registerer
	Publisher     Publisher
	EventTopic    func(event.Record) string
	EnsureStreams func(context.Context) error

	LeaseTTL      time.Duration // 0: lease.DefaultTTL
	CheckInterval time.Duration // how often an idle relay looks at its streams; 0: defaultCheckInterval
}

const defaultCheckInterval = 2 * time.Second

// A Relay publishes one namespace's outbox whenever it holds the lease.
type Relay struct {
	config   Config
	tracer   *telemetry.Tracer
	pool     *pgxpool.Pool
	schema   postgres.Schema
	conn     *nats.Conn          // nil without NATS
	js       jetstream.JetStream // nil without NATS
	log      *slog.Logger
	keeper   *lease.Keeper
	metrics  *metrics
	external Publisher // nil without Config.Publisher

	running atomic.Bool
	term    atomic.Pointer[term] // nil while standing by
}

// New checks the configuration and registers the metrics. It does no I/O.
func New(pool *pgxpool.Pool, conn *nats.Conn, config Config) (*Relay, error) {
	switch {
	case pool == nil:
		return nil, errors.New("the relay needs a PostgreSQL pool")
	case conn == nil && config.Publisher == nil:
		return nil, errors.New("the relay needs a NATS connection, a Publisher, or both")
	case config.EventTopic != nil && config.Publisher == nil:
		return nil, errors.New("the relay has an EventTopic and no Publisher to send events to")
	}
	config.CheckInterval = cmp.Or(config.CheckInterval, defaultCheckInterval)
	r := &Relay{
		config: config, pool: pool, schema: postgres.Schema(config.Namespace), conn: conn,
		log: cmp.Or(config.Logger, slog.Default()), tracer: telemetry.Global(),
	}
	var err error
	if conn != nil {
		r.js = config.API.Open(conn)
	}
	if config.Publisher != nil {
		r.external = isolate(config.Publisher)
	}
	r.keeper = lease.NewKeeper(pool, r.schema, lease.Config{
		Role: lease.RoleRelay, Slots: 1, Build: config.Build, Logger: r.log, TTL: config.LeaseTTL,
		Able: func() bool { return r.connected() == nil }, Trouble: r.trouble,
	})
	r.metrics, err = newMetrics(r)
	if err != nil {
		return nil, fmt.Errorf("register the relay's metrics: %w", err)
	}
	return r, nil
}

// Run works until ctx ends, and then returns nil. It rides out outages, and
// returns an error only if going on could publish something wrong.
func (r *Relay) Run(ctx context.Context) error {
	if !r.running.CompareAndSwap(false, true) {
		return errors.New("the relay is already running")
	}
	defer r.running.Store(false)
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	r.keeper.Run(ctx, func(ctx context.Context, l lease.Lease) {
		r.log.Info("relay is publishing", "epoch", l.Epoch)
		t := newTerm(r, l)
		r.term.Store(t)
		err := t.run(ctx)
		r.term.Store(nil)
		if isHalt(err) {
			stop(err)
			return
		}
		r.log.Info("relay has stopped publishing", "epoch", l.Epoch, "reason", err)
	})
	if err := context.Cause(ctx); isHalt(err) {
		return err
	}
	return nil
}

// Alive returns an error if only a restart can help. An outage is not such a case.
func (r *Relay) Alive() error {
	if r.conn != nil && r.conn.IsClosed() {
		return broker.Classify("relay", nats.ErrConnectionClosed)
	}
	if t := r.term.Load(); t != nil {
		return t.stuck(time.Now())
	}
	return nil
}

// Ready returns why the relay cannot work at the moment, or nil.
func (r *Relay) Ready() error {
	if !r.running.Load() {
		return errors.New("the relay is not running")
	}
	return cmp.Or(r.keeper.Err(), r.trouble())
}

// trouble returns why a relay that can renew its lease cannot publish, or nil.
func (r *Relay) trouble() error {
	if err := r.connected(); err != nil {
		return err
	}
	if t := r.term.Load(); t != nil {
		return t.health.err()
	}
	return r.keeper.Obstacle()
}

// connected returns an error if the relay should have a link to NATS and has none.
func (r *Relay) connected() error {
	if r.conn == nil || r.conn.IsConnected() {
		return nil
	}
	return broker.Classify("reach NATS", nats.ErrDisconnected)
}

// A haltError stops the relay for good.
type haltError struct{ error }

func (h haltError) Unwrap() error { return h.error }

func halt(format string, args ...any) error {
	return newerr.Repository(errors.CodeInvalidState, "", haltError{fmt.Errorf(format, args...)})
}

func isHalt(err error) bool {
	_, ok := errors.AsType[haltError](err)
	return ok
}
