package trace

import (
	"context"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	deliveryPrefix = "event-"
	inboxInfix     = "-on-" // see engine.InboxName

	maxUnfed = 10_000 // events ahead of a reaction that are listed
)

// deliveryID matches the ids under which an event reaches a reaction, or fails in a read model.
var deliveryID = regexp.MustCompile(`^` + deliveryPrefix + `([1-9][0-9]{0,17})-[0-9]+(-[0-9a-f]{24})?$`)

// deliveredVersion returns the version of the event that a command delivers, if it is a delivery.
func deliveredVersion(key journal.Key) (version int64, isDelivery bool) {
	match := deliveryID.FindStringSubmatch(key.CommandID)
	if match == nil || !strings.Contains(key.Stream.Aggregate, inboxInfix) {
		return 0, false
	}
	version, _ = strconv.ParseInt(match[1], 10, 64) // the pattern has checked it
	return version, true
}

func (s *Step) isDelivery() bool { return !s.place.isEvent && s.place.version > 0 }

// A subscriber is a reaction or a read model that PostgreSQL knows.
type subscriber struct {
	name     string
	kind     Kind
	position int64 // a reaction has been given the events up to here
	paused   bool

	unfed *backlog // nil until it is needed
}

// A backlog is the events that a reaction has not been given.
type backlog struct {
	first map[place]bool
	since time.Time // of its oldest event, if it has more than the first
}

func (w *walk) loadSubscribers(ctx context.Context) (err error) {
	w.subscribers, err = postgres.Select(ctx, w.db, "read the subscriptions", func(row pgx.CollectableRow) (*subscriber, error) {
		var s subscriber
		err := row.Scan(&s.name, (*string)(&s.kind), &s.position, &s.paused)
		return &s, err
	}, w.Schema.SQL(`
		SELECT name, CASE kind WHEN 'reaction' THEN kind ELSE 'read_model' END, coalesce(position, 0),
		       EXISTS (SELECT FROM settle.paused_subscriptions p WHERE p.name = s.name)
		FROM settle.subscriptions s ORDER BY name`))
	return err
}

// subscriberOf returns who gets the deliveries to an inbox, and the stream of their events.
// A subscriber that has been dropped is known from then on, as a reaction.
func (w *walk) subscriberOf(inbox event.StreamID) (*subscriber, event.StreamID) {
	name := inbox.Aggregate[:strings.LastIndex(inbox.Aggregate, inboxInfix)]
	if declared, _ := w.Registry.Inbox(inbox.Aggregate); declared != nil {
		name = declared.Name
	}
	i := slices.IndexFunc(w.subscribers, func(s *subscriber) bool { return s.name == name })
	if i < 0 {
		i, w.subscribers = len(w.subscribers), append(w.subscribers, &subscriber{name: name, kind: Reaction})
	}
	return w.subscribers[i], event.StreamID{Aggregate: strings.TrimPrefix(inbox.Aggregate, name+inboxInfix), ID: inbox.ID}
}

// deliveredEvent returns the event of a delivery without its data, or nil if there is none.
func (w *walk) deliveredEvent(ctx context.Context, key journal.Key) (*event.Record, error) {
	record := &event.Record{}
	_, record.Stream = w.subscriberOf(key.Stream)
	record.Version, _ = deliveredVersion(key)
	if err := eventlog.Load(ctx, w.db, w.Schema, []*event.Record{record}, 0); err != nil || record.Type == "" {
		return nil, err
	}
	return record, nil
}

// deliveriesOf returns a step for each subscriber, whether or not this build has it handle the event: another may have.
func (w *walk) deliveriesOf(e *event.Record) []*Step {
	steps := make([]*Step, len(w.subscribers))
	for i, to := range w.subscribers {
		inbox := event.StreamID{Aggregate: engine.InboxName(to.name, e.Stream.Aggregate), ID: e.Stream.ID}
		steps[i] = &Step{
			Link:   Link{Kind: to.kind, Name: to.name, Stream: e.Stream, Version: e.Version},
			SentAt: e.Time, place: place{stream: inbox, version: e.Version},
		}
	}
	return steps
}

// keepDeliveries drops those of an event's deliveries that have not happened and are not going to.
func (w *walk) keepDeliveries(ctx context.Context, s *Step, e *event.Record) error {
	for i, delivery := range s.Steps {
		to, declared := w.subscribers[i], w.Registry.Subscriber(delivery.Name)
		if delivery.State == "" && to.kind == Reaction && declared != nil && declared.Handles(e) && !e.Imported {
			unfed, err := w.isUnfed(ctx, to, e)
			if err != nil {
				return err
			}
			delivery.State, delivery.Reason = NoRecord, "the reaction began with later events, or the journal has been pruned"
			if unfed {
				delivery.State, delivery.Reason = NotFed, "the relay has not passed the event on yet"
			}
		}
		if to.paused && delivery.State.Open() {
			delivery.Reason = "an operator has paused " + to.name
		}
	}
	s.Steps = slices.DeleteFunc(s.Steps, func(delivery *Step) bool { return delivery.State == "" })
	return nil
}

// isUnfed reports whether an event is ahead of a reaction in the log. Nothing leads from
// an event to its position, so beyond the start of a long backlog its time decides.
func (w *walk) isUnfed(ctx context.Context, to *subscriber, e *event.Record) (bool, error) {
	if to.unfed == nil {
		ahead, err := eventlog.Positions(ctx, w.db, w.Schema, eventlog.LoggedAndQueued, to.position, to.position+maxUnfed)
		if err != nil {
			return false, err
		}
		to.unfed = &backlog{first: map[place]bool{}}
		for i := range ahead {
			to.unfed.first[placeOf(start{record: &ahead[i].Record})] = true
		}
		if len(ahead) == maxUnfed {
			if err := eventlog.Load(ctx, w.db, w.Schema, []*event.Record{&ahead[0].Record}, 0); err != nil {
				return false, err
			}
			to.unfed.since = ahead[0].Time
		}
	}
	return to.unfed.first[placeOf(start{record: e})] || !to.unfed.since.IsZero() && e.Time.After(to.unfed.since), nil
}
