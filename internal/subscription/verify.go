package subscription

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// A Comparison says how one live table differs from what its events give.
type Comparison struct {
	Table       string       `json:"table"`
	Differing   int64        `json:"differing"`   // rows that only one side has; a changed row counts once if the table has a primary key
	Differences []Difference `json:"differences"` // the first of them
	Ignored     []string     `json:"ignored"`     // columns whose defaults differ each time, such as now()
}

// A Difference is a row as the live table has it, and as the events give it. Either may be null.
type Difference struct {
	Live     json.RawMessage `json:"live"`
	Expected json.RawMessage `json:"expected"`
}

// Verify builds a read model aside, compares it with the live tables as of one
// instant, and drops it again. It holds up neither commands nor the model.
func (s Store) Verify(ctx context.Context, name string, limit int, report func(Progress)) (comparisons []Comparison, err error) {
	m, err := s.rebuildable(ctx, name)
	if err != nil {
		return nil, err
	}
	if _, err := s.liveCopy(ctx, s.Pool, m); err != nil {
		return nil, err
	}
	id, err := s.startCopy(ctx, m, "verify "+m.Fingerprint, true)
	if err != nil {
		return nil, err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), storageTimeout)
		defer cancel()
		_ = s.transact(ctx, "", func(tx pgx.Tx) error { return s.dropCopy(ctx, tx, id) }) // otherwise it goes with the unused copies
	}()
	f := s.follower(m, id)
	err = persist(ctx, m, report, func() (err error) {
		comparisons, err = f.verify(ctx, limit, report)
		if errors.Is(err, errGone) {
			return newerr.InvalidState("another process has begun to verify %s", name)
		}
		return err
	})
	return comparisons, err
}

func (s Store) liveCopy(ctx context.Context, db postgres.Querier, m *engine.Subscriber) (*modelCopy, error) {
	all, err := s.copiesOf(ctx, db, m.Name)
	if err == nil && !all.serves(m) {
		return nil, newerr.InvalidState("the live tables of %s are not those that this build declares: verify it with the build that runs", m.Name)
	}
	return all.live(m.Name), err
}

func (f *follower) verify(ctx context.Context, limit int, report func(Progress)) ([]Comparison, error) {
	for range 2 { // the second time leaves little for the snapshot
		live, err := f.liveCopy(ctx, f.Pool, f.model)
		if err != nil {
			return nil, err
		}
		if live.Kind == engine.Inline {
			live.Position = logEnd
		}
		if err := f.catchUp(ctx, live.Position, report); err != nil {
			return nil, err
		}
	}
	// In this snapshot, a live inline model has exactly the events that are visible. Nothing is committed.
	tx, err := f.Pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	if err != nil {
		return nil, classify("verify "+f.model.Name, err)
	}
	defer func() { _ = tx.Rollback(ctx) }()
	comparisons, err := f.compareAll(ctx, tx, limit)
	return comparisons, classify("verify "+f.model.Name, err)
}

func (f *follower) compareAll(ctx context.Context, tx pgx.Tx, limit int) (comparisons []Comparison, err error) {
	c, err := f.lock(ctx, tx, f.id, true)
	if err != nil {
		return nil, err
	}
	live, err := f.liveCopy(ctx, tx, f.model)
	if err != nil {
		return nil, err
	}
	if live.Kind == engine.Inline {
		if err := tx.QueryRow(ctx, f.Schema.SQL(eventlog.SelectCommitted)).Scan(&live.Position); err != nil {
			return nil, err
		}
	}
	for c.Position < live.Position {
		if _, err := f.finish(ctx, tx, c, live.Position, time.Now().Add(turnTime)); err != nil {
			return nil, err
		}
	}
	if err := f.checkNotBlocked(ctx, tx, c.Name, c.ID, true); err != nil {
		return nil, err
	}
	if err := execDDL(ctx, tx, `SET LOCAL statement_timeout = 0; SET LOCAL enable_seqscan = on`); err != nil {
		return nil, err
	}
	for _, t := range c.Tables {
		comparison, err := compare(ctx, tx, t, quote(ReadSchema(f.Schema), t.Name), quote(f.target(c).schema, t.Name), limit)
		if err != nil {
			return nil, err
		}
		comparisons = append(comparisons, comparison)
	}
	return comparisons, nil
}

// selectColumns returns the columns of the table $1 that can be compared, and those whose default calls a function.
const selectColumns = `
	SELECT coalesce(array_agg(attname::text ORDER BY attnum) FILTER (WHERE NOT varies), '{}'), coalesce(array_agg(attname::text ORDER BY attnum) FILTER (WHERE varies), '{}')
	FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum), LATERAL (
		SELECT attidentity <> '' OR attgenerated = '' AND coalesce(pg_get_expr(adbin, adrelid) ~* '\m(nextval|now|\w*random\w*|uuid\w*|\w+_timestamp)\(|\m(current_|localtime)', false)) v (varies)
	WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped`

func compare(ctx context.Context, tx pgx.Tx, t table, live, expected string, limit int) (Comparison, error) {
	c := Comparison{Table: t.Name, Differences: []Difference{}}
	var compared []string
	if err := tx.QueryRow(ctx, selectColumns, expected).Scan(&compared, &c.Ignored); err != nil {
		return c, err
	}
	key := `"#"`
	if len(t.Key) > 0 && !slices.ContainsFunc(t.Key, func(column string) bool { return slices.Contains(c.Ignored, column) }) {
		key = "jsonb_build_array(" + list(t.Key, "%s", ", ") + ")"
	}
	rowsOf := func(table string) string {
		return fmt.Sprintf(`SELECT %s AS key, "#" AS row FROM (SELECT *, to_jsonb("#r".*) AS "#" FROM (SELECT %s FROM %s) "#r") "#r"`, key, list(compared, "%s", ", "), table)
	}
	var d Difference
	rows, _ := tx.Query(ctx, fmt.Sprintf(`
		SELECT l.row::text, e.row::text, count(*) OVER () FROM (%[1]s EXCEPT ALL %[2]s) l FULL JOIN (%[2]s EXCEPT ALL %[1]s) e USING (key)
		ORDER BY key LIMIT $1::integer`, rowsOf(live), rowsOf(expected)), max(limit, 1))
	_, err := pgx.ForEachRow(rows, []any{(*[]byte)(&d.Live), (*[]byte)(&d.Expected), &c.Differing}, func() error {
		c.Differences = append(c.Differences, d)
		return nil
	})
	return c, err
}
