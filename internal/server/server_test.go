package server

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type record struct {
	mu   sync.Mutex
	text strings.Builder
}

func (r *record) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.text.Write(p)
}

func (r *record) String() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.text.String()
}

type serviceFunc func(context.Context) error

func (f serviceFunc) Run(ctx context.Context) error { return f(ctx) }
func (serviceFunc) Alive() error                    { return nil }
func (serviceFunc) Ready() error                    { return nil }
func (f serviceFunc) factory(context.Context, *Host) (Service, error) {
	return f, nil
}

func configFor(env *testenv.Env) Config {
	return Config{
		Name: "test", Build: "b1", Logger: env.Logger, Migrate: true, Streams: broker.Streams{Namespace: env.Namespace},
		Servers: Servers{DatabaseURL: env.DatabaseURL, NATS: NATS{URL: env.NATSURL}},
	}
}

// ask returns the status and the body from the ops server that the log names.
func ask(t *testing.T, log *record, path string) string {
	t.Helper()
	addr := regexp.MustCompile(`ops_addr=(\S+)`).FindStringSubmatch(log.String())[1]
	response, err := http.DefaultClient.Do(must.Get(http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+addr+path, nil)))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	return fmt.Sprintf("%d %s", response.StatusCode, must.Get(io.ReadAll(response.Body)))
}

func TestAProcessWaitsForItsServersThenServesThenDrains(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	log, config := &record{}, configFor(env)
	var database, broker *testenv.Proxy
	database, config.Servers.DatabaseURL = env.ProxyDatabase(t)
	broker, config.Servers.NATS.URL = env.ProxyNATS(t)
	database.Refuse()
	broker.Refuse()
	config.OpsAddr, config.Logger = "127.0.0.1:0", slog.New(slog.NewTextHandler(log, nil))

	stopped := make(chan string)
	until := func(name string) serviceFunc {
		return func(ctx context.Context) error { <-ctx.Done(); stopped <- name; return ctx.Err() }
	}
	ctx, stop := context.WithCancel(t.Context())
	served := make(chan error, 1)
	go func() { served <- Serve(ctx, config, until("first").factory, until("second").factory) }()

	testenv.Eventually(t, "both complaints", func() bool { return strings.Count(log.String(), "waiting for a server") >= 2 })
	answers := func(path, pattern string) bool { return regexp.MustCompile(pattern).MatchString(ask(t, log, path)) }
	if !answers("/healthz", "^200") || !answers("/readyz", "^503 waiting for NATS.*waiting for PostgreSQL") {
		t.Error("while it waits, a process must be alive, and say why it is not ready")
	}
	database.Resume()
	broker.Resume()
	testenv.Eventually(t, "readiness", func() bool { return answers("/readyz", "^200") })
	if !answers("/metrics", `settle_build_info\{build="b1"\} 1`) {
		t.Error("no build in the metrics")
	}

	stop()
	testenv.Eventually(t, "the drain", func() bool { return answers("/readyz", "^503 draining") })
	if a, b := testenv.Receive(t, "a stop", stopped), testenv.Receive(t, "a stop", stopped); a != "second" || b != "first" {
		t.Errorf("stopped %s, then %s", a, b)
	}
	if err := testenv.Receive(t, "the end", served); err != nil {
		t.Error(err)
	}
}

// ailing is a service whose probes say what a test tells them to.
type ailing struct{ stuck, outage atomic.Bool }

func (*ailing) Run(ctx context.Context) error { <-ctx.Done(); return nil }
func (a *ailing) Alive() error                { return failIf(&a.stuck, "stuck") }
func (a *ailing) Ready() error                { return failIf(&a.outage, "outage") }

func failIf(set *atomic.Bool, text string) error {
	if set.Load() {
		return errors.New(text)
	}
	return nil
}

func TestOnlyAStuckServiceFailsLiveness(t *testing.T) {
	t.Parallel()
	log, config, service, ready := &record{}, configFor(testenv.New(t)), &ailing{}, make(chan struct{})
	config.OpsAddr, config.Logger, config.OnReady = "127.0.0.1:0", slog.New(slog.NewTextHandler(log, nil)), func() { close(ready) }
	testenv.Serve(t, func(ctx context.Context) error {
		return Serve(ctx, config, serviceFunc(new(ailing).Run).factory, func(context.Context, *Host) (Service, error) { return service, nil })
	})
	testenv.Receive(t, "readiness", ready)
	for _, c := range []struct {
		stuck, outage bool
		want          string
	}{{false, true, "200 ok\n503 outage\n"}, {true, false, "503 stuck\n200 ok\n"}, {false, false, "200 ok\n200 ok\n"}} {
		service.stuck.Store(c.stuck)
		service.outage.Store(c.outage)
		own, _, _ := strings.Cut(ask(t, log, "/readyz"), "\n") // the service's problems follow
		if got := ask(t, log, "/healthz") + own + "\n"; got != c.want {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func TestAFailingServiceStopsTheProcess(t *testing.T) {
	t.Parallel()
	broken := errors.New("broken")
	err := Serve(t.Context(), configFor(testenv.New(t)),
		serviceFunc(func(ctx context.Context) error { <-ctx.Done(); return nil }).factory,
		serviceFunc(func(context.Context) error { return broken }).factory)
	if !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
}

func TestWhatWaitingCannotCureFailsWithoutTheSecret(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	wrong := must.Get(url.Parse(env.DatabaseURL))
	wrong.User = url.UserPassword(wrong.User.Username(), "hunter2")
	for want, spoil := range map[string]func(*Config){
		"refused the login":        func(c *Config) { c.Servers.DatabaseURL = wrong.String() },
		"DATABASE_URL is not like": func(c *Config) { c.Servers.DatabaseURL = strings.Replace(wrong.String(), "hunter2", "hunter2/%x", 1) },
		"NATS_URL is not like":     func(c *Config) { c.Servers.NATS.URL = strings.Replace(env.NATSURL, "//", "//u:hunter2/x@", 1) },
		"--nats-creds must name":   func(c *Config) { c.Servers.NATS.Creds = "hunter2" },
		"has 4 partitions, not 5":  func(c *Config) { c.Streams.Partitions = 5 },
		"non-clustered":            func(c *Config) { c.Streams = broker.Streams{Namespace: env.Namespace + "_r", Replicas: 3} },
		"run `consumer migrate`":   func(c *Config) { c.Migrate, c.Streams.Namespace = false, env.Namespace+"_m" },
	} {
		config := configFor(env)
		spoil(&config)
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		if err := Serve(ctx, config); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %q", err, want)
		}
		cancel()
	}
}

func TestMaskURL(t *testing.T) {
	for text, want := range map[string]string{
		"nats://h:4222":                       "nats://h:4222",
		"nats://token@a, tls://u:p@ss@b:4222": "nats://xxxxx@a, tls://u:xxxxx@b:4222",
		"u:p@h":                               "u:xxxxx@h",
		"postgres://h/db?password=p&x=1":      "postgres://h/db?password=xxxxx&x=1",
		"host=h password='a b' user=u":        "host=h password=xxxxx user=u",
	} {
		if got := MaskURL(text); got != want {
			t.Errorf("MaskURL(%q) = %q", text, got)
		}
	}
}
