package console

import (
	"net/http"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

func TestAnOperatorFreesWhatIsStuck(t *testing.T) {
	t.Parallel()
	type (
		pay  struct{}
		paid struct{}
	)
	var mended atomic.Bool
	orders := handlers.NewAggregate[struct{}]("order")
	handlers.On[struct{}, paid](orders, "paid", nil)
	handlers.CreateOrHandle(orders, "pay", func(ctx *handlers.Context, _ struct{}, _ pay) (handlers.Events, error) {
		if !mended.Load() {
			return nil, errors.RetryAfter(time.Hour, "the <b>bank</b> is away")
		}
		ctx.Send("order", "pay", ctx.AggregateID(), pay{}, handlers.After(time.Hour), handlers.Timer("again"))
		return handlers.Events{paid{}}, nil
	})
	r := newService(t, func(c *Config) { c.Registry = registryOf(t, orders) })
	r.get("/waiting").is(http.StatusOK, "Nothing is waiting")
	const odd = "a&b\n<i>"
	for range 2 {
		r.env.Send("order.pay."+wire.EscapeID(odd), `{}`)
	}
	r.env.AwaitRows(1, `settle.waits`) // the first to fail is listed first
	r.env.Send("order.pay.2", `{}`)
	r.env.AwaitRows(2, `settle.waits`)
	page := r.await("/waiting", "1 behind it").is(http.StatusOK, "the &lt;b&gt;bank&lt;/b&gt; is away", " min</time>")
	queue := r.get(page.find(`href="([^"]*)">1 behind it`)).is(http.StatusOK, "<code>behind it</code>")
	r.get(queue.find(`href="([^"]*)">Trace</a></div>`)).is(http.StatusOK, "1 still to happen", "is away")
	typed := queue.field("typed_id")
	require.NotContains(t, typed, "\n", "a browser would drop it, and filter by another id")
	r.get("/waiting?typed_id="+url.QueryEscape(typed)).is(http.StatusOK, "<code>behind it</code>")
	r.get("/api/v1/waiting/causes").is(http.StatusOK, `"count":2,"unavailable":2,"behind":1`)
	r.get("/api/v1/waiting?limit=1").is(http.StatusOK, `"state":"unavailable"`, `"next":"`)

	for path, body := range map[string]string{
		"waiting/try": `{}`, "timers/fire": `{"all":true}`, "timers/cancel": `{"filter":{"ids":[]},"yes":true}`,
		"outbox/drop": `{"filter":{"topik":"a"},"yes":true}`, "outbox/retry": `{"filter":{"key":"a"},"all":true}`,
	} {
		r.post("/api/v1/"+path, body).is(http.StatusBadRequest)
	}
	r.post("/api/v1/waiting/try", `{"all":true,"dry_run":true}`).is(http.StatusOK, `"dry_run":true,"count":2`)

	mended.Store(true)
	one := page.find(`action="(/waiting/try[^"]*)"`)
	r.submit(one).is(http.StatusOK, "A try has been asked for")
	r.env.AwaitRows(2, `settle.events`)
	r.submit(one).is(http.StatusConflict, "no longer waiting")
	confirm := r.get(page.find(`href="([^"]*)">Try all now`)).is(http.StatusOK, "Try 1 now?")
	r.submit(confirm.find(`action="(/waiting/try[^"]*)"`), "note", "the bank is back").is(http.StatusOK)
	r.await("/waiting", "Nothing is waiting")

	timer := r.get("/timers?aggregate_id=2").is(http.StatusOK, "again").find(`href="(/timers/\d+)"`)
	require.NotEqual(t, timer, r.get("/timers?typed_id="+url.QueryEscape(typed)).find(`href="(/timers/\d+)"`))
	r.get(r.get(timer).is(http.StatusOK, "Fire now").find(`href="(/trace\?[^"]*)"`)).is(http.StatusOK, "scheduled")
	r.submit(timer+"/fire").is(http.StatusOK, "has been fired")
	r.env.AwaitRows(4, `settle.events`)
	r.submit(timer+"/cancel").is(http.StatusConflict, "has fired, or has been replaced")
	r.get(timer).is(http.StatusNotFound)
	r.post("/api/v1/timers/cancel", `{"filter":{"name":"again"},"yes":true}`).is(http.StatusOK, `"count":2`)
	r.get("/api/v1/timers").is(http.StatusOK, `{"timers":[]}`)

	r.env.Exec(`INSERT INTO settle.outbox (message_id, topic, key, headers, body) VALUES ('m', 'no good', 'order/2', '{}', '<script>')`)
	message := r.await("/outbox", ">set aside<").find(`href="(/outbox/\d+)"`)
	r.get(message).is(http.StatusOK, "&lt;script&gt;")
	r.get("/api/v1"+message).is(http.StatusOK, `"state":"set_aside"`, `"body":"PHNjcmlwdD4="`)
	r.post("/api/v1/outbox/retry", `{"all":true}`).is(http.StatusOK, `"count":1`)
	r.submit(message+"/drop", "note", "junk").is(http.StatusOK, "has been dropped", "No message is held")
	testenv.Eventually(t, "the hold to be lifted", func() bool { return r.env.Count(`settle.outbox_holds`) == 0 })

	r.get("/actions").is(http.StatusOK, "Drop message", "junk", "the bank is back", "someone (console, 127.0.0.1)")
	require.Len(t, as[action.Listing](r.get("/api/v1/actions")).Actions, 7)
}
