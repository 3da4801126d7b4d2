package main

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/settletest"
)

func commandOf[C any](owner, aggregate, name, id string, body C) client.Command {
	return client.Command{Aggregate: aggregate, Name: name, AggregateID: id, Body: body, Header: nats.Header{tenant: {owner}}}
}

func send(t *testing.T, s *settletest.Stack, command client.Command) {
	t.Helper()
	_, err := s.Client.Send(t.Context(), command)
	require.NoError(t, err)
}

func TestAnAddressIsUniqueWithinItsTenant(t *testing.T) {
	s := settletest.For(t, declare("").app).Header(tenant, "acme")
	s.When("customer", "register", "ann", Register{Name: "Ann", Email: "ann@example.com"}).
		Then(Registered{Tenant: "acme", Name: "Ann", Email: "ann@example.com"})
	s.When("customer", "register", "bob", Register{Name: "Bob", Email: "Ann@example.com"}).ThenFails(errors.CodeRejected, "email at acme")

	s.Header(tenant, "zenith")
	s.When("customer", "register", "bob", Register{Name: "Bob", Email: "ann@example.com"}).
		Then(Registered{Tenant: "zenith", Name: "Bob", Email: "ann@example.com"})
	s.When("subscription", "start", "s1", Start{Customer: "ann", Cents: 900}).ThenFails(errors.CodeUnauthorized, "another tenant")
}

func TestASubscriptionIsBilledEachPeriodUntilItEnds(t *testing.T) {
	t.Parallel()
	s := settletest.Start(t, declare("").app)
	paid := func() []string {
		return settletest.Query[string](s, `SELECT id FROM invoices WHERE paid ORDER BY number`)
	}
	send(t, s, commandOf("acme", "customer", "register", "ann", Register{Name: "Ann", Email: "ann@example.com"}))
	send(t, s, commandOf("acme", "subscription", "start", "s1", Start{Customer: "ann", Cents: 900}))

	s.Advance(72 * time.Hour)
	require.Equal(t, []string{"acme-1"}, paid())
	s.Advance(2 * period)
	require.Equal(t, []string{"acme-1", "acme-2", "acme-3"}, paid())
	send(t, s, commandOf("acme", "subscription", "end", "s1", End{}))
	s.Advance(12 * period)
	require.Len(t, paid(), 3)
}
