// Package reconcile lets a service go on from a database that NATS is ahead of, as after a
// restore. It keeps no state of its own: each run does what the two servers show is left to do.
package reconcile

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/consumer/partitions"
	"github.com/settle/settle/internal/consumer/pull"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const pollEvery = 100 * time.Millisecond

// ErrNotAhead is the answer to servers that agree.
var ErrNotAhead = errors.New("NATS is not ahead of PostgreSQL, so there is nothing to reconcile")

// A Reconciler brings NATS back to what PostgreSQL holds.
type Reconciler struct{ partitions.Servers }

// A Report is what NATS has and PostgreSQL lacks.
type Report struct {
	Events      int            `json:"events"`
	Types       map[string]int `json:"event_types"` // by "aggregate.event"
	Aggregates  int            `json:"aggregates"`  // that the events belong to
	From        time.Time      `json:"from,omitzero"`
	Until       time.Time      `json:"until,omitzero"`
	Expired     int64          `json:"expired_events"` // that the stream no longer holds either
	DeadLetters int            `json:"dead_letters"`
	Strays      int            `json:"strays"`
	Consumers   int            `json:"consumers"`        // of the command stream, whose leases are unknown
	Waiting     uint64         `json:"waiting_commands"` // which are kept

	Subscribers []string `json:"subscribers,omitempty"` // the durable consumers that go with the event stream

	// ReplacesEvents means that the event stream has to be made anew. Unrelated means that it has nothing in
	// common with the database, and Interrupted that it is gone already, and only remains to be created.
	ReplacesEvents bool `json:"replaces_event_stream"`
	Unrelated      bool `json:"unrelated,omitempty"`
	Interrupted    bool `json:"interrupted,omitempty"`

	events *jetstream.StreamInfo // as it was read
}

// Inspect changes nothing. It writes what is lost to w, one JSON object a line, and
// writes the same bytes for as long as the servers stay as they are.
func (r Reconciler) Inspect(ctx context.Context, w io.Writer) (Report, error) {
	report := Report{Types: map[string]int{}}
	commands, err := r.Stream(ctx)
	if err != nil {
		return report, err
	}
	consumers, err := relay.ConsumersAhead(ctx, r.DB, r.JS, r.Namespace)
	if err != nil {
		return report, err
	}
	report.Consumers, report.Waiting = len(consumers), commands.CachedInfo().State.Msgs

	events, err := broker.LookUp(ctx, r.JS, r.Namespace.EventStream())
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		report.ReplacesEvents, report.Interrupted = true, len(consumers) == 0
	case err != nil:
		return report, broker.Classify("look up the event stream", err)
	default:
		err := relay.CheckEvents(ctx, r.DB, r.JS, r.Namespace)
		if err != nil && errors.CodeOf(err) != errors.CodeInvalidState {
			return report, err
		}
		if err != nil {
			report.ReplacesEvents, report.events = true, events.CachedInfo()
		}
	}
	switch {
	case report.Interrupted:
		return report, nil
	case !report.ReplacesEvents && len(consumers) == 0:
		return report, ErrNotAhead
	}
	err = r.writeLost(ctx, w, &report)
	return report, err
}

// Apply removes from NATS what a report has listed, and creates the event stream again, empty.
// The event stream goes last, so that NATS is ahead, and nothing starts, until all else is done.
func (r Reconciler) Apply(ctx context.Context, report Report) error {
	if !report.Interrupted {
		if err := r.awaitStop(ctx); err != nil {
			return err
		}
		if err := r.resetPartitions(ctx); err != nil {
			return err
		}
	}
	if report.events != nil {
		if err := r.deleteEvents(ctx, report.events); err != nil {
			return err
		}
	}
	if err := relay.RestoreStreams(ctx, r.DB, r.JS, r.Namespace); err != nil {
		return err
	}
	return broker.Streams{Namespace: r.Namespace}.Check(ctx, r.JS)
}

// awaitStop gives the rows of processes that have just ended the time to expire. One that is renewed is of a running process.
func (r Reconciler) awaitStop(ctx context.Context) error {
	type member struct {
		Name string
		Left float64 // seconds until it expires
	}
	for deadline := time.Now().Add(lease.DefaultTTL + time.Second); ; wait.Sleep(ctx, pollEvery, nil) {
		live, err := postgres.Select(ctx, r.DB, "read the members", pgx.RowToStructByPos[member], postgres.Schema(r.Namespace).SQL(`
			SELECT role || ' ' || name, extract(epoch FROM expires_at - now())::float8
			FROM settle.members WHERE expires_at > now() AND role = ANY ($1::text[]) ORDER BY expires_at DESC`),
			[]string{lease.RoleConsumer, lease.RoleRelay})
		if err != nil || len(live) == 0 {
			return err
		}
		if live[0].Left > time.Until(deadline).Seconds() {
			return fmt.Errorf("nothing was changed: stop the consumers and the relays first. Running: %s",
				strings.Join(postgres.Column(live, func(m *member) string { return m.Name }), ", "))
		}
	}
}

// resetPartitions also makes up for changes of the partition count that the database has lost.
func (r Reconciler) resetPartitions(ctx context.Context) error {
	commands, err := r.Stream(ctx)
	if err != nil {
		return err
	}
	if err := r.WidenToStored(ctx, commands); err != nil {
		return err
	}
	known, err := r.Layout().Read(ctx)
	if err != nil {
		return err
	}
	if current := partitions.Of(commands); known.Wanted != current && (known.Wanted.Count > 0 || current != wire.FirstPartitioning(current.Count)) {
		if _, err := r.Layout().Ask(ctx, known, known.Layout, current, "reconcile"); err != nil { // whoever is quicker has the later word
			return err
		}
	}
	consumers, err := relay.ConsumersAhead(ctx, r.DB, r.JS, r.Namespace)
	if err != nil {
		return err
	}
	return pull.DeleteConsumers(ctx, commands, consumers)
}

func (r Reconciler) deleteEvents(ctx context.Context, saved *jetstream.StreamInfo) error {
	stream, err := broker.LookUp(ctx, r.JS, saved.Config.Name)
	if err != nil {
		return broker.Classify("look up the event stream", err)
	}
	if now := stream.CachedInfo(); !now.Created.Equal(saved.Created) || now.State.LastSeq != saved.State.LastSeq {
		return fmt.Errorf("stream %s has changed since it was saved, and was left as it is: run this again, with another file", saved.Config.Name)
	}
	if err := relay.ExpectDeletion(ctx, r.DB, r.Namespace, stream.CachedInfo()); err != nil {
		return err
	}
	return broker.Classify("delete the event stream", r.JS.DeleteStream(ctx, saved.Config.Name))
}
