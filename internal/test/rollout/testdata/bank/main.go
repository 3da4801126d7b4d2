// Bank is one small service in many releases. The build's id chooses among them.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/settle/settle"
	"github.com/settle/settle/dev"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/projection"
)

// tickWorth is set when the program is linked. Nothing else about such a build differs.
var tickWorth = "1"

type (
	Account struct{ Balance int64 }

	Deposit struct {
		Amount int64 `json:"amount"`
	}
	Expire struct {
		Note string `json:"note"`
	}
	Nothing struct{}

	Line[P any] struct {
		Price P `json:"price"`
	}
	DepositedV1 struct {
		Amount int64         `json:"amount"`
		Note   string        `json:"note"`
		Lines  []Line[int64] `json:"lines"`
	}
	Deposited struct {
		Cents int64 `json:"cents"`
	}
	Ticked  struct{}
	Expired struct{ Why string }
)

// A Quoted is written as a string, and also reads a number.
type Quoted int64

func (q Quoted) MarshalJSON() ([]byte, error) { return fmt.Appendf(nil, `"%d"`, q), nil }

func (q *Quoted) UnmarshalJSON(data []byte) error {
	return json.Unmarshal(bytes.Trim(data, `"`), (*int64)(q))
}

func main() {
	release := os.Getenv("SETTLE_BUILD")
	account := handlers.NewAggregate[Account]("account")
	deposits(account, release)
	timers(account, release)
	if release == "versioned" {
		account.StateVersion(1)
	}
	handlers.On(account, "ticked", func(a *Account, _ Ticked) {
		waitWhileHeld()
		a.Balance += int64(tickWorth[0] - '0')
	})
	handlers.Handle(account, "tick", func(_ *handlers.Context, _ Account, c Deposit) (events handlers.Events, _ error) {
		for range c.Amount {
			events = append(events, Ticked{})
		}
		return events, nil
	})
	handlers.Handle(account, "ask", func(_ *handlers.Context, a Account, _ Nothing) (handlers.Events, error) {
		return nil, errors.Rejected("the balance is %d", a.Balance)
	})
	parts := []handlers.Part{account}
	if release == "model" {
		totals := projection.Async("totals", `CREATE TABLE totals (id text PRIMARY KEY, amount bigint NOT NULL)`)
		projection.On(totals, func(w *projection.Writer, e event.Of[DepositedV1]) {
			w.Row("totals", e.AggregateID).Add("amount", e.Data.Amount)
		})
		parts = append(parts, totals)
	}
	settle.Main(settle.NewApp(parts...), dev.Command())
}

// waitWhileHeld stands for a long history, for as long as the script has a file named hold.
func waitWhileHeld() {
	for {
		if _, err := os.Stat(os.ExpandEnv("$WORK/hold")); err != nil {
			return
		}
		println("the fold is held")
		time.Sleep(20 * time.Millisecond)
	}
}

// deposit declares the command, and its event as an E.
func deposit[E any](account *handlers.Aggregate[Account], name string, emit func(int64) E, amount func(E) int64) *handlers.EventType {
	handlers.CreateOrHandle(account, "deposit", func(_ *handlers.Context, _ Account, c Deposit) (handlers.Events, error) {
		return handlers.Events{emit(c.Amount)}, nil
	})
	return handlers.On(account, name, func(a *Account, e E) { a.Balance += amount(e) })
}

func v1(amount int64) DepositedV1 { return DepositedV1{amount, "cash", []Line[int64]{{amount}}} }

func deposits(account *handlers.Aggregate[Account], release string) {
	amountOf := func(e DepositedV1) int64 { return e.Amount }
	switch release {
	case "renamed", "meant", "upcast", "step1", "step2":
		deposited := deposit(account, "deposited", func(n int64) Deposited { return Deposited{n} }, func(e Deposited) int64 { return e.Cents })
		switch release {
		case "meant":
			deposited.Dropped(1, "amount", "note", "lines")
		case "upcast", "step1", "step2":
			handlers.Upcast(deposited, 1, func(old DepositedV1) Deposited { return Deposited{Cents: old.Amount} })
		}
		if release == "step1" {
			handlers.Downcast(deposited, 1, func(e Deposited) DepositedV1 { return DepositedV1{Amount: e.Cents} })
		}
	case "retyped", "retyped-meant":
		type E struct {
			Amount int64
			Note   string
			Lines  []Line[string]
		}
		deposited := deposit(account, "deposited", func(n int64) E { return E{Amount: n} }, func(e E) int64 { return e.Amount })
		if release == "retyped-meant" {
			deposited.Retyped(1, "lines.*.price")
		}
	case "quoted":
		type E struct {
			Amount Quoted `json:"amount"`
		}
		deposited := deposit(account, "deposited", func(n int64) E { return E{Amount: Quoted(n)} }, func(e E) int64 { return int64(e.Amount) })
		deposited.Retyped(1, "amount")
	case "added":
		type E struct {
			DepositedV1
			Channel string `json:"channel"`
		}
		deposit(account, "deposited", func(n int64) E { return E{v1(n), "web"} }, func(e E) int64 { return e.Amount })
	case "dropped":
		type E struct {
			Amount  int64         `json:"amount"`
			Lines   []Line[int64] `json:"lines"`
			Channel string        `json:"channel"`
		}
		deposit(account, "deposited", func(n int64) E { return E{n, v1(n).Lines, "web"} }, func(e E) int64 { return e.Amount })
	case "back":
		type E struct {
			Amount int64 `json:"amount"`
			Note   bool  `json:"note"`
		}
		deposit(account, "deposited", func(n int64) E { return E{Amount: n} }, func(e E) int64 { return e.Amount })
	case "both":
		type E struct {
			DepositedV1
			Cents int64 `json:"cents"`
		}
		deposit(account, "deposited", func(n int64) E { return E{v1(n), 100 * n} }, func(e E) int64 { return e.Amount })
	case "credited":
		deposit(account, "credited", v1, amountOf)
	case "alias":
		deposit(account, "credited", v1, amountOf).Alias("deposited")
	case "knows-credited":
		deposit(account, "deposited", v1, amountOf).Alias("credited")
	case "fee":
		deposit(account, "deposited", func(n int64) DepositedV1 { return v1(n - n/1000) }, amountOf)
	default:
		deposit(account, "deposited", v1, amountOf)
	}
}

// timer declares remind, which schedules expire with a C.
func timer[C any](account *handlers.Aggregate[Account], body C, why func(C) string) *handlers.CommandType[C] {
	handlers.Handle(account, "remind", func(ctx *handlers.Context, _ Account, _ Nothing) (handlers.Events, error) {
		ctx.Send("account", "expire", ctx.AggregateID(), body, handlers.After(time.Hour))
		return nil, nil
	})
	return handlers.Handle(account, "expire", func(_ *handlers.Context, _ Account, c C) (handlers.Events, error) {
		if why(c) == "not yet" {
			return nil, errors.Rejected("not yet")
		}
		return handlers.Events{Expired{why(c)}}, nil
	})
}

func timers(account *handlers.Aggregate[Account], release string) {
	handlers.On[Account, Expired](account, "expired", nil)
	type Reasoned struct {
		Reason string `json:"reason"`
	}
	switch release {
	case "no-expire":
	case "no-note":
		timer(account, Nothing{}, func(Nothing) string { return "no note" })
	case "unread-note":
		timer(account, Nothing{}, func(Nothing) string { return "unpaid" })
	case "note-and-reason":
		type C struct {
			Expire
			Reason string `json:"reason,omitempty"`
		}
		timer(account, C{Reason: "unpaid"}, func(c C) string { return c.Note + c.Reason })
	case "reason", "reason-upcast":
		expire := timer(account, Reasoned{"unpaid"}, func(c Reasoned) string { return "because " + c.Reason })
		if release == "reason-upcast" {
			handlers.UpcastCommand(expire, func(old Expire) Reasoned { return Reasoned{Reason: old.Note} })
		}
	case "optional-reason":
		type C struct {
			Reason string `json:"reason,omitempty"`
		}
		timer(account, C{}, func(c C) string { return c.Reason })
	default:
		expire := timer(account, Expire{"unpaid"}, func(c Expire) string { return c.Note })
		if release == "knows-reason" {
			handlers.UpcastCommand(expire, func(next Reasoned) Expire { return Expire{Note: next.Reason} })
		}
	}
}
