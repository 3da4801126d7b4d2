package peer

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"time"

	wmsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/bench/internal/envelope"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/wire"
)

// Schema creates the peer's tables. It writes less than Settle: the inbox keeps
// no body, and an account's row is both its head and its read model.
const Schema = `
	CREATE TABLE settle.accounts (stream text COLLATE "C" PRIMARY KEY, version bigint NOT NULL, balance bigint NOT NULL)
		WITH (fillfactor = 70);
	CREATE TABLE settle.inbox (command_id text COLLATE "C" PRIMARY KEY);
	CREATE TABLE settle.events (
		stream text COLLATE "C", version bigint, id uuid NOT NULL, type text NOT NULL, data json NOT NULL,
		recorded_at timestamptz NOT NULL, command_id text, PRIMARY KEY (stream, version))`

const (
	insertInbox   = `INSERT INTO settle.inbox VALUES ($1) ON CONFLICT DO NOTHING`
	selectAccount = `SELECT version, balance FROM settle.accounts WHERE stream = $1 FOR UPDATE`
	updateAccount = `UPDATE settle.accounts SET version = $2, balance = $3 WHERE stream = $1`
	insertEvent   = `INSERT INTO settle.events VALUES ($1, $2, $3, $4, $5, $6, $7)`
)

// deposit pipelines its statements wherever one does not need another's answer.
func (s *service) deposit(m *message.Message) error {
	var command ledger.Deposit
	if err := json.Unmarshal(m.Payload, &command); err != nil {
		return err
	}
	if command.Amount < 1 {
		return fmt.Errorf("cannot deposit %d", command.Amount)
	}
	address := s.namespace.ParseAddress(m.Metadata.Get(subjectKey))
	e := event.Record{
		Stream: event.StreamID{Aggregate: address.Aggregate, ID: address.Spelling},
		ID:     uuid.New(), Type: "deposited", Time: time.Now(),
		Metadata: event.Metadata{CommandID: m.Metadata.Get(wire.HeaderCommandID)},
	}
	ctx, stream := m.Context(), e.Stream.String()
	return pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) (err error) {
		var (
			reads, writes pgx.Batch
			isNew         bool
			balance       int64
		)
		reads.Queue(s.insertInbox, e.CommandID).Exec(func(tag pgconn.CommandTag) error {
			isNew = tag.RowsAffected() == 1
			return nil
		})
		reads.Queue(s.selectAccount, stream).QueryRow(func(row pgx.Row) error { return row.Scan(&e.Version, &balance) })
		if err := tx.SendBatch(ctx, &reads).Close(); err != nil || !isNew {
			return err
		}

		e.Version, balance = e.Version+1, balance+command.Amount
		e.Data, err = json.Marshal(ledger.Deposited{Amount: command.Amount, Balance: balance})
		if err != nil {
			return err
		}
		writes.Queue(s.updateAccount, stream, e.Version, balance)
		writes.Queue(s.insertEvent, stream, e.Version, [16]byte(e.ID), e.Type, []byte(e.Data), e.Time, e.CommandID)
		if err := tx.SendBatch(ctx, &writes).Close(); err != nil {
			return err
		}
		return s.enqueue(tx, &e)
	})
}

func (s *service) enqueue(tx pgx.Tx, e *event.Record) error {
	rows, err := wmsql.NewPublisher(wmsql.TxFromPgx(tx), wmsql.PublisherConfig{SchemaAdapter: s.outbox}, nil)
	if err != nil {
		return err
	}
	m := message.NewMessage(e.ID.String(), message.Payload(e.Data))
	envelope.Headers(s.namespace, e, m.Metadata.Set)
	topic := outboxTopic(int(crc32.ChecksumIEEE([]byte(e.Stream.ID)) % uint32(s.Forwarders)))
	return forwarder.NewPublisher(rows, forwarder.PublisherConfig{ForwarderTopic: topic}).
		Publish(s.namespace.EventSubject(e.Stream.Aggregate, e.Type, e.Stream.ID), m)
}
