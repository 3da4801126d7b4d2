package main

import (
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
)

// An Order is also the state of its saga.
type Order struct {
	Placed
	Status string
}

// An order is open until it is confirmed or cancelled, which are both final.
const (
	open      = "open"
	confirmed = "confirmed"
	cancelled = "cancelled"
)

// deadline names the timer that cancels an order.
const deadline = "deadline"

// The commands of an order. Only Place and Cancel are meant for customers.
type (
	Place struct {
		SKU       string `json:"sku" min:"1" max:"64"`
		Quantity  int64  `json:"quantity" min:"1" max:"1000"`
		UnitPrice int64  `json:"unit_price" min:"1" max:"100000000" doc:"In US cents."`
		Currency  string `json:"currency,omitempty" enum:"USD,EUR,GBP" default:"USD" doc:"What to pay in."`
		Card      string `json:"card" min:"1" doc:"The bank's token for the card."`
		PayWithin int64  `json:"pay_within,omitempty" min:"1" max:"86400" default:"900" doc:"In seconds."`
	}
	Bill    struct{}
	Confirm struct{}
	Cancel  struct {
		Reason string `json:"reason"`
	}
)

// The events of an order.
type (
	Placed struct {
		SKU      string `json:"sku"`
		Quantity int64  `json:"quantity"`
		Total    Money  `json:"total"`
		Card     string `json:"card"`
	}
	Confirmed struct {
		SKU      string `json:"sku"`
		Quantity int64  `json:"quantity"`
		Total    Money  `json:"total"`
	}
	Cancelled struct {
		Reason string `json:"reason"`
	}
)

// placedV1 is Placed as it was stored while the shop took only dollars.
type placedV1 struct {
	SKU      string `json:"sku"`
	Quantity int64  `json:"quantity"`
	Cents    int64  `json:"cents"`
	Card     string `json:"card"`
}

func orders(rate *handlers.Lookup[string, Rate]) *handlers.Aggregate[Order] {
	order := handlers.NewAggregate[Order]("order")

	placed := handlers.On(order, "placed", func(o *Order, e Placed) { o.Placed, o.Status = e, open })
	handlers.Upcast(placed, 1, func(old placedV1) Placed {
		return Placed{SKU: old.SKU, Quantity: old.Quantity, Total: Money{old.Cents, "USD"}, Card: old.Card}
	})
	handlers.On(order, "confirmed", func(o *Order, _ Confirmed) { o.Status = confirmed })
	handlers.On(order, "cancelled", func(o *Order, _ Cancelled) { o.Status = cancelled })

	handlers.Create(order, "place", place(rate))
	handlers.Handle(order, "bill", bill)
	handlers.Handle(order, "confirm", confirm)
	handlers.Handle(order, "cancel", cancel)
	return order
}

func place(rates *handlers.Lookup[string, Rate]) func(*handlers.Context, Order, Place) (handlers.Events, error) {
	return func(ctx *handlers.Context, _ Order, c Place) (handlers.Events, error) {
		if _, err := handlers.Load[Stock](ctx, "stock", c.SKU); errors.CodeOf(err) == errors.CodeNotFound {
			return nil, errors.Rejected("we do not sell %q", c.SKU)
		} else if err != nil {
			return nil, err
		}
		rate, err := rates.Get(ctx, c.Currency) // recorded, so a replay prices the order the same
		if err != nil {
			return nil, err
		}
		id, patience := ctx.AggregateID(), time.Duration(c.PayWithin)*time.Second
		ctx.Send("stock", "reserve", c.SKU, Reserve{Order: id, Quantity: c.Quantity})
		ctx.Send("order", "cancel", id, Cancel{Reason: "not paid in time"}, handlers.After(patience), handlers.Timer(deadline))
		total := Money{rate.Convert(c.UnitPrice * c.Quantity), c.Currency}
		return handlers.Events{Placed{SKU: c.SKU, Quantity: c.Quantity, Total: total, Card: c.Card}}, nil
	}
}

// bill follows the reservation of the stock.
func bill(ctx *handlers.Context, o Order, _ Bill) (handlers.Events, error) {
	if o.Status == open {
		ctx.Send("payment", "request", ctx.AggregateID(), Request{Total: o.Total, Card: o.Card})
	}
	return nil, nil
}

// confirm follows the payment, which may have come too late.
func confirm(ctx *handlers.Context, o Order, _ Confirm) (handlers.Events, error) {
	switch o.Status {
	case confirmed:
		return nil, nil
	case cancelled:
		ctx.Send("payment", "refund", ctx.AggregateID(), Refund{})
		return nil, nil
	}
	ctx.Cancel(deadline)
	ctx.Send("stock", "ship", o.SKU, Ship{Order: ctx.AggregateID()})
	return handlers.Events{Confirmed{SKU: o.SKU, Quantity: o.Quantity, Total: o.Total}}, nil
}

// cancel compensates. The deadline may have fired just as the order was confirmed.
func cancel(ctx *handlers.Context, o Order, c Cancel) (handlers.Events, error) {
	if o.Status != open {
		return nil, nil
	}
	ctx.Cancel(deadline)
	ctx.Send("stock", "release", o.SKU, Release{Order: ctx.AggregateID()})
	return handlers.Events{Cancelled(c)}, nil
}
