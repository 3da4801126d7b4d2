package floor

import (
	"context"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/bench/internal/envelope"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// maxStall is how long a publish waits for room among those in flight.
const maxStall = time.Minute

// claim moves the oldest append from the outbox to the log, and reads its events.
const claim = `
	WITH claimed AS (
		DELETE FROM settle.event_outbox WHERE id = (SELECT min(id) FROM settle.event_outbox) RETURNING streams, versions),
	logged AS (
		INSERT INTO settle.event_log (last_position, streams, versions) SELECT $1::bigint + cardinality(versions), streams, versions FROM claimed)
	SELECT e.stream, e.version, e.id, e.type, e.data::text, e.recorded_at, e.command_id
	FROM claimed, unnest(streams, versions) AS want (stream, version)
	CROSS JOIN LATERAL (SELECT * FROM settle.events WHERE stream = want.stream AND version = want.version OFFSET 0) e`

// relay empties the outbox after each commit.
func (p *pipeline) relay(ctx context.Context, committed <-chan struct{}) error {
	var position int64
	return each(ctx, committed, func(struct{}) error {
		for {
			before := position
			b := postgres.NewPinnedBatch()
			b.Queue(p.schema.SQL(claim), position).Query(func(rows pgx.Rows) error { return p.publishAll(rows, &position) })
			if err := p.pool.SendBatch(ctx, b).Close(); err != nil || position == before {
				return err
			}
		}
	})
}

func (p *pipeline) publishAll(rows pgx.Rows, position *int64) error {
	var (
		e      event.Record
		stream string
		data   []byte
	)
	_, err := pgx.ForEachRow(rows, []any{&stream, &e.Version, (*[16]byte)(&e.ID), &e.Type, &data, &e.Time, &e.CommandID}, func() error {
		e.Stream = event.ParseStreamID(stream)
		header := make(nats.Header, 12)
		envelope.Headers(p.namespace, &e, header.Set)
		header[wire.HeaderMsgID], header[wire.HeaderWatermillUUID] = header[wire.HeaderCEID], header[wire.HeaderCEID]
		header.Set(jetstream.ExpectedLastSeqHeader, strconv.FormatInt(*position, 10))
		*position++
		m := &nats.Msg{Subject: p.namespace.EventSubject(e.Stream.Aggregate, e.Type, e.Stream.ID), Header: header, Data: data}
		_, err := p.js.PublishMsgAsync(m, jetstream.WithStallWait(maxStall))
		return err
	})
	return err
}
