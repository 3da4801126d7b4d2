package erasure_test

import (
	"cmp"
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/erasure"
	"github.com/settle/settle/internal/test/must"
)

type (
	payOut struct {
		Text string `json:"text"`
	}
	link struct {
		Customer string `json:"customer"`
		Email    string `json:"email" personal:"customer:Customer"`
		Number   string `json:"number"`
	}
	linked link
	open   struct {
		Email  string `json:"email" personal:"true"`
		Salary string `json:"salary" personal:"true"`
		Number string `json:"number"`
	}
	opened open
)

func TestWhatOnlyLooksLikeThePersonsIsLeftAndReported(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	publish, payouts := r.addHooks(), handlers.NewAggregate[struct{}]("payout")
	handlers.Create(payouts, "pay", func(ctx *handlers.Context, _ struct{}, c payOut) (handlers.Events, error) {
		ctx.Publish("bank", map[string]any{"city": c.Text, "instalment": 7}, handlers.After(time.Hour))
		return nil, nil
	})
	r.more = append(r.more, payouts)
	r.serve()
	r.apply("customer.register.7", registration("London"))
	r.apply("payout.pay.9", `{"text":"London"}`)
	r.Ask("invoice.issue.cut", `{"customer":"9","cents":7`)
	r.Ask("invoice.issue.misspelt", `{"customer":"9","cents":1,"qty":7}`)
	publish(`{"type":"bad","customer":"9","invoice":"7","city":"London","cents":5000}`, `{"customer":"9","invoice":"acme-7","city":"London"}`)
	r.AwaitRows(2, `settle.journal WHERE stream LIKE 'hooks/%'`)
	r.quiet()
	const others = `
		SELECT convert_from(body, 'UTF8') FROM settle.journal WHERE stream NOT LIKE '%customer/7'
		UNION ALL SELECT convert_from(body, 'UTF8') FROM settle.dead_letters
		UNION ALL SELECT convert_from(body, 'UTF8') FROM settle.outbox_schedule WHERE topic = 'bank' ORDER BY 1`
	before := r.texts(others)

	report := r.forget("7")
	require.Equal(t, before, r.texts(others))
	require.Equal(t, erasure.Suspected{
		DeadLetters: r.letters(`"9"`), Messages: r.texts(`SELECT message_id FROM settle.outbox_schedule WHERE topic = 'bank'`), Decisions: 1,
	}, report.Suspected)

	_, err := r.eraser().Forget(t.Context(), erasure.Request{Subjects: []event.StreamID{person("7")}, Actor: "test", Letters: []int64{404}})
	require.ErrorContains(t, err, "no dead letter 404")
}

func TestHeadersThatMeanSomethingStay(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.more = append(r.more, handlers.AllowHeaders("Signed-By"))
	r.serve()
	headers := []string{"Tenant", "acme", "Settle-Correlation-Id", "acme-1", "Signed-By", "acme"}
	r.apply("customer.register.a1", registration("acme"), headers...)
	r.Ask("customer.register.a1", `{"name":`, headers...)
	r.forget("a1")
	require.Equal(t, []string{"acme", "acme"}, r.texts(`SELECT headers ->> 'Tenant' FROM settle.outbox_schedule`))
	for _, kept := range r.texts(`
		SELECT convert_from(headers, 'UTF8') FROM settle.dead_letters UNION ALL SELECT detail ->> 'headers' FROM settle.journal WHERE outcome = 'applied' AND command = 'register'`) {
		require.Regexp(t, `Tenant\W+acme`, kept)
		require.Regexp(t, `Correlation-Id\W+acme-1`, kept)
		require.Regexp(t, `Signed-By\W+erased-`, kept)
	}
}

func TestPersonalKeysAreFreedAndNumbersAndAmountsStay(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	members, logins := handlers.NewAggregate[struct{}]("member"), handlers.NewAggregate[struct{}]("login")
	handlers.On[struct{}, opened](members, "opened", nil)
	handlers.Create(members, "open", func(ctx *handlers.Context, _ struct{}, c open) (handlers.Events, error) {
		ctx.Publish("bank", map[string]string{"amount": "100.00"}, handlers.After(time.Hour))
		return handlers.Events{opened(c)}, cmp.Or(ctx.Claim("member", "acme/"+c.Email), ctx.Claim("account", c.Number))
	})
	handlers.On[struct{}, linked](logins, "linked", nil)
	handlers.Create(logins, "link", func(ctx *handlers.Context, _ struct{}, c link) (handlers.Events, error) {
		return handlers.Events{linked(c)}, cmp.Or(ctx.Claim("login", strings.ToLower(c.Email)), ctx.Claim("card", c.Number))
	})
	r.more = append(r.more, members, logins)
	r.serve()
	r.apply("member.open.m1", `{"email":"Ann@example.com","salary":"100.00","number":"N1"}`)
	r.apply("login.link.l1", `{"customer":"a1","email":"Ann@example.com","number":"C1"}`)
	for range 2 {
		must.Get(r.eraser().Forget(t.Context(), erasure.Request{Subjects: []event.StreamID{{Aggregate: "member", ID: "m1"}, person("a1")}, Actor: "test"}))
	}
	assert.Equal(t, []string{`{"amount":"100.00"}`}, r.texts(`SELECT convert_from(body, 'UTF8') FROM settle.outbox_schedule`))
	assert.Equal(t, "rejected", r.Ask("member.open.m2", `{"email":"bob@example.com","salary":"1","number":"N1"}`).Outcome)
	assert.Equal(t, "rejected", r.Ask("login.link.l2", `{"customer":"b2","email":"bob@example.com","number":"C1"}`).Outcome)
	r.apply("member.open.m3", `{"email":"Ann@example.com","salary":"1","number":"N3"}`)
	r.apply("login.link.l3", `{"customer":"c3","email":"ann@example.com","number":"C3"}`)
}

func TestAListGoesOnRecordAtOnceAndWaitsOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.serve()
	r.enrol("a1", ann)
	r.enrol("b2", bob)
	r.quiet()
	stop()
	request := erasure.Request{Subjects: []event.StreamID{person("a1"), person("b2")}, Actor: "test", Again: true}
	ctx, crash := context.WithCancel(t.Context())
	eraser := r.eraser()
	eraser.Step = func(string) { crash() }
	_, err := eraser.Forget(ctx, request)
	require.Error(t, err)
	assert.Equal(t, 2, r.Count("settle.erasures WHERE finished_at IS NULL"))

	var current string
	eraser.WaitTimeout, eraser.Step = 200*time.Millisecond, func(step string) {
		if strings.HasPrefix(step, "Looking") {
			current = step
		}
		assert.False(t, step == "Waiting for the relay" && strings.Contains(current, "b2"), "it waits again")
	}
	_, err = eraser.Forget(t.Context(), request)
	require.ErrorContains(t, err, "for the relay")
	require.Equal(t, 2, r.Count("settle.erasures"))
	require.NotContains(t, r.places(bob), "events")
}

func TestAnAggregateThatPeopleShareIsNoLinkToOthersMessages(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	ledgers := handlers.NewAggregate[struct{}]("ledger")
	handlers.On[struct{}, linked](ledgers, "linked", nil)
	book := func(ctx *handlers.Context, _ struct{}, c link) (handlers.Events, error) {
		ctx.Publish("bank", c, handlers.After(time.Hour))
		return handlers.Events{linked(c)}, nil
	}
	handlers.Create(ledgers, "open", book)
	handlers.Handle(ledgers, "book", book)
	r.more = append(r.more, ledgers)
	r.serve()
	r.apply("ledger.open.main", `{"customer":"a1","email":"office@example.com","number":"1"}`)
	r.apply("ledger.book.main", `{"customer":"b2","email":"office@example.com","number":"2"}`)
	report := r.forget("a1")
	require.Equal(t, []string{`{"customer":"b2","email":"office@example.com","number":"2"}`},
		r.texts(`SELECT convert_from(body, 'UTF8') FROM settle.outbox_schedule WHERE position('office' IN body) > 0`))
	require.Len(t, report.Suspected.Messages, 1)
}

func TestASecondSignUpIsSuspectedAndGoesWhenNamed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.apply("customer.register.a1", registration(ann))
	r.Ask("customer.register.twin", registration(ann))
	r.quiet()
	twin := r.letters(ann)
	require.Len(t, twin, 1)

	require.Equal(t, twin, r.forget("a1").Suspected.DeadLetters)
	r.forget("a1", twin...)
	require.Empty(t, r.places(ann))
}
