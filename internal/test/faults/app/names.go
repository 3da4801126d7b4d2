package main

import (
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/projection"
)

type (
	user    struct{ Name string }
	claim   struct{ Name string }
	claimed struct{ Name, Previous string }
	visited struct{ Name string }
)

// users declares an aggregate that holds one name at a time. Its handlers accept
// any name: only the inline model keeps two users from holding the same.
func users() handlers.Part {
	a := handlers.NewAggregate[user]("user")
	handlers.On(a, "claimed", func(u *user, e claimed) { u.Name = e.Name })
	handlers.On(a, "visited", func(*user, visited) {})
	handlers.CreateOrHandle(a, "claim", func(_ *handlers.Context, u user, c claim) (handlers.Events, error) {
		return handlers.Events{claimed{Name: c.Name, Previous: u.Name}}, nil
	})
	handlers.CreateOrHandle(a, "visit", func(_ *handlers.Context, u user, _ struct{}) (handlers.Events, error) {
		return handlers.Events{visited(u)}, nil
	})
	return a
}

func claimsColumn(present bool) string {
	if present {
		return ", claims bigint NOT NULL DEFAULT 0"
	}
	return ""
}

// names declares the inline model, which has a row for each user.
func names(r release) handlers.Part {
	m := projection.Inline("names", `
		CREATE TABLE names (
			holder text PRIMARY KEY,
			name   text UNIQUE,
			visits bigint NOT NULL DEFAULT 0`+claimsColumn(r.inlineColumn)+`
		)`)
	projection.On(m, func(w *projection.Writer, e event.Of[claimed]) {
		row := w.Row("names", e.AggregateID).Set("name", e.Data.Name)
		if r.inlineColumn {
			row.Add("claims", 1)
		}
	})
	if r.countsVisits {
		projection.On(m, func(w *projection.Writer, e event.Of[visited]) { w.Row("names", e.AggregateID).Add("visits", 1) })
	}
	return m
}

// holders declares the async model, which has a row for each name. Several users
// write to one row, and its trail keeps the order in which they did.
func holders(r release) handlers.Part {
	m := projection.Async("holders", `
		CREATE TABLE holders (
			name   text PRIMARY KEY,
			holder text UNIQUE,
			trail  text   NOT NULL DEFAULT '',
			turns  bigint NOT NULL DEFAULT 0,
			visits bigint NOT NULL DEFAULT 0`+claimsColumn(r.asyncColumn)+`
		)`)
	projection.On(m, func(w *projection.Writer, e event.Of[claimed]) {
		if e.Data.Previous != "" {
			w.Row("holders", e.Data.Previous).Set("holder", nil)
		}
		row := w.Row("holders", e.Data.Name).Set("holder", e.AggregateID).Add("turns", 1)
		if r.asyncColumn {
			row.Add("claims", 1)
		}
		w.Exec(`UPDATE holders SET trail = trail || $1 WHERE name IN (nullif($2, ''), $3)`, " "+e.AggregateID, e.Data.Previous, e.Data.Name)
	})
	if r.countsVisits {
		projection.On(m, func(w *projection.Writer, e event.Of[visited]) { w.Row("holders", e.Data.Name).Add("visits", 1) })
	}
	return m
}
