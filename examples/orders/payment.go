package main

import (
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
)

// A Payment has the id of its order.
type Payment struct {
	Receipt string // of a charge that has not been refunded
}

// The commands of a payment.
type (
	Request struct {
		Total Money  `json:"total"`
		Card  string `json:"card"`
	}
	Take struct {
		Receipt string `json:"receipt"`
	}
	Decline struct{}
	Refund  struct{}
)

// The events of a payment.
type (
	Requested Request
	Taken     Take
	Declined  Decline
	RefundDue Take
)

func payments() *handlers.Aggregate[Payment] {
	payment := handlers.NewAggregate[Payment]("payment")

	handlers.On[Payment, Requested](payment, "requested", nil)
	handlers.On(payment, "taken", func(p *Payment, e Taken) { p.Receipt = e.Receipt })
	handlers.On[Payment, Declined](payment, "declined", nil)
	handlers.On(payment, "refund-due", func(p *Payment, _ RefundDue) { p.Receipt = "" })

	handlers.Create(payment, "request", request)
	handlers.Handle(payment, "take", take)
	handlers.Handle(payment, "decline", decline)
	handlers.Handle(payment, "refund", refund)
	return payment
}

func request(_ *handlers.Context, _ Payment, c Request) (handlers.Events, error) {
	return handlers.Events{Requested(c)}, nil
}

func take(ctx *handlers.Context, _ Payment, c Take) (handlers.Events, error) {
	ctx.Send("order", "confirm", ctx.AggregateID(), Confirm{})
	return handlers.Events{Taken(c)}, nil
}

func decline(ctx *handlers.Context, _ Payment, _ Decline) (handlers.Events, error) {
	ctx.Send("order", "cancel", ctx.AggregateID(), Cancel{Reason: "card declined"})
	return handlers.Events{Declined{}}, nil
}

func refund(_ *handlers.Context, p Payment, _ Refund) (handlers.Events, error) {
	if p.Receipt == "" {
		return nil, errors.Rejected("there is nothing to refund")
	}
	return handlers.Events{RefundDue(p)}, nil
}

// cashier is the only place where money moves. After a crash it asks the bank
// again under the same key, and so gets the first answer.
func cashier(bank Bank) *handlers.Reaction {
	r := handlers.NewReaction("cashier")

	handlers.React(r, func(ctx *handlers.ReactionContext, e event.Of[Requested]) error {
		receipt, err := bank.Charge(ctx, ctx.IdempotencyKey(), e.Data.Card, e.Data.Total)
		switch {
		case errors.Is(err, errDeclined):
			ctx.Send("payment", "decline", e.AggregateID, Decline{})
		case err != nil:
			return err
		default:
			ctx.Send("payment", "take", e.AggregateID, Take{Receipt: receipt})
		}
		return nil
	})
	handlers.React(r, func(ctx *handlers.ReactionContext, e event.Of[RefundDue]) error {
		return bank.Refund(ctx, ctx.IdempotencyKey(), e.Data.Receipt)
	})
	return r
}
