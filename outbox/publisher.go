package outbox

import (
	"context"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
)

// KeyMetadata is the Watermill metadata that holds a message's key. Set it on
// what you give to [Outbox.Publisher], and read it in the relay's Publisher, for
// instance to choose a partition.
const KeyMetadata = "Settle-Key"

// Publisher returns a Watermill publisher that enqueues in tx, under ctx.
// Goroutines may share it. Closing it does nothing to tx.
func (o *Outbox) Publisher(ctx context.Context, tx pgx.Tx) message.Publisher {
	return &txPublisher{enqueue: func(messages []Message) error { return o.Enqueue(ctx, tx, messages...) }}
}

type txPublisher struct {
	mu      sync.Mutex            // a transaction runs one statement at a time
	enqueue func([]Message) error // nil once closed
}

func (p *txPublisher) Publish(topic string, messages ...*message.Message) error {
	rows := make([]Message, len(messages))
	for i, m := range messages {
		rows[i] = Message{ID: m.UUID, Topic: topic, Key: m.Metadata.Get(KeyMetadata), Headers: m.Metadata, Body: m.Payload}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.enqueue == nil {
		return newerr.Repository(errors.CodeInvalidState, "publish", errors.New("the publisher is closed"))
	}
	return p.enqueue(rows)
}

func (p *txPublisher) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.enqueue = nil
	return nil
}
