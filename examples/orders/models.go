package main

import (
	"github.com/settle/settle/event"
	"github.com/settle/settle/projection"
)

// orderList is inline, so a customer finds an order as soon as it is placed.
func orderList() *projection.Model {
	m := projection.Inline("orders", `
		CREATE TABLE orders (
			id        text PRIMARY KEY,
			status    text        NOT NULL,
			total     bigint      NOT NULL,
			currency  text        NOT NULL,
			placed_at timestamptz NOT NULL,
			reason    text
		);
		CREATE INDEX ON orders (placed_at)`)

	projection.On(m, func(w *projection.Writer, e event.Of[Placed]) {
		w.Row("orders", e.AggregateID).Set("status", open).Set("placed_at", e.Time).
			Set("total", e.Data.Total.Amount).Set("currency", e.Data.Total.Currency)
	})
	projection.On(m, func(w *projection.Writer, e event.Of[Confirmed]) {
		w.Row("orders", e.AggregateID).Set("status", confirmed)
	})
	projection.On(m, func(w *projection.Writer, e event.Of[Cancelled]) {
		w.Row("orders", e.AggregateID).Set("status", cancelled).Set("reason", e.Data.Reason)
	})
	return m
}

// sales is async, since many orders add to one row and no customer waits for it.
func sales() *projection.Model {
	m := projection.Async("sales", `
		CREATE TABLE sales (
			sku      text,
			currency text,
			units    bigint NOT NULL,
			revenue  bigint NOT NULL,
			PRIMARY KEY (sku, currency)
		)`)

	projection.On(m, func(w *projection.Writer, e event.Of[Confirmed]) {
		w.Row("sales", e.Data.SKU, e.Data.Total.Currency).Add("units", e.Data.Quantity).Add("revenue", e.Data.Total.Amount)
	})
	return m
}
