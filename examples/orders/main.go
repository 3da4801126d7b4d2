// Orders is a shop built on Settle: three aggregates, a saga across them, a
// reaction that takes money, and two read models.
//
//	order.place ─▶ stock.reserve ─▶ order.bill ─▶ payment.request ─▶ (bank) ─▶ payment.take ─▶ order.confirm
//
// If the stock is short, the card is declined or time runs out, order.cancel
// releases the stock. A payment that arrives after that is refunded.
//
//	go run ./examples/orders dev
//	go run ./examples/orders send stock add teapot '{"quantity": 10}'
//	go run ./examples/orders send order place o1 '{"sku": "teapot", "quantity": 2, "unit_price": 1500, "currency": "EUR", "card": "4242"}'
//	go run ./examples/orders events order o1
//
// The bank is a pretend one, unless BANK_URL names another.
package main

import (
	"os"

	"github.com/settle/settle"
	"github.com/settle/settle/dev"
)

func main() { settle.Main(app(openBank(os.Getenv("BANK_URL"))), dev.Command()) }

func app(bank Bank) *settle.App {
	return settle.NewApp(orders(rates(bank)), stock(), payments(), cashier(bank), orderList(), sales())
}
