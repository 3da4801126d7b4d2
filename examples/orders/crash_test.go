package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/settletest"
)

// TestMain lets the test binary stand in for the program.
func TestMain(m *testing.M) {
	switch os.Getenv("ORDERS_TEST_AS") {
	case "main":
		main()
	case "service": // with a relay, so that one kill takes everything down
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			os.Exit(1) // the test has gone
		}()
		log.Fatal(settle.Run(context.Background(), app(openBank(os.Getenv("BANK_URL"))), settle.Options{
			DatabaseURL: os.Getenv("DATABASE_URL"), NATSURL: os.Getenv("NATS_URL"), Namespace: os.Getenv("SETTLE_NAMESPACE"),
			Relay: true, Partitions: 4, BackoffInitial: 20 * time.Millisecond, BackoffMax: 500 * time.Millisecond,
		}))
	}
	os.Exit(m.Run())
}

func TestKillInTheMiddle(t *testing.T) {
	t.Parallel()
	const orders = 200
	bank, s := newTestBank(t), settletest.NewStack(t)
	program := func(as string, args ...string) *exec.Cmd {
		cmd := exec.Command(os.Args[0], args...)
		cmd.Env = []string{"ORDERS_TEST_AS=" + as, "BANK_URL=" + bank.url, "DATABASE_URL=" + s.DatabaseURL, "NATS_URL=" + s.NATSURL, "SETTLE_NAMESPACE=" + s.Namespace}
		return cmd
	}
	serve := func() (kill func()) {
		cmd := program("service")
		cmd.Stderr = t.Output()
		if _, err := cmd.StdinPipe(); err != nil {
			t.Fatal(err)
		}
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		kill = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
		t.Cleanup(kill)
		return kill
	}
	order := func(id string, c Place) {
		c.SKU, c.Quantity, c.UnitPrice, c.Currency = "teapot", 2, 1000, "GBP"
		if _, err := s.Client.Publish(t.Context(), client.Command{Aggregate: "order", Name: "place", AggregateID: id, Body: c}); err != nil {
			t.Fatal(err)
		}
	}
	status := func(id string) string {
		return strings.Join(settletest.Query[string](s, `SELECT status FROM orders WHERE id = $1`, id), "")
	}

	bank.with(func() { bank.silent["lost"], bank.down["late"] = true, true })
	kill := serve()
	s.Send("stock", "add", "teapot", Add{Quantity: 1000})
	order("lost", Place{Card: "lost"})
	eventually(t, "a charge whose answer never comes", func() bool { return bank.kept("lost") > 0 })
	order("late", Place{Card: "late", PayWithin: 4})
	eventually(t, "the order that will time out", func() bool { return status("late") != "" })
	var want []orderRow
	for i := range orders {
		row := orderRow{ID: fmt.Sprintf("%03d", i), Status: confirmed, Total: 1600}
		card := row.ID
		if i%10 == 9 {
			card, row.Status, row.Reason = "declined", cancelled, "card declined"
		}
		order(row.ID, Place{Card: card})
		if want = append(want, row); i == orders*3/4 {
			eventually(t, "the sagas to be under way", func() bool { return bank.timesAsked("000") > 0 })
			kill()
		}
	}

	bank.with(func() { bank.silent["lost"] = false })
	serve()
	eventually(t, "the time-out", func() bool { return status("late") == cancelled })
	bank.with(func() { bank.down["late"] = false })
	s.Wait()

	const sold = orders*9/10 + 1
	want = append(want, orderRow{"late", cancelled, "not paid in time", 1600}, orderRow{"lost", confirmed, "", 1600})
	check := func() {
		t.Helper()
		expect(t, s, selectOrders, want...)
		expect(t, s, selectSales, salesRow{"teapot", "GBP", 2 * sold, 1600 * sold})
	}
	check()
	for _, row := range want {
		if kept := bank.kept(row.ID); kept != map[string]int64{confirmed: row.Total}[row.Status] {
			t.Errorf("order %s is %s, and the bank kept %d", row.ID, row.Status, kept)
		}
	}
	asked := bank.timesAsked("lost")
	if asked < 2 {
		t.Errorf("the charge that was cut off was asked for %d times, want a repeat", asked)
	}
	run := func(args ...string) string {
		out, err := program("main", args...).CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %v\n%s", args, err, out)
		}
		return string(out)
	}
	if state, want := run("events", "stock", "teapot", "--state", "--json"), fmt.Sprintf(`{"Free":%d,"Reserved":{}}`, 1000-2*sold); !strings.Contains(state, want) {
		t.Errorf("the stock is %s, want %s", state, want)
	}
	expect(t, s, `SELECT (SELECT count(*) FROM `+s.Namespace+`.dead_letters) + (SELECT count(*) FROM `+s.Namespace+`.outbox_schedule)`, 0)

	// Both models come back from the events, and no money moves for it.
	if _, err := s.Pool.Exec(t.Context(), `WITH gone AS (DELETE FROM orders) UPDATE sales SET units = 0`); err != nil {
		t.Fatal(err)
	}
	run("projections", "rebuild", "orders")
	run("projections", "rebuild", "sales")
	s.Wait()
	check()
	if again := bank.timesAsked("lost"); again != asked {
		t.Errorf("a rebuild asked the bank %d more times", again-asked)
	}
}
