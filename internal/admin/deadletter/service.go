// Package deadletter is what an operator does with dead letters. The command
// line and the console are thin layers over its [Service].
//
//	filter.go    says which letters
//	list.go      lists them, and groups them by cause
//	show.go      returns all that is known of one letter, and the next step (advice.go)
//	operation.go runs a redrive, repair or discard (request.go) and reports on it (report.go)
//	selection.go chooses the letters, and leaves out those that would overtake (backlog.go)
//	dryrun.go    runs them without writing, on states held in memory (session.go)
//	propose.go   asks package repair for edits, and tries each
//	commit.go    writes the changes, a page at a time
//	identity.go  keeps copies of one command from applying twice
//	wait.go      waits for the verdicts of redrives
//	job.go       keeps the record of an operation that runs in the background
//	auto.go      repairs new letters in the background
//
// A redrive is a row in dead_letter_actions, which holds what is to run, and an
// outbox message that carries only the row's token. The consumer resolves or
// reopens the letter in the commit that decides it.
//
// An error with the code invalid or too_large is the caller's mistake.
package deadletter

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

const defaultHandlerTimeout = 30 * time.Second

// ErrNotFound means that no dead letter has the id.
var ErrNotFound = errors.New("no such dead letter")

// Config describes a Service. Pool and Registry are required.
type Config struct {
	Namespace wire.Namespace
	Pool      *pgxpool.Pool
	Registry  *engine.Registry

	// NATS, if set, wakes the relay after a redrive, which otherwise waits for its poll.
	NATS *nats.Conn

	// Dry runs keep to the consumer's limits. Zero values give its defaults.
	HandlerTimeout time.Duration
	MaxBody        int
}

// A Service works on the dead letters of one namespace. Goroutines may share it.
type Service struct {
	config Config
	schema postgres.Schema
}

// New returns a Service.
func New(config Config) *Service {
	config.Namespace = cmp.Or(config.Namespace, wire.DefaultNamespace)
	config.HandlerTimeout = cmp.Or(config.HandlerTimeout, defaultHandlerTimeout)
	config.MaxBody = cmp.Or(config.MaxBody, wire.DefaultMaxBody)
	return &Service{config: config, schema: postgres.Schema(config.Namespace)}
}

// newSearch returns a batch whose statements are planned for their arguments:
// whether a filter matches three letters or a million decides the best index.
func newSearch() *pgx.Batch {
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('plan_cache_mode', 'force_custom_plan', true), set_config('jit', 'off', true)`)
	return b
}

func (s *Service) send(ctx context.Context, op string, b *pgx.Batch) error {
	return postgres.Classify(op, s.config.Pool.SendBatch(ctx, b).Close())
}
