package erasure

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// unpublish deletes the events that have the person's data from the event stream, once
// every subscriber has had them. The relay must be past them, so that it reads the stream's end as before.
func (x *erasure) unpublish(ctx context.Context) error {
	if !x.report.DryRun {
		if err := x.awaitRelay(ctx); err != nil {
			return err
		}
	}
	x.step("Deleting the published events of %s", x.name())
	stream, err := x.js.Stream(ctx, x.Namespace.EventStream())
	if err != nil {
		return broker.Classify("look up the event stream", err)
	}
	var filters []string
	for _, name := range x.person.Events() {
		aggregate, kind, _ := strings.Cut(name, ".")
		for id := range x.erased {
			if id.Aggregate == aggregate {
				filters = append(filters, x.Namespace.EventSubject(aggregate, kind, id.ID))
			}
		}
	}
	var subscribers []*jetstream.ConsumerInfo
	if !x.report.DryRun {
		if subscribers, err = listSubscribers(ctx, stream); err != nil {
			return err
		}
		x.subscribed = len(subscribers) > 0
	}
	return x.eachMessage(ctx, stream, filters, func(m broker.Stored) error {
		e := eventOn(m.Subject)
		e.Data = m.Data
		header, _ := m.Header() // a stray's may be unreadable
		e.Version, _ = strconv.ParseInt(header.Get(wire.HeaderAggregateVersion), 10, 64)
		if e.Version > x.erased[e.Stream] && !x.report.DryRun {
			return nil // it came after the erasure
		}
		e.SchemaVersion, _ = strconv.Atoi(header.Get(wire.HeaderEventVersion)) // the first version has no header
		if blanked, err := x.person.Event(&e); err == nil && bytes.Equal(blanked, m.Data) {
			return nil
		}
		if behind := yetToAcknowledge(subscribers, m); behind != "" { // it would never get the event
			what := fmt.Sprintf("the consumer %q of the event stream to acknowledge the person's events: let it catch up, or delete it", behind)
			err := x.await(ctx, what, func() (done bool, err error) {
				subscribers, err = listSubscribers(ctx, stream)
				return err == nil && yetToAcknowledge(subscribers, m) == "", err
			})
			if err != nil {
				return err
			}
		}
		return x.deleteMessage(ctx, stream, m.Sequence)
	})
}

// eventOn returns the stream and the type that a subject of the event stream names, if it has their form.
func eventOn(subject string) (e event.Record) {
	if tokens := strings.SplitN(subject, ".", 5); len(tokens) == 5 {
		e.Stream, e.Type = event.StreamID{Aggregate: tokens[2], ID: wire.UnescapeID(tokens[4])}, tokens[3]
	}
	return e
}

func listSubscribers(ctx context.Context, stream jetstream.Stream) (all []*jetstream.ConsumerInfo, err error) {
	consumers := stream.ListConsumers(ctx)
	for c := range consumers.Info() {
		all = append(all, c)
	}
	return all, withPermissions("list the consumers of the event stream", consumers.Err())
}

// yetToAcknowledge names a consumer that is still owed a message, or returns "".
func yetToAcknowledge(consumers []*jetstream.ConsumerInfo, m broker.Stored) string {
	for _, c := range consumers {
		if c.AckFloor.Stream < m.Sequence && (c.NumPending > 0 || c.NumAckPending > 0) && wants(c.Config, m.Subject) {
			return c.Name
		}
	}
	return ""
}

// wants reports whether a consumer's filters let a subject through.
func wants(config jetstream.ConsumerConfig, subject string) bool {
	filters := config.FilterSubjects
	if len(filters) == 0 && config.FilterSubject == "" {
		return true
	}
	return slices.ContainsFunc(append(filters, config.FilterSubject), func(filter string) bool {
		pattern, tokens := strings.Split(filter, "."), strings.Split(subject, ".")
		if last := len(pattern) - 1; pattern[last] == ">" && len(tokens) > last {
			pattern, tokens = pattern[:last], tokens[:last]
		}
		return slices.EqualFunc(pattern, tokens, func(want, token string) bool { return want == "*" || want == token })
	})
}

func (x *erasure) deleteMessage(ctx context.Context, stream jetstream.Stream, sequence uint64) error {
	if !x.report.DryRun {
		if err := stream.SecureDeleteMsg(ctx, sequence); err != nil {
			return withPermissions("delete from the event stream", err)
		}
	}
	x.report.Published++
	return nil
}

// withPermissions classifies an error of a request that only an erasure makes. NATS does not answer one that is not allowed.
func withPermissions(op string, err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		op += " (the NATS user needs what deploy/nats-permissions.conf lists for `forget`)"
	}
	return broker.Classify(op, err)
}

// deleteStrays deletes the messages about the person that others have published to the event stream, and Settle's copies of them.
func (x *erasure) deleteStrays(ctx context.Context, found *findings) error {
	var (
		storedAt      time.Time
		sequence      int64
		subject, body []byte
	)
	const query = `SELECT stored_at, sequence, subject, body FROM settle.stray_events`
	return x.scan(ctx, "the stray events", query, nil, into([]any{&storedAt, &sequence, &subject, &body}, func() error {
		of := eventOn(string(subject)).Stream
		if of != x.person.ID && !x.quotes(body) {
			return nil
		}
		if !x.owns(of, found) {
			x.report.Suspected.Strays = append(x.report.Suspected.Strays, sequence)
			return nil
		}
		stream, err := x.js.Stream(ctx, x.Namespace.EventStream())
		if err != nil {
			return broker.Classify("look up the event stream", err)
		}
		switch m, err := broker.GetStored(ctx, x.js, stream.CachedInfo(), uint64(sequence)); {
		case errors.Is(err, jetstream.ErrMsgNotFound):
		case err != nil:
			return broker.Classify("read the event stream", err)
		case m.Time.Sub(storedAt).Abs() < time.Millisecond: // or else the stream has been created anew
			if err := x.deleteMessage(ctx, stream, uint64(sequence)); err != nil {
				return err
			}
		}
		return x.exec(ctx, "a stray event", `DELETE FROM settle.stray_events WHERE stored_at = $1::timestamptz AND sequence = $2::bigint`, storedAt, sequence)
	}))
}
