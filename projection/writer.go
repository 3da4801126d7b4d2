package projection

import "github.com/settle/settle/internal/engine"

// A Writer collects what an event does to a model's tables. The writes happen in
// order, after the function has returned, and all or none of them take effect.
type Writer struct{ writes *engine.Writes }

// Row names a row by the values of its table's primary key, and creates it if it
// is missing, with defaults in the columns that are not set.
//
// This is the fast way to write. The changes of many events are sent in a few
// statements wherever no constraint or trigger could tell.
func (w *Writer) Row(table string, key ...any) Row {
	return Row{w.writes, w.writes.Row(engine.Upsert, table, key)}
}

// Update is like [Writer.Row], but does nothing if the row is missing.
func (w *Writer) Update(table string, key ...any) Row {
	return Row{w.writes, w.writes.Row(engine.Update, table, key)}
}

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

// AddDecimal is like [Row.Add] for an exact amount, such as "-12.50". A column
// with a scale rounds the amount before it is added.
func (r Row) AddDecimal(column, amount string) Row {
	r.writes.AddDecimal(r.index, column, amount)
	return r
}

// AddFloat is like [Row.Add] for a float, which must be finite.
func (r Row) AddFloat(column string, amount float64) Row {
	r.writes.AddFloat(r.index, column, amount)
	return r
}

// Delete removes the row, if it exists. It cannot be combined with Set or Add.
func (r Row) Delete() { r.writes.Delete(r.index) }
