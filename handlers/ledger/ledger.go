// Package ledger is a small, complete domain: accounts that hold money. It is
// what cmd/consumer runs, and a model to copy.
//
// Amounts are positive int64 minor units, such as cents. Every event that moves
// money carries the balance after it, so a subscriber needs no arithmetic.
package ledger

import (
	"math"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
)

// Name is the aggregate's name in subjects and in storage.
const Name = "account"

// Account is the state of one account.
type Account struct {
	Owner    string `json:"owner"`
	Currency string `json:"currency"`
	Balance  int64  `json:"balance"`
	Closed   bool   `json:"closed"`
}

// Aggregate declares the account, with its events and commands.
func Aggregate() *handlers.Aggregate[Account] {
	account := handlers.NewAggregate[Account](Name)

	handlers.On(account, "opened", func(a *Account, e Opened) { a.Owner, a.Currency = e.Owner, e.Currency })
	handlers.On(account, "deposited", func(a *Account, e Deposited) { a.Balance = e.Balance })
	handlers.On(account, "withdrawn", func(a *Account, e Withdrawn) { a.Balance = e.Balance })
	handlers.On(account, "closed", func(a *Account, _ Closed) { a.Closed = true })

	handlers.Create(account, "open", open)
	handlers.Handle(account, "deposit", deposit)
	handlers.Handle(account, "withdraw", withdraw)
	handlers.Handle(account, "transfer", transfer)
	handlers.Handle(account, "close", closeAccount)
	return account
}

func open(_ *handlers.Context, _ Account, c Open) (handlers.Events, error) {
	return handlers.Events{Opened(c)}, nil
}

func deposit(ctx *handlers.Context, a Account, c Deposit) (handlers.Events, error) {
	deposited, err := a.credit(ctx.AggregateID(), c.Amount, c.Reference)
	if err != nil {
		return nil, err
	}
	return handlers.Events{deposited}, nil
}

func withdraw(ctx *handlers.Context, a Account, c Withdraw) (handlers.Events, error) {
	withdrawn, err := a.debit(ctx.AggregateID(), c.Amount, c.Reference)
	if err != nil {
		return nil, err
	}
	return handlers.Events{withdrawn}, nil
}

func transfer(ctx *handlers.Context, a Account, c Transfer) (handlers.Events, error) {
	if c.To == ctx.AggregateID() {
		return nil, errors.Rejected("cannot transfer to the same account")
	}
	withdrawn, err := a.debit(ctx.AggregateID(), c.Amount, c.Reference)
	if err != nil {
		return nil, err
	}
	to, err := handlers.Load[Account](ctx, Name, c.To)
	if err != nil {
		return nil, err
	}
	if to.State.Currency != a.Currency {
		return nil, errors.Rejected("cannot transfer %s to account %q, which holds %s", a.Currency, c.To, to.State.Currency)
	}
	deposited, err := to.State.credit(c.To, c.Amount, c.Reference)
	if err != nil {
		return nil, err
	}
	to.Append(deposited)
	return handlers.Events{withdrawn}, nil
}

func closeAccount(ctx *handlers.Context, a Account, _ Close) (handlers.Events, error) {
	switch {
	case a.Closed:
		return nil, isClosed(ctx.AggregateID())
	case a.Balance != 0:
		return nil, errors.Rejected("cannot close: balance is %d, not 0", a.Balance)
	}
	return handlers.Events{Closed{}}, nil
}

func (a Account) credit(id string, amount int64, reference string) (Deposited, error) {
	switch {
	case a.Closed:
		return Deposited{}, isClosed(id)
	case amount > math.MaxInt64-a.Balance:
		return Deposited{}, errors.Rejected("the balance of account %q would overflow", id)
	}
	return Deposited{Amount: amount, Balance: a.Balance + amount, Reference: reference}, nil
}

func (a Account) debit(id string, amount int64, reference string) (Withdrawn, error) {
	switch {
	case a.Closed:
		return Withdrawn{}, isClosed(id)
	case amount > a.Balance:
		return Withdrawn{}, errors.Rejected("insufficient funds: balance is %d, amount is %d", a.Balance, amount)
	}
	return Withdrawn{Amount: amount, Balance: a.Balance - amount, Reference: reference}, nil
}

func isClosed(id string) error { return errors.Rejected("account %q is closed", id) }
