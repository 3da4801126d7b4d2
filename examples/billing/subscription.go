package main

import (
	"time"

	"github.com/settle/settle/handlers"
)

const (
	period  = 30 * 24 * time.Hour
	renewal = "renewal" // names the timer
)

// A Subscription is billed at its start, and then once in each period until it ends.
type Subscription struct {
	Started
	PaidUntil time.Time
	Ended     bool
}

// The commands of a subscription. Only the service sends Renew.
type (
	Start struct {
		Customer string `json:"customer" min:"1"`
		Cents    int64  `json:"cents" min:"1" max:"100000000" doc:"The price of one period."`
	}
	Renew struct{}
	End   struct{}
)

// The events of a subscription.
type (
	Started struct {
		Tenant   string    `json:"tenant"`
		Customer string    `json:"customer"`
		Cents    int64     `json:"cents"`
		At       time.Time `json:"at"`
	}
	Renewed struct {
		Until time.Time `json:"until"`
	}
	Ended struct{}
)

func (b *billing) declareSubscriptions() {
	b.subscriptions = handlers.NewAggregate[Subscription]("subscription")
	handlers.On(b.subscriptions, "started", func(s *Subscription, e Started) { s.Started, s.PaidUntil = e, e.At })
	handlers.On(b.subscriptions, "renewed", func(s *Subscription, e Renewed) { s.PaidUntil = e.Until })
	handlers.On(b.subscriptions, "ended", func(s *Subscription, _ Ended) { s.Ended = true })

	handlers.Create(b.subscriptions, "start", b.onStart)
	b.renew = handlers.Handle(b.subscriptions, "renew", b.onRenew)
	handlers.Handle(b.subscriptions, "end", end)
}

func (b *billing) onStart(ctx *handlers.Context, _ Subscription, c Start) (handlers.Events, error) {
	customer, err := b.customers.Load(ctx, c.Customer)
	if err != nil {
		return nil, err
	}
	if err := checkTenant(ctx, customer.State.Tenant); err != nil {
		return nil, err
	}
	b.renew.Send(ctx, ctx.AggregateID(), Renew{})
	return handlers.Events{Started{Tenant: ctx.Header(tenant), Customer: c.Customer, Cents: c.Cents, At: ctx.Now()}}, nil
}

// onRenew has the tenant's header, since the timer that sent it carries that.
func (b *billing) onRenew(ctx *handlers.Context, s Subscription, _ Renew) (handlers.Events, error) {
	if err := checkTenant(ctx, s.Tenant); err != nil || s.Ended {
		return nil, err
	}
	if err := b.issue(ctx, s.Customer, s.Cents); err != nil {
		return nil, err
	}
	until := s.PaidUntil.Add(period)
	b.renew.Send(ctx, ctx.AggregateID(), Renew{}, handlers.At(until), handlers.Timer(renewal))
	return handlers.Events{Renewed{Until: until}}, nil
}

func end(ctx *handlers.Context, s Subscription, _ End) (handlers.Events, error) {
	if err := checkTenant(ctx, s.Tenant); err != nil || s.Ended {
		return nil, err
	}
	ctx.Cancel(renewal)
	return handlers.Events{Ended{}}, nil
}
