package main

import (
	"fmt"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/projection"
)

// An Invoice has an id such as "acme-7".
type Invoice struct {
	Tenant         string
	Paid, Disputed bool
}

// A Sequence has its tenant as its id, and numbers that tenant's invoices.
type Sequence struct{ Last int64 }

// The commands of an invoice.
type (
	Pay     struct{}
	Dispute struct{}
)

// The events of an invoice, and of a sequence.
type (
	Issued struct {
		Tenant   string `json:"tenant"`
		Number   int64  `json:"number"`
		Customer string `json:"customer"`
		BillTo   string `json:"bill_to" personal:"customer:Customer"` // is forgotten with that customer
		Cents    int64  `json:"cents"`
	}
	Paid     struct{}
	Disputed struct{}
	Numbered struct{}
)

func (b *billing) declareInvoices() {
	b.sequences = handlers.NewAggregate[Sequence]("sequence")
	handlers.On(b.sequences, "numbered", func(s *Sequence, _ Numbered) { s.Last++ })

	b.invoices = handlers.NewAggregate[Invoice]("invoice")
	handlers.On(b.invoices, "issued", func(i *Invoice, e Issued) { i.Tenant = e.Tenant })
	handlers.On(b.invoices, "paid", func(i *Invoice, _ Paid) { i.Paid = true })
	handlers.On(b.invoices, "disputed", func(i *Invoice, _ Disputed) { i.Disputed = true })

	b.pay = handlers.Handle(b.invoices, "pay", pay)
	b.dispute = handlers.Handle(b.invoices, "dispute", dispute)
}

// pay has the tenant's header, since the reaction that sent it carries its event's.
func pay(ctx *handlers.Context, i Invoice, _ Pay) (handlers.Events, error) {
	if err := checkTenant(ctx, i.Tenant); err != nil || i.Paid {
		return nil, err
	}
	return handlers.Events{Paid{}}, nil
}

func dispute(ctx *handlers.Context, i Invoice, _ Dispute) (handlers.Events, error) {
	if err := checkTenant(ctx, i.Tenant); err != nil || i.Disputed {
		return nil, err
	}
	return handlers.Events{Disputed{}}, nil
}

// issue takes a number and makes the invoice in the command's own commit, so numbers have no gaps.
func (b *billing) issue(ctx *handlers.Context, customerID string, cents int64) error {
	customer, err := b.customers.Load(ctx, customerID)
	if err != nil {
		return err
	}
	sequence, err := b.sequences.LoadOrCreate(ctx, ctx.Header(tenant))
	if err != nil {
		return err
	}
	number := sequence.State.Last + 1
	invoice, err := b.invoices.Create(ctx, fmt.Sprintf("%s-%d", ctx.Header(tenant), number))
	if err != nil {
		return err
	}
	sequence.Append(Numbered{})
	invoice.Append(Issued{Tenant: ctx.Header(tenant), Number: number, Customer: customerID, BillTo: customer.State.Name, Cents: cents})
	return nil
}

func invoiceList() *projection.Model {
	m := projection.Async("invoices", `
		CREATE TABLE invoices (
			id       text PRIMARY KEY,
			tenant   text    NOT NULL,
			number   bigint  NOT NULL,
			bill_to  text    NOT NULL,
			cents    bigint  NOT NULL,
			paid     boolean NOT NULL DEFAULT false,
			disputed boolean NOT NULL DEFAULT false,
			UNIQUE (tenant, number)
		)`)

	projection.On(m, func(w *projection.Writer, e event.Of[Issued]) {
		w.Row("invoices", e.AggregateID).Set("tenant", e.Header(tenant)).
			Set("number", e.Data.Number).Set("bill_to", e.Data.BillTo).Set("cents", e.Data.Cents)
	})
	projection.On(m, func(w *projection.Writer, e event.Of[Paid]) { w.Update("invoices", e.AggregateID).Set("paid", true) })
	projection.On(m, func(w *projection.Writer, e event.Of[Disputed]) {
		w.Update("invoices", e.AggregateID).Set("disputed", true)
	})
	return m
}
