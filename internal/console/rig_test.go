package console

import (
	"encoding/json"
	"fmt"
	"html"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/client"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/timeline"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server/service"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A rig is a console on loopback, and a browser's worth of HTTP client.
type rig struct {
	t       *testing.T
	env     *testenv.Env
	config  Config
	url     string
	browser *http.Client
	stop    func()
}

func registryOf(t *testing.T, parts ...engine.Part) *engine.Registry {
	t.Helper()
	registry, err := engine.NewRegistry(parts...)
	require.NoError(t, err)
	return registry
}

// newConsole serves the ledger's console, with nothing that decides commands.
func newConsole(t *testing.T, env *testenv.Env, adjust ...func(*Config)) *rig {
	t.Helper()
	listener, err := Listen(t.Context(), "127.0.0.1:0", "")
	require.NoError(t, err)
	config := Config{
		Listener: listener, Namespace: env.Namespace, Pool: env.Pool, NATS: env.NATS,
		Registry: registryOf(t, ledger.Aggregate()), Build: "one", Logger: env.Logger,
	}
	for _, f := range adjust {
		f(&config)
	}
	console, err := New(config)
	require.NoError(t, err)
	jar, _ := cookiejar.New(nil)
	r := &rig{t: t, env: env, config: config, url: console.URL(), stop: testenv.Serve(t, console.Run)}
	r.browser = &http.Client{Jar: jar, Transport: &http.Transport{}, CheckRedirect: func(next *http.Request, _ []*http.Request) error {
		if "http://"+next.URL.Host != r.url {
			return fmt.Errorf("redirected off the console, to %s", next.URL)
		}
		return nil
	}}
	t.Cleanup(r.browser.CloseIdleConnections)
	return r
}

// newService is newConsole with a consumer and a relay.
func newService(t *testing.T, adjust ...func(*Config)) *rig {
	t.Helper()
	r := newConsole(t, testenv.New(t, testenv.Partitions(2)), adjust...)
	r.consume()
	return r
}

func (r *rig) consume() {
	c, host := r.config, start.Host(r.env)
	host.Pool, host.NATS, host.Build, host.Logger = c.Pool, c.NATS, c.Build, c.Logger
	start.Prepare(r.env, c.Registry)
	process := service.Consumer{Config: consumer.Config{Registry: c.Registry, MaxAttempts: 1, InboxPrefix: c.InboxPrefix}, Relay: true}
	start.Services(r.env, host, process.Services()...)
}

type answer struct {
	t      *testing.T
	status int
	header http.Header
	body   string
	path   string // after any redirect
}

// do takes headers as pairs of name and value.
func (r *rig) do(method, path, body string, headers ...string) answer {
	r.t.Helper()
	request, err := http.NewRequest(method, r.url+path, strings.NewReader(body))
	require.NoError(r.t, err)
	for i := 0; i < len(headers); i += 2 {
		if request.Header.Add(headers[i], headers[i+1]); headers[i] == "Host" {
			request.Host = headers[i+1]
		}
	}
	response, err := r.browser.Do(request)
	require.NoError(r.t, err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	require.NoError(r.t, err)
	return answer{r.t, response.StatusCode, response.Header, string(data), response.Request.URL.RequestURI()}
}

func (r *rig) get(path string, headers ...string) answer {
	r.t.Helper()
	return r.do(http.MethodGet, path, "", headers...)
}

func (r *rig) post(path, body string, headers ...string) answer {
	r.t.Helper()
	return r.do(http.MethodPost, path, body, headers...)
}

func (r *rig) submit(path string, fields ...string) answer {
	r.t.Helper()
	form := url.Values{}
	for i := 0; i < len(fields); i += 2 {
		form.Set(fields[i], fields[i+1])
	}
	return r.post(path, form.Encode(), "Content-Type", "application/x-www-form-urlencoded", "Origin", r.url)
}

func (a answer) is(status int, texts ...string) answer {
	a.t.Helper()
	require.Equal(a.t, status, a.status, a.body)
	for _, text := range texts {
		require.Contains(a.t, a.body, text)
	}
	return a
}

// find returns what a pattern's group matches in a page.
func (a answer) find(pattern string) string {
	a.t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(a.body)
	require.NotNil(a.t, match, "no %s in %s", pattern, a.body)
	return html.UnescapeString(match[1])
}

func (a answer) field(name string) string { return a.find(`name="` + name + `" value="([^"]*)"`) }

func as[T any](a answer) (value T) {
	a.t.Helper()
	require.NoError(a.t, json.Unmarshal([]byte(a.body), &value), a.body)
	return value
}

func commandPath(command, id string) string {
	return "/api/v1/commands/account/" + command + "/" + url.PathEscape(id) + "?wait=60s"
}

func (r *rig) apply(command, id, body string, headers ...string) client.Verdict {
	r.t.Helper()
	return as[client.Verdict](r.post(commandPath(command, id), body, headers...).is(http.StatusOK))
}

func (r *rig) open(id string) { r.apply("open", id, `{"owner":"o"}`) }

// kill sends a command that must fail, and returns the path of its dead letter's page.
func (r *rig) kill(command, id, body string, headers ...string) string {
	r.t.Helper()
	r.post(commandPath(command, id), body, headers...).is(http.StatusUnprocessableEntity)
	return fmt.Sprint("/dead-letters/", as[deadletter.Listing](r.get("/api/v1/dead-letters?limit=1")).Letters[0].ID)
}

func (r *rig) balance(id string) int64 {
	r.t.Helper()
	var account struct{ Balance int64 }
	state := as[timeline.State](r.get("/api/v1/aggregates/account/" + url.PathEscape(id)).is(http.StatusOK))
	require.NoError(r.t, json.Unmarshal(state.State, &account))
	return account.Balance
}

// await reloads a page until it has a text.
func (r *rig) await(path, text string) (a answer) {
	r.t.Helper()
	testenv.Eventually(r.t, text+" at "+path, func() bool {
		a = r.get(path)
		return strings.Contains(a.body, text)
	})
	return a
}
