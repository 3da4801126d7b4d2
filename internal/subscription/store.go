package subscription

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/consumer/policy"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// SQLSTATEs, and classes of them.
const (
	classConstraint   = "23"
	classBadStatement = "42" // syntax errors, and missing tables and grants
	stateNoPrivilege  = "42501"
	stateCancelled    = "57014"
	stateNotReady     = "55000"
	stateLockTimeout  = "55P03"
	classInternal     = "XX"
)

// A Store is a namespace's subscriptions, as one build sees them.
type Store struct {
	Pool     *pgxpool.Pool
	Schema   postgres.Schema
	Registry *engine.Registry

	// The rest may be zero.
	Build     string
	Logger    *slog.Logger
	Policy    policy.Policy                       // for events that fail
	Timeout   time.Duration                       // for a model's function, and for each of its statements
	JetStream func() (jetstream.JetStream, error) // called only to take over from schema version 1
}

func (s Store) log() *slog.Logger { return cmp.Or(s.Logger, slog.New(slog.DiscardHandler)) }

func (s Store) timeout() time.Duration { return cmp.Or(s.Timeout, storageTimeout) }

func (s Store) policy() policy.Policy {
	return cmp.Or(s.Policy, policy.Policy{MaxAttempts: 1, BackoffInitial: time.Second, BackoffMax: time.Minute})
}

// Models lists this build's read models.
func (s Store) Models() []*engine.Subscriber {
	return slices.DeleteFunc(slices.Clone(s.Registry.Subscribers()), func(m *engine.Subscriber) bool { return m.Kind == engine.Reaction })
}

// fingerprint returns that of this build's declaration of a name, or "".
func (s Store) fingerprint(name string) string {
	if s.Registry == nil || s.Registry.Subscriber(name) == nil {
		return ""
	}
	return s.Registry.Subscriber(name).Fingerprint
}

// checkModel fails unless the database has a read model of that name.
func (s Store) checkModel(ctx context.Context, name string) error {
	all, err := s.copiesOf(ctx, s.Pool, wire.Printable(name, wire.MaxIDBytes))
	if err == nil && len(all) == 0 {
		return noSuchModel(name)
	}
	return err
}

func noSuchModel(name string) error {
	return newerr.Repository(errors.CodeNotFound, "", fmt.Errorf("there is no read model %.80q", name))
}

func (s Store) transact(ctx context.Context, op string, work func(pgx.Tx) error) error {
	var failure error // pgx would report a failed rollback in its place
	err := pgx.BeginTxFunc(ctx, s.Pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		failure = work(tx)
		return failure
	})
	return classify(op, cmp.Or(failure, err))
}

// classify is postgres.Classify for statements that the application has
// written. A missing table or grant is then a mistake to report, not an outage to
// wait out, and the server's detail says which row or view is in the way.
func classify(op string, err error) error {
	server, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || errors.CodeOf(err) != errors.CodeOther {
		return postgres.Classify(op, err)
	}
	if server.Detail != "" {
		err = fmt.Errorf("%w: %s", err, server.Detail)
	}
	if isBadStatement(err) {
		return newerr.Storage(errors.Permanent, op, err)
	}
	return postgres.Classify(op, err)
}

func isBadStatement(err error) bool { return strings.HasPrefix(postgres.State(err), classBadStatement) }

func breaksConstraint(err error) bool { return strings.HasPrefix(postgres.State(err), classConstraint) }
