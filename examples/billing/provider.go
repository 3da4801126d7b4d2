package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
)

// A Provider is the URL of a payment provider, which charges once for each key.
type Provider string

func (p Provider) charge(ctx context.Context, key string, e event.Of[Issued]) error {
	if p == "" {
		return nil
	}
	query := url.Values{"key": {key}, "tenant": {e.Header(tenant)}, "invoice": {e.AggregateID}, "cents": {strconv.FormatInt(e.Data.Cents, 10)}}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, string(p)+"/charges?"+query.Encode(), nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return errors.Unavailable("the provider cannot be reached: %w", err)
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		return nil
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		return errors.RetryAfter(time.Second, "the provider answered %s", response.Status)
	default:
		return fmt.Errorf("the provider answered %s", response.Status)
	}
}

func (b *billing) cashier(provider Provider) *handlers.Reaction {
	r := handlers.NewReaction("cashier").Rate(100, time.Second) // what the provider allows
	handlers.React(r, func(ctx *handlers.ReactionContext, e event.Of[Issued]) error {
		if err := provider.charge(ctx, ctx.IdempotencyKey(), e); err != nil {
			return err
		}
		b.pay.Send(ctx, e.AggregateID, Pay{})
		return nil
	})
	return r
}

// webhooks reads the stream in which another team's gateway puts the provider's webhooks.
func (b *billing) webhooks() *handlers.Source {
	return handlers.NewSource("webhooks", "WEBHOOKS", "webhooks.payments.>", func(ctx *handlers.SourceContext, m handlers.SourceMessage) error {
		var hook struct{ Type, Tenant, Invoice string }
		if err := json.Unmarshal(m.Body, &hook); err != nil {
			return errors.Invalid("not a webhook: %w", err)
		}
		if hook.Type == "dispute" {
			b.dispute.Send(ctx, hook.Invoice, Dispute{}, handlers.WithHeader(tenant, hook.Tenant))
		}
		return nil
	})
}
