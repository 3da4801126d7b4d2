package reconcile

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"slices"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// A line is one lost message, as the file has it.
type line struct {
	Kind     string    `json:"kind"` // "event", "dead_letter" or "stray"
	Sequence uint64    `json:"sequence"`
	StoredAt time.Time `json:"stored_at"`
	Subject  string    `json:"subject"`

	Aggregate string `json:"aggregate,omitempty"`
	ID        string `json:"id,omitempty"`
	Version   int64  `json:"version,omitempty"`
	Event     string `json:"event,omitempty"`
	CommandID string `json:"command_id,omitempty"`

	Headers nats.Header `json:"headers"`

	// An event has Data. Other messages keep their exact bytes, as text if they are UTF-8.
	Data       json.RawMessage `json:"data,omitempty"`
	Body       string          `json:"body,omitempty"`
	BodyBase64 []byte          `json:"body_base64,omitempty"`
}

func newLine(kind string, m broker.Stored) line {
	l := line{Kind: kind, Sequence: m.Sequence, StoredAt: m.Time.UTC(), Subject: m.Subject}
	l.Headers, _ = m.Header() // only a stray's can be unreadable
	l.CommandID = l.Headers.Get(wire.HeaderCommandID)
	switch {
	case !utf8.Valid(m.Data):
		l.BodyBase64 = m.Data
	case kind == "event" && json.Valid(m.Data):
		l.Data = m.Data
	default:
		l.Body = string(m.Data)
	}
	return l
}

func (r Reconciler) writeLost(ctx context.Context, w io.Writer, report *Report) error {
	out := json.NewEncoder(w)
	out.SetEscapeHTML(false)
	if report.events != nil {
		if err := r.writeEvents(ctx, out, report); err != nil {
			return err
		}
		if err := r.writeSubscribers(ctx, out, report); err != nil {
			return err
		}
	}
	return r.writeDeadLetters(ctx, out, report)
}

func (r Reconciler) writeEvents(ctx context.Context, out *json.Encoder, report *Report) error {
	aggregates := map[event.StreamID]bool{}
	divergence, err := relay.EachLost(ctx, r.DB, r.JS, r.Namespace, report.events, func(lost relay.Lost) error {
		if lost.Version == 0 {
			report.Strays++
			return out.Encode(newLine("stray", lost.Stored))
		}
		l := newLine("event", lost.Stored)
		eventType := l.Headers.Get(wire.HeaderCEType)
		l.Aggregate, l.ID, l.Version, l.Event = lost.Stream.Aggregate, lost.Stream.ID, lost.Version, eventType[len(lost.Stream.Aggregate)+1:]
		if report.Events == 0 {
			report.From = l.StoredAt
		}
		report.Until, aggregates[lost.Stream] = l.StoredAt, true
		report.Events++
		report.Types[eventType]++
		return out.Encode(l)
	})
	report.Aggregates, report.Expired, report.Unrelated = len(aggregates), divergence.Expired, !divergence.Shared
	return err
}

// A subscriberLine is a durable consumer of the event stream, as the file has it.
type subscriberLine struct {
	Kind         string                   `json:"kind"` // "subscriber"
	Name         string                   `json:"name"`
	Delivered    uint64                   `json:"delivered"`
	Acknowledged uint64                   `json:"acknowledged"`
	Config       jetstream.ConsumerConfig `json:"config"`
}

// writeSubscribers saves the consumers that are deleted with the event stream. Only they say who has seen a lost event.
func (r Reconciler) writeSubscribers(ctx context.Context, out *json.Encoder, report *Report) error {
	const op = "list the event stream's consumers"
	stream, err := broker.LookUp(ctx, r.JS, r.Namespace.EventStream())
	if err != nil {
		return broker.Classify(op, err)
	}
	durable := map[string]subscriberLine{}
	consumers := stream.ListConsumers(ctx)
	for c := range consumers.Info() {
		if c.Config.Durable != "" {
			durable[c.Name] = subscriberLine{"subscriber", c.Name, c.Delivered.Stream, c.AckFloor.Stream, c.Config}
		}
	}
	if err := consumers.Err(); err != nil {
		return broker.Classify(op, err)
	}
	report.Subscribers = slices.Sorted(maps.Keys(durable))
	for _, name := range report.Subscribers {
		if err := out.Encode(durable[name]); err != nil {
			return err
		}
	}
	return nil
}

// writeDeadLetters saves those that PostgreSQL has never had, which the relay will remove from their stream.
func (r Reconciler) writeDeadLetters(ctx context.Context, out *json.Encoder, report *Report) error {
	const op = "read the dead-letter stream"
	stream, err := broker.LookUp(ctx, r.JS, r.Namespace.DeadLetterStream())
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil
	}
	if err != nil {
		return broker.Classify(op, err)
	}
	for from := uint64(1); ; {
		m, err := broker.GetNext(ctx, r.JS, stream.CachedInfo(), from, ">")
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil
		}
		if err != nil {
			return broker.Classify(op, err)
		}
		from = m.Sequence + 1
		l := newLine("dead_letter", m)
		id, _ := strconv.ParseInt(l.Headers.Get(wire.HeaderDeadLetterID), 10, 64) // no dead letter has the id 0
		// A restored database gives ids out again, so the id alone does not say.
		kept, err := postgres.SelectValue[bool](ctx, r.DB, "look for a dead letter", postgres.Schema(r.Namespace).SQL(`
			SELECT EXISTS (SELECT FROM settle.dead_letters WHERE id = $1::bigint AND convert_to(command_id, 'UTF8') = $2::bytea)`), id, []byte(l.CommandID))
		if err != nil {
			return err
		}
		if kept {
			continue
		}
		report.DeadLetters++
		if err := out.Encode(l); err != nil {
			return err
		}
	}
}
