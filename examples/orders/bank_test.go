package main

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"
)

// A testBank is a bank over HTTP that remembers what it has done.
type testBank struct {
	url string

	mu       sync.Mutex
	asked    map[string]int     // by card
	charges  map[string]Request // by idempotency key, which is also the receipt
	refunded map[string]bool    // by receipt
	down     map[string]bool    // cards for which it is unavailable
	silent   map[string]bool    // cards that it charges, and then does not answer for
}

func newTestBank(t *testing.T) *testBank {
	b := &testBank{asked: map[string]int{}, charges: map[string]Request{}, refunded: map[string]bool{}, down: map[string]bool{}, silent: map[string]bool{}}
	server := httptest.NewServer(b)
	t.Cleanup(server.Close)
	b.url = server.URL
	return b
}

func (b *testBank) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var (
		text    string
		request Request
		answer  any = true
		body        = json.NewDecoder(r.Body)
		key         = r.Header.Get("Idempotency-Key")
		status      = http.StatusOK
		silent  bool
	)
	b.with(func() {
		switch {
		case r.URL.Path == "/rate" && body.Decode(&text) == nil:
			answer, _ = pretendBank{}.Rate(r.Context(), text)
		case r.URL.Path == "/refund" && body.Decode(&text) == nil:
			b.refunded[text] = true
		case r.URL.Path == "/charge" && body.Decode(&request) == nil:
			b.asked[request.Card]++
			switch {
			case request.Card == "declined":
				status = http.StatusPaymentRequired
			case b.down[request.Card]:
				status = http.StatusServiceUnavailable
			default:
				b.charges[key], answer, silent = request, key, b.silent[request.Card]
			}
		default:
			status = http.StatusBadRequest
		}
	})
	if silent {
		<-r.Context().Done()
	}
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(answer)
}

func (b *testBank) with(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
}

// kept returns what the bank has taken from a card and not given back.
func (b *testBank) kept(card string) (amount int64) {
	b.with(func() {
		for receipt, charge := range b.charges {
			if charge.Card == card && !b.refunded[receipt] {
				amount += charge.Total.Amount
			}
		}
	})
	return amount
}

func (b *testBank) timesAsked(card string) (n int) {
	b.with(func() { n = b.asked[card] })
	return n
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(90 * time.Second); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}
