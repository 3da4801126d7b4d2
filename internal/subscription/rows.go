package subscription

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
)

// A target is one set of a model's tables: the live ones, or those of a rebuild.
type target struct {
	model  string
	schema string
	tables []table
}

// queue adds the statements for some writes. Changes to rows are folded for as
// long as no statement of the application's comes between them.
//
// An earlier round trip must have put t's schema first in the search path, since
// pgx prepares all of a batch's statements before it runs any.
func (t target) queue(b *pgx.Batch, writes []engine.Write) error {
	f := fold{target: t, batch: b, index: make(map[rowKey]int, len(writes))}
	for i := range writes {
		w := &writes[i]
		if w.Table != "" {
			if err := f.add(w); err != nil {
				return newerr.Repository(errors.CodeModel, "read model "+t.model, err)
			}
			continue
		}
		f.flush()
		t.statement(b, w.SQL, w.Args...)
	}
	f.flush()
	return nil
}

// statement queues SQL whose failure names the model.
func (t target) statement(b *pgx.Batch, sql string, args ...any) {
	b.Queue(sql, args...).Fn = func(results pgx.BatchResults) error {
		if _, err := results.Exec(); err != nil {
			return fmt.Errorf("read model %s: %w", t.model, err)
		}
		return nil
	}
}

// A fold holds the net change to each row since it was last flushed.
type fold struct {
	target
	batch *pgx.Batch
	rows  []row
	index map[rowKey]int
}

type rowKey struct {
	table int
	key   string
}

type row struct {
	rowKey
	values []string      // of the key
	cells  []engine.Cell // sorted by column
}

func (f *fold) add(w *engine.Write) error {
	at := slices.IndexFunc(f.tables, func(t table) bool { return t.Name == w.Table })
	switch {
	case at < 0:
		return fmt.Errorf("it declares no table %q", w.Table)
	case len(f.tables[at].Key) == 0:
		return fmt.Errorf("table %s has no primary key, which Row needs", w.Table)
	case len(f.tables[at].Key) != len(w.Key):
		return fmt.Errorf("the primary key of %s is (%s), and Row was given %d values", w.Table, strings.Join(f.tables[at].Key, ", "), len(w.Key))
	}
	key := rowKey{at, strings.Join(w.Key, ",")}
	r := f.row(key, w)
	for _, cell := range w.Cells {
		if slices.Contains(f.tables[at].Key, cell.Column) {
			return fmt.Errorf("column %s is in the primary key of %s, so Row takes it, and not Set or Add", cell.Column, w.Table)
		}
		if !r.merge(cell) {
			f.flush()
			r = f.row(key, w)
			r.merge(cell)
		}
	}
	return nil
}

func (f *fold) row(key rowKey, w *engine.Write) *row {
	i, ok := f.index[key]
	if !ok {
		i = len(f.rows)
		f.index[key], f.rows = i, append(f.rows, row{rowKey: key, values: w.Key})
	}
	return &f.rows[i]
}

// merge reports false, and changes nothing, if only PostgreSQL can do the sum.
func (r *row) merge(cell engine.Cell) bool {
	i, found := slices.BinarySearchFunc(r.cells, cell, func(a, b engine.Cell) int { return strings.Compare(a.Column, b.Column) })
	switch {
	case !found:
		r.cells = slices.Insert(r.cells, i, cell)
	case !cell.Add:
		r.cells[i] = cell
	default:
		a, err := strconv.ParseInt(r.cells[i].Value, 10, 64)
		b, _ := strconv.ParseInt(cell.Value, 10, 64) // Add takes an int64
		if err != nil || (a+b > a) != (b > 0) {
			return false
		}
		r.cells[i].Value = strconv.FormatInt(a+b, 10)
	}
	return true
}

// compareShapes orders rows so that those which one statement can write are
// together. Tables keep their order of creation, which puts parents first.
func compareShapes(a, b *row) int {
	return cmp.Or(a.table-b.table, slices.CompareFunc(a.cells, b.cells, func(a, b engine.Cell) int {
		switch {
		case a.Column != b.Column || a.Add == b.Add:
			return strings.Compare(a.Column, b.Column)
		case a.Add:
			return 1
		default:
			return -1
		}
	}))
}

func (f *fold) flush() {
	if len(f.rows) == 0 {
		return
	}
	// Sorting by key too makes transactions lock shared rows in much the same order.
	slices.SortFunc(f.rows, func(a, b row) int { return cmp.Or(compareShapes(&a, &b), strings.Compare(a.key, b.key)) })
	for rows := f.rows; len(rows) > 0; {
		n := 1
		for n < len(rows) && compareShapes(&rows[0], &rows[n]) == 0 {
			n++
		}
		t := f.tables[rows[0].table]
		f.statement(f.batch, upsert(f.schema, t, rows[0].cells), encodeRows(t, rows[:n]))
		rows = rows[n:]
	}
	for i := range f.rows {
		delete(f.index, f.rows[i].rowKey)
	}
	f.rows = f.rows[:0]
}

// encodeRows returns rows of one shape as a JSON array of objects.
func encodeRows(t table, rows []row) string {
	var labels [][]byte
	for _, column := range columns(t, rows[0].cells) {
		label, _ := json.Marshal(column) // a string always encodes
		labels = append(labels, append(label, ':'))
	}
	out := append(make([]byte, 0, 64*len(rows)), '[')
	for _, r := range rows {
		out = append(out, '{')
		for i, value := range r.values {
			out = append(append(append(out, labels[i]...), value...), ',')
		}
		for i, cell := range r.cells {
			out = append(append(append(out, labels[len(r.values)+i]...), cell.Value...), ',')
		}
		out = append(out[:len(out)-1], "},"...)
	}
	return string(append(out[:len(out)-1], ']'))
}

func columns(t table, cells []engine.Cell) []string {
	names := slices.Clone(t.Key)
	for _, cell := range cells {
		names = append(names, cell.Column)
	}
	return names
}

// upsert returns the statement that writes rows of one shape.
//
// It updates first, since INSERT checks a proposed row against NOT NULL and CHECK
// even if it then conflicts, and a change holds only some of the columns. MERGE
// would fail when two transactions create the same row.
func upsert(schema string, t table, cells []engine.Cell) string {
	var (
		name    = quote(schema, t.Name)
		key     = list(t.Key, "%s", ", ")
		all     = list(columns(t, cells), "%s", ", ")
		changes = "json_populate_recordset(NULL::" + name + ", $1::text::json)"
	)
	assign := func(from string) string {
		parts := make([]string, len(cells))
		for i, cell := range cells {
			format := "%[1]s = %[2]s.%[1]s"
			if cell.Add {
				format += " + coalesce(present.%[1]s, 0)"
			}
			parts[i] = fmt.Sprintf(format, quote(cell.Column), from)
		}
		return strings.Join(parts, ", ")
	}

	// A plain = would let a plan that was made for a small table walk its whole index.
	match := list(t.Key, "present.%[1]s = ANY (ARRAY[change.%[1]s])", " AND ")
	if len(cells) == 0 {
		return fmt.Sprintf(`INSERT INTO %[1]s (%[2]s) SELECT %[2]s FROM %[3]s change
			WHERE (SELECT true FROM %[1]s present WHERE %[4]s) IS NULL ON CONFLICT (%[2]s) DO NOTHING`, name, key, changes, match)
	}
	return fmt.Sprintf(`
		WITH change AS MATERIALIZED (SELECT %[3]s, row_number() OVER () AS "#" FROM %[4]s),
		updated AS (UPDATE %[1]s present SET %[5]s FROM change WHERE %[6]s RETURNING change."#")
		INSERT INTO %[1]s AS present (%[3]s) SELECT %[3]s FROM change WHERE "#" NOT IN (SELECT "#" FROM updated)
		ON CONFLICT (%[2]s) DO UPDATE SET %[7]s`, name, key, all, changes, assign("change"), match, assign("excluded"))
}

func list(names []string, format, separator string) string {
	parts := make([]string, len(names))
	for i, name := range names {
		parts[i] = fmt.Sprintf(format, quote(name))
	}
	return strings.Join(parts, separator)
}

func quote(parts ...string) string { return pgx.Identifier(parts).Sanitize() }
