package console

import (
	"encoding/base64"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/testenv"
)

const token = "a-token-for-the-tests"

func withToken(c *Config) { c.Token = token }

var changing = []string{
	"/api/v1/commands/account/open/a", "/api/v1/dry-run/account/open/a", "/api/v1/pause", "/api/v1/resume", "/api/v1/replay",
	"/api/v1/waiting/try", "/api/v1/timers/fire", "/api/v1/timers/cancel", "/timers/1/fire", "/timers/1/cancel", "/outbox/1/retry", "/outbox/1/drop",
	"/api/v1/dead-letters/1/redrive", "/api/v1/dead-letters/1/repair", "/api/v1/dead-letters/1/discard", "/pause", "/resume", "/replay",
}

func TestOffLoopbackNeedsAToken(t *testing.T) {
	t.Parallel()
	for _, addr := range []string{":8080", "0.0.0.0:0", "[::]:0", "192.0.2.1:80", "localhost.example:80", "127.0.0.1.example:80"} {
		require.ErrorContains(t, CheckAccess(addr, ""), "needs a token", addr)
		require.ErrorContains(t, CheckAccess(addr, "short"), "at least 16", addr)
		require.NoError(t, CheckAccess(addr, token), addr)
	}
	for _, addr := range []string{"127.0.0.1:0", "127.8.0.1:80", "[::1]:0", "localhost:8080"} {
		require.NoError(t, CheckAccess(addr, ""), addr)
	}
}

func TestOtherSitesCannotActThroughABrowser(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t))
	alsoRead := []string{
		"/bulk", "/dead-letters/1", "/sign-in", "/waiting/try", "/commands/account/open", "/api/v1/commands", "/api/v1/dead-letters/discard", "/api/v1/outbox/drop",
	}
	for _, path := range slices.Concat(alsoRead, changing) {
		r.post(path, "", "Origin", "http://other.example").is(http.StatusForbidden, "another origin")
		r.post(path, "", "Origin", "null").is(http.StatusForbidden)
		r.post(path, "", "Sec-Fetch-Site", "same-site").is(http.StatusForbidden)
		r.post(path, "", "Host", "other.example", "Origin", "http://other.example").is(http.StatusForbidden, "Host header")
	}
	for _, path := range changing {
		require.Equal(t, http.MethodPost, r.get(path).is(http.StatusMethodNotAllowed).header.Get("Allow"))
	}
	for _, name := range []string{"other.example", "localhost.example:8080", "127.0.0.1.example"} {
		r.get("/api/v1/status", "Host", name).is(http.StatusForbidden)
		r.get("/", "Host", name).is(http.StatusForbidden)
	}
	r.get("/api/v1/status", "Host", "localhost:9999").is(http.StatusOK, `"paused":false`, `"received":0`)
	r.submit("/pause").is(http.StatusOK, "Paused")
}

func TestEveryAnswerHasThePolicy(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t))
	for path, status := range map[string]int{
		"/": 200, "/dead-letters": 200, "/dead-letters/list": 200, "/aggregates": 200, "/bulk?verb=redrive": 200,
		"/timeline?aggregate=account&id=x": 200, "/static/console.js": 200, "/api/v1/traffic": 200,
		"/nowhere": 404, "/api/v1/nowhere": 404, "/dead-letters/7": 404, "/jobs/x": 404, "/templates/layout.html": 404,
		"/static/..%2Ftemplates%2Flayout.html": 404, "/timeline": 400, "/dead-letters?since=soon": 400,
		"/dead-letters?code=%00": 400, "/aggregates?id=%ff": 400, "/api/v1/dead-letters?limit=0": 400,
	} {
		a := r.get(path)
		require.Equal(t, status, a.status, "%s: %s", path, a.body)
		require.Contains(t, a.header.Get("Content-Security-Policy"), "default-src 'none'", path)
		require.Equal(t, "nosniff", a.header.Get("X-Content-Type-Options"), path)
	}
}

func TestTheTokenGuardsEverythingButTheSignIn(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t), withToken)
	for _, path := range changing {
		r.post(path, "").is(http.StatusUnauthorized)
	}
	for _, wrong := range []string{"", "Bearer ", "Bearer " + token + "x", token, "Basic " + base64.StdEncoding.EncodeToString([]byte(token+":"))} {
		r.get("/api/v1/status", "Authorization", wrong).is(http.StatusUnauthorized, `"unauthorized"`)
	}
	r.get("/api/v1/status", "Authorization", "bearer "+token).is(http.StatusOK, `"paused":false`)
	r.get("/api/v1/status", "Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte("any:"+token))).is(http.StatusOK)
	r.get("/static/base.css").is(http.StatusOK)

	form := r.get("/dead-letters?code=invalid").is(http.StatusUnauthorized, "Sign in")
	require.NotContains(t, form.body, string(r.env.Namespace))
	r.submit("/sign-in", "token", "wrong").is(http.StatusUnauthorized, "not the token")
	page := r.submit("/sign-in", "token", token, "name", "Ada", "next", form.field("next")).is(http.StatusOK, "Sign out")
	require.Equal(t, "/dead-letters?code=invalid", page.path)
	r.submit("/pause").is(http.StatusOK, "Ada (console, 127.0.0.1) paused")
	r.submit("/sign-out").is(http.StatusUnauthorized)
}

// signIn returns the Cookie header of a new session.
func (r *rig) signIn() string {
	r.submit("/sign-in", "token", token, "name", "Ada").is(http.StatusOK)
	address, err := url.Parse(r.url)
	require.NoError(r.t, err)
	return r.browser.Jar.Cookies(address)[0].String()
}

func TestSigningOutEndsTheSessionOnEveryReplica(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	first, second := newConsole(t, env, withToken), newConsole(t, env, withToken)
	const command = "/api/v1/commands/account/open/a?wait=0"
	otherBrowser, cookie := first.signIn(), first.signIn()
	second.post(command, `{"owner":"o"}`, "Cookie", cookie).is(http.StatusAccepted)

	first.submit("/sign-out").is(http.StatusUnauthorized)
	for _, replica := range []*rig{first, second, newConsole(t, env, withToken)} {
		replica.post(command, `{"owner":"o"}`, "Cookie", cookie).is(http.StatusUnauthorized)
		replica.get("/", "Cookie", cookie).is(http.StatusUnauthorized)
		replica.get("/", "Cookie", otherBrowser).is(http.StatusOK)
	}
	second.get("/", "Cookie", first.signIn()).is(http.StatusOK)
}

func TestASessionThatCannotBeCheckedSeesOnlyTheOverview(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	r := newConsole(t, env, withToken)
	r.signIn()
	env.Exec(`DROP TABLE settle.ended_sessions`)

	const command = "/api/v1/commands/account/open/a?wait=0"
	r.post(command, `{"owner":"o"}`).is(http.StatusServiceUnavailable, "check the session")
	r.submit("/sign-out").is(http.StatusServiceUnavailable, "still signed in")
	r.get("/").is(http.StatusOK, "Sign out")
	r.post(command, `{"owner":"o"}`, "Authorization", "Bearer "+token).is(http.StatusAccepted)
}

func TestWhatARequestDoesNotTakeIsRefused(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t))
	for _, path := range []string{"/api/v1/pause", "/api/v1/resume"} {
		r.post(path, `{"dry_run":true}`).is(400, "dry_run")
		r.post(path, `dry_run=true`, "Content-Type", "application/x-www-form-urlencoded").is(400)
	}
	for _, path := range changing[:8] {
		r.post(path+"?dry_run=true", `{}`).is(400, "query")
	}
	r.post("/api/v1/commands/account/open/a?wait=0&wait=1s", `{}`).is(400, "more than once")
	r.post("/api/v1/commands/account/open/a?wait=0;dry_run=true", `{}`).is(400, "semicolon")
	r.post("/api/v1/dead-letters/discard", `{"filter":{"all":true},"dry_run":true,"dry_run":false}`).is(400, "dry_run", "more than once")
	r.post("/api/v1/dead-letters/discard", `{"filter":{"code":"invalid","Code":"other"}}`).is(400, "Code", "more than once")
	r.do(http.MethodGet, "/api/v1/dead-letters", `{"code":"invalid"}`).is(400, "no body")
	r.get("/api/v1/status").is(200, `"paused":false`, `"received":0`)
	r.post("/api/v1/pause", `{}`).is(200, `"paused":true`)
}

func TestASignInLeadsOnlyToThisSite(t *testing.T) {
	t.Parallel()
	for _, next := range []string{"", "//other.example", `/\other.example`, "/\t/other.example", "https://other.example", `/./\other.example`} {
		require.Equal(t, "/", localPath(next), next)
	}
}

func TestTheTokenIsNotPassedToHandlers(t *testing.T) {
	t.Parallel()
	r := newService(t, withToken, func(c *Config) {
		c.Registry = registryOf(t, ledger.Aggregate(), engine.Headers{"Authorization", "X-Tenant"})
	})
	r.apply("open", "a", `{"owner":"o"}`, "Authorization", "Bearer "+token, "X-Tenant", "north", "X-Other", "dropped")
	detail := testenv.Query[string](r.env, `SELECT detail::text FROM settle.journal`)[0]
	require.JSONEq(t, `{"headers":{"X-Tenant":"north"}}`, detail)
}

func TestBodiesAreBounded(t *testing.T) {
	t.Parallel()
	r := newConsole(t, testenv.New(t), func(c *Config) { c.MaxBody = 100 })
	r.post(commandPath("open", "a"), strings.Repeat(" ", 101)).is(http.StatusRequestEntityTooLarge, "limit is 100")
	r.post(commandPath("open", "a"), strings.Repeat(" ", 70<<10)).is(http.StatusRequestEntityTooLarge, "100 bytes")
	huge := strings.Repeat("x", requestRoom+1000)
	r.post("/api/v1/replay", huge).is(http.StatusRequestEntityTooLarge)
	r.submit("/dead-letters/1", "body", huge).is(http.StatusRequestEntityTooLarge)
	r.submit("/sign-in", "token", huge[:maxSignIn]).is(http.StatusRequestEntityTooLarge)
	r.get("/api/v1/status").is(http.StatusOK, `"received":0`)
}
