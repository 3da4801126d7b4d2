package relay

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	watermarkInterval     = time.Second      // between probes of a queue that is moving
	idleWatermarkInterval = 30 * time.Second // between probes of a queue that is not moving

	// clockSlack keeps the schedule's watermark in the past. A clock that is set back
	// by less does no harm, and one set back by more is seen by the next probe.
	clockSlack = 2 * idleWatermarkInterval

	preparedWriter = "prepared"
)

// A watermark is a value below which a queue has no row, and never will have.
//
// Scans start there. Otherwise each would walk over every deleted row that some
// long transaction, anywhere in the database, keeps from being vacuumed.
//
// Rows do not commit in the order of their ids, so having seen an id says
// nothing of lower ones. But a writer locks the table before it takes an id.
// Once all transactions that held that lock at some moment have ended, every id taken before
// that moment is visible or rolled back. Publishing never waits for this; only the
// watermark does.
type watermark struct {
	table   string
	lowest  string // SQL for the lowest value at or above $1
	byClock bool   // values are Unix seconds, not ids

	value atomic.Int64
	next  atomic.Int64 // one more than the id that was last taken from the queue

	// Only the watermarks worker uses the rest.
	probed       time.Time
	tableVersion string   // changes when the server restarts or the table is truncated
	candidate    int64    // the next value, once writers have ended
	writers      []string // the transactions that could still add a row below candidate
}

func newIDWatermark(table, condition string) *watermark {
	return &watermark{table: table, lowest: fmt.Sprintf(`SELECT (SELECT id FROM settle.%s WHERE %s AND id >= $1::bigint ORDER BY id LIMIT 1)`, table, condition)}
}

func newScheduleWatermark() *watermark {
	return &watermark{table: "outbox_schedule", byClock: true, lowest: `
		SELECT floor(extract(epoch FROM (SELECT due_at FROM settle.outbox_schedule WHERE due_at >= to_timestamp($1::bigint) ORDER BY due_at LIMIT 1)))::bigint`}
}

func (w *watermark) get() int64 { return w.value.Load() }

// saw notes the id of a committed row.
func (w *watermark) saw(id int64) { w.next.Store(id + 1) }

func (t *term) raiseWatermarks(ctx context.Context) (progress, error) {
	for _, w := range []*watermark{t.eventWatermark, t.deadLetterWatermark, t.messageWatermark, t.scheduleWatermark} {
		if w.next.Load() <= w.get() && time.Since(w.probed) < idleWatermarkInterval {
			continue
		}
		if err := t.raise(ctx, w); err != nil {
			return idle, err
		}
	}
	return idle, nil
}

func (t *term) raise(ctx context.Context, w *watermark) error {
	var (
		next         = w.next.Load() // before the locks are read
		now          int64
		tableVersion string
		writers      []string
	)
	err := t.read(ctx, "look for writers of the outbox", func(b *pgx.Batch) {
		b.Queue(`
			SELECT extract(epoch FROM now())::bigint,
			       concat(extract(epoch FROM pg_postmaster_start_time()), '/', pg_relation_filenode($1::text::regclass)),
			       ARRAY(SELECT CASE WHEN pid IS NULL THEN $2::text ELSE virtualtransaction END FROM pg_locks
			             WHERE relation = $1::text::regclass AND mode = 'RowExclusiveLock'
			               AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))`,
			t.schema.SQL("settle."+w.table), preparedWriter,
		).QueryRow(scanInto(&now, &tableVersion, &writers))
	})
	if err != nil {
		return err
	}
	if w.byClock {
		next = now - int64(clockSlack/time.Second)
	}
	safe, ok := w.observe(next, tableVersion, writers)
	if !ok {
		return nil
	}
	var lowest *int64
	err = t.read(ctx, "find the start of the outbox", func(b *pgx.Batch) {
		b.Queue(t.schema.SQL(w.lowest), w.get()).QueryRow(scanInto(&lowest))
	})
	if err != nil {
		return err
	}
	if lowest != nil {
		safe = min(safe, *lowest)
	}
	w.value.Store(max(safe, w.get()))
	return nil
}

// observe takes in one probe. If it can, it returns a value below which no row
// can appear any more.
func (w *watermark) observe(next int64, tableVersion string, writers []string) (safe int64, ok bool) {
	// A failover, a TRUNCATE or a clock that was set back can bring old values back.
	if w.tableVersion != "" && tableVersion != w.tableVersion || w.byClock && next < w.get() {
		w.value.Store(0)
		w.next.Store(0)
		w.candidate, w.writers, next = 0, nil, 0
	}
	w.probed, w.tableVersion = time.Now(), tableVersion
	// A prepared transaction has lost its virtual transaction id, so it may be any earlier writer.
	if !slices.Contains(writers, preparedWriter) {
		w.writers = slices.DeleteFunc(w.writers, func(writer string) bool { return !slices.Contains(writers, writer) })
	}
	if len(w.writers) > 0 {
		return 0, false
	}
	safe = w.candidate
	if len(writers) == 0 {
		safe = next
	}
	w.candidate, w.writers = next, writers
	return safe, safe > w.get()
}
