// Package eventstore keeps streams of events in PostgreSQL.
//
// It works on the consumer's tables, beside a consumer or without one, inside a
// transaction of your own: [Store.Append] adds to several streams atomically,
// each at an expected version, and [Store.Load] reads one back. Appended events
// are queued for the relay in the same transaction. They reach async read models
// and reactions. One that an inline read model handles is refused, since only a
// command can write the model.
package eventstore

import (
	"cmp"
	"context"
	"iter"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// Options configure a [Store]. The zero value is ready to use.
type Options struct {
	_ [0]func()

	// Namespace is the service's namespace. The default is "settle".
	Namespace string

	// MaxEventBytes limits an event's data. The default is 512 KiB. Keep it at
	// least 8 KiB under the NATS server's max_payload, or the relay could not
	// publish the event.
	MaxEventBytes int
}

// A Store is the event store of one namespace. It holds no connection, and is
// safe for concurrent use. The migrations package creates its tables.
type Store struct {
	schema   postgres.Schema
	maxBytes int
}

// New returns a Store.
func New(options Options) (*Store, error) {
	schema, err := postgres.ParseSchema(options.Namespace)
	if err != nil {
		return nil, err
	}
	return &Store{schema: schema, maxBytes: cmp.Or(options.MaxEventBytes, wire.DefaultMaxBody)}, nil
}

// A Querier is a pgx pool, connection or transaction.
type Querier interface {
	Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error)
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
	SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults
}

// Load returns the events of a stream that come after a version, in order: all
// of them for 0, and none if the stream does not exist. It reads them a page at
// a time, so a stream of any length takes little memory, and db is free for
// other statements inside the loop. An error ends the sequence.
func (s *Store) Load(ctx context.Context, db Querier, stream event.StreamID, after int64) iter.Seq2[event.Record, error] {
	return func(yield func(event.Record, error) bool) {
		if err := stream.Validate(); err != nil {
			yield(event.Record{}, err)
			return
		}
		for page, err := range eventsql.Events(ctx, db, s.schema, eventsql.Range{Stream: stream, After: after, Through: eventsql.Latest}) {
			if err != nil {
				yield(event.Record{}, err)
				return
			}
			for _, e := range page {
				if !yield(e, nil) {
					return
				}
			}
		}
	}
}
