// Billing is a subscription service for many tenants. Beyond examples/orders, it shows
// unique keys, personal data, a tenant that follows its commands, another team's
// messages, and Settle inside a program that has its own HTTP server.
//
//	subscription.renew ─▶ a numbered invoice ─▶ (provider) ─▶ invoice.pay
//	   ▲ 30 days later ┘          a webhook from the provider ─▶ invoice.dispute
//
//	go run ./examples/billing dev
//	go run ./examples/billing send -H Tenant:acme customer register ann '{"name": "Ann", "email": "ann@example.com"}'
//	go run ./examples/billing send -H Tenant:acme subscription start s1 '{"customer": "ann", "cents": 900}'
//	go run ./examples/billing forget customer ann --yes
//
// `billing serve` runs it in production: see server.go. Cards are charged at
// PROVIDER_URL. Without one, every charge succeeds and no money moves.
package main

import (
	"log"
	"os"
	"slices"

	"github.com/settle/settle"
	"github.com/settle/settle/dev"
	"github.com/settle/settle/handlers"
)

// tenant is the header that says whose command it is.
const tenant = "Tenant"

// billing holds the declarations, so that handlers can load and send with their types.
type billing struct {
	customers     *handlers.Aggregate[Customer]
	subscriptions *handlers.Aggregate[Subscription]
	invoices      *handlers.Aggregate[Invoice]
	sequences     *handlers.Aggregate[Sequence]

	renew   *handlers.CommandType[Renew]
	pay     *handlers.CommandType[Pay]
	dispute *handlers.CommandType[Dispute]

	app *settle.App
}

func declare(provider Provider) *billing {
	b := &billing{}
	b.declareCustomers()
	b.declareSubscriptions()
	b.declareInvoices()
	b.app = settle.NewApp(b.customers, b.subscriptions, b.invoices, b.sequences,
		b.cashier(provider), b.webhooks(), invoiceList(), handlers.CarryHeaders(tenant))
	return b
}

func main() {
	b := declare(Provider(os.Getenv("PROVIDER_URL")))
	if !slices.Equal(os.Args[1:], []string{"serve"}) {
		settle.Main(b.app, dev.Command())
	} else if err := b.serve(); err != nil {
		log.Fatal(err)
	}
}
