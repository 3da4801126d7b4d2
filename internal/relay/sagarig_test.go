package relay_test

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/doctor"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/server/service"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
	"github.com/settle/settle/outbox"
	"github.com/settle/settle/projection"
)

type (
	number struct {
		N int `json:"n"`
	}
	ticked number
	noted  number
)

// A saga is a running service in which each tick of a "src" sends a follow-up to the
// "sink" of that id, sets a timer for its "alarm", has a reaction that sends to its "tally",
// and counts in the async model "totals".
type saga struct {
	*testenv.Env
	t        *testing.T
	registry *engine.Registry
	server   *devstack.NATS
	store    string // the server's directory

	servers    server.Servers // the service's connections
	backoffMax time.Duration
	metrics    *prometheus.Registry
	log        logBuffer

	unavailable atomic.Bool // the receivers and the reaction wait
	failing     atomic.Bool // the receivers dead-letter
	stuck       sync.Map    // ids, up to any "-", for which the reaction waits
	ticks       map[string]int
}

func newSaga(t *testing.T) *saga {
	t.Helper()
	s := newIdleSaga(t, "")
	s.start()
	return s
}

// newIdleSaga returns a saga that is not running yet. Its NATS reads natsConfig, with the namespace replaced.
func newIdleSaga(t *testing.T, natsConfig string) *saga {
	t.Helper()
	t.Parallel()
	s := &saga{Env: testenv.New(t), t: t, store: t.TempDir(), ticks: map[string]int{}}
	natsConfig = strings.NewReplacer("settle.", string(s.Namespace)+".", "SETTLE_", strings.ToUpper(string(s.Namespace))+"_").Replace(natsConfig)
	s.server = must.Get(devstack.StartNATS(t.Context(), devstack.NATSOptions{Dir: s.store, Config: natsConfig}))
	t.Cleanup(func() { require.NoError(t, s.server.Crash()) })
	shared := s.JS
	s.NATS = must.Get(broker.Connect(s.server.URL(), "saga"))
	s.JS = must.Get(jetstream.New(s.NATS))
	t.Cleanup(func() { s.NATS.Close(); s.JS = shared })
	require.NoError(t, broker.Streams{Namespace: s.Namespace, Partitions: 2}.Ensure(t.Context(), s.JS))

	s.registry = must.Get(engine.NewRegistry(source(), s.receiver("sink"), s.receiver("alarm"), s.receiver("tally"), s.reaction(), totals()))
	s.servers = server.Servers{Pool: s.Pool, Conn: s.NATS}
	start.Prepare(s.Env, s.registry)
	return s
}

// start runs a consumer and a relay in one process, as with --migrate=false.
func (s *saga) start() (stop func()) {
	process := service.Consumer{Relay: true, Config: consumer.Config{
		Registry: s.registry, BackoffInitial: 20 * time.Millisecond, BackoffMax: cmp.Or(s.backoffMax, 200*time.Millisecond),
	}}
	s.metrics = prometheus.NewRegistry()
	config := server.Config{
		Name: "saga", Build: start.Build, Servers: s.servers, Streams: broker.Streams{Namespace: s.Namespace}, Metrics: s.metrics,
		Logger: slog.New(slog.NewMultiHandler(s.Logger.Handler(), slog.NewTextHandler(&s.log, nil))),
	}
	return testenv.Serve(s.t, func(ctx context.Context) error { return server.Serve(ctx, config, process.Services()...) })
}

// A logBuffer is a log that a test reads while it is written.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (s *saga) awaitLog(text string) {
	s.t.Helper()
	testenv.Eventually(s.t, "the log to say "+text, func() bool { return strings.Contains(s.log.String(), text) })
}

// awaitMetrics waits for one scrape that has a line that matches each pattern.
func (s *saga) awaitMetrics(patterns ...string) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprint(patterns), func() bool {
		scrape := httptest.NewRecorder()
		promhttp.HandlerFor(s.metrics, promhttp.HandlerOpts{}).ServeHTTP(scrape, httptest.NewRequestWithContext(s.t.Context(), "GET", "/", nil))
		return !slices.ContainsFunc(patterns, func(p string) bool { return !regexp.MustCompile(`(?m)^` + p + `$`).Match(scrape.Body.Bytes()) })
	})
}

// examine returns doctor's findings, a line each.
func (s *saga) examine() (report string) {
	findings := doctor.Examine(s.t.Context(), doctor.Target{
		Namespace: s.Namespace, MaxBody: wire.DefaultMaxBody,
		Postgres: func(context.Context) (*pgxpool.Pool, error) { return s.servers.Pool, nil },
		NATS:     func() (*nats.Conn, error) { return s.servers.Conn, nil },
	})
	for _, f := range findings {
		report += fmt.Sprintf("%s, %s: %s\n", f.Level, f.Check, f.Message)
	}
	return strings.ReplaceAll(report, strings.ToUpper(string(s.Namespace)), "SETTLE")
}

func totals() *projection.Model {
	m := projection.Async("totals", `CREATE TABLE totals (id text PRIMARY KEY, ticks bigint NOT NULL)`)
	projection.On(m, func(w *projection.Writer, e event.Of[ticked]) { w.Row("totals", e.AggregateID).Add("ticks", 1) })
	return m
}

func source() *handlers.Aggregate[struct{}] {
	a := handlers.NewAggregate[struct{}]("src")
	handlers.On(a, "ticked", func(*struct{}, ticked) {})
	handlers.CreateOrHandle(a, "tick", func(ctx *handlers.Context, _ struct{}, c number) (handlers.Events, error) {
		ctx.Send("sink", "note", ctx.AggregateID(), c)
		ctx.Send("alarm", "note", ctx.AggregateID(), c, handlers.At(time.Unix(int64(c.N), 0)))
		ctx.Send("alarm", "note", ctx.AggregateID(), number{-1}, handlers.After(time.Hour), handlers.Timer("replaced"))
		return handlers.Events{ticked(c)}, nil
	})
	return a
}

func (s *saga) receiver(name string) *handlers.Aggregate[struct{}] {
	a := handlers.NewAggregate[struct{}](name)
	handlers.On(a, "noted", func(*struct{}, noted) {})
	note := func(_ *handlers.Context, _ struct{}, c number) (handlers.Events, error) {
		switch {
		case s.unavailable.Load():
			return nil, errors.Unavailable("the receiver is down")
		case s.failing.Load():
			return nil, errors.Invalid("the receiver is broken")
		}
		return handlers.Events{noted(c)}, nil
	}
	handlers.CreateOrHandle(a, "note", note)
	handlers.Handle(a, "amend", note)
	return a
}

func (s *saga) reaction() *handlers.Reaction {
	r := handlers.NewReaction("counter").StopAtDeadLetter()
	handlers.React(r, func(ctx *handlers.ReactionContext, e event.Of[ticked]) error {
		family, _, _ := strings.Cut(e.AggregateID, "-")
		if _, stuck := s.stuck.Load(family); stuck || s.unavailable.Load() {
			return errors.Unavailable("the provider is down")
		}
		ctx.Send("tally", "note", e.AggregateID, number(e.Data))
		return nil
	})
	return r
}

func (s *saga) count(from string) (n int) {
	s.t.Helper()
	require.NoError(s.t, s.Pool.QueryRow(s.t.Context(), s.Schema.SQL(`SELECT count(*) FROM `+from)).Scan(&n))
	return n
}

func (s *saga) await(from string, want int) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprint(want, " of ", from), func() bool { return s.count(from) == want })
}

// publish sends a command as a producer does, until the stream has it.
func (s *saga) publish(tail, id, body string) {
	s.t.Helper()
	m := &nats.Msg{Subject: string(s.Namespace) + ".cmd." + tail, Header: nats.Header{"Settle-Command-Id": {id}}, Data: []byte(body)}
	testenv.Eventually(s.t, "a command to be stored", func() bool {
		_, err := s.JS.PublishMsg(s.t.Context(), m)
		return err == nil
	})
}

// tick gives each id further ticks, and waits for their verdicts.
func (s *saga) tick(times int, ids ...string) {
	s.t.Helper()
	want := s.count(`settle.events WHERE type = 'ticked'`) + times*len(ids)
	for range times {
		for _, id := range ids {
			s.ticks[id]++
			s.publish("src.tick."+id, strconv.Itoa(s.ticks[id]), fmt.Sprintf(`{"n":%d}`, s.ticks[id]))
		}
	}
	s.await(`settle.events WHERE type = 'ticked'`, want)
}

func (s *saga) commandStream() jetstream.Stream {
	s.t.Helper()
	var stream jetstream.Stream
	testenv.Eventually(s.t, "the command stream", func() bool {
		stream, _ = s.JS.Stream(s.t.Context(), s.Namespace.CommandStream())
		return stream != nil
	})
	return stream
}

func (s *saga) awaitStored(want int) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprint(want, " commands in NATS"), func() bool { return s.commandStream().CachedInfo().State.Msgs == uint64(want) })
}

// restart stops NATS, lets change at its directory, and starts it again.
func (s *saga) restart(change func() error) {
	s.t.Helper()
	require.NoError(s.t, s.server.Stop())
	require.NoError(s.t, change())
	require.NoError(s.t, s.server.Restart(s.t.Context()))
}

// copyStore returns a function that takes NATS back to this moment.
func (s *saga) copyStore() (restore func()) {
	saved := filepath.Join(s.t.TempDir(), "copy")
	s.restart(func() error { return os.CopyFS(saved, os.DirFS(s.store)) })
	return func() {
		s.restart(func() error { return errors.Join(os.RemoveAll(s.store), os.CopyFS(s.store, os.DirFS(saved))) })
	}
}

func (s *saga) deleteStore() {
	s.restart(func() error { return errors.Join(os.RemoveAll(s.store), os.Mkdir(s.store, 0o700)) })
}

// wantEffects waits until each receiver has had each tick of the ids, once and in order.
func (s *saga) wantEffects(ids ...string) {
	s.t.Helper()
	for _, id := range ids {
		want := make([]int, s.ticks[id])
		for i := range want {
			want[i] = i + 1
		}
		for _, receiver := range []string{"sink", "alarm", "tally"} {
			from := fmt.Sprintf(`settle.events WHERE stream = '%s/%s'`, receiver, id)
			s.await(from, len(want))
			var got []int
			require.NoError(s.t, s.Pool.QueryRow(s.t.Context(), s.Schema.SQL(`SELECT array_agg((data ->> 'n')::integer ORDER BY version) FROM `+from)).Scan(&got))
			require.Equal(s.t, want, got, "%s/%s", receiver, id)
		}
		s.await(fmt.Sprintf(`%s_read.totals WHERE id = '%s' AND ticks = %d`, s.Namespace, id, len(want)), 1)
	}
}

// startRelay runs a relay and no consumer.
func (s *saga) startRelay() (stop func()) {
	relay := must.Get(outbox.NewRelay(s.Pool, s.NATS, outbox.RelayOptions{Namespace: string(s.Namespace), Logger: s.Logger}))
	return testenv.Serve(s.t, relay.Run)
}
