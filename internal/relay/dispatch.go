package relay

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// KeyMetadata carries a message's key through Watermill.
const KeyMetadata = "Settle-Key"

const (
	// roundTime is how long a batch may go on starting publishes. It keeps a
	// long key from delaying the next batch, and a thawed relay from sending
	// more than it had in flight.
	roundTime = 500 * time.Millisecond

	ackTimeout      = 2 * time.Second  // for JetStream's answer to one message
	foreignTimeout  = 10 * time.Second // for one call of the user's Publisher
	maxForeignCalls = 64               // at once, counting those that were given up on
)

// A parcel is one message on its way, and what became of it. One that is
// neither sent nor refused was not tried.
type parcel struct {
	id      int64
	key     string
	topic   string
	message *message.Message
	via     message.Publisher
	sent    bool
	refusal error
}

// dispatch publishes different keys at once, and each key's parcels in order up
// to its first refusal. A key has one message in flight: other producers write
// to the same streams, so no condition on a sequence could stop a message from
// overtaking a refused one.
func dispatch(ctx context.Context, parcels []*parcel) {
	byKey := map[string][]*parcel{}
	for _, p := range parcels {
		byKey[p.key] = append(byKey[p.key], p)
	}
	start := time.Now()
	var wg sync.WaitGroup
	for _, queue := range byKey {
		wg.Go(func() {
			for i, p := range queue {
				if p.refusal != nil || i > 0 && time.Since(start) > roundTime || ctx.Err() != nil {
					return
				}
				p.message.SetContext(ctx)
				if err := p.via.Publish(p.topic, p.message); err != nil {
					if ctx.Err() == nil {
						p.refusal = err
					}
					return
				}
				p.sent = true
			}
		})
	}
	wg.Wait()
}

// A streamPublisher is a [message.Publisher] for subjects that any JetStream
// stream captures. It returns once the stream has stored the messages.
type streamPublisher struct{ js jetstream.JetStream }

func (streamPublisher) Close() error { return nil }

func (p streamPublisher) Publish(topic string, messages ...*message.Message) error {
	for _, m := range messages {
		if err := p.publish(topic, m); err != nil {
			return broker.Classify("publish", err)
		}
	}
	return nil
}

func (p streamPublisher) publish(topic string, m *message.Message) error {
	ctx, cancel := context.WithTimeout(m.Context(), ackTimeout)
	defer cancel()
	header := make(nats.Header, len(m.Metadata)+1)
	for name, value := range m.Metadata {
		header.Set(name, value)
	}
	header.Set(wire.HeaderWatermillUUID, m.UUID)
	ack, err := p.js.PublishMsg(ctx, &nats.Msg{Subject: topic, Header: header, Data: m.Payload}, jetstream.WithRetryAttempts(0))
	switch {
	case errors.Is(err, jetstream.ErrNoStreamResponse):
		return fmt.Errorf("no stream captures the subject, or it has no leader: %w", err)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("no stream has confirmed it: %w", unanswered(p.js.Conn()))
	case err == nil && ack.Sequence == 0: // a cluster knows the id, from a publish that may yet fail
		return errDuplicate
	}
	return err
}

// A foreignPublisher keeps the user's Publisher from hanging or crashing the relay.
type foreignPublisher struct {
	message.Publisher
	calls chan struct{}
}

func newForeignPublisher(p message.Publisher) *foreignPublisher {
	return &foreignPublisher{p, make(chan struct{}, maxForeignCalls)}
}

// Publish gives up on a call that outlasts the first message's context or
// foreignTimeout. That call keeps its place in calls until it returns.
func (p *foreignPublisher) Publish(topic string, messages ...*message.Message) error {
	ctx, cancel := context.WithTimeout(messages[0].Context(), foreignTimeout)
	defer cancel()
	select {
	case p.calls <- struct{}{}:
	case <-ctx.Done():
		return errors.Transport(errors.Retryable, "wait for the publisher", ctx.Err())
	}
	// The publisher may keep or change what it is given.
	copies := make([]*message.Message, len(messages))
	for i, m := range messages {
		copies[i] = m.Copy()
		copies[i].SetContext(ctx)
	}
	done := make(chan error, 1)
	go func() {
		err := errors.New("the publisher ended its goroutine")
		defer func() {
			if v := recover(); v != nil {
				err = fmt.Errorf("the publisher panicked: %v", v)
			}
			<-p.calls
			done <- err
		}()
		err = p.Publisher.Publish(topic, copies...)
	}()
	select {
	case err := <-done:
		return broker.Classify("publish", err)
	case <-ctx.Done():
		return errors.Transport(errors.Retryable, "publish", ctx.Err())
	}
}
