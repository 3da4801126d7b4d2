package erasure

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// awaitUnderWay waits for whatever may have read the person's data before the last sweep, and could still write it.
func (x *erasure) awaitUnderWay(ctx context.Context, found *findings) error {
	for _, await := range []func(context.Context) error{x.awaitRelay, x.awaitCommands, x.awaitReactions} {
		if err := await(ctx); err != nil {
			return err
		}
	}
	// A consumer reads a redrive's body once, and keeps it through every wait.
	err := x.awaitQuery(ctx, "the verdicts of redrives",
		`SELECT NOT EXISTS (SELECT FROM settle.dead_letters WHERE id = ANY ($1::bigint[]) AND status = 'redriving')`, found.letters)
	if err != nil {
		return err
	}
	return x.awaitQuery(ctx, "the verdicts of a source's messages", `SELECT NOT EXISTS (SELECT FROM settle.obligations WHERE id = ANY ($1::bigint[]))`, found.raw)
}

// await polls until done, and fails if that takes longer than WaitTimeout.
// What has taken too long for one person of a request is not waited for again.
func (x *erasure) await(ctx context.Context, what string, done func() (bool, error)) error {
	timeout := cmp.Or(x.WaitTimeout, defaultWaitTimeout)
	deadline := time.Now().Add(timeout)
	for delays := wait.Backoff(10*time.Millisecond, 500*time.Millisecond); ; wait.Sleep(ctx, delays.NextBackOff(), nil) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if x.timedOut[what] || time.Now().After(deadline) {
			x.timedOut[what] = true
			return fmt.Errorf("waited %s for %s", timeout, what)
		}
		x.step("Waiting for %s", what)
	}
}

func (x *erasure) awaitQuery(ctx context.Context, what, query string, args ...any) error {
	return x.await(ctx, what, func() (bool, error) {
		return postgres.SelectValue[bool](ctx, x.Pool, "wait for "+what, x.sql(query), args...)
	})
}

// awaitRelay waits until the relay has passed on everything that it may hold in memory.
func (x *erasure) awaitRelay(ctx context.Context) error {
	const what = "the relay"
	for _, queue := range []string{"event_outbox WHERE true", "outbox WHERE NOT held", "dead_letter_outbox WHERE true"} {
		last, err := postgres.SelectValue[int64](ctx, x.Pool, "read the outbox", x.sql(`SELECT coalesce(max(id), 0) FROM settle.`+queue))
		if err == nil {
			err = x.awaitQuery(ctx, what, `SELECT NOT EXISTS (SELECT FROM settle.`+queue+` AND id <= $1::bigint)`, last)
		}
		if err != nil {
			return err
		}
	}
	end, err := eventlog.End(ctx, x.Pool, x.schema())
	if err != nil {
		return err
	}
	return x.await(ctx, what, func() (bool, error) {
		published, err := relay.Published(ctx, x.Pool, x.js, x.Namespace)
		return published >= end, err
	})
}

// awaitCommands waits for the verdicts of the stored commands that have the person's data. The
// command stream cannot be changed in place, and to delete one would lose it.
func (x *erasure) awaitCommands(ctx context.Context) error {
	stream, err := x.js.Stream(ctx, x.Namespace.CommandStream())
	if err != nil {
		return broker.Classify("look up the command stream", err)
	}
	prefix := x.Namespace.StoredFilter("")
	filters := []string{prefix + x.person.ID.Aggregate + ".*." + wire.EscapeID(x.person.ID.ID)}
	for _, command := range x.person.Commands() {
		filters = append(filters, prefix+command+".*")
	}
	return x.eachMessage(ctx, stream, filters, func(m broker.Stored) error {
		to, command := x.addressed(m.Subject)
		blanked, _ := x.person.Command(to, command, m.Data, false)
		if bytes.Equal(blanked, m.Data) && (x.Registry.Readable(to.Aggregate, command, m.Data) || !x.person.Mentions(m.Data)) {
			return nil
		}
		what := fmt.Sprintf("the verdict of %s to %s %q", wire.Printable(command, wire.MaxNameBytes), wire.Printable(to.Aggregate, wire.MaxNameBytes), to.ID)
		return x.await(ctx, what, func() (bool, error) {
			_, err := broker.GetStored(ctx, x.js, stream.CachedInfo(), m.Sequence)
			if errors.Is(err, jetstream.ErrMsgNotFound) {
				return true, nil
			}
			return false, broker.Classify("read the command stream", err)
		})
	})
}

// awaitReactions waits for the calls that may have been given an event before it was blanked.
// It does not wait for a lane whose next attempt is still to fall due, since that attempt will read the event again.
// The exception is a lane that an operator has asked to be tried now.
func (x *erasure) awaitReactions(ctx context.Context) error {
	var now time.Time
	if err := x.Pool.QueryRow(ctx, `SELECT now()`).Scan(&now); err != nil {
		return postgres.Classify("read the clock", err)
	}
	streams := x.streams(nil)
	return x.awaitQuery(ctx, "reactions to the person's events", `
		SELECT NOT EXISTS (
			SELECT FROM settle.subscriptions r, unnest($1::text[], $2::text[]) AS s (stream, lane),
			LATERAL (SELECT * FROM settle.obligations WHERE lane = r.name || '-on-' || s.lane ORDER BY lane, id LIMIT 1) o
			WHERE r.kind = 'reaction' AND o.created_at <= $3::timestamptz
			  AND r.name IN (SELECT name FROM settle.subscribers EXCEPT SELECT name FROM settle.paused_subscriptions)
			  AND NOT EXISTS (
				SELECT FROM settle.journal j
				WHERE j.stream = r.name || '-on-' || s.stream AND j.command_id = o.message_id AND (j.detail ->> 'due_at')::timestamptz > $3::timestamptz
				  AND NOT EXISTS (
					SELECT FROM settle.waits w
					WHERE w.aggregate_id = substr(s.stream, strpos(s.stream, '/') + 1) AND w.command_id = j.command_id AND w.n = j.n AND w.asked_at IS NOT NULL)
				  AND j.n = (SELECT max(n) FROM settle.journal WHERE (stream, command_id) = (j.stream, j.command_id))))`,
		names(streams), postgres.Column(streams, laneOf), now)
}

func laneOf(s *event.StreamID) string { return s.Aggregate + "." + wire.EscapeID(s.ID) }

// eachMessage visits the messages that match each filter, up to where the stream ended when it was looked up.
func (x *erasure) eachMessage(ctx context.Context, stream jetstream.Stream, filters []string, visit func(broker.Stored) error) error {
	info := stream.CachedInfo()
	for _, filter := range filters {
		for from := max(info.State.FirstSeq, 1); from <= info.State.LastSeq; {
			m, err := broker.GetNext(ctx, x.js, info, from, filter)
			if errors.Is(err, jetstream.ErrMsgNotFound) || err == nil && m.Sequence > info.State.LastSeq {
				break
			}
			if err != nil {
				return broker.Classify("read stream "+info.Config.Name, err)
			}
			if err := visit(m); err != nil {
				return err
			}
			from = m.Sequence + 1
		}
	}
	return nil
}
