package projection

import "github.com/settle/settle/internal/engine"

// A Writer collects what an event does to a model's tables. The writes happen in
// order, after the function has returned, and all or none of them take effect.
type Writer struct{ writes *engine.Writes }

// Row names a row by the values of its table's primary key, and creates it if it
// is missing, with defaults in the columns that are not set.
//
// This is the fast way to write. The changes of many events are folded into one
// for each row, and sent in a few statements, so constraints see only the result.
func (w *Writer) Row(table string, key ...any) Row { return Row{w.writes, w.writes.Row(table, key)} }

// Exec runs any statement, with arguments as pgx takes them. Name tables without
// a schema, so that a rebuild can point the statement at its own.
func (w *Writer) Exec(sql string, args ...any) { w.writes.Exec(sql, args) }

// A Row is a row that is being changed.
type Row struct {
	writes *engine.Writes
	index  int
}

// Set gives a column a value, which PostgreSQL reads from its JSON form: a struct
// or map suits jsonb, a slice an array, and nil is NULL. A []byte suits bytea.
func (r Row) Set(column string, value any) Row {
	r.writes.Set(r.index, column, value)
	return r
}

// Add adds to a number. A new row, or a NULL, counts from 0.
func (r Row) Add(column string, amount int64) Row {
	r.writes.Add(r.index, column, amount)
	return r
}
