package main

import (
	"github.com/settle/settle/event"
	"github.com/settle/settle/projection"
)

func loans() *projection.Model {
	m := projection.Inline("loans", `
		CREATE TABLE loans (book text PRIMARY KEY, reader text NOT NULL, due timestamptz NOT NULL);
		CREATE INDEX ON loans (reader)`)

	projection.On(m, func(w *projection.Writer, e event.Of[Lent]) {
		w.Row("loans", e.AggregateID).Set("reader", e.Data.Reader).Set("due", e.Data.Due)
	})
	projection.On(m, func(w *projection.Writer, e event.Of[Returned]) {
		w.Exec(`DELETE FROM loans WHERE book = $1`, e.AggregateID)
	})
	return m
}
