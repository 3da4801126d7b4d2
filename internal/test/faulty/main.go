// Faulty is the ledger with a fault of each kind, for the console's browser tests.
// The faults last until the file that the variable FIX names exists.
package main

import (
	"os"

	"github.com/settle/settle"
	"github.com/settle/settle/dev"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/projection"
)

func main() {
	settle.Main(settle.NewApp(ledger.Aggregate(), ledger.Balances(), welcome(), owners(), vault()), dev.Command())
}

func broken() bool {
	_, err := os.Stat(os.Getenv("FIX")) //nolint:gosec // The test names the file.
	return err != nil
}

// welcome fails on the account "no-mailbox".
func welcome() *handlers.Reaction {
	r := handlers.NewReaction("welcome")
	handlers.React(r, func(_ *handlers.ReactionContext, e event.Of[ledger.Opened]) error {
		if e.AggregateID == "no-mailbox" && broken() {
			return errors.Invalid("there is no such mailbox")
		}
		return nil
	})
	return r
}

// owners fails on the account "no-owner".
func owners() *projection.Model {
	m := projection.Async("owners", `CREATE TABLE owners (id text PRIMARY KEY, currency text)`)
	projection.On(m, func(w *projection.Writer, e event.Of[ledger.Opened]) {
		if e.AggregateID == "no-owner" && broken() {
			panic("the owner is missing")
		}
		w.Row("owners", e.AggregateID).Set("currency", e.Data.Currency)
	})
	return m
}

type (
	// A Vault lists its items in the order in which they were stored.
	Vault struct {
		Items string `json:"items"`
	}
	// Store is the body of a vault's commands.
	Store struct {
		Item string `json:"item"`
	}
	// Stored is a vault's one event.
	Stored Store
)

// vault stops at a dead letter. The item "glass" makes its handler panic, "dynamite" kills the
// process, and "parcel" is announced on a topic that no stream takes.
func vault() *handlers.Aggregate[Vault] {
	a := handlers.NewAggregate[Vault]("vault").StopAtDeadLetter()
	handlers.On(a, "stored", func(v *Vault, e Stored) { v.Items += e.Item + ";" })
	store := func(ctx *handlers.Context, _ Vault, c Store) (handlers.Events, error) {
		switch {
		case c.Item == "glass" && broken():
			panic("the glass has cracked")
		case c.Item == "dynamite" && broken():
			os.Exit(3)
		case c.Item == "parcel":
			ctx.Publish("post.parcels", c)
		}
		return handlers.Events{Stored(c)}, nil
	}
	handlers.Create(a, "open", store)
	handlers.Handle(a, "store", store)
	return a
}
