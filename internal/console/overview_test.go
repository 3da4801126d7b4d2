package console

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
	"github.com/settle/settle/outbox"
	"github.com/settle/settle/projection"
)

func (r *rig) awaitHeadline(tone, title string) answer {
	r.t.Helper()
	return r.await("/", `<span id="headline" class="badge `+tone+`">`+title+`</span>`)
}

func TestTheHeadlineIsTheWorstThingKnown(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Partitions(1))
	proxy, url := env.ProxyNATS(t)
	conn := must.Get(broker.Connect(url, "console"))
	t.Cleanup(conn.Close)
	r := newConsole(t, env, func(c *Config) { c.NATS = conn })
	r.awaitHeadline("bad", "No consumer is running").is(200, "No relay is running")

	start.Consumer(env, consumer.Config{})
	relay := must.Get(outbox.NewRelay(env.Pool, env.NATS, outbox.RelayOptions{Namespace: string(env.Namespace), Logger: env.Logger}))
	stopRelay := testenv.Serve(t, relay.Run)
	r.open("a")
	r.kill("withdraw", "a", `{"amount":5}`)
	r.await("/", "insufficient funds")
	require.NotRegexp(t, `class="[^"]*\bbad\b`, r.awaitHeadline("good", "Running").body, "a business rejection has turned something red")

	r.kill("deposit", "a", `{`)
	r.awaitHeadline("warn", "Running, with 1 failure")
	r.submit("/pause")
	r.awaitHeadline("warn", "Paused")
	stopRelay()
	r.awaitHeadline("bad", "No relay is running").is(200, "paused the service", "Resume")
	r.submit("/resume")
	require.Equal(t, "0", r.get("/").find(`Scheduled</dt><dd>(\w+)`))

	proxy.Refuse()
	require.Equal(t, "unknown", r.awaitHeadline("bad", "NATS is not answering").find(`Events waiting</dt><dd>(\w+)`))
	r.post("/api/v1/commands/account/deposit/a?wait=0", `{"amount":1}`).is(503, "not connected to NATS")
	proxy.Resume()
	require.Regexp(t, `^\d+$`, r.awaitHeadline("bad", "No relay is running").find(`Events waiting</dt><dd>(\w+)`))
}

func TestTheHeadlineLeadsToAStuckReaction(t *testing.T) {
	t.Parallel()
	var mended atomic.Bool
	welcome := handlers.NewReaction("welcome")
	handlers.React(welcome, func(*handlers.ReactionContext, event.Of[ledger.Opened]) error {
		if mended.Load() {
			return nil
		}
		return errors.RetryAfter(200*time.Millisecond, "the mail server answers 503")
	})
	r := newService(t, func(c *Config) { c.Registry = registryOf(t, ledger.Aggregate(), welcome) })
	r.open("a")
	page := r.awaitHeadline("warn", "A reaction is stuck").is(200, "welcome has been failing", "the mail server answers 503")
	r.get(page.find(`href="([^"]+)">See what is waiting`)).is(200, "welcome")
	require.NotContains(t, r.await("/", ">held up<").body, ">live<")
	mended.Store(true)
	r.awaitHeadline("good", "Running")
}

func TestTheHeadlineNamesASourceOrAModelThatHasStopped(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Partitions(1))
	stream := "HOOKS_" + string(env.Namespace)
	hooks := handlers.NewSource("hooks", stream, "", func(*handlers.SourceContext, handlers.SourceMessage) error { return nil })
	owners := projection.Async("owners", `CREATE TABLE owners (id text PRIMARY KEY, owner text)`)
	projection.On(owners, func(w *projection.Writer, e event.Of[ledger.Opened]) {
		w.Row("owners", e.AggregateID).Set("owner", e.Data.Owner)
	})
	r := newConsole(t, env, func(c *Config) { c.Registry = registryOf(t, ledger.Aggregate(), hooks, owners) })
	r.consume()
	r.awaitHeadline("bad", "A source cannot read its stream").is(200, "The source hooks cannot read "+stream+": there is no stream")
	must.Get(env.JS.CreateStream(t.Context(), jetstream.StreamConfig{Name: stream}))
	r.awaitHeadline("good", "Running")

	alter := `ALTER TABLE ` + env.Schema.Name() + `_read.`
	env.Exec(alter + `owners RENAME TO gone`)
	r.open("a")
	r.awaitHeadline("bad", "A read model cannot be written").is(200, "owners cannot be written")
	env.Exec(alter + `gone RENAME TO owners`)
	r.awaitHeadline("good", "Running")
}

// ask serves one request in this process, which has little time.
func ask(t *testing.T, console *Console, patience time.Duration, path string) string {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	w := httptest.NewRecorder()
	console.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, "http://127.0.0.1"+path, nil))
	return w.Body.String()
}

func TestAFrozenServerIsNamedAndItsNoticeIsNotKept(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	database, databaseURL := env.ProxyDatabase(t)
	natsServer, natsURL := env.ProxyNATS(t)
	pool, conn := must.Get(postgres.Open(t.Context(), databaseURL, "console")), must.Get(broker.Connect(natsURL, "console"))
	t.Cleanup(pool.Close)
	t.Cleanup(conn.Close)
	config := newConsole(t, env).config
	config.Pool, config.NATS = pool, conn
	console := must.Get(New(config))
	t.Cleanup(console.commands.Close)

	natsServer.Stall()
	require.Contains(t, ask(t, console, testenv.Patience, "/"), "NATS is not answering")
	require.LessOrEqual(t, time.Until(console.summary.until), keptAtLeast)
	natsServer.Resume()

	console.summary.forget()
	database.Stall()
	defer database.Resume()
	for _, path := range []string{
		"/", "/dead-letters", "/dead-letters/list", "/dead-letters/1", "/aggregates?aggregate=account", "/timeline?aggregate=account&id=a",
		"/api/v1/status", "/api/v1/projections", "/api/v1/dead-letters", "/api/v1/dead-letters/causes", "/api/v1/dead-letters/repairs",
		"/api/v1/dead-letters/1", "/api/v1/aggregates/account", "/api/v1/aggregates/account/a", "/api/v1/aggregates/account/a/timeline", "/api/v1/erasures",
	} {
		testenv.Eventually(t, "an answer from "+path, func() bool {
			body := ask(t, console, 100*time.Millisecond, path)
			if strings.Contains(body, "busy with other requests") { // the time ran out before the handler began
				return false
			}
			require.Contains(t, body, "PostgreSQL did not answer in time", path)
			return true
		})
	}
}

func TestAnEmptyConsoleListsItsCommandsUntilOneIsDecided(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.get("/").is(200, "Send a first command", `href="/commands/account/open"`)
	r.open("a")
	testenv.Eventually(t, "the advice to go", func() bool { return !strings.Contains(r.get("/").body, "first-visit") })
}
