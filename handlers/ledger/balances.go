package ledger

import (
	"github.com/settle/settle/event"
	"github.com/settle/settle/projection"
)

// Balances declares a table with a row for each account, written in the same
// transaction as its events.
//
// The owner is left out: it may hold any text, and a text column refuses NUL.
func Balances() *projection.Model {
	m := projection.Inline("balances", `
		CREATE TABLE balances (
			account  text COLLATE "C" PRIMARY KEY,
			currency text,
			balance  bigint  NOT NULL DEFAULT 0 CHECK (balance >= 0),
			closed   boolean NOT NULL DEFAULT false
		) WITH (fillfactor = 70)`)

	projection.On(m, func(w *projection.Writer, e event.Of[Opened]) {
		w.Row("balances", e.AggregateID).Set("currency", e.Data.Currency)
	})
	projection.On(m, func(w *projection.Writer, e event.Of[Deposited]) {
		w.Row("balances", e.AggregateID).Set("balance", e.Data.Balance)
	})
	projection.On(m, func(w *projection.Writer, e event.Of[Withdrawn]) {
		w.Row("balances", e.AggregateID).Set("balance", e.Data.Balance)
	})
	projection.On(m, func(w *projection.Writer, e event.Of[Closed]) {
		w.Row("balances", e.AggregateID).Set("closed", true)
	})
	return m
}
