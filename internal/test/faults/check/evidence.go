package check

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
)

// Stray is the aggregate id of each stray message to the event stream, and starts
// the command id of each to the command stream.
const Stray = "stray"

// StrayBody is the body of each stray. The journal need not keep a stray's command id.
const StrayBody = `{"stray":true}`

// A Command is a command that JetStream confirmed it had stored.
type Command struct {
	ID       string
	Stream   string // "aggregate/id"
	Name     string
	Body     string
	Sequence uint64 // counts the commands in the order of their first confirmations

	SentAt     time.Time // before it first left
	AnsweredAt time.Time // after its first verdict came; zero if none did

	To     string // the stream of a transfer's payee
	Amount int64
	Doomed bool   // an overdraft in any order, which must be dead-lettered
	Claim  string // the name that a user asks for
	Timer  string // the timer that a step sets
	Cancel bool   // the step cancels Timer instead
}

// answeredBefore reports whether the command is known to have been decided before t.
func (c *Command) answeredBefore(t time.Time) bool {
	return !c.AnsweredAt.IsZero() && c.AnsweredAt.Before(t)
}

func is(aggregate, stream string) bool { return strings.HasPrefix(stream, aggregate+"/") }

func idOf(stream string) string { return stream[strings.IndexByte(stream, '/')+1:] }

// A Decision is a row of the journal.
type Decision struct {
	Stream, CommandID, Outcome, Body string
}

// An Event is a row of the events table, or a message of the event stream.
type Event struct {
	Stream    string
	Version   int64
	ID        string
	Type      string
	CommandID string
	Data      string
}

// A DeadLetter is a row of the dead letters' table, or a message of their stream.
type DeadLetter struct {
	CommandID, Code, Message, Body string
	Resolved                       bool
}

// Evidence is what was sent, and what the servers hold afterwards.
type Evidence struct {
	Sent    []Command
	Release string   // the one that runs at the end
	Samples []Sample // taken during the run

	Journal     []Decision // in the order decided
	Events      []Event    // by stream and version
	Heads       map[string]int64
	DeadLetters []DeadLetter
	Balances    map[string]Balance
	Final       Sample

	Unacked              uint64  // messages left in the command stream
	PublishedEvents      []Event // in the stream's order, which is the order of commits
	PublishedDeadLetters []DeadLetter
}

// A Balance is a row of the table balances.
type Balance struct {
	Currency string
	Balance  int64
	Closed   bool
}

// A Row is a row of the table names or holders. A NULL, or a column that the table
// lacks, is a zero.
type Row struct {
	Name, Holder, Trail   string
	Turns, Visits, Claims int64
}

// A Sample is what the users' read models held at one moment.
type Sample struct {
	At      time.Time
	Release string // whose tables these must be; empty if any release's will do

	NamesID, HoldersID uint32 // of the tables, which a swap changes

	Heads   map[string]int64 // of the users
	Names   map[string]Row   // by user
	Holders map[string]Row   // by name
}

// ReadSample reads the users' heads and read models in one snapshot.
func ReadSample(ctx context.Context, tx pgx.Tx) (s Sample, err error) {
	// The locks come first, so that the snapshot is no older than a swap of the tables.
	if _, err := tx.Exec(ctx, `LOCK settle_read.names, settle_read.holders IN ACCESS SHARE MODE`); err != nil {
		return s, err
	}
	err = tx.QueryRow(ctx, `SELECT now(), 'settle_read.names'::regclass::oid, 'settle_read.holders'::regclass::oid,
		(SELECT json_object_agg(stream, version) FROM settle.streams WHERE stream LIKE 'user/%'),
		(SELECT json_object_agg(holder, n) FROM settle_read.names n),
		(SELECT json_object_agg(name, h) FROM settle_read.holders h)`).Scan(&s.At, &s.NamesID, &s.HoldersID, &s.Heads, &s.Names, &s.Holders)
	return s, err
}

// ReadDatabase fills in what the default namespace's tables hold.
func (e *Evidence) ReadDatabase(ctx context.Context, tx pgx.Tx) (err error) {
	e.Final, err = ReadSample(ctx, tx)
	if err != nil {
		return err
	}
	return e.ReadLedger(ctx, tx)
}

// ReadLedger is [Evidence.ReadDatabase] for an application that has only the ledger.
func (e *Evidence) ReadLedger(ctx context.Context, tx pgx.Tx) (err error) {
	e.Journal, err = rows[Decision](ctx, tx, `
		SELECT stream, command_id, outcome, convert_from(body, 'UTF8') FROM settle.journal ORDER BY seq`)
	if err != nil {
		return err
	}
	e.Events, err = rows[Event](ctx, tx, `
		SELECT stream, version, id::text, type, coalesce(command_id, ''), data::text FROM settle.events ORDER BY stream, version`)
	if err != nil {
		return err
	}
	e.DeadLetters, err = rows[DeadLetter](ctx, tx, `
		SELECT command_id, code, message, convert_from(body, 'UTF8'), status = 'resolved' FROM settle.dead_letters ORDER BY id`)
	if err != nil {
		return err
	}
	e.Heads, e.Balances = nil, nil
	return tx.QueryRow(ctx, `SELECT
		(SELECT json_object_agg(stream, version) FROM settle.streams),
		(SELECT json_object_agg(account, b) FROM settle_read.balances b)`).Scan(&e.Heads, &e.Balances)
}

func rows[T any](ctx context.Context, tx pgx.Tx, sql string) ([]T, error) {
	result, _ := tx.Query(ctx, sql) // CollectRows returns the error
	return pgx.CollectRows(result, pgx.RowToStructByPos[T])
}

// ReadStreams fills in what the default namespace's streams hold.
func (e *Evidence) ReadStreams(ctx context.Context, js jetstream.JetStream) error {
	commands, err := js.Stream(ctx, "SETTLE_COMMANDS")
	if err != nil {
		return err
	}
	e.Unacked = commands.CachedInfo().State.Msgs

	e.PublishedEvents, err = messages(ctx, js, "SETTLE_EVENTS", func(m jetstream.Msg) Event {
		aggregate, rest, _ := strings.Cut(strings.TrimPrefix(m.Subject(), "settle.evt."), ".")
		eventType, id, _ := strings.Cut(rest, ".")
		version, _ := strconv.ParseInt(m.Headers().Get("Settle-Aggregate-Version"), 10, 64) // 0 matches no event
		return Event{
			Stream: aggregate + "/" + id, Version: version, ID: m.Headers().Get("ce-id"), Type: eventType,
			CommandID: m.Headers().Get("Settle-Command-Id"), Data: string(m.Data()),
		}
	})
	if err != nil {
		return err
	}
	e.PublishedEvents = slices.DeleteFunc(e.PublishedEvents, func(e Event) bool { return idOf(e.Stream) == Stray })
	e.PublishedDeadLetters, err = messages(ctx, js, "SETTLE_DEAD_LETTERS", func(m jetstream.Msg) DeadLetter {
		h := m.Headers()
		return DeadLetter{CommandID: h.Get("Settle-Command-Id"), Code: h.Get("Settle-Error-Code"), Message: h.Get("Settle-Error"), Body: string(m.Data())}
	})
	return err
}

// messages reads a stream that no longer changes. The server that delivers may not have
// applied the latest deletion yet. It then has more than its leader, and is read again.
func messages[T any](ctx context.Context, js jetstream.JetStream, name string, parse func(jetstream.Msg) T) ([]T, error) {
	for {
		all, unread, err := readStream(ctx, js, name, parse)
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", name, err)
		}
		if unread == 0 {
			return all, nil
		}
	}
}

// readStream reads as many messages as the stream's leader has.
func readStream[T any](ctx context.Context, js jetstream.JetStream, name string, parse func(jetstream.Msg) T) (all []T, unread uint64, _ error) {
	stream, err := js.Stream(ctx, name)
	if err != nil {
		return nil, 0, err
	}
	consumer, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{})
	if err != nil {
		return nil, 0, err
	}
	iterator, err := consumer.Messages(jetstream.PullMaxMessages(4096))
	if err != nil {
		return nil, 0, err
	}
	defer iterator.Stop()

	all = make([]T, stream.CachedInfo().State.Msgs)
	for i := range all {
		m, err := iterator.Next(jetstream.NextContext(ctx))
		if err != nil {
			return nil, 0, fmt.Errorf("message %d of %d: %w", i+1, len(all), err)
		}
		meta, err := m.Metadata()
		if err != nil {
			return nil, 0, err
		}
		all[i], unread = parse(m), meta.NumPending
	}
	return all, unread, nil
}
