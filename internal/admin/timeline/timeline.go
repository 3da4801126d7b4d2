// Package timeline reads one aggregate's past for an operator: its events with
// the commands behind them, the decisions that left no event, and its state at
// any version. A page reads only its own part of the history.
package timeline

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/trace"
	"github.com/settle/settle/internal/admin/waiting"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Reader reads timelines.
type Reader struct {
	DB       *pgxpool.Pool
	Schema   postgres.Schema
	Registry *engine.Registry
}

// Traces returns the reader of traces for the same service.
func (r Reader) Traces() trace.Reader {
	return trace.Reader{Pool: r.DB, Schema: r.Schema, Registry: r.Registry}
}

// An Item is one step in an aggregate's past.
type Item struct {
	Time time.Time `json:"time"`

	// Decision is nil for events that no journaled command explains. It names
	// another stream if a command to that aggregate wrote to this one.
	Decision *Decision      `json:"decision"`
	Events   []event.Record `json:"events"` // oldest first; the rest of a decision's events may be on the next page

	trace.Neighbours
}

// A Decision is as much of a journal entry as a timeline shows.
type Decision struct {
	journal.Key
	N          int              `json:"n"`
	Command    string           `json:"command"`
	Outcome    journal.Outcome  `json:"outcome"`
	Attempt    int              `json:"attempt"`
	Build      string           `json:"build"`
	Redriven   bool             `json:"redriven"`
	Handled    bool             `json:"handled"`
	Body       deadletter.Bytes `json:"body"` // nil once erased
	Failure    *engine.Failure  `json:"error"`
	DeadLetter int64            `json:"dead_letter,omitempty"` // if this is the last failure of an unresolved dead letter

	entry journal.Entry
}

// Ref traces the decision's command.
func (d *Decision) Ref() trace.Ref { return trace.Ref{ID: d.CommandID, In: d.Stream} }

// size is about how many bytes a decision holds. A nil one holds none.
func (d *Decision) size() int {
	if d == nil {
		return 0
	}
	detail, _ := json.Marshal(d.entry.Detail) // it was read from JSON
	return len(d.Body) + len(detail)
}

// A Page is a run of items, newest first.
type Page struct {
	Version int64  `json:"version"` // of the aggregate, now
	Items   []Item `json:"items"`
	Next    string `json:"next,omitempty"` // the cursor of the older items

	// Waiting has the aggregate's commands, and the reactions to its events, that have failed and will be tried again. Only the first page has it.
	Waiting []waiting.Wait `json:"waiting,omitempty"`
}

// A cursor holds a place in each of the two lists that a timeline merges.
type cursor struct{ version, seq int64 }

func parseCursor(text string) (cursor, error) {
	c := cursor{math.MaxInt64, math.MaxInt64}
	if text == "" {
		return c, nil
	}
	if _, err := fmt.Sscanf(text, "%d-%d", &c.version, &c.seq); err != nil || min(c.version, c.seq) < 0 {
		return c, errors.Invalid("%.60q is not a cursor from an earlier page", text)
	}
	return c, nil
}

// Page returns up to limit events and eventless decisions, from a cursor or,
// with none, from the newest. It ends early with the one that spends maxPageBytes.
func (r Reader) Page(ctx context.Context, stream event.StreamID, from string, limit int) (Page, error) {
	at, err := parseCursor(from)
	if err != nil {
		return Page{}, err
	}
	page := Page{Items: []Item{}}
	page.Version, err = r.version(ctx, stream)
	if err != nil {
		return page, err
	}
	at.version = min(at.version, page.Version)
	if err := r.fill(ctx, &page, stream, at, limit); err != nil {
		return page, err
	}
	if from == "" {
		listing, err := r.waits().List(ctx, waiting.Filter{Aggregate: stream.Aggregate, AggregateID: stream.ID}, "", maxWaits)
		if err != nil {
			return page, err
		}
		page.Waiting = listing.Waits
	}
	return page, r.addNeighbours(ctx, page.Items)
}

// fill merges the events and the eventless decisions into a page's items, and sets its cursor.
func (r Reader) fill(ctx context.Context, page *Page, stream event.StreamID, at cursor, limit int) error {
	after, err := r.eventsAfter(ctx, stream, at.version, limit)
	if err != nil {
		return err
	}
	var (
		eventless, causes []*Decision
		moreEventless     bool
	)
	b := postgres.NewPinnedBatch()
	history := eventsql.QueueRead(b, r.Schema, []eventsql.Range{{Stream: stream, After: after, Through: at.version}},
		eventsql.Limit{Events: limit, Bytes: math.MaxInt})
	r.queueEventless(b, stream, at.seq, limit, &eventless, &moreEventless)
	if err := r.DB.SendBatch(ctx, b).Close(); err != nil {
		return postgres.Classify("read the timeline", err)
	}
	events := history[0].Events
	unexplained := len(events) // events[:unexplained] have not had their causes looked up
	for n, bytes := 0, 0; n < limit && bytes < maxPageBytes && len(events)+len(eventless) > 0; n++ {
		last := len(events) - 1
		if last < 0 && after > 0 || len(eventless) == 0 && moreEventless {
			break // the next item may be one that has not been read
		}
		if len(eventless) > 0 && (last < 0 || follows(&eventless[0].entry, events[last])) {
			d := eventless[0]
			page.Items = append(page.Items, Item{Time: d.entry.Time, Decision: d, Events: []event.Record{}})
			eventless, at.seq, bytes = eventless[1:], d.entry.Seq-1, bytes+d.size()
			continue
		}
		if last < unexplained && causeOf(events[last], causes) == nil {
			unexplained = max(len(events)-causesAtOnce, 0)
			if causes, err = r.causes(ctx, stream, events[unexplained:]); err != nil {
				return err
			}
		}
		bytes += page.add(events[last], causeOf(events[last], causes))
		at.version, events = events[last].Version-1, events[:last]
	}
	if at.version > 0 || len(eventless) > 0 || moreEventless {
		page.Next = fmt.Sprintf("%d-%d", at.version, at.seq)
	}
	return nil
}

const (
	maxPageBytes = 2 << 20 // of events' data, and of decisions' bodies and details
	causesAtOnce = 16      // their sizes are known only once they have been read

	maxWaits     = 100 // an aggregate has one for its commands, and one for each reaction and read model
	queueTimeout = 2 * time.Second
)

func (r Reader) waits() waiting.Service {
	return waiting.Service{Pool: r.DB, Namespace: wire.Namespace(r.Schema)}
}

// AddQueues names the first commands behind each of a page's waits. Only NATS knows them,
// and if it does not answer, the page still has their number.
func (r Reader) AddQueues(ctx context.Context, js jetstream.JetStream, page *Page) {
	ctx, cancel := context.WithTimeout(ctx, queueTimeout)
	defer cancel()
	_ = r.waits().AddQueues(ctx, js, page.Waiting) // see above
}

func (r Reader) addNeighbours(ctx context.Context, items []Item) error {
	all, err := r.Traces().Neighbours(ctx, postgres.Column(items, func(item *Item) trace.Centre {
		if item.Decision == nil {
			return trace.Centre{Events: item.Events}
		}
		return trace.Centre{Decision: &item.Decision.entry, Events: item.Events}
	}))
	for i := range all {
		items[i].Neighbours = all[i]
	}
	return err
}

// follows reports whether a decision came after an event. It compares times, which
// come from replicas' clocks, only if the decision did not read the stream.
func follows(decision *journal.Entry, e event.Record) bool {
	if decision.Version != journal.NotRead {
		return decision.Version >= e.Version
	}
	return !decision.Time.Before(e.Time)
}

// add returns the bytes by which the page has grown.
func (p *Page) add(e event.Record, cause *Decision) int {
	if n := len(p.Items); n > 0 && cause != nil && p.Items[n-1].Decision == cause {
		p.Items[n-1].Events = slices.Insert(p.Items[n-1].Events, 0, e)
		return len(e.Data)
	}
	p.Items = append(p.Items, Item{Time: e.Time, Decision: cause, Events: []event.Record{e}})
	return len(e.Data) + cause.size()
}

func causeOf(e event.Record, candidates []*Decision) *Decision {
	for _, d := range candidates {
		if d.entry.Wrote(&e) {
			return d
		}
	}
	return nil
}

// A State is an aggregate at one version.
type State struct {
	Aggregate   string          `json:"aggregate"`
	AggregateID string          `json:"aggregate_id"`
	Version     int64           `json:"version"`
	State       json.RawMessage `json:"state"`
}

// State folds an aggregate up to a version, or [eventsql.Latest].
func (r Reader) State(ctx context.Context, stream event.StreamID, version int64) (State, error) {
	result := State{Aggregate: stream.Aggregate, AggregateID: stream.ID}
	head, err := r.version(ctx, stream)
	switch {
	case err != nil:
		return result, err
	case head == 0:
		return result, newerr.Repository(errors.CodeNotFound, "", fmt.Errorf("%s has no events", stream))
	case version > head && version != eventsql.Latest:
		return result, newerr.Repository(errors.CodeNotFound, "", fmt.Errorf("%s has no version %d: it is at %d", stream, version, head))
	}
	state, err := eventsql.Loader{DB: r.DB, Schema: r.Schema, Registry: r.Registry}.State(ctx, stream, min(version, head))
	if err != nil {
		return result, err
	}
	result.Version = state.Version
	result.State, err = state.JSON()
	return result, err
}

func (r Reader) version(ctx context.Context, stream event.StreamID) (int64, error) {
	if err := stream.Validate(); err != nil {
		return 0, err
	}
	return postgres.SelectValue[int64](ctx, r.DB, "read the version",
		r.Schema.SQL(`SELECT coalesce((SELECT version FROM settle.streams WHERE stream = $1::text), 0)`), stream.String())
}
