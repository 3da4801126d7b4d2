package relay

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// dispatchWindow is how long a batch may go on starting publishes. It keeps
	// a key with many messages from delaying the next batch, and a relay that was
	// frozen from sending more than it had in flight.
	dispatchWindow = 500 * time.Millisecond

	ackTimeout       = 2 * time.Second  // for JetStream's answer to one message
	externalTimeout  = 10 * time.Second // for one call of the user's Publisher
	maxExternalCalls = 64               // at once, counting those that were given up on
)

// A delivery is one message on its way, and what became of it. One that is
// neither sent nor refused was not tried.
type delivery struct {
	Message
	order   int64     // the id of the outbox row, or the event's position
	created time.Time // of the outbox row
	publish Publisher // nil for a command, which is sent by becoming an obligation
	command bool      // its topic is a command's
	waits   bool      // it is to join a hold, and has no headers or body
	sent    bool
	refusal error
}

// hold names the deliveries that keep their order with this one: its key's commands, or its key's other messages.
func (p *delivery) hold() string {
	if p.command {
		return commandHoldPrefix + p.Key
	}
	return p.Key
}

// dispatch publishes different keys at once, and each key's deliveries in order up
// to its first refusal. A key has one message in flight: other producers write
// to the same streams, so no condition on a sequence could stop a message from
// overtaking a refused one.
func dispatch(ctx context.Context, deliveries []*delivery) {
	byKey := map[string][]*delivery{}
	for _, p := range deliveries {
		byKey[p.hold()] = append(byKey[p.hold()], p)
	}
	start := time.Now()
	var wg sync.WaitGroup
	for _, queue := range byKey {
		if !slices.ContainsFunc(queue, func(p *delivery) bool { return p.publish != nil || p.refusal != nil }) {
			for _, p := range queue {
				p.sent = true
			}
			continue
		}
		wg.Go(func() {
			for i, p := range queue {
				if p.refusal != nil || i > 0 && time.Since(start) > dispatchWindow || ctx.Err() != nil {
					return
				}
				if p.publish == nil {
					p.sent = true
					continue
				}
				if err := p.publish(ctx, p.Message); err != nil {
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

// publishToStream is the [Publisher] for subjects that any JetStream stream captures.
func (r *Relay) publishToStream(ctx context.Context, m Message) error {
	ctx, cancel := context.WithTimeout(ctx, ackTimeout)
	defer cancel()
	ack, err := r.js.PublishMsg(ctx, &nats.Msg{Subject: m.Topic, Header: natsHeader(m.ID, m.Headers), Data: m.Body}, jetstream.WithRetryAttempts(0))
	switch {
	case errors.Is(err, jetstream.ErrNoStreamResponse):
		err = fmt.Errorf("no stream captures the subject, or it has no leader: %w", err)
	case errors.Is(err, context.DeadlineExceeded):
		err = fmt.Errorf("no stream has confirmed it: %w", unanswered(r.conn))
	case err == nil && ack.Sequence == 0: // a cluster knows the id, from a publish that may yet fail
		err = errDuplicate
	}
	return broker.Classify("publish", err)
}

func natsHeader(messageID string, headers map[string]string) nats.Header {
	header := make(nats.Header, len(headers)+2)
	for name, value := range headers {
		header.Set(name, value)
	}
	header.Set(wire.HeaderWatermillUUID, messageID)
	return header
}

// isolate keeps the user's publisher from hanging or crashing the relay. The
// result gives up on a call that outlasts its context or externalTimeout. That
// call counts against maxExternalCalls until it returns.
func isolate(publish Publisher) Publisher {
	calls := make(chan struct{}, maxExternalCalls)
	return func(ctx context.Context, m Message) error {
		ctx, cancel := context.WithTimeout(ctx, externalTimeout)
		defer cancel()
		select {
		case calls <- struct{}{}:
		case <-ctx.Done():
			return errors.Transport(errors.Retryable, "wait for the publisher", ctx.Err())
		}
		done := make(chan error, 1)
		go func() {
			err := errors.New("the publisher ended its goroutine")
			defer func() {
				if v := recover(); v != nil {
					err = fmt.Errorf("the publisher panicked: %v", v)
				}
				<-calls
				done <- err
			}()
			err = publish(ctx, m)
		}()
		select {
		case err := <-done:
			return broker.Classify("publish", err)
		case <-ctx.Done():
			return errors.Transport(errors.Retryable, "publish", ctx.Err())
		}
	}
}
