// Package floor is a bare batched pipeline for deposits. It moves the messages
// and rows that Settle does, with no leases, partitions, policy or checks: it
// reads every balance at its start, trusts every command, and stops at any error.
package floor

import (
	"context"
	"encoding/json"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

const (
	maxBatch  = 2048
	readAhead = 8192
)

type account struct{ version, balance int64 }

type pipeline struct {
	namespace wire.Namespace
	schema    postgres.Schema
	pool      *pgxpool.Pool
	js        jetstream.JetStream
	accounts  map[event.StreamID]account
}

// A batch has been decided, and awaits its commit.
type batch struct {
	writes   *pgx.Batch
	commands []jetstream.Msg
}

// Run works on a namespace that has Settle's schema and streams, until ctx ends.
func Run(ctx context.Context, namespace wire.Namespace, pool *pgxpool.Pool, conn *nats.Conn) error {
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}
	p := &pipeline{namespace: namespace, schema: postgres.Schema(namespace), pool: pool, js: js, accounts: map[event.StreamID]account{}}
	if err := p.load(ctx); err != nil {
		return err
	}
	consumer, err := js.CreateConsumer(ctx, namespace.CommandStream(), jetstream.ConsumerConfig{
		Durable: "floor", AckPolicy: jetstream.AckExplicitPolicy, AckWait: time.Hour, MaxAckPending: -1,
	})
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	commands, batches, committed := make(chan jetstream.Msg, maxBatch), make(chan batch), make(chan struct{}, 1)
	consuming, err := consumer.Consume(func(m jetstream.Msg) { send(ctx, commands, m) }, jetstream.PullMaxMessages(readAhead))
	if err != nil {
		return err
	}
	defer consuming.Stop()

	group.Go(func() error {
		return each(ctx, commands, func(first jetstream.Msg) error {
			taken := append(make([]jetstream.Msg, 0, maxBatch), first)
			for len(taken) < maxBatch && len(commands) > 0 {
				taken = append(taken, <-commands)
			}
			writes, err := p.decide(taken)
			if err == nil {
				send(ctx, batches, batch{writes, taken})
			}
			return err
		})
	})
	group.Go(func() error { return each(ctx, batches, func(b batch) error { return p.commit(ctx, b, committed) }) })
	group.Go(func() error { return p.relay(ctx, committed) })
	return group.Wait()
}

func (p *pipeline) balances() string { return p.schema.Name() + "_read.balances" }

func (p *pipeline) load(ctx context.Context) error {
	var (
		stream string
		a      account
	)
	rows, _ := p.pool.Query(ctx, p.schema.SQL(`
		SELECT stream, version, balance FROM settle.streams JOIN `+p.balances()+` ON stream = 'account/' || account`))
	_, err := pgx.ForEachRow(rows, []any{&stream, &a.version, &a.balance}, func() error {
		p.accounts[event.ParseStreamID(stream)] = a
		return nil
	})
	return err
}

func (p *pipeline) decide(commands []jetstream.Msg) (*pgx.Batch, error) {
	now := time.Now()
	events, entries := make([]event.Record, len(commands)), make([]*journal.Entry, len(commands))
	added := make(map[event.StreamID]int64, len(commands))
	for i, m := range commands {
		address := p.namespace.ParseAddress(m.Subject())
		stream, id := event.StreamID{Aggregate: address.Aggregate, ID: address.Spelling}, m.Headers().Get(wire.HeaderCommandID)
		var deposit ledger.Deposit
		if err := json.Unmarshal(m.Data(), &deposit); err != nil {
			return nil, err
		}
		before := p.accounts[stream]
		after := account{version: before.version + 1, balance: before.balance + deposit.Amount}
		data, err := json.Marshal(ledger.Deposited{Amount: deposit.Amount, Balance: after.balance})
		if err != nil {
			return nil, err
		}
		p.accounts[stream] = after
		added[stream]++
		events[i] = event.Record{
			Stream: stream, Version: after.version, ID: uuid.New(), Type: "deposited", SchemaVersion: 1, Data: data, Time: now,
			Metadata: event.Metadata{CommandID: id},
		}
		entries[i] = &journal.Entry{
			Key: journal.Key{Stream: stream, CommandID: id}, N: 1, Attempt: 1, Command: address.Command, Outcome: journal.Applied,
			Time: now, Build: "floor", Handled: true, Version: before.version, Appended: 1, Body: m.Data(),
		}
		entries[i].Digest = entries[i].InputDigest()
	}

	moves := make([]eventsql.Move, 0, len(added))
	for stream, by := range added {
		moves = append(moves, eventsql.Move{Stream: stream, From: p.accounts[stream].version - by, By: by})
	}
	writes := postgres.NewPinnedBatch()
	eventsql.QueueMoves(writes, p.schema, moves, func(event.StreamID, int64) {})
	eventsql.QueueEvents(writes, p.schema, events)
	writes.Queue(`
		INSERT INTO `+p.balances()+` (account, balance) SELECT * FROM unnest($1::text[], $2::bigint[])
		ON CONFLICT (account) DO UPDATE SET balance = excluded.balance`,
		postgres.Column(moves, func(m *eventsql.Move) string { return m.Stream.ID }),
		postgres.Column(moves, func(m *eventsql.Move) int64 { return p.accounts[m.Stream].balance }))
	return writes, journal.QueueAppend(writes, p.schema, entries)
}

// commit takes one round trip, since a pgx batch is one transaction.
func (p *pipeline) commit(ctx context.Context, b batch, committed chan<- struct{}) error {
	if err := p.pool.SendBatch(ctx, b.writes).Close(); err != nil {
		return err
	}
	select {
	case committed <- struct{}{}:
	default:
	}
	for _, m := range b.commands {
		if err := m.Ack(); err != nil {
			return err
		}
	}
	return nil
}

func each[T any](ctx context.Context, values <-chan T, do func(T) error) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case value := <-values:
			if err := do(value); err != nil {
				return err
			}
		}
	}
}

func send[T any](ctx context.Context, values chan<- T, value T) {
	select {
	case <-ctx.Done():
	case values <- value:
	}
}
