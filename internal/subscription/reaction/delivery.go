// Package reaction names the commands that deliver events to reactions, and checks them.
// The relay makes them from the event log, and the consumer runs them like any command.
package reaction

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// A Store is a namespace's reactions.
type Store struct {
	Pool   *pgxpool.Pool
	Schema postgres.Schema
}

// A Feed is a reaction's place in the event log.
type Feed struct {
	Name       string
	Generation int64
	Position   int64
	Events     []engine.EventName // those that any replica of the last five minutes handles; none if the reaction is not deployed
	LogEnd     int64

	secret string
}

// queueFeeds reads the feeds that a condition picks, with the catalogs and the end of the log
// as of one instant, so a replica that wrote one of those events is among the catalogs.
func queueFeeds(b *pgx.Batch, schema postgres.Schema, condition string, found func(Feed)) {
	var (
		f      Feed
		events []string
	)
	b.Queue(schema.SQL(`
		SELECT name, generation, coalesce(position, 0), secret::text, (` + eventlog.SelectEnd + `), events
		FROM settle.subscriptions LEFT JOIN settle.subscribers USING (name) WHERE ` + condition + ` ORDER BY name`),
	).Query(postgres.ForEach([]any{&f.Name, &f.Generation, &f.Position, &f.secret, &f.LogEnd, &events}, func() error {
		f.Events = postgres.Column(events, func(name *string) engine.EventName {
			aggregate, kind, _ := strings.Cut(*name, ".")
			return engine.EventName{Aggregate: aggregate, Type: kind}
		})
		found(f)
		return nil
	}))
}

// Feeds lists the reactions that any current replica declares.
func (s Store) Feeds(ctx context.Context) ([]Feed, error) {
	var feeds []Feed
	b := postgres.NewPinnedBatch()
	queueFeeds(b, s.Schema, `kind = 'reaction'`, func(f Feed) {
		if len(f.Events) > 0 {
			feeds = append(feeds, f)
		}
	})
	return feeds, postgres.Classify("read the subscriptions", s.Pool.SendBatch(ctx, b).Close())
}

// Next returns a feed's events from its position through another, without their data. Imported ones are left out.
func (s Store) Next(ctx context.Context, f Feed, through int64) ([]eventlog.Entry, error) {
	logged, err := eventlog.Positions(ctx, s.Pool, s.Schema, eventlog.Logged, f.Position, through)
	if err != nil {
		return nil, err
	}
	events, err := eventlog.Pick(ctx, s.Pool, s.Schema, logged, f.Events, 0)
	return slices.DeleteFunc(events, func(e eventlog.Entry) bool { return e.Imported }), err
}

// QueueAdvance moves a feed on to a position, unless it has been moved meanwhile.
func (s Store) QueueAdvance(b *pgx.Batch, f Feed, to int64) {
	b.Queue(s.Schema.SQL(`
		UPDATE settle.subscriptions SET position = $4::bigint
		WHERE name = $1::text AND generation = $2::bigint AND position = $3::bigint`), f.Name, f.Generation, f.Position, to)
}

// CommandID names the command that delivers an event. The journal makes a repeat
// harmless. The signature keeps a producer from delivering an event twice or out
// of turn, and from taking the id before the true delivery does.
func (f Feed) CommandID(e *event.Record) string {
	return SignedID(f.secret, f.Generation, e.Stream, e.Version)
}

// SignedID is [Feed.CommandID] for any generation of the subscription that has the secret.
func SignedID(secret string, generation int64, stream event.StreamID, version int64) string {
	const signatureBytes = 12
	id := fmt.Sprintf("event-%d-%d-", version, generation)
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write([]byte(id + stream.String()))
	return fmt.Sprintf("%s%x", id, mac.Sum(nil)[:signatureBytes])
}

// A claim is what a command says that it delivers.
type claim struct {
	subscriber *engine.Subscriber
	generation int64
	event      event.Record
}

// Deliveries are the events that some commands claim to deliver.
type Deliveries struct {
	schema postgres.Schema
	feeds  map[string]Feed
	claims map[journal.Key]*claim
}

// QueueDeliveries reads the events for those of the commands that are addressed
// to a subscriber. If none is, it queues nothing.
func QueueDeliveries(b *pgx.Batch, schema postgres.Schema, registry *engine.Registry, keys []journal.Key) *Deliveries {
	d := &Deliveries{schema: schema, feeds: map[string]Feed{}, claims: map[journal.Key]*claim{}}
	var records []*event.Record
	for _, key := range keys {
		s, source := registry.Inbox(key.Stream.Aggregate)
		if s == nil || d.claims[key] != nil {
			continue
		}
		c := &claim{subscriber: s, event: event.Record{Stream: event.StreamID{Aggregate: source, ID: key.Stream.ID}}}
		if parts := strings.Split(key.CommandID, "-"); len(parts) == 4 { // any nonsense will fail the signature
			c.event.Version, _ = strconv.ParseInt(parts[1], 10, 64)
			c.generation, _ = strconv.ParseInt(parts[2], 10, 64)
		}
		d.claims[key], records = c, append(records, &c.event)
	}
	if len(records) > 0 {
		queueFeeds(b, schema, `true`, func(f Feed) { d.feeds[f.Name] = f })
		eventlog.QueueLoad(b, schema, records, eventlog.MaxBulkData)
	}
	return d
}

func (d *Deliveries) signed(key journal.Key, c *claim) bool {
	f, registered := d.feeds[c.subscriber.Name]
	return registered && hmac.Equal([]byte(key.CommandID), []byte(SignedID(f.secret, c.generation, c.event.Stream, c.event.Version)))
}

// Stray reports whether a command is addressed to a reaction or a read model, and is none of Settle's deliveries.
func (d *Deliveries) Stray(key journal.Key) bool {
	c := d.claims[key]
	return c != nil && !d.signed(key, c)
}

// Refusal is the failure of a stray command to a reaction or a read model.
func Refusal(name string) error {
	return errors.Unauthorized("%s takes events from Settle alone, and this command is not one of them", name)
}

// Get answers for engine.EventEnv, once the batch has run. Goroutines may share it.
func (d *Deliveries) Get(ctx context.Context, db postgres.Querier, key journal.Key) (*event.Record, error) {
	c := d.claims[key]
	s := c.subscriber
	f := d.feeds[s.Name]
	switch name := engine.NameOf(&c.event); {
	case !d.signed(key, c):
		return nil, Refusal(s.Name)
	case name.Type == "":
		return nil, eventlog.Missing(&c.event)
	case !s.Handles(&c.event) && (slices.Contains(f.Events, name) || len(f.Events) == 0): // with none, this replica has lapsed and cannot tell
		return nil, errors.Unavailable("waiting for the build in which %s handles %s", s.Name, name)
	case !s.Handles(&c.event):
		return nil, nil // no build has handled it for five minutes
	}
	e, err := eventlog.Whole(ctx, db, d.schema, c.event)
	if err != nil {
		return nil, newerr.Storage(errors.Retryable, "", err) // the batch finds out whether this command is to blame
	}
	return &e, nil
}
