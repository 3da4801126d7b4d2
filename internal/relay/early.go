package relay

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
)

// recentOffsets is how many of the stream's latest offsets removeEarly looks behind.
const recentOffsets = 32

// removeEarly deletes the events that were stored behind a stray, ahead of their turn. It
// finds them from the offsets, so it also mends what an earlier relay left undone, or what
// has come back with an older copy of the stream.
func (e *eventPublisher) removeEarly(ctx context.Context, check *streamCheck, stream jetstream.Stream) error {
	var offsets []offset // the latest first
	err := e.read(ctx, "read the event stream's offsets", func(b *pgx.Batch) {
		b.Queue(e.schema.SQL(`SELECT sequence, position FROM settle.event_offsets UNION ALL SELECT 0, 0 ORDER BY 1 DESC LIMIT $1::integer`), recentOffsets+1).
			Query(func(rows pgx.Rows) (err error) {
				offsets, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (o offset, err error) {
					err = row.Scan(&o.sequence, &o.position)
					return o, err
				})
				return err
			})
	})
	if err != nil {
		return err
	}
	var early []uint64
	for i := 1; i < len(offsets); i++ {
		before, after := *check, offsets[i-1]
		before.offset = offsets[i]
		stray := before.offset.sequence + after.position - before.offset.position + 1
		found, err := before.skim(ctx, stray, min(after.sequence, stray+maxAppend))
		if err != nil {
			return err
		}
		early = append(early, found...)
	}
	return removeEach(ctx, early, stream.DeleteMsg)
}
