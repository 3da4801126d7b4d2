package subscription

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// Aggregates may have exchanged values that a new declaration makes unique. Each one's events then
// wait for another's, though the rows that they lead to fit. PostgreSQL checks a unique index row by
// row, so the rows are taken out, changed one aggregate at a time, and put back together.

// An exchanger is one stream's part in that.
type exchanger struct {
	stream  event.StreamID
	last    int64 // the version of its last held event
	skipped []EventID
	writes  []engine.Write
	keys    [][]*step  // of its rows, by table
	rows    [][]string // that are out of their tables, as text, by table
}

// exchange applies all of a copy's held events at once, if their net effect fits. Otherwise it changes nothing.
func (t *turn) exchange(ctx context.Context) error {
	parts, err := t.exchangers(ctx)
	if err != nil || len(parts) < 2 {
		return err
	}
	columns, err := t.movableColumns(ctx, parts)
	if err != nil || columns == nil {
		return err
	}
	t.savepoints++
	err = pgx.BeginFunc(ctx, t.tx, func(pgx.Tx) error { return t.writeExchange(ctx, parts, columns) })
	if postgres.State(err) != "" && !postgres.IsFatal(err) {
		return nil // each event stays held, with its own reason
	}
	for _, p := range parts {
		t.omitted = append(t.omitted, p.skipped...)
	}
	return err
}

func (t *turn) writeExchange(ctx context.Context, parts []*exchanger, columns []string) error {
	tables, b := t.target(t.copy), &pgx.Batch{}
	b.Queue(`SELECT set_config('extra_float_digits', '1', true), set_config('DateStyle', 'ISO', true)`) // so that a row's text loses nothing
	for _, p := range parts {
		p.queueTakeOut(b, tables)
	}
	if err := t.tx.SendBatch(ctx, b).Close(); err != nil {
		return err
	}
	b = &pgx.Batch{}
	for _, p := range parts {
		p.queuePutBack(b, tables, columns)
		if err := tables.queue(b, p.writes); err != nil {
			return err
		}
		p.queueTakeOut(b, tables)
	}
	if err := t.tx.SendBatch(ctx, b).Close(); err != nil {
		return err
	}
	b = &pgx.Batch{}
	for _, p := range parts {
		p.queuePutBack(b, tables, columns)
		b.Queue(t.Schema.SQL(`DELETE FROM settle.held_events WHERE copy = $1::integer AND stream = $2::text AND version <= $3::bigint`),
			t.id, p.stream.String(), p.last)
	}
	return t.tx.SendBatch(ctx, b).Close()
}

// exchangers returns the streams that have held events. It returns none if there are over pageEvents of those,
// or unless the streams' writes are all to rows of their own, so that the order between the streams cannot matter.
func (t *turn) exchangers(ctx context.Context) ([]*exchanger, error) {
	rows, _ := t.tx.Query(ctx, t.Schema.SQL(`
		SELECT stream, version, EXISTS (SELECT FROM settle.skipped_events WHERE (name, stream, version) = ($2::text, h.stream, h.version))
		FROM settle.held_events h WHERE copy = $1::integer ORDER BY stream, version LIMIT $3::integer`), t.id, t.model.Name, pageEvents+1)
	var (
		parts   []*exchanger
		records []event.Record
		stream  event.StreamID
		version int64
		skipped bool
	)
	held, err := pgx.ForEachRow(rows, []any{postgres.Stream(&stream), &version, &skipped}, func() error {
		if len(parts) == 0 || parts[len(parts)-1].stream != stream {
			parts = append(parts, &exchanger{stream: stream})
		}
		p := parts[len(parts)-1]
		p.last = version
		if skipped {
			p.skipped = append(p.skipped, EventID{stream, version})
		} else {
			records = append(records, event.Record{Stream: stream, Version: version})
		}
		return nil
	})
	if err != nil || held.RowsAffected() > pageEvents || len(parts) < 2 {
		return nil, err
	}
	changes, whole, err := t.projectHeld(ctx, records)
	if err != nil || !whole || !t.shareOut(changes, parts) {
		return nil, err
	}
	return parts, nil
}

// projectHeld reports false unless the model has dealt with every event, and failed on none.
func (t *turn) projectHeld(ctx context.Context, records []event.Record) (_ []change, whole bool, _ error) {
	logged := postgres.Column(records, func(e *event.Record) eventlog.Entry { return eventlog.Entry{Record: *e} })
	events, err := eventlog.Pick(ctx, t.tx, t.Schema, logged, t.model.Events(), eventlog.MaxBulkData)
	if err != nil {
		return nil, false, err
	}
	changes, err := t.project(ctx, events)
	return changes, len(changes) == len(events) && !slices.ContainsFunc(changes, func(c change) bool { return c.err != nil }), err
}

// shareOut gives each exchanger its writes and keys. It reports false unless each write is certainly to a row of its own stream's.
func (t *turn) shareOut(changes []change, parts []*exchanger) bool {
	tables := t.target(t.copy)
	known, owners := tables.lastCatalog(), map[string]*exchanger{}
	for _, p := range parts {
		n := 0
		for n < len(changes) && changes[n].Stream == p.stream {
			n++
		}
		p.writes, p.keys, changes = netEffect(writesOf(changes[:n])), make([][]*step, len(tables.tables)), changes[n:]
		steps, err := tables.steps(p.writes)
		if err != nil || known == nil || slices.ContainsFunc(steps, func(s step) bool { return !known.identifies(tables, &s) }) {
			return false
		}
		for _, s := range steps {
			row := fmt.Sprint(s.table, " ", strings.Join(s.Key, ","))
			if owner := owners[row]; owner != nil && owner != p {
				return false
			}
			owners[row], p.keys[s.table] = p, append(p.keys[s.table], &step{Write: s.Write})
		}
	}
	return true
}

// movableColumns returns the list of columns to insert into each table. It returns nil if a
// trigger, a foreign key or a rule could tell that one of the rows was taken out.
func (t *turn) movableColumns(ctx context.Context, parts []*exchanger) ([]string, error) {
	rows, _ := t.tx.Query(ctx, `
		SELECT CASE WHEN NOT (c.relhastriggers OR c.relhasrules OR c.relhassubclass OR c.relrowsecurity) THEN
		       (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '')
		       ELSE '' END
		FROM unnest($1::text[]) WITH ORDINALITY AS given (name, n) JOIN pg_class c ON c.oid = given.name::regclass ORDER BY n`,
		t.target(t.copy).qualifiedNames())
	columns, err := pgx.CollectRows(rows, pgx.RowTo[string])
	for i := range columns {
		if columns[i] == "" && slices.ContainsFunc(parts, func(p *exchanger) bool { return len(p.keys[i]) > 0 }) {
			return nil, err
		}
	}
	return columns, err
}

func (p *exchanger) queueTakeOut(b *pgx.Batch, t target) {
	p.rows = make([][]string, len(p.keys))
	for i, keys := range p.keys {
		if len(keys) > 0 {
			b.Queue(t.writeSQL(&step{Write: &engine.Write{Verb: engine.Delete}, table: i})+` RETURNING ROW(present.*)::text`, encodeRows(t.tables[i], keys)).
				Query(postgres.CollectInto(&p.rows[i], pgx.RowTo[string]))
		}
	}
}

func (p *exchanger) queuePutBack(b *pgx.Batch, t target, columns []string) {
	for i, name := range t.qualifiedNames() {
		if len(p.rows[i]) > 0 {
			b.Queue(fmt.Sprintf(`INSERT INTO %[1]s (%[2]s) OVERRIDING SYSTEM VALUE SELECT %[2]s FROM unnest($1::text[]::%[1]s[])`, name, columns[i]), p.rows[i])
		}
	}
}
