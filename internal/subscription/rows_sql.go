package subscription

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/engine"
)

// checkDeferred does for the deferred constraints of the read models what a commit would do.
const checkDeferred = `DO $$
	DECLARE names text := (
		SELECT string_agg(DISTINCT format('%I.%I', nspname, conname), ', ')
		FROM pg_constraint JOIN pg_namespace n ON n.oid = connamespace WHERE condeferred AND nspname = current_schema());
	BEGIN
		IF names IS NOT NULL THEN
			EXECUTE format('SET CONSTRAINTS %1$s IMMEDIATE; SET CONSTRAINTS %1$s DEFERRED', names);
		END IF;
	END $$`

// encodeRows returns rows of one shape as a JSON array of objects.
func encodeRows(t table, rows []*step) string {
	var labels [][]byte
	for _, column := range columns(t, rows[0].cells) {
		label, _ := json.Marshal(column) // a string always encodes
		labels = append(labels, append(label, ':'))
	}
	out := append(make([]byte, 0, 64*len(rows)), '[')
	for _, r := range rows {
		out = append(out, '{')
		for i, value := range r.Key {
			out = append(append(append(out, labels[i]...), value...), ',')
		}
		for i, cell := range r.cells {
			out = append(append(append(out, labels[len(r.Key)+i]...), cell.Value...), ',')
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

// writeSQL returns the statement that writes distinct rows of one shape.
//
// An upsert updates first, since INSERT checks a proposed row against NOT NULL and CHECK
// even if it then conflicts, and a change holds only some of the columns. MERGE
// would fail when two transactions create the same row.
func (t target) writeSQL(shape *step) string {
	var (
		table, cells = t.tables[shape.table], shape.cells
		name         = quote(t.schema, table.Name)
		key          = list(table.Key, "%s", ", ")
		all          = list(columns(table, cells), "%s", ", ")
		changes      = "json_populate_recordset(NULL::" + name + ", $1::text::json)"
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
	match := list(table.Key, "present.%[1]s = ANY (ARRAY[change.%[1]s])", " AND ")
	switch {
	case shape.Verb == engine.Delete:
		return fmt.Sprintf(`DELETE FROM %s present USING %s change WHERE %s`, name, changes, match)
	case shape.Verb == engine.Update && len(cells) == 0:
		return "SELECT FROM " + changes
	case shape.Verb == engine.Update:
		return fmt.Sprintf(`UPDATE %s present SET %s FROM %s change WHERE %s`, name, assign("change"), changes, match)
	case len(cells) == 0:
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
