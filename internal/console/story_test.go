package console

import (
	"fmt"
	"html"
	"net/url"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/timeline"
	"github.com/settle/settle/internal/admin/trace"
	"github.com/settle/settle/internal/test/testenv"
)

type (
	booking struct{}
	book    struct{}
	booked  struct{}
)

// bookings is a saga: a booking sets a deadline, and a reaction confirms it once its provider is up.
func bookings(t *testing.T, down *atomic.Bool) func(*Config) {
	a, agent := handlers.NewAggregate[booking]("booking"), handlers.NewReaction("agent")
	handlers.On[booking, booked](a, "booked", nil)
	handlers.Create(a, "book", func(ctx *handlers.Context, _ booking, _ book) (handlers.Events, error) {
		ctx.Send("booking", "expire", ctx.AggregateID(), book{}, handlers.At(time.Date(2999, 1, 2, 3, 4, 5, 0, time.UTC)), handlers.Timer("pay_by"))
		return handlers.Events{booked{}}, nil
	})
	handlers.Handle(a, "confirm", func(ctx *handlers.Context, _ booking, _ book) (handlers.Events, error) {
		ctx.Cancel("pay_by")
		return nil, nil
	})
	handlers.Handle(a, "expire", func(*handlers.Context, booking, book) (handlers.Events, error) {
		if down.Load() {
			return nil, errors.Unavailable("the calendar is away")
		}
		return nil, errors.Rejected("too early")
	})
	handlers.React(agent, func(ctx *handlers.ReactionContext, e event.Of[booked]) error {
		if down.Load() {
			return errors.Unavailable("the <provider> answers 503")
		}
		ctx.Send("booking", "confirm", e.AggregateID, book{})
		return nil
	})
	return func(c *Config) { c.Registry = registryOf(t, a, agent) }
}

func TestASagaIsShownInItsTraceTimelineAndReplay(t *testing.T) {
	t.Parallel()
	var down atomic.Bool
	down.Store(true)
	r := newService(t, bookings(t, &down))
	r.post("/api/v1/commands/booking/book/b?wait=60s", `{}`, "Settle-Command-Id", "my_id").is(200)
	r.post("/api/v1/commands/booking/expire/b?wait=0", `{}`, "Settle-Command-Id", "early").is(202)
	r.post("/api/v1/commands/booking/expire/b?wait=0", `{}`).is(202)
	r.await("/trace?typed_id=+my_id", "the &lt;provider&gt; answers 503").is(200, "2 still to happen", "data-live", "pay_by&#34; due 2999-01-02T03:04:05Z")
	r.await("/timeline?aggregate=booking&id=b", "1 queued behind it: ").is(200, "the calendar is away", "Sent by a producer", "scheduled", "agent")

	down.Store(false)
	require.NotContains(t, r.await("/trace?id=booking/b@1", "withdrawn by").body, "data-live")
	root := as[trace.Trace](r.get("/api/v1/trace?id=my_id&in=booking/b").is(200)).Steps[0]
	confirm := root.Steps[0].Steps[0].Steps[0]
	require.Equal(t, confirm.Ref, root.Steps[1].Timer.By.Ref)

	var page timeline.Page
	testenv.Eventually(t, "no waiting command", func() bool {
		page = as[timeline.Page](r.get("/api/v1/aggregates/booking/b/timeline").is(200))
		return len(page.Waiting) == 0
	})
	first := page.Items[len(page.Items)-1]
	require.Equal(t, "reaction agent on booking/b@1", page.Items[0].SentBy.String())
	require.Equal(t, []trace.State{"applied", trace.Withdrawn}, []trace.State{first.Reactions[0].State, first.Sent[0].State})

	r.get("/timeline?aggregate=agent-on-booking&id=b").is(200, ">event booked booking/b@1</a>")

	r.submit("/replay", "aggregate", "booking", "id", "b", "command_id", "my_id").
		is(200, html.EscapeString(`set the timer "pay_by": send expire to booking/b at 2999-01-02T03:04:05Z`))
	r.submit("/replay", "aggregate", "booking", "id", "b", "command_id", confirm.ID).is(200, html.EscapeString(`withdraw this aggregate's timer "pay_by"`))

	r.get("/trace").is(200, "Follow a saga")
	r.get("/trace?typed_id=no_such&typed_in=booking/b").is(404, `value="no_such"`, `value="booking/b"`, "has the id &#34;no_such&#34;")
	r.get("/trace?id=my_id&limit=x").is(400, `value="my_id"`)
	r.get("/api/v1/trace?id=no_such").is(404)
	r.get("/api/v1/trace").is(400)
}

func TestTheChosenAttemptIsReplayedFirst(t *testing.T) {
	t.Parallel()
	r := newService(t)
	letter := r.kill("deposit", "a", `{"amount":1}`, "Settle-Command-Id", "c")
	for range 2 {
		r.post("/api/v1"+letter+"/redrive", `{"wait":"60s"}`).is(200)
	}
	r.get(r.get(letter).find(`href="(/trace\?[^"]*)"`)).is(200, "1 dead-lettered", "Redrive, attempt 1", "redrive by someone")
	newest := r.get("/timeline?aggregate=account&id=a").field("n")
	require.Equal(t, "3", newest)
	require.Equal(t, newest, r.submit("/replay", "aggregate", "account", "id", "a", "command_id", "c", "n", newest).find(`decision (\d+) ·`))
}

func TestIDsThatLookAlikeAreFoundAndToldApart(t *testing.T) {
	t.Parallel()
	r := newService(t)
	ids := []string{"José", "Jose\u0301", "a b", "a  b", "a   b", "a\u00a0b", "a\nb", "a\r\nb", `a\nb`, `"a\nb"`, "ab"}
	shown := map[string]bool{}
	for i, id := range ids {
		r.open(id)
		r.apply("deposit", id, fmt.Sprintf(`{"amount":%d}`, 100+i))
		shown[strings.Join(strings.Fields(showID(id)), " ")] = true
		require.Equal(t, id, typedID(showID(id)))

		form := r.get(timelineURL(event.StreamID{Aggregate: "account", ID: id}) + "&cursor=1-9").is(200)
		require.NotContains(t, form.field("typed_id"), "\n")
		query := url.Values{"aggregate": {"account"}, "typed_id": {form.field("typed_id")}, "cursor": {form.field("cursor")}, "version": {"2"}}
		r.get("/timeline?"+query.Encode()).is(200, fmt.Sprint("balance&#34;: ", 100+i), ">Newest</a>")
	}
	require.Len(t, shown, len(ids))
	for _, typed := range ids[:2] {
		r.get("/aggregates?typed_id="+url.QueryEscape(typed)).is(200, ">José<", `Jose\u0301`)
	}
	letter := r.kill("withdraw", "a\nb", `{"amount":1000}`)
	typed := r.get("/dead-letters/list?aggregate_id=a%0Ab").field("typed_id")
	r.kill("withdraw", "ab", `{"amount":1000}`)
	require.Equal(t, letter, r.get("/dead-letters/list?typed_id="+url.QueryEscape(typed)).find(`href="(/dead-letters/\d+)"`))
	require.Equal(t, "/timeline?aggregate=account&id=a%0Ab", r.get("/aggregates?typed_id="+url.QueryEscape(`"a\nb"`)).path)
	require.NotContains(t, r.get("/timeline?aggregate=account&id=ab&version=0").is(200, "Did not exist yet").body, "balance&#34;: ")
	r.get("/timeline?aggregate=account&id=ab&version=7").is(200, `value="7"`, "it is at 2")
}

func TestAFirstCommandIsSentFromItsForm(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.get("/commands?aggregate=account&id=x").is(200, `href="/commands/account/deposit?id=x"`)
	r.get("/api/v1/commands").is(200, `"name":"open","creates":true,"schema":{`)
	r.get("/commands/account/none").is(404)

	const id = "o'Neil / co."
	nonce := r.get("/commands/account/open").is(200, `name="body/owner"`, "nats pub").field("nonce")
	press := func(command, action string, fields ...string) answer {
		t.Helper()
		return r.submit("/commands/account/"+command, append([]string{"action", action, "nonce", nonce, "aggregate_id", id}, fields...)...)
	}
	press("deposit", "dry-run", "body/amount", "5").is(200, "would be retried", "does not exist")
	press("open", "dry-run", "body/owner", "A").is(200, "Nothing was written", "opened")
	r.post("/api/v1/dry-run/account/open/a", `{"owner":"A"}`).is(200, `"outcome":"applied"`)
	require.Zero(t, r.env.Count("settle.journal"))
	press("open", "send", "body/owner", "A").is(200, "applied", "/trace?id=console-")

	// Nothing typed is lost, and a body that could only become a dead letter is not sent.
	for _, mistake := range [][]string{{"body/amount", "ten"}, {"option/expected_version", "x"}, {"aggregate_id", ""}, {"option/command_id", "a\tb"}} {
		page := press("deposit", "send", append([]string{"body/amount", "5", "body/reference", `<"rent">`}, mistake...)...).is(400, "did not go through")
		require.Equal(t, mistake[1], page.field(mistake[0]))
		require.Equal(t, `<"rent">`, page.field("body/reference"))
	}
	press("deposit", "json", "body/amount", "5").is(200, "amount&#34;: 5")
	press("deposit", "send", "json", `{"amount": 5,}`).is(400, "amount&#34;: 5,}")
	require.Equal(t, 1, r.env.Count("settle.journal"))

	// A form that is submitted twice sends one command, and so does its curl line.
	first := press("deposit", "send", "body/amount", "5").is(200, "deposited")
	press("deposit", "send", "body/amount", "5").is(200, "sent before")
	press("deposit", "send", "body/amount", "5", "nonce", first.field("nonce")).is(200, "sent before", "Send another")
	press("deposit", "dry-run", "body/amount", "5").is(200, "duplicate")
	line := press("deposit", "dry-run", "json", `{"amount": 7, "reference": "it's $5"}`).find(`id="curl-line">([^<]*)`)
	for range 2 {
		out, err := exec.Command("bash", "-c", line+" --silent --noproxy '*'").CombinedOutput()
		require.NoError(t, err, string(out))
		require.Contains(t, string(out), `"reference":"it's $5"`)
	}
	require.Equal(t, int64(12), r.balance(id))
	r.post("/api/v1/dry-run/account/withdraw/"+url.PathEscape(id), `{"amount":13}`).is(200, `"outcome":"rejected"`)

	// An edit makes a new command. So does "Send another", which itself sends nothing.
	press("deposit", "send", "body/amount", "100").is(200, "deposited")
	another := press("deposit", "another", "body/amount", "100").is(200)
	require.Equal(t, int64(112), r.balance(id))
	for range 2 {
		press("deposit", "send", "body/amount", another.field("body/amount"), "nonce", another.field("nonce")).is(200, "deposited")
	}
	require.Equal(t, int64(212), r.balance(id))
	require.NotContains(t, press("deposit", "send", "body/amount", "1", "option/command_id", "mine").is(200).body, "Send another")
}
