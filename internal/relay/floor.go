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
	floorInterval     = time.Second      // between probes of a queue that is moving
	idleFloorInterval = 30 * time.Second // and of one that is not

	// clockSlack keeps the schedule's floor in the past. A clock that is set back
	// by less does no harm, and one set back by more is seen by the next probe.
	clockSlack = 2 * idleFloorInterval

	preparedWriter = "prepared"
)

// A floor is a value below which a queue has no row, and never will have.
//
// Scans start there. Otherwise each would walk over every deleted row that some
// long transaction, anywhere in the database, keeps from being vacuumed.
//
// Rows do not commit in the order of their ids, so having seen an id says
// nothing of lower ones. But a writer locks the table before it takes an id.
// Once all who held that lock at some moment have ended, every id taken before
// that moment is visible or void. Publishing never waits for this; only the
// floor does.
type floor struct {
	table   string
	lowest  string // SQL for the lowest value at or above $1
	byClock bool   // values are Unix seconds, not ids

	value atomic.Int64
	next  atomic.Int64 // follows the id that was last taken from the queue

	// Only the floors lane uses the rest.
	probed      time.Time
	incarnation string
	candidate   int64
	writers     []string // who could still add a row below candidate
}

func newIDFloor(table, condition string) *floor {
	return &floor{table: table, lowest: fmt.Sprintf(`SELECT min(id) FROM settle.%s WHERE %s AND id >= $1::bigint`, table, condition)}
}

func newScheduleFloor() *floor {
	return &floor{table: "outbox_schedule", byClock: true, lowest: `
		SELECT floor(extract(epoch FROM min(due_at)))::bigint FROM settle.outbox_schedule WHERE due_at >= to_timestamp($1::bigint)`}
}

func (f *floor) get() int64 { return f.value.Load() }

// saw notes the id of a committed row.
func (f *floor) saw(id int64) { f.next.Store(id + 1) }

func (t *term) raiseFloors(ctx context.Context) (pace, error) {
	for _, f := range []*floor{t.eventFloor, t.letterFloor, t.messageFloor, t.scheduleFloor} {
		if f.next.Load() <= f.get() && time.Since(f.probed) < idleFloorInterval {
			continue
		}
		if err := t.raise(ctx, f); err != nil {
			return idle, err
		}
	}
	return idle, nil
}

func (t *term) raise(ctx context.Context, f *floor) error {
	var (
		next        = f.next.Load() // before the locks are read
		now         int64
		incarnation string
		writers     []string
	)
	err := t.read(ctx, "look for writers of the outbox", func(b *pgx.Batch) {
		b.Queue(`
			SELECT extract(epoch FROM now())::bigint,
			       concat(extract(epoch FROM pg_postmaster_start_time()), '/', pg_relation_filenode($1::text::regclass)),
			       ARRAY(SELECT CASE WHEN pid IS NULL THEN $2::text ELSE virtualtransaction END FROM pg_locks
			             WHERE relation = $1::text::regclass AND mode = 'RowExclusiveLock'
			               AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))`,
			t.schema.SQL("settle."+f.table), preparedWriter,
		).QueryRow(scanInto(&now, &incarnation, &writers))
	})
	if err != nil {
		return err
	}
	if f.byClock {
		next = now - int64(clockSlack/time.Second)
	}
	safe, ok := f.observe(next, incarnation, writers)
	if !ok {
		return nil
	}
	var lowest *int64
	err = t.read(ctx, "find the start of the outbox", func(b *pgx.Batch) {
		b.Queue(t.schema.SQL(f.lowest), f.get()).QueryRow(scanInto(&lowest))
	})
	if err != nil {
		return err
	}
	if lowest != nil {
		safe = min(safe, *lowest)
	}
	f.value.Store(max(safe, f.get()))
	return nil
}

// observe takes in one probe. If it can, it returns a value below which no row
// can appear any more.
func (f *floor) observe(next int64, incarnation string, writers []string) (safe int64, ok bool) {
	// A failover, a TRUNCATE or a clock that was set back can bring old values back.
	if f.incarnation != "" && incarnation != f.incarnation || f.byClock && next < f.get() {
		f.value.Store(0)
		f.next.Store(0)
		f.candidate, f.writers, next = 0, nil, 0
	}
	f.probed, f.incarnation = time.Now(), incarnation
	// A prepared transaction has lost its name, so it may be any earlier writer.
	if !slices.Contains(writers, preparedWriter) {
		f.writers = slices.DeleteFunc(f.writers, func(w string) bool { return !slices.Contains(writers, w) })
	}
	if len(f.writers) > 0 {
		return 0, false
	}
	safe = f.candidate
	if len(writers) == 0 {
		safe = next
	}
	f.candidate, f.writers = next, writers
	return safe, safe > f.get()
}
