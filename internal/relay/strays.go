package relay

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// passStrays checks the stream's messages after a sequence, and returns the offset at its end.
//
// A stray that lands inside a pipelined batch takes one event's sequence, and the rest of the
// batch is stored behind it, ahead of that event. So from the first stray on nothing counts
// as published: the events go again, in order, and removeEarly deletes their early copies.
func (e *eventPublisher) passStrays(ctx context.Context, check *streamCheck, after int64) (offset, error) {
	var (
		first int64 // the sequence of the first stray
		count int
	)
	for sequence := after + 1; sequence <= check.last(); sequence++ {
		stray, err := check.strayAt(ctx, sequence)
		if err == nil && stray != nil && stray.Subject != "" {
			count, err = count+1, e.keepStray(ctx, sequence, stray)
		}
		switch {
		case err != nil:
			return offset{}, err
		case stray != nil && first == 0:
			first = sequence
		}
	}
	next := check.offset
	if first != 0 {
		next = offset{sequence: check.last(), position: check.offset.positionAt(first - 1)}
	}
	err := e.write(ctx, "record where the event stream goes on", func(b *pgx.Batch) {
		b.Queue(e.schema.SQL(`DELETE FROM settle.event_offsets WHERE sequence > $1::bigint OR stream_at < $2::timestamptz`), check.last(), check.info.Created)
		if first != 0 {
			b.Queue(e.schema.SQL(`
				DELETE FROM settle.stray_events WHERE (stored_at, sequence) <= (
					SELECT stored_at, sequence FROM settle.stray_events ORDER BY stored_at DESC, sequence DESC OFFSET $1::integer LIMIT 1)`), keptRecords)
			b.Queue(e.schema.SQL(`INSERT INTO settle.event_offsets VALUES ($1::bigint, $2::bigint, $3::timestamptz)`), next.sequence, next.position, check.info.TimeStamp)
		}
		lease.Confirm(b, e.schema, e.lease) // the events are published by the offset and the log's end that check has read
	})
	if err != nil || first == 0 {
		return next, err
	}
	e.metrics.strays.Add(float64(count))
	e.strayLog.Do(func() {
		e.log.Warn("another program has published to the event stream; going on past its messages",
			"stream", e.name, "sequence", first, "see", e.schema.SQL("settle.stray_events"))
	})
	return next, nil
}

// keepStray copies a stray to PostgreSQL, where doctor finds it. The stream has the rest of a long body.
func (e *eventPublisher) keepStray(ctx context.Context, sequence int64, stray *broker.Stored) error {
	const maxBodyBytes = 64 << 10
	body := stray.Data[:min(len(stray.Data), maxBodyBytes)]
	return e.write(ctx, "keep a stray message", func(b *pgx.Batch) {
		b.Queue(e.schema.SQL(`
			INSERT INTO settle.stray_events VALUES ($1::timestamptz, $2::bigint, $3::bytea, coalesce($4::bytea, ''), coalesce($5::bytea, ''))
			ON CONFLICT DO NOTHING`), stray.Time, sequence, []byte(stray.Subject), wire.MaskHeaders(stray.RawHeader, nil), body)
	})
}
