//go:build ignore

// App is the ledger with what the workload named in BENCH_WORKLOAD adds to it.
//
// The rig builds this file in the module of each Settle that it measures, so it
// is no part of the benchmark's module, and may use only released, public API.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"sync"
	"time"

	"github.com/settle/settle"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/projection"
)

func main() {
	switch name := os.Getenv("BENCH_WORKLOAD"); name {
	case "saga":
		settle.Main(settle.NewApp(accountWithPromises(), ledger.Balances(), notifier()))
	case "catch-up":
		settle.Main(settle.NewApp(ledger.Aggregate(), ledger.Balances(), totals()))
	case "retries":
		settle.Main(settle.NewApp(accountThatHesitates(), ledger.Balances()))
	case "big-state":
		settle.Main(settle.NewApp(accountWithPockets(), ledger.Balances()))
	default:
		log.Fatalf("there is no application for the workload %q", name)
	}
}

// Promise asks for a deposit to another account.
type Promise struct {
	To     string `json:"to"`
	Amount int64  `json:"amount"`
}

// Promised carries the account's balance, which it does not change, as the ledger's events do.
type Promised struct {
	To      string `json:"to"`
	Amount  int64  `json:"amount"`
	Balance int64  `json:"balance"`
}

func accountWithPromises() *handlers.Aggregate[ledger.Account] {
	account := ledger.Aggregate()
	handlers.On(account, "promised", func(*ledger.Account, Promised) {})
	handlers.Handle(account, "promise", func(ctx *handlers.Context, a ledger.Account, c Promise) (handlers.Events, error) {
		ctx.Send(ledger.Name, "deposit", c.To, ledger.Deposit{Amount: c.Amount})
		return handlers.Events{Promised{To: c.To, Amount: c.Amount, Balance: a.Balance}}, nil
	})
	return account
}

// accountThatHesitates takes a deposit named "hesitate" at its third attempt.
func accountThatHesitates() *handlers.Aggregate[ledger.Account] {
	var (
		mu       sync.Mutex
		failedAt = map[string][]time.Time{} // by command id
	)
	account := ledger.Aggregate()
	handlers.Handle(account, "hesitate", func(ctx *handlers.Context, a ledger.Account, c ledger.Deposit) (handlers.Events, error) {
		mu.Lock()
		defer mu.Unlock()
		// A handler may run again within one attempt, and no backoff is as short as this.
		const sameAttempt = 80 * time.Millisecond
		failures := failedAt[ctx.CommandID()]
		switch {
		case len(failures) > 0 && time.Since(failures[len(failures)-1]) < sameAttempt:
		case len(failures) < 2:
			failedAt[ctx.CommandID()] = append(failures, time.Now())
		default:
			return handlers.Events{ledger.Deposited{Amount: c.Amount, Balance: a.Balance + c.Amount}}, nil
		}
		return nil, errors.New("not yet")
	})
	return account
}

// Pockets is an account that keeps its money in many places.
type Pockets struct {
	Balance int64
	Pockets map[string]int64
}

func accountWithPockets() *handlers.Aggregate[Pockets] {
	const pockets = 50_000
	pocket := func(n int64) string { return fmt.Sprint("pocket-", n%pockets) }
	account := handlers.NewAggregate[Pockets](ledger.Name)
	handlers.On(account, "opened", func(a *Pockets, _ ledger.Opened) {
		a.Pockets = map[string]int64{}
		for n := range int64(pockets) {
			a.Pockets[pocket(n)] = 0
		}
	})
	handlers.On(account, "deposited", func(a *Pockets, e ledger.Deposited) {
		a.Pockets[pocket(a.Balance)] += e.Amount
		a.Balance = e.Balance
	})
	handlers.On(account, "withdrawn", func(*Pockets, ledger.Withdrawn) {}) // the read model needs these two
	handlers.On(account, "closed", func(*Pockets, ledger.Closed) {})
	handlers.Create(account, "open", func(*handlers.Context, Pockets, ledger.Open) (handlers.Events, error) {
		return handlers.Events{ledger.Opened{}}, nil
	})
	handlers.Handle(account, "deposit", func(_ *handlers.Context, a Pockets, c ledger.Deposit) (handlers.Events, error) {
		if _, found := a.Pockets[pocket(a.Balance)]; !found {
			return nil, errors.New("a pocket is missing")
		}
		return handlers.Events{ledger.Deposited{Amount: c.Amount, Balance: a.Balance + c.Amount}}, nil
	})
	return account
}

// notifier writes a line to the file "calls" for each call, which the rig checks.
func notifier() *handlers.Reaction {
	calls, err := os.OpenFile("calls", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		log.Fatal(err)
	}
	r := handlers.NewReaction("notifier")
	handlers.React(r, func(_ *handlers.ReactionContext, e event.Of[Promised]) error {
		_, err := fmt.Fprintf(calls, "%s/%s@%d\n", ledger.Name, e.AggregateID, e.Version)
		return err
	})
	return r
}

// totals shows an event that was missed or repeated in its sums, and one out of order in its other columns.
func totals() *projection.Model {
	m := projection.Async("totals", `
		CREATE TABLE totals (
			account  text COLLATE "C" PRIMARY KEY,
			version  bigint NOT NULL,
			balance  bigint NOT NULL,
			events   bigint NOT NULL,
			received bigint NOT NULL
		) WITH (fillfactor = 70)`)
	projection.On(m, func(w *projection.Writer, e event.Of[ledger.Opened]) {
		w.Row("totals", e.AggregateID).Set("version", e.Version).Set("balance", 0).Add("events", 1).Add("received", 0)
	})
	projection.On(m, func(w *projection.Writer, e event.Of[ledger.Deposited]) {
		w.Row("totals", e.AggregateID).Set("version", e.Version).Set("balance", e.Data.Balance).Add("events", 1).Add("received", e.Data.Amount)
	})
	return m
}
