package replay

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// Limits on one statement's answer.
const (
	pageDecisions = 16_384
	pageBytes     = 8 << 20
	eventBytes    = 8 << 20
)

const (
	// readRetries rides out a dropped connection, which should not cost a long run.
	readRetries = 5

	maxWindow = 365 * 24 * time.Hour
)

// Each read is a short transaction of its own, so a run holds back no vacuum
// and works through a pooler. No read needs another's snapshot, since neither
// decisions nor events change.
const (
	readOnly = `SELECT set_config('transaction_read_only', 'on', true), set_config('jit', 'off', true),
		set_config('plan_cache_mode', 'force_custom_plan', true)`
	byIndex = `SELECT set_config('enable_seqscan', 'off', true), set_config('max_parallel_workers_per_gather', '0', true),
		set_config('work_mem', '32MB', true)`
)

// A Database is the [Source] that reads PostgreSQL. It needs only SELECT on the
// journal and the events.
type Database struct {
	db       postgres.Querier
	schema   postgres.Schema
	pageSize int
}

// NewDatabase returns the source for a namespace. db must be a pool.
func NewDatabase(db postgres.Querier, schema postgres.Schema) *Database {
	return &Database{db: db, schema: schema, pageSize: pageDecisions}
}

// read runs the statements that queue adds, and runs them again after a retryable failure.
func (d *Database) read(ctx context.Context, op string, queue func(*pgx.Batch)) error {
	schedule := backoff.WithMaxRetries(wait.Backoff(50*time.Millisecond, time.Second), readRetries)
	return wait.Retry(ctx, schedule, errors.IsRetryable, func() error {
		b := &pgx.Batch{}
		b.Queue(readOnly)
		queue(b)
		return postgres.Classify(op, d.db.SendBatch(ctx, b).Close())
	})
}

// selected is the condition for the journal's rows in a [Selection]. Each read is planned for its own
// arguments, so the terms of unset fields cost nothing. An aggregate is not matched as a range
// of keys, which would tempt the planner to walk them for every page.
const selected = `
	CASE WHEN @id::text <> '' THEN stream = @aggregate::text || '/' || @id::text
	     ELSE @aggregate::text = '' OR split_part(stream, '/', 1) = @aggregate::text END
	AND (@command_id::text = '' OR command_id = @command_id::text)
	AND (@command::text = '' OR command = @command::text OR split_part(stream, '/', 1) || '/' || command = ANY (@aliases::text[]))
	AND (@since::timestamptz IS NULL OR decided_at >= @since::timestamptz)
	AND (@until::timestamptz IS NULL OR decided_at < @until::timestamptz)
	AND (@after_seq::bigint = 0 OR seq > @after_seq::bigint OR seq = ANY (@also_seqs::bigint[]))`

// args returns the arguments of the condition selected.
func (s Selection) args() pgx.NamedArgs {
	return pgx.NamedArgs{
		"aggregate": s.Aggregate, "id": s.AggregateID, "command_id": s.CommandID, "command": s.Command, "aliases": s.aliases,
		"since": zeronull.Timestamptz(s.Since), "until": zeronull.Timestamptz(s.Until), "after_seq": s.AfterSeq, "also_seqs": s.AlsoSeqs,
	}
}

func (d *Database) measure(ctx context.Context, s Selection) (e extent, err error) {
	err = d.read(ctx, "count decisions", func(b *pgx.Batch) {
		b.Queue(d.schema.SQL(`
			SELECT count(*), coalesce(min(decided_at), now()), coalesce(max(decided_at), now()), coalesce(max(seq), 0)
			FROM settle.journal WHERE `+selected), s.args(),
		).QueryRow(func(row pgx.Row) error { return row.Scan(&e.count, &e.first, &e.last, &e.maxSeq) })
	})
	return e, err
}

// A cursor is a place in the order (decided_at, seq), with how much to ask for
// next. The journal has only a BRIN index on time, which cannot give an order,
// so each page sorts a window of time that should hold about one page.
type cursor struct {
	at     time.Time
	seq    int64
	window time.Duration
	limit  int
}

func (d *Database) decisions(ctx context.Context, s Selection, within extent, use func([]journal.Entry) error) error {
	if within.count == 0 {
		return nil
	}
	share := min(float64(d.pageSize)/float64(within.count), 1)
	c := cursor{at: within.first, limit: d.pageSize, window: scaled(within.last.Sub(within.first), share)}
	for !c.at.After(within.last) {
		page, full, err := d.page(ctx, s, within, c)
		if err != nil {
			return err
		}
		if full {
			last := &page[len(page)-1]
			c = cursor{last.Time, last.Seq, scaled(last.Time.Sub(c.at), 1), min(2*len(page), d.pageSize)}
		} else {
			growth := min(0.9*float64(c.limit)/float64(len(page)), 4)
			c = cursor{c.at.Add(c.window), 0, scaled(c.window, growth), min(2*c.limit, d.pageSize)}
		}
		// Clocks differ between replicas. Seq is the true order within a stream.
		slices.SortFunc(page, func(a, b journal.Entry) int { return cmp.Compare(a.Seq, b.Seq) })
		if err := use(page); err != nil {
			return err
		}
	}
	return nil
}

// scaled multiplies a window, and keeps it in whole microseconds and above zero.
func scaled(window time.Duration, by float64) time.Duration {
	return time.Duration(min(float64(window)*by, float64(maxWindow))).Truncate(time.Microsecond) + time.Microsecond
}

// page reads what follows the cursor within its window, and reports whether a
// limit ended it.
func (d *Database) page(ctx context.Context, s Selection, within extent, c cursor) (page []journal.Entry, full bool, err error) {
	args := s.args()
	maps.Copy(args, pgx.NamedArgs{"at": c.at, "end": c.at.Add(c.window), "seq": c.seq, "max_seq": within.maxSeq, "limit": c.limit, "budget": pageBytes})
	const size = `coalesce(octet_length(body), 0) + coalesce(octet_length(detail::text), 0)`
	statement := d.schema.SQL(`
		SELECT ` + journal.Columns + `, j.bytes FROM (
			SELECT *, ` + size + ` AS size, sum(` + size + `) OVER (ORDER BY decided_at, seq ROWS UNBOUNDED PRECEDING) AS bytes
			FROM (
				SELECT * FROM settle.journal WHERE ` + selected + `
				  AND decided_at >= @at::timestamptz AND decided_at < @end::timestamptz
				  AND (decided_at > @at::timestamptz OR seq > @seq::bigint) AND seq <= @max_seq::bigint
				ORDER BY decided_at, seq LIMIT @limit::integer) found
		) j WHERE j.bytes - j.size < @budget::bigint ORDER BY j.decided_at, j.seq`)

	var bytes int64
	err = d.read(ctx, "read the journal", func(b *pgx.Batch) {
		page, bytes = nil, 0
		b.Queue(byIndex)
		b.Queue(statement, args).Query(func(rows pgx.Rows) error {
			for rows.Next() {
				e, err := journal.Scan(rows, &bytes)
				if err != nil {
					return fmt.Errorf("decision %d: %w", e.Seq, err)
				}
				if page == nil {
					page = make([]journal.Entry, 0, min(c.limit, within.count))
				}
				page = append(page, e)
			}
			return rows.Err()
		})
	})
	return page, len(page) == c.limit || bytes >= pageBytes, err
}

// events does not use [eventsql.QueueRead], whose limit holds for each range
// alone: a run reads thousands of ranges at once, and must bound their total.
// It also reads only the columns that folding and comparing need.
func (d *Database) events(ctx context.Context, ranges []eventsql.Range) (found [][]event.Record, truncated bool, err error) {
	err = d.read(ctx, "read events", func(b *pgx.Batch) {
		found, truncated = make([][]event.Record, len(ranges)), false
		b.Queue(postgres.PinPlans)
		b.Queue(d.schema.SQL(`
			SELECT want.i, e.version, e.type, e.schema_version, e.data::text
			FROM unnest($1::text[], $2::bigint[], $3::bigint[]) WITH ORDINALITY AS want (stream, after, through, i)
			CROSS JOIN LATERAL (
				SELECT version, type, schema_version, data FROM settle.events
				WHERE stream = want.stream AND version > want.after AND version <= want.through ORDER BY version OFFSET 0) e`),
			postgres.Column(ranges, func(s *eventsql.Range) string { return s.Stream.String() }),
			postgres.Column(ranges, func(s *eventsql.Range) int64 { return s.After }),
			postgres.Column(ranges, func(s *eventsql.Range) int64 { return s.Through }),
		).Query(func(rows pgx.Rows) error {
			var (
				i, bytes int
				e        event.Record
			)
			columns := []any{&i, &e.Version, &e.Type, &e.SchemaVersion, (*[]byte)(&e.Data)}
			for rows.Next() {
				if bytes > eventBytes {
					truncated = true
					break
				}
				if err := rows.Scan(columns...); err != nil {
					return err
				}
				s := &ranges[i-1]
				if found[i-1] == nil {
					found[i-1] = make([]event.Record, 0, s.Through-s.After)
				}
				e.Stream, bytes = s.Stream, bytes+len(e.Data)
				found[i-1] = append(found[i-1], e)
			}
			return rows.Err()
		})
	})
	return found, truncated, err
}
