package check

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
)

// A Command is a ledger command that JetStream confirmed it had stored.
type Command struct {
	ID       string
	Account  string
	Name     string // open, deposit, withdraw or transfer
	To       string
	Amount   int64
	Body     string
	Sequence uint64 // in the command stream
	Doomed   bool   // an overdraft in any order, which must be dead-lettered
}

// A Decision is a row of the journal.
type Decision struct {
	Account, CommandID, Outcome, Body string
}

// An Event is a row of the events table, or a message of the event stream.
type Event struct {
	Account   string
	Version   int64
	ID        string
	Type      string
	CommandID string
	Data      string
}

// A DeadLetter is a row of the dead letters' table, or a message of their stream.
type DeadLetter struct {
	CommandID, Code, Message, Body string
}

// Evidence is what was sent, and what the servers hold afterwards.
type Evidence struct {
	Sent []Command

	Journal     []Decision // in the order decided
	Events      []Event    // by account and version
	Heads       map[string]int64
	DeadLetters []DeadLetter

	Unacked              uint64  // messages left in the command stream
	PublishedEvents      []Event // in the stream's order
	PublishedDeadLetters []DeadLetter
}

// ReadDatabase fills in what the default namespace's tables hold.
func (e *Evidence) ReadDatabase(ctx context.Context, tx pgx.Tx) (err error) {
	const account = `substr(stream, length('account/') + 1)`
	e.Journal, err = rows[Decision](ctx, tx, `
		SELECT `+account+`, command_id, outcome, convert_from(body, 'UTF8') FROM settle.journal ORDER BY seq`)
	if err != nil {
		return err
	}
	e.Events, err = rows[Event](ctx, tx, `
		SELECT `+account+`, version, id::text, type, coalesce(command_id, ''), data::text FROM settle.events ORDER BY stream, version`)
	if err != nil {
		return err
	}
	e.DeadLetters, err = rows[DeadLetter](ctx, tx, `
		SELECT command_id, code, message, convert_from(body, 'UTF8') FROM settle.dead_letters ORDER BY id`)
	if err != nil {
		return err
	}
	var heads []byte
	if err := tx.QueryRow(ctx, `SELECT coalesce(json_object_agg(`+account+`, version), '{}') FROM settle.streams`).Scan(&heads); err != nil {
		return err
	}
	e.Heads = nil
	return json.Unmarshal(heads, &e.Heads)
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
		eventType, account, _ := strings.Cut(strings.TrimPrefix(m.Subject(), "settle.evt.account."), ".")
		version, _ := strconv.ParseInt(m.Headers().Get("Settle-Aggregate-Version"), 10, 64) // 0 matches no event
		return Event{
			Account: account, Version: version, ID: m.Headers().Get("ce-id"), Type: eventType,
			CommandID: m.Headers().Get("Settle-Command-Id"), Data: string(m.Data()),
		}
	})
	if err != nil {
		return err
	}
	e.PublishedDeadLetters, err = messages(ctx, js, "SETTLE_DEAD_LETTERS", func(m jetstream.Msg) DeadLetter {
		h := m.Headers()
		return DeadLetter{CommandID: h.Get("Settle-Command-Id"), Code: h.Get("Settle-Error-Code"), Message: h.Get("Settle-Error"), Body: string(m.Data())}
	})
	return err
}

func messages[T any](ctx context.Context, js jetstream.JetStream, name string, parse func(jetstream.Msg) T) ([]T, error) {
	stream, err := js.Stream(ctx, name)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	consumer, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{})
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	iterator, err := consumer.Messages(jetstream.PullMaxMessages(4096))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	defer iterator.Stop()

	all := make([]T, stream.CachedInfo().State.Msgs)
	for i := range all {
		m, err := iterator.Next(jetstream.NextContext(ctx))
		if err != nil {
			return nil, fmt.Errorf("read message %d of %d in %s: %w", i+1, len(all), name, err)
		}
		all[i] = parse(m)
	}
	return all, nil
}
