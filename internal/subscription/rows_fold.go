package subscription

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/engine"
)

// A fold is consecutive steps of one row, all of one shape, that are written as one.
type fold struct {
	step         // their net effect
	key   string // of the row
	depth int    // how many folds of the row come before
	parts []*step
}

// queueFolded writes independent rows with a statement for each depth and shape.
// Without merge, each fold has one step, so any error is PostgreSQL's own.
func (t target) queueFolded(b *pgx.Batch, steps []step, known *catalog, merge bool) {
	type rowKey struct {
		table int
		key   string
	}
	var (
		store  = make([]fold, len(steps))
		folds  = make([]*fold, 0, len(steps))
		latest = make(map[rowKey]*fold, len(steps))
	)
	for i := range steps {
		s := &steps[i]
		row := rowKey{s.table, strings.Join(s.Key, ",")}
		last := latest[row]
		if last != nil && merge && last.absorb(s, &known.tables[s.table]) {
			continue
		}
		store[i] = fold{step: *s, key: row.key}
		if last != nil {
			store[i].depth = last.depth + 1
		}
		latest[row], folds = &store[i], append(folds, &store[i])
	}

	// Sorting by key too makes transactions lock shared rows in much the same order.
	compare := func(a, b *fold) int { return cmp.Or(a.depth-b.depth, compareShapes(&a.step, &b.step)) }
	slices.SortFunc(folds, func(a, b *fold) int { return cmp.Or(compare(a, b), strings.Compare(a.key, b.key)) })
	for len(folds) > 0 {
		var rows []*step
		for len(rows) < len(folds) && compare(folds[0], folds[len(rows)]) == 0 {
			rows = append(rows, &folds[len(rows)].step)
		}
		t.statement(b, t.writeSQL(rows[0]), encodeRows(t.tables[rows[0].table], rows))
		t.queueSkipped(b, folds[:len(rows)], known)
		folds = folds[len(rows):]
	}
}

// compareShapes orders steps so that those which one statement can write are together.
func compareShapes(a, b *step) int {
	return cmp.Or(a.table-b.table, int(a.Verb)-int(b.Verb), slices.CompareFunc(a.cells, b.cells, func(a, b engine.Cell) int {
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

// absorb adds the row's next step, unless queueSkipped could not check the version of the row that it replaces.
func (f *fold) absorb(s *step, table *traits) bool {
	if table.Computed || compareShapes(&f.step, s) != 0 {
		return false
	}
	net := s.cells
	if slices.ContainsFunc(net, isAdd) {
		net = slices.Clone(net)
	}
	for i, cell := range s.cells {
		column, ok := table.Columns[cell.Column]
		if ok && cell.Add {
			net[i].Value, ok = addIntegers(f.cells[i].Value, cell.Value)
			ok = ok && column.addsExactly()
		}
		if !ok || column.Guarded {
			return false
		}
	}
	if f.parts == nil {
		f.parts = append(f.parts, &step{Write: f.Write, cells: f.cells})
	}
	f.cells, f.parts = net, append(f.parts, s)
	return true
}

func isAdd(cell engine.Cell) bool { return cell.Add }

// queueSkipped checks the versions of rows that folds of one shape have skipped,
// against the columns' types, NOT NULL and every CHECK. It works back from the
// rows as they were just written, which the transaction has locked.
func (t target) queueSkipped(b *pgx.Batch, folds []*fold, known *catalog) {
	shape := &folds[0].step
	adds := slices.ContainsFunc(shape.cells, isAdd)
	var skipped []*step
	for _, f := range folds {
		parts := f.parts
		if !adds && len(parts) > 0 { // the last one was written as it is
			parts = parts[:len(parts)-1]
		}
		skipped = append(skipped, parts...)
	}
	if len(skipped) == 0 || len(shape.cells) == 0 {
		return
	}
	catalogs.Store(t.catalogKey(), &catalog{text: known.text, tables: known.tables, unconfirmed: true})
	table := t.tables[shape.table]
	t.statement(b, skippedSQL(t.schema, table, &known.tables[shape.table], shape.cells), encodeRows(table, skipped))
}

// skippedSQL returns a statement that fails, by a cast, if a skipped version of a row is invalid.
func skippedSQL(schema string, t table, traits *traits, cells []engine.Cell) string {
	var fields, values, valid []string
	for _, name := range slices.Sorted(maps.Keys(traits.Columns)) {
		column, value := traits.Columns[name], "present."+quote(name)
		i, changed := slices.BinarySearchFunc(cells, engine.Cell{Column: name}, compareColumns)
		switch {
		case changed && cells[i].Add:
			value = fmt.Sprintf("(%s - coalesce(sum(change.%s) OVER later, 0))::%s", value, quote(name), column.Type)
			valid = append(valid, quote(name)+" IS NOT DISTINCT FROM "+quote(name)+" + 0") // so that the cast is evaluated
		case changed, slices.Contains(t.Key, name):
			value = "change." + quote(name) + column.Collate
			if changed && column.NotNull {
				valid = append(valid, "num_nulls("+quote(name)+") = 0")
			}
		}
		values = append(values, value+" AS "+quote(name))
	}
	names := columns(t, cells)
	for _, name := range names {
		fields = append(fields, quote(name)+" "+traits.Columns[name].Type)
	}
	// The planner leaves out the join and the window if no condition needs them.
	return fmt.Sprintf(`
		SELECT ('a skipped write is invalid, among ' || count(*))::integer FROM (
			SELECT %s FROM ROWS FROM (json_to_recordset($1::text::json) AS (%s)) WITH ORDINALITY AS change (%s, "#")
			LEFT JOIN %s present ON %s
			WINDOW later AS (PARTITION BY %s ORDER BY change."#" DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
		) version HAVING NOT bool_and(%s)`,
		strings.Join(values, ", "), strings.Join(fields, ", "), list(names, "%s", ", "),
		quote(schema, t.Name), list(t.Key, "present.%[1]s = ANY (ARRAY[change.%[1]s]) AND present.%[1]s = change.%[1]s", " AND "),
		list(t.Key, "change.%s", ", "), strings.Join(slices.Concat([]string{"true"}, valid, traits.Checks), " AND "))
}
