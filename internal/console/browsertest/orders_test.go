//go:build browser

package browsertest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
)

// A bank quotes rates, and answers anything else with 503 until it is opened.
type bank struct {
	mu    sync.Mutex
	open  bool
	moves []string // the paths that it has acted on
}

func (b *bank) setOpen(open bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.open = open
}

func (b *bank) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case r.URL.Path == "/rate":
		fmt.Fprint(w, 10_000)
	case !b.open:
		w.WriteHeader(http.StatusServiceUnavailable)
	default:
		b.moves = append(b.moves, r.URL.Path)
		fmt.Fprint(w, `"receipt-1"`)
	}
}

// seeStep waits for a step of the trace that shows each of the texts.
func (b tab) seeStep(texts ...string) {
	b.t.Helper()
	condition := "true"
	for _, text := range texts {
		condition += " && step.innerText.includes(" + quote(text) + ")"
	}
	b.await(`[...document.querySelectorAll("#trace li")].some(step => ` + condition + `)`)
}

func TestAnOrderThroughAStuckReactionATimeOutAndItsCompensation(t *testing.T) {
	t.Parallel()
	var theBank bank
	server := httptest.NewServer(&theBank)
	t.Cleanup(server.Close)
	s := newService(t, "orders", "--backoff-max=2s")
	s.env = append(s.env, "BANK_URL="+server.URL)
	b := s.startBehindProxy(true).browse("/")
	b.signIn()
	b.see("#first-visit", "Send a first command")
	b.look("overview.first-visit")

	b.click("Commands")
	b.look("commands")
	b.visit("/commands/stock/add")
	b.fill("[name=aggregate_id]", "teapot\t10")
	b.click("Send")
	b.see("#result", "applied")
	b.see("#curl-line", s.public+"/api/v1/commands/stock/add/teapot")
	b.visit("/commands/order/place")
	b.fill("[name=aggregate_id]", "o1")
	for field, value := range map[string]string{"sku": "teapot", "quantity": "2", "unit_price": "1500", "card": "4242"} {
		b.fill(`[name$="`+field+`"]`, value)
	}
	b.click("Dry run")
	b.see("#result", "Nothing was written", "reserve")
	b.look("command")
	b.click("Send")
	b.see("#result", "applied")
	story := eval[string](b, `document.querySelector("#result a").href.slice(`+fmt.Sprint(len(s.public))+`)`)

	// The bank is down, so the cashier cannot take the payment.
	b.click("Overview")
	b.see("#headline", "A reaction is stuck")
	b.look("overview.stuck")
	b.click("Waiting")
	b.see("#list", "payment/o1", "cashier", "the bank is down", "unavailable")
	b.look("waiting")
	b.click("Try all now…")
	b.look("try")
	b.click("Try now")
	b.visit(story)
	b.seeStep("cashier", "waiting", "The bank is down")
	b.seeStep("cancel", "deadline", "scheduled")
	b.look("trace.stuck")

	// The operator fires the deadline, so the order is cancelled and its stock released.
	b.click("Timers")
	b.see("#timers", "order/o1", "deadline")
	b.look("timers")
	b.click("cancel")
	b.look("timer")
	b.click("Fire now")
	b.visit(story)
	b.seeStep("deadline", "Fired by Ada")
	b.seeStep("cancelled", "order/o1", "not paid in time")
	b.seeStep("release", "stock/teapot", "applied")

	// The bank comes back and takes the payment, which is then refunded.
	theBank.setOpen(true)
	b.seeStep("refund-due", "payment/o1")
	b.await(`!document.querySelector("#trace").innerText.includes("still to happen")`)
	b.look("trace")
	b.visit("/timeline?aggregate=order&id=o1")
	b.see("#state", `"cancelled"`)
	b.look("timeline.saga")
	b.click("Overview")
	b.see("#headline", "Running")
	b.click("Waiting")
	b.see("main", "Nothing is waiting")
	b.click("Actions")
	b.see("main", "Fire timer", "Ada")
	b.look("actions")

	// With no operator, an order times out in the same way.
	theBank.setOpen(false)
	s.sendTo("order", 200, "place", "o2", `{"sku": "teapot", "quantity": 1, "unit_price": 1500, "card": "4242", "pay_within": 1}`)
	b.visit("/trace?id=order/o2@1")
	b.seeStep("deadline", "fired", "applied")
	b.seeStep("release", "stock/teapot", "applied")

	theBank.mu.Lock()
	defer theBank.mu.Unlock()
	if want := []string{"/charge", "/refund"}; !slices.Equal(theBank.moves, want) {
		t.Fatalf("the bank did %v, want %v", theBank.moves, want)
	}
}

func TestAMessageThatNoStreamTakesCanBeDropped(t *testing.T) {
	t.Parallel()
	s := newService(t, "faulty").start()
	s.sendTo("vault", 200, "open", "v", `{"item": "parcel"}`)
	b := s.browse("/outbox")
	b.see("#held", "post.parcels")
	b.look("outbox")
	b.click("post.parcels")
	b.look("message")
	b.click("Drop the message")
	b.see("main", "No message is held")
}
