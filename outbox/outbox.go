// Package outbox publishes messages if, and only if, a PostgreSQL transaction
// commits.
//
// [Outbox.Enqueue] stores messages in your own transaction, and
// [Outbox.Publisher] does the same behind Watermill's interface. A [Relay] then
// publishes them to JetStream or to any Watermill publisher: at least once, and
// in order for each key. The same relay publishes Settle's events, exactly once,
// and its dead letters.
//
// The package works without the rest of Settle. It needs only the schema that
// the migrations package creates.
package outbox

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Message is something to publish. Only Topic is required.
type Message struct {
	// ID lets receivers recognise a repeat. It is the Watermill UUID, and the
	// command id of a command. Empty means a random one.
	ID string

	// Topic is a NATS subject that a JetStream stream captures, or a topic of
	// the relay's Publisher.
	Topic string

	// Key names the messages that must keep their order, and wait for one
	// another if one is refused. Empty means the topic.
	Key string

	Headers map[string]string // those named Nats-* are not published
	Body    []byte

	// At schedules the message, by PostgreSQL's clock. Zero means at once.
	At time.Time

	// Timer names a scheduled message, for [Outbox.Cancel]. A later message with
	// the same name replaces it.
	Timer string
}

// Options configure an [Outbox].
type Options struct {
	_ [0]func()

	Namespace string // empty: "settle"

	// MaxPayload is the most bytes that the broker takes in one message. Zero
	// means 1 MiB, which is NATS's default.
	MaxPayload int
}

// An Outbox writes to one namespace's outbox. It is safe for concurrent use.
type Outbox struct {
	namespace  wire.Namespace
	maxPayload int
}

// New checks the options. It does no I/O.
func New(options Options) (*Outbox, error) {
	namespace, err := wire.ParseNamespace(options.Namespace)
	if err != nil {
		return nil, err
	}
	if options.MaxPayload < 0 {
		return nil, fmt.Errorf("MaxPayload is %d, and must not be negative", options.MaxPayload)
	}
	return &Outbox{namespace: namespace, maxPayload: options.MaxPayload}, nil
}

// Enqueue stores the messages in tx, in one round trip. If one of them could
// never be published, it returns a permanent error, stores none, and leaves tx
// usable.
//
// Messages with one key leave in the order in which they were enqueued. Between
// transactions, that holds if one commits before the other enqueues, as when
// both first lock the row that the key stands for.
func (o *Outbox) Enqueue(ctx context.Context, tx pgx.Tx, messages ...Message) error {
	return o.write(ctx, tx, postgres.Column(messages, func(m *Message) outgoing.Message {
		return outgoing.Message{ID: m.ID, Topic: m.Topic, Key: m.Key, Headers: m.Headers, Body: m.Body, At: m.At, Timer: m.Timer}
	}))
}

// Cancel withdraws, in tx, the scheduled messages with these timers. A timer
// that is unknown, or whose message has fallen due and left, is no error.
func (o *Outbox) Cancel(ctx context.Context, tx pgx.Tx, timers ...string) error {
	return o.write(ctx, tx, postgres.Column(timers, func(timer *string) outgoing.Message {
		return outgoing.Message{Timer: *timer, Cancel: true}
	}))
}

func (o *Outbox) write(ctx context.Context, tx pgx.Tx, messages []outgoing.Message) error {
	if len(messages) == 0 {
		return nil
	}
	for i, m := range messages {
		if err := outgoing.Check(o.namespace, m, o.maxPayload); err != nil {
			return fmt.Errorf("message %d of %d: %w", i+1, len(messages), err)
		}
	}
	b := &pgx.Batch{}
	outgoing.Queue(b, postgres.Schema(o.namespace), messages)
	return postgres.Classify("write to the outbox", tx.SendBatch(ctx, b).Close())
}
