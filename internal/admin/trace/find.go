package trace

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// How far a search goes.
const (
	maxMembers       = 1000    // decisions under one key of an index
	recentDecisions  = 500_000 // for a command id that no index has
	recentEvents     = 50_000  // for an event id that no index has
	maxQueuedSearch  = 200_000 // rows of each queue of messages
	maxStreamSearch  = 500_000 // events of one aggregate
	firstSearchSpan  = time.Minute
	searchSpanGrowth = 12
)

// findings are the steps that have an id.
type findings struct {
	starts    []start
	followUps []start // under a correlation id; those whose senders are in the journal need no tree of their own
	exact     bool    // the query names one step
	notes     []string
}

// A member is a command that has a correlation id.
type member struct {
	journal.Key
	reads    []journal.Read
	produced bool // by a producer, and not by Settle
}

// find tries the cheap ways first, and stops at the first that finds anything.
func (w *walk) find(ctx context.Context) (found findings, err error) {
	ways := []func(context.Context, *findings) error{
		w.findEvent, w.findIndexed, w.findRecentCommand, w.findQueued, w.findWaiting, w.findRecentEvent, w.findAggregate,
	}
	if w.query.narrowed() {
		ways = []func(context.Context, *findings) error{w.findInStream, w.findQueued, w.findWaiting}
	}
	for _, way := range ways {
		searched := found.notes
		found = findings{}
		if err := way(ctx, &found); err != nil || len(found.starts)+len(found.followUps) > 0 {
			return found, err
		}
		found.notes = append(searched, found.notes...)
	}
	return found, w.notFound(found.notes)
}

func (w *walk) notFound(notes []string) error {
	text := fmt.Sprintf("no command, event or correlation has the id %q", w.query.ID)
	if w.query.narrowed() {
		text = fmt.Sprintf("no command or event of %s has the id %q", w.query.In, w.query.ID)
	}
	for _, note := range notes {
		text += ". " + note
	}
	return newerr.Repository(errors.CodeNotFound, "", errors.New(text+". A producer's command has no trace before it is first tried, or once it is pruned"))
}

func (w *walk) addFocus(found *findings, s start) {
	if at := placeOf(s); !w.focus[at] {
		w.focus[at], found.starts = true, append(found.starts, s)
	}
}

func (w *walk) findEvent(ctx context.Context, found *findings) error {
	at, ok := w.query.event()
	if !ok {
		return nil
	}
	found.exact = true
	return w.addEvents(ctx, found, &event.Record{Stream: at.stream, Version: at.version})
}

// findAggregate takes an id of the form "aggregate/id" for the first event of that aggregate.
func (w *walk) findAggregate(ctx context.Context, found *findings) error {
	first, isEvent := Ref{ID: w.query.ID + "@1"}.event()
	if !isEvent {
		return nil
	}
	err := w.addEvents(ctx, found, &event.Record{Stream: first.stream, Version: first.version})
	if len(found.starts) > 0 {
		found.exact, found.notes = true, []string{"This is the trace of the aggregate's first event. Its timeline has its other commands"}
	}
	return err
}

// addEvents takes records that have only a stream and a version, and adds those that exist.
func (w *walk) addEvents(ctx context.Context, found *findings, records ...*event.Record) error {
	err := eventlog.Load(ctx, w.db, w.Schema, records, 0)
	for _, record := range records {
		if record.Type != "" {
			w.addFocus(found, start{record: record})
		}
	}
	return err
}

func scanEventPlace(row pgx.CollectableRow) (*event.Record, error) {
	var record event.Record
	err := row.Scan(postgres.Stream(&record.Stream), &record.Version)
	return &record, err
}

func (w *walk) findInStream(ctx context.Context, found *findings) error {
	found.exact = true
	key := journal.Key{Stream: w.query.In, CommandID: w.query.ID}
	first, err := w.firstDecision(ctx, key)
	if first != nil {
		w.addFocus(found, start{key: key})
	}
	if err != nil || first != nil || !isUUID(w.query.ID) {
		return err
	}
	records, err := postgres.Select(ctx, w.db, "look for an event", scanEventPlace, w.Schema.SQL(`
		SELECT stream, version FROM (SELECT * FROM settle.events WHERE stream = $1::text ORDER BY version DESC LIMIT $3::integer) latest
		WHERE id = $2::text::uuid LIMIT 1`), w.query.In.String(), w.query.ID, maxStreamSearch)
	if err != nil {
		return err
	}
	return w.addEvents(ctx, found, records...)
}

func (w *walk) findIndexed(ctx context.Context, found *findings) error {
	named, err := w.named(ctx, w.query.ID)
	if err != nil {
		return err
	}
	for _, s := range named {
		w.addFocus(found, s)
	}
	members, err := w.correlated(ctx, w.query.ID)
	for _, m := range members {
		switch s := (start{key: m.Key}); {
		case w.focus[placeOf(s)]:
		case m.produced:
			found.starts = append(found.starts, s)
		default:
			found.followUps = append(found.followUps, s)
		}
	}
	if max(len(members), len(named)) == maxMembers {
		found.notes = append(found.notes, fmt.Sprintf("Only the first %d decisions that have this id were searched for roots", maxMembers))
	}
	return err
}

// briefColumns is [journal.Columns] of rows under the alias j, with the start of each body.
var briefColumns = strings.Replace(journal.Columns, "j.body,", fmt.Sprintf("substring(j.body FOR %d),", maxBody+1), 1)

// selectKeyed reads the decisions under one key of an index, oldest first.
func selectKeyed(key string) string {
	return `SELECT ` + briefColumns + ` FROM settle.journal j
		WHERE settle.is_correlated(detail) AND ` + key + ` = hashtextextended($1::text, 0) ORDER BY seq LIMIT $2::integer`
}

const (
	causeKey       = `settle.cause_key(command_id, detail)`
	correlationKey = `settle.correlation_key(detail)`
)

// queueEntries passes a query's decisions to use one at a time, since a single one may be large.
func (w *walk) queueEntries(b *pgx.Batch, use func(*journal.Entry), sql string, args ...any) {
	b.Queue(w.Schema.SQL(sql), args...).Query(func(rows pgx.Rows) error {
		for rows.Next() {
			e, err := journal.Scan(rows)
			if err != nil {
				return err
			}
			use(&e)
		}
		return rows.Err()
	})
}

// named returns the correlated commands that have an id, or the event that has it if a reaction to that has sent something.
func (w *walk) named(ctx context.Context, id string) ([]start, error) {
	var (
		starts     []start
		deliveries []journal.Key
	)
	b := postgres.NewPinnedBatch()
	w.queueEntries(b, func(e *journal.Entry) {
		if _, isDelivery := deliveredVersion(e.Key); isDelivery {
			deliveries = append(deliveries, e.Key)
		} else if e.CommandID == id {
			starts = append(starts, start{key: e.Key})
		}
	}, selectKeyed(causeKey), id, maxMembers)
	if err := w.send(ctx, b); err != nil || len(deliveries) == 0 {
		return starts, err
	}
	record, err := w.deliveredEvent(ctx, deliveries[0])
	if record != nil && record.ID.String() == id {
		starts = append(starts, start{record: record})
	}
	return starts, err
}

// correlated returns the first commands that have a correlation id, and notes the causes that their producers gave.
func (w *walk) correlated(ctx context.Context, id string) ([]member, error) {
	if members, known := w.members[id]; known {
		return members, nil
	}
	var members []member
	b := postgres.NewPinnedBatch()
	for _, spelling := range spellings(id) {
		w.queueEntries(b, func(e *journal.Entry) {
			if correlationOf(e) != id {
				return
			}
			m := member{Key: e.Key, produced: isProduced(e), reads: slices.DeleteFunc(e.Reads(), func(r journal.Read) bool { return r.Appended == 0 })}
			members = append(members, m)
			if cause := e.Headers[wire.HeaderCausationID]; cause != "" && m.produced && e.N == 1 {
				w.declared[cause] = append(w.declared[cause], m)
			}
		}, selectKeyed(correlationKey), spelling, maxMembers)
	}
	err := w.send(ctx, b)
	w.members[id] = members
	return members, err
}

// spellings returns the texts that settle.correlation_key may have hashed for an id.
func spellings(id string) []string {
	plain, escaped := encodings(id)
	plain, _, _ = strings.Cut(plain[1:], `"`)
	escaped, _, _ = strings.Cut(escaped[1:], `"`)
	return slices.Compact([]string{plain, escaped})
}

// correlationOf returns the correlation id that a decision has, or has given its messages.
func correlationOf(e *journal.Entry) string {
	id := e.Headers[wire.HeaderCorrelationID]
	for i := 0; id == "" && i < len(e.Messages); i++ {
		id = e.Messages[i].Headers[wire.HeaderCorrelationID]
	}
	return id
}

// isProduced tells a producer's command from a delivery, and from a message, which has a cause and a derived id.
func isProduced(e *journal.Entry) bool {
	const derived = 8 // the version of such a UUID
	_, isDelivery := deliveredVersion(e.Key)
	id, err := uuid.Parse(e.CommandID)
	return !isDelivery && (err != nil || id.Version() != derived || e.Headers[wire.HeaderCausationID] == "")
}

func isUUID(text string) bool {
	id, err := uuid.Parse(text)
	return err == nil && len(text) == len(id.String())
}

// selectRecent counts up to $4 decisions of a period, and returns the aggregates of those that have a command id.
const selectRecent = `
	SELECT count(*), coalesce(array_agg(stream) FILTER (WHERE command_id = $1::text), '{}')
	FROM (SELECT stream, command_id FROM settle.journal WHERE decided_at >= $2::timestamptz AND decided_at < $3::timestamptz LIMIT $4::integer) period`

// findRecentCommand reads the journal backwards in ever longer periods, through its index of times.
func (w *walk) findRecentCommand(ctx context.Context, found *findings) error {
	now := time.Now()
	until, left := now.AddDate(1, 0, 0), recentDecisions // replicas' clocks may be ahead
	for span := firstSearchSpan; len(found.starts) == 0 && !until.IsZero(); span *= searchSpanGrowth {
		from := now.Add(-span)
		if span > math.MaxInt64/searchSpanGrowth {
			from = time.Time{}
		}
		var (
			read    int
			streams []string
		)
		b := postgres.NewPinnedBatch()
		b.Queue(w.Schema.SQL(selectRecent), w.query.ID, from, until, left).QueryRow(func(row pgx.Row) error { return row.Scan(&read, &streams) })
		if err := w.send(ctx, b); err != nil {
			return err
		}
		for _, stream := range streams {
			w.addFocus(found, start{key: journal.Key{Stream: event.ParseStreamID(stream), CommandID: w.query.ID}})
		}
		until, left = from, left-read
		if left == 0 && len(found.starts) == 0 {
			found.notes = append(found.notes, fmt.Sprintf(
				"A command that sent nothing and has no correlation id was looked for only among %d recent decisions: name its aggregate to find an older one", recentDecisions))
			break
		}
	}
	return nil
}

// findQueued starts from the sender of a message that has not been decided.
func (w *walk) findQueued(ctx context.Context, found *findings) error {
	if !isUUID(w.query.ID) {
		return nil
	}
	texts, err := postgres.Select(ctx, w.db, "look for a message", pgx.RowTo[string], w.Schema.SQL(`
		SELECT headers::text FROM (
			(SELECT message_id, headers FROM settle.obligations ORDER BY id LIMIT $2::integer)
			UNION ALL (SELECT message_id, headers FROM settle.outbox ORDER BY held, id LIMIT $2::integer)
			UNION ALL (SELECT message_id, headers FROM settle.outbox_schedule ORDER BY due_at, id LIMIT $2::integer)) queued
		WHERE message_id = $1::text LIMIT 1`), w.query.ID, maxQueuedSearch)
	var headers map[string]string
	if err != nil || len(texts) == 0 || json.Unmarshal([]byte(texts[0]), &headers) != nil {
		return err
	}
	sender, err := w.senderOf(ctx, w.query.ID, headers, math.MaxInt64)
	if sender != nil {
		found.starts, found.exact = []start{{key: sender.Key}}, true
	}
	return err
}

// findWaiting finds a producer's command that has been tried, and has spent no attempt.
func (w *walk) findWaiting(ctx context.Context, found *findings) error {
	streams, err := postgres.Select(ctx, w.db, "look for a waiting command", pgx.RowTo[string], w.Schema.SQL(`
		SELECT stream FROM (SELECT * FROM settle.waits ORDER BY since LIMIT $2::integer) w WHERE command_id = $1::text`), w.query.ID, maxQueuedSearch)
	for _, stream := range streams {
		if key := (journal.Key{Stream: event.ParseStreamID(stream), CommandID: w.query.ID}); !w.query.narrowed() || key.Stream == w.query.In {
			w.addFocus(found, start{key: key})
		}
	}
	return err
}

func (w *walk) findRecentEvent(ctx context.Context, found *findings) error {
	if !isUUID(w.query.ID) {
		return nil
	}
	end, err := postgres.SelectValue[int64](ctx, w.db, "count the events", w.Schema.SQL(`SELECT (`+eventlog.SelectCommitted+`)::bigint`))
	if err != nil {
		return err
	}
	records, err := postgres.Select(ctx, w.db, "look for an event", scanEventPlace, w.Schema.SQL(`
		SELECT l.stream, l.version FROM (`+string(eventlog.LoggedAndQueued)+`) l
		CROSS JOIN LATERAL (SELECT id FROM settle.events WHERE stream = l.stream AND version = l.version LIMIT 1) e
		WHERE e.id = $3::text::uuid LIMIT 1`), max(end-recentEvents, 0), end, w.query.ID)
	if err != nil {
		return err
	}
	if len(records) == 0 && end > recentEvents {
		found.notes = append(found.notes, fmt.Sprintf(
			"An event was looked for only among the latest %d: name its aggregate, or give it as aggregate/id@version", recentEvents))
	}
	return w.addEvents(ctx, found, records...)
}
