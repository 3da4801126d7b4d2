package settle_test

import (
	"context"
	"fmt"
	"html"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// embedding is a program with a Service, and its console under /ops/settle. A request
// is signed in if it has a user name.
type embedding struct {
	*settle.Service
	env *testenv.Env
	mux *http.ServeMux
}

func embed(env *testenv.Env, options settle.Options, parts ...handlers.Part) embedding {
	if options.Pool == nil {
		options.DatabaseURL = env.DatabaseURL
	}
	if options.NATSURL == "" {
		options.NATSURL = env.NATSURL
	}
	options.Namespace, options.Relay, options.Logger = string(env.Namespace), true, env.Logger
	return embedding{must.Get(settle.New(settle.NewApp(parts...), options)), env, http.NewServeMux()}
}

func userName(r *http.Request) string {
	name, _, _ := r.BasicAuth()
	return name
}

func (e embedding) mount() embedding {
	e.mux.Handle("/", e.Console("/ops/settle/", userName))
	return e
}

func (e embedding) start() (stop func()) {
	stop = testenv.Serve(e.env.T, e.Run)
	testenv.Eventually(e.env.T, "readiness", func() bool { return e.Ready() == nil })
	return stop
}

// ask sends a request such as "GET /path" as Ada, with headers from pairs of name and value.
func (e embedding) ask(line, body string, want int, headers ...string) *httptest.ResponseRecorder {
	e.env.T.Helper()
	method, target, _ := strings.Cut(line, " ")
	r, w := httptest.NewRequest(method, target, strings.NewReader(body)), httptest.NewRecorder()
	r.SetBasicAuth("Ada", "hunter2")
	for pair := range slices.Chunk(headers, 2) {
		r.Header.Set(pair[0], pair[1])
	}
	e.mux.ServeHTTP(w, r)
	if w.Code != want {
		e.env.T.Fatalf("%s: got %d, want %d: %s", line, w.Code, want, w.Body)
	}
	return w
}

func TestServiceBeforeDuringAndAfterRun(t *testing.T) {
	t.Parallel()
	accounts := ledger.Aggregate()
	e := embed(testenv.New(t), settle.Options{}, accounts).mount()
	wantAway := func(reason string) {
		t.Helper()
		if err := e.Ready(); err == nil || err.Error() != reason || e.Alive() != nil {
			t.Errorf("got ready %v and alive %v, want %q and nil", err, e.Alive(), reason)
		}
		if _, _, err := settle.Read(t.Context(), e.Service, accounts, "alice"); errors.CodeOf(err) != errors.CodeUnavailable {
			t.Errorf("a read gave %v", err)
		}
		e.ask("GET /ops/settle/", "", http.StatusServiceUnavailable)
		if body := e.ask("GET /ops/settle/api/v1/status", "", http.StatusServiceUnavailable).Body.String(); !strings.Contains(body, `"code":"unavailable"`) {
			t.Errorf("the API answered %s", body)
		}
	}
	wantAway("not started")
	stop := e.start()
	e.ask("GET /ops/settle/api/v1/status", "", http.StatusOK)
	stop()
	wantAway("stopped")
	if err := e.Run(t.Context()); err == nil {
		t.Error("a second Run succeeded")
	}
}

func TestServiceThatFailedIsNotAlive(t *testing.T) {
	t.Parallel()
	e := embed(testenv.New(t, testenv.Bare()), settle.Options{SkipMigrate: true}, ledger.Aggregate())
	if err := e.Run(t.Context()); err == nil || !errors.Is(e.Alive(), err) || !errors.Is(e.Ready(), err) {
		t.Errorf("got %v, alive %v, ready %v", err, e.Alive(), e.Ready())
	}
}

func TestReadyFollowsAnOutage(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.OwnServers())
	e := embed(env, settle.Options{}, ledger.Aggregate())
	e.start()
	env.Check(env.Servers.NATS.Stop())
	testenv.Eventually(t, "the outage to show", func() bool { return e.Ready() != nil })
	env.Check(e.Alive())
	env.Check(env.Servers.NATS.Restart(t.Context()))
	testenv.Eventually(t, "readiness", func() bool { return e.Ready() == nil })
}

func TestRead(t *testing.T) {
	t.Parallel()
	type (
		list  struct{ Items []string }
		add   struct{ Item string }
		added struct{ Item string }
	)
	lists := handlers.NewAggregate[list]("list")
	handlers.On(lists, "added", func(l *list, e added) { l.Items = append(l.Items, e.Item) })
	handlers.Create(lists, "fill", func(_ *handlers.Context, _ list, c add) (handlers.Events, error) {
		return slices.Repeat(handlers.Events{added(c)}, 200), nil // enough for a snapshot
	})
	handlers.Handle(lists, "add", func(_ *handlers.Context, _ list, c add) (handlers.Events, error) {
		return handlers.Events{added(c)}, nil
	})
	env := testenv.New(t)
	e := embed(env, settle.Options{}, lists)
	e.start()
	sender := newClient(t, env)
	for i, name := range []string{"fill", "add", "add"} {
		verdict, err := sender.Send(t.Context(), client.Command{Aggregate: "list", Name: name, AggregateID: "a/b", Body: add{fmt.Sprint(i)}})
		env.Check(err)
		got, version, err := settle.Read(t.Context(), e.Service, lists, "a/b")
		env.Check(err)
		if version != verdict.Version || len(got.Items) != 200+i || got.Items[0] != "0" || got.Items[199+i] != fmt.Sprint(i) {
			t.Fatalf("after version %d, read version %d: %v", verdict.Version, version, got)
		}
		got.Items[0] = "changed by the reader"
	}

	for id, want := range map[string]errors.Code{"absent": errors.CodeNotFound, "": errors.CodeInvalidIdentity, "a\x00": errors.CodeInvalidIdentity} {
		if _, _, err := settle.Read(t.Context(), e.Service, lists, id); errors.CodeOf(err) != want {
			t.Errorf("%q: got %v, want %s", id, err, want)
		}
	}
	for _, name := range []string{"list", "other"} {
		if _, _, err := settle.Read(t.Context(), e.Service, handlers.NewAggregate[int](name), "a/b"); err == nil || !strings.Contains(err.Error(), "no aggregate") {
			t.Errorf("a declaration that is not the app's gave %v", err)
		}
	}
}

func TestConsoleIsBehindTheProgramsSignIn(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	e := embed(env, settle.Options{}, ledger.Aggregate(), handlers.AllowHeaders("Authorization", "Cookie", "Tenant"))
	e.start()
	e.mount() // after Run has started

	for _, line := range []string{"GET /ops/settle/", "GET /ops/settle/api/v1/status", "POST /ops/settle/api/v1/pause", "POST /ops/settle/sign-in"} {
		e.ask(line, "", http.StatusForbidden, "Authorization", "", "Settle-Actor", "Eve")
	}
	e.ask("POST /ops/settle/pause", "", http.StatusForbidden, "Sec-Fetch-Site", "cross-site")
	e.ask("POST /ops/settle/api/v1/pause", "", http.StatusForbidden, "Origin", "https://elsewhere.example")
	e.ask("POST /ops/settle/sign-out", "", http.StatusNotFound)
	e.ask("POST /api/v1/pause", "", http.StatusNotFound)
	e.ask("POST /ops/settlement/api/v1/pause", "", http.StatusNotFound)
	if env.Count("settle.service WHERE paused_at IS NOT NULL") != 0 {
		t.Fatal("a refused request has paused the service")
	}

	e.ask("POST /ops/settle/api/v1/commands/account/open/a%2Fb", `{"owner": "Alice"}`, http.StatusOK, "Cookie", "session=hunter2", "Tenant", "acme")
	e.ask("GET /ops/settle/api/v1/aggregates/account/a%2Fb", "", http.StatusOK)
	if got := column(t, env, `SELECT to_jsonb(j)::text FROM settle.journal j`)[0]; !strings.Contains(got, "acme") || strings.Contains(got, "hunter2") || strings.Contains(got, "Basic") {
		t.Errorf("the journal should have the tenant and no credential: %s", got)
	}

	openAccount(t, env, "bob", `{}`, client.DeadLettered)
	e.ask("POST /ops/settle/api/v1/dead-letters/1/discard", `{"note": "a test"}`, http.StatusOK, "Settle-Actor", "Eve")
	if got := column(t, env, `SELECT actor FROM settle.dead_letter_actions`); !slices.Equal(got, []string{"Ada (api, 192.0.2.1)"}) {
		t.Errorf("the record names %q", got)
	}
}

func TestConsoleStaysUnderItsPrefix(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	e := embed(env, settle.Options{}, ledger.Aggregate()).mount()
	e.start()
	openAccount(t, env, "alice", `{"owner": "Alice"}`, client.Applied)
	openAccount(t, env, "bob", `{"owner": "Bob",}`, client.DeadLettered)

	links := regexp.MustCompile(`\b(href|src|action|data-live)="([^"#]+)`)
	pages := []string{"/ops/settle/"}
	for i := 0; i < len(pages); i++ {
		for _, link := range links.FindAllStringSubmatch(e.ask("GET "+pages[i], "", http.StatusOK).Body.String(), -1) {
			target := html.UnescapeString(link[2])
			if !strings.HasPrefix(target, "/ops/settle/") {
				t.Errorf("%s links to %s", pages[i], target)
			} else if link[1] != "action" && !slices.Contains(pages, target) {
				pages = append(pages, target)
			}
		}
	}
	for _, want := range []string{"/static/console.js", "/dead-letters/1", "/bulk?", "/timeline?"} {
		if !strings.Contains(strings.Join(pages, " "), want) {
			t.Errorf("no link leads to %s: %q", want, pages)
		}
	}
	for _, line := range []string{"GET /ops/settle", "POST /ops/settle/pause"} {
		if got := e.ask(line, "", http.StatusSeeOther).Header().Get("Location"); got != "/ops/settle/" {
			t.Errorf("%s leads to %s", line, got)
		}
	}
}

func TestStopAnswersARequestThatWaits(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	e := embed(env, settle.Options{}, ledger.Aggregate()).mount()
	env.Exec(`UPDATE settle.service SET paused_at = now(), paused_by = 'a test'`)
	stop := e.start()
	web := httptest.NewServer(e.mux)
	defer web.Close()
	status := make(chan int, 1)
	go func() {
		r := must.Get(http.NewRequest(http.MethodPost, web.URL+"/ops/settle/api/v1/commands/account/open/alice?wait=60s", strings.NewReader(`{"owner": "Alice"}`)))
		r.SetBasicAuth("Ada", "")
		response, err := web.Client().Do(r)
		if err != nil {
			status <- 0
			return
		}
		defer response.Body.Close()
		_, _ = io.Copy(io.Discard, response.Body)
		status <- response.StatusCode
	}()
	testenv.Eventually(t, "the command to be stored", func() bool { return env.Stored(env.Namespace.CommandStream()) == 1 })
	stop()
	if got := testenv.Receive(t, "the answer", status); got != http.StatusAccepted {
		t.Errorf("got %d", got)
	}
}

func TestConsoleRefusesABadMount(t *testing.T) {
	t.Parallel()
	service := must.Get(settle.New(settle.NewApp(ledger.Aggregate()), settle.Options{DatabaseURL: "unused", NATSURL: "unused"}))
	wantPanic := func(prefix string, actor func(*http.Request) string) {
		defer func() {
			if recover() == nil {
				t.Errorf("%q was mounted", prefix)
			}
		}()
		service.Console(prefix, actor)
	}
	wantPanic("/admin", nil)
	for _, prefix := range []string{"admin", "//host", "/a/../b", "/{tenant}", "/a b", "/a?b", "https://host/admin"} {
		wantPanic(prefix, userName)
	}
}

func TestSlowQueriesOnASharedPoolCostNoLease(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	config := must.Get(pgxpool.ParseConfig(env.DatabaseURL))
	config.MaxConns = 4
	pool := must.Get(pgxpool.NewWithConfig(context.Background(), config))
	t.Cleanup(pool.Close)
	reaction := handlers.NewReaction("idle") // with one, each heartbeat also asks which are paused
	handlers.React(reaction, func(*handlers.ReactionContext, event.Of[ledger.Opened]) error { return nil })
	embed(env, settle.Options{Pool: pool}, ledger.Aggregate(), ledger.Balances(), reaction).start()
	env.AwaitRows(env.Partitions+2, "settle.leases WHERE owner IS NOT NULL") // with the stray partition and the relay
	leases := func() []string {
		return column(t, env, `SELECT concat_ws(' ', role, slot, epoch, owner) FROM settle.leases ORDER BY 1`)
	}
	before := leases()

	var taken []*pgxpool.Conn
	for range config.MaxConns {
		taken = append(taken, must.Get(pool.Acquire(t.Context())))
	}
	release := sync.OnceFunc(func() {
		for _, conn := range taken {
			conn.Release()
		}
	})
	defer release()
	verdicts := make(chan client.Verdict, 1)
	sender := newClient(t, env)
	go func() {
		verdict, _ := sender.Send(t.Context(), client.Command{Aggregate: "account", Name: "open", AggregateID: "alice", Body: ledger.Open{Owner: "Alice"}})
		verdicts <- verdict
	}()
	since := column(t, env, `SELECT now()::text`)[0]
	testenv.Eventually(t, "the pool to have been full for two lifetimes of a lease", func() bool {
		if roles := column(t, env, `SELECT role FROM settle.members WHERE expires_at <= now()`); len(roles) > 0 {
			t.Fatalf("the leases of %q have expired", roles)
		}
		return env.Count(`settle.members WHERE expires_at > $1::text::timestamptz + interval '18 seconds'`, since) == 2
	})
	if after := leases(); !slices.Equal(after, before) {
		t.Errorf("the leases were %q, and are %q", before, after)
	}
	release()
	if verdict := testenv.Receive(t, "the verdict", verdicts); verdict.Outcome != client.Applied {
		t.Errorf("the command that waited is %q", verdict.Outcome)
	}
}
