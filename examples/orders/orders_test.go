package main

import (
	"slices"
	"testing"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/settletest"
)

type orderRow struct {
	ID, Status, Reason string
	Total              int64
}

type salesRow struct {
	SKU, Currency  string
	Units, Revenue int64
}

const (
	selectOrders = `SELECT id, status, coalesce(reason, ''), total FROM orders ORDER BY id COLLATE "C"`
	selectSales  = `SELECT sku, currency, units, revenue FROM sales ORDER BY sku, currency`
)

func expect[T comparable](t *testing.T, s *settletest.Stack, query string, want ...T) {
	t.Helper()
	if got := settletest.Query[T](s, query); !slices.Equal(got, want) {
		t.Errorf("%s\n got %v\nwant %v", query, got, want)
	}
}

func TestAnOrderIsPricedAtTheRecordedRate(t *testing.T) {
	rate := rates(pretendBank{})
	s := settletest.For(t, orders(rate), stock()).Given("stock", "teapot", Added{Quantity: 5})
	settletest.Stub(s, rate, "EUR", 9_150, nil)

	s.When("order", "place", "o1", Place{SKU: "teapot", Quantity: 2, UnitPrice: 1500, Currency: "EUR", Card: "c"}).
		Then(Placed{SKU: "teapot", Quantity: 2, Total: Money{2745, "EUR"}, Card: "c"})
	s.When("order", "place", "o2", Place{SKU: "kettle", Quantity: 1, UnitPrice: 1, Card: "c"}).
		ThenFails(errors.CodeRejected, "do not sell")
}

func TestAnOldOrderIsInDollars(t *testing.T) {
	settletest.For(t, orders(rates(pretendBank{})), stock()).
		Given("order", "o1", settletest.Stored{Type: "placed", SchemaVersion: 1, JSON: `{"sku": "teapot", "quantity": 1, "cents": 700}`}).
		When("order", "confirm", "o1", nil).
		Then(Confirmed{SKU: "teapot", Quantity: 1, Total: Money{700, "USD"}})
}

func TestTheSagaEndsEveryWay(t *testing.T) {
	t.Parallel()
	s := settletest.Start(t, app(openBank("")))
	s.Send("stock", "add", "teapot", Add{Quantity: 3})
	for _, o := range []struct {
		id, card string
		quantity int64
	}{{"a", "declined", 3}, {"b", "good", 2}, {"c", "good", 2}} {
		s.Send("order", "place", o.id, Place{SKU: "teapot", Quantity: o.quantity, UnitPrice: 1000, Currency: "EUR", Card: o.card})
		s.Wait()
	}

	// Order b could have its teapots only because a gave them back.
	expect(t, s, selectOrders,
		orderRow{"a", cancelled, "card declined", 2700}, orderRow{"b", confirmed, "", 1800}, orderRow{"c", cancelled, "out of stock", 1800})
	expect(t, s, selectSales, salesRow{"teapot", "EUR", 2, 1800})
}

func TestALatePaymentIsRefunded(t *testing.T) {
	t.Parallel()
	bank := newTestBank(t)
	bank.with(func() { bank.down["slow"] = true })
	s := settletest.Start(t, app(openBank(bank.url)))
	s.Send("stock", "add", "teapot", Add{Quantity: 1})
	s.Send("order", "place", "a", Place{SKU: "teapot", Quantity: 1, UnitPrice: 1000, Card: "slow"})
	eventually(t, "more tries than a command has attempts", func() bool { return bank.timesAsked("slow") > 11 })

	s.FireTimers()
	eventually(t, "the time-out", func() bool { return settletest.Query[orderRow](s, selectOrders)[0].Status == cancelled })
	bank.with(func() { bank.down["slow"] = false })
	s.Wait()
	s.Send("order", "place", "b", Place{SKU: "teapot", Quantity: 1, UnitPrice: 1000, Card: "good"})
	s.Wait()

	expect(t, s, selectOrders, orderRow{"a", cancelled, "not paid in time", 1000}, orderRow{"b", confirmed, "", 1000})
	if kept := bank.kept("slow"); kept != 0 || len(bank.refunded) != 1 {
		t.Errorf("the bank kept %d after %d refunds, want 0 after 1", kept, len(bank.refunded))
	}
}
