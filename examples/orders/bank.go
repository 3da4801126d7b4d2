package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
)

// Money is an amount in minor units, such as cents.
type Money struct {
	Amount   int64  `json:"amount"`
	Currency string `json:"currency"`
}

// A Rate is what 10,000 US cents cost in the minor units of another currency.
type Rate int64

// Convert rounds to the nearest minor unit.
func (r Rate) Convert(cents int64) int64 { return (cents*int64(r) + 5_000) / 10_000 }

// A Bank does what it is asked once for each key, however often it is asked.
type Bank interface {
	Rate(ctx context.Context, currency string) (Rate, error)
	Charge(ctx context.Context, key, card string, total Money) (receipt string, err error)
	Refund(ctx context.Context, key, receipt string) error
}

var errDeclined = errors.New("the card was declined")

func rates(bank Bank) *handlers.Lookup[string, Rate] { return handlers.NewLookup("rate", bank.Rate) }

func openBank(url string) Bank {
	if url == "" {
		return pretendBank{}
	}
	return httpBank(url)
}

// pretendBank moves no money, and takes any card but "declined".
type pretendBank struct{}

func (pretendBank) Rate(_ context.Context, currency string) (Rate, error) {
	return map[string]Rate{"USD": 10_000, "EUR": 9_000, "GBP": 8_000}[currency], nil
}

func (pretendBank) Charge(_ context.Context, key, card string, _ Money) (string, error) {
	if card == "declined" {
		return "", errDeclined
	}
	return "receipt-" + key, nil
}

func (pretendBank) Refund(context.Context, string, string) error { return nil }

// An httpBank is the URL of a bank that takes and returns JSON.
type httpBank string

func (b httpBank) Rate(ctx context.Context, currency string) (rate Rate, err error) {
	err = b.post(ctx, "/rate", "", currency, &rate)
	return rate, err
}

func (b httpBank) Charge(ctx context.Context, key, card string, total Money) (receipt string, err error) {
	err = b.post(ctx, "/charge", key, Request{Total: total, Card: card}, &receipt)
	return receipt, err
}

func (b httpBank) Refund(ctx context.Context, key, receipt string) error {
	return b.post(ctx, "/refund", key, receipt, new(json.RawMessage))
}

func (b httpBank) post(ctx context.Context, path, key string, question, answer any) error {
	body, err := json.Marshal(question)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, string(b)+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Idempotency-Key", key)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return errors.Unavailable("the bank cannot be reached: %w", err) // waits, and spends no attempt
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		return json.NewDecoder(response.Body).Decode(answer)
	case http.StatusPaymentRequired:
		return errDeclined
	case http.StatusServiceUnavailable:
		return errors.Unavailable("the bank is down")
	default:
		return fmt.Errorf("the bank answered %s", response.Status) // retried, and in the end a dead letter
	}
}
