package consumer_test

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
	"github.com/settle/settle/projection"
)

func TestMain(m *testing.M) {
	if os.Getenv(childNamespace) != "" {
		runChild()
	}
	if os.Getenv(measuredNamespace) != "" {
		runMeasured()
	}
	testenv.Main(m)
}

// The aggregate "list" records the order in which its commands were applied.
type (
	list struct {
		Count int
		Seen  map[string]bool
	}
	add struct {
		Item string `json:"item"`
	}
	added struct {
		Item string `json:"item"`
	}
)

// A hook runs in the handler of add, which fails if the hook does.
type hook func(ctx *handlers.Context, state list, item string) error

func lists(before hook) *handlers.Aggregate[list] {
	a := handlers.NewAggregate[list]("list")
	handlers.On(a, "added", func(l *list, _ added) {
		if l.Count++; l.Seen == nil {
			l.Seen = map[string]bool{}
		}
	})
	handlers.CreateOrHandle(a, "add", func(ctx *handlers.Context, l list, c add) (handlers.Events, error) {
		if before != nil {
			if err := before(ctx, l, c.Item); err != nil {
				return nil, err
			}
		}
		return handlers.Events{added(c)}, nil
	})
	return a
}

// itemModel is an inline read model of the lists.
func itemModel(write func(w *projection.Writer, item string)) *projection.Model {
	m := projection.Inline("items", `CREATE TABLE items (item text PRIMARY KEY)`)
	projection.On(m, func(w *projection.Writer, e event.Of[added]) { write(w, e.Data.Item) })
	return m
}

// A world is one namespace, and the replicas that a test runs in it.
type world struct {
	*testenv.Env
	t testing.TB
}

func newWorld(t *testing.T, options ...testenv.Option) *world {
	t.Helper()
	t.Parallel()
	return &world{Env: testenv.New(t, append([]testenv.Option{testenv.Partitions(1)}, options...)...), t: t}
}

// A setup describes a replica. Its zero value runs the ledger.
type setup struct {
	consumer.Config
	parts             []handlers.Part
	database, natsURL string
}

func running(parts ...handlers.Part) setup { return setup{parts: parts} }

type replica struct {
	*consumer.Runner
	*testenv.Task
	metrics *prometheus.Registry
}

// start runs a replica with connections of its own, which close when it ends.
func (w *world) start(s setup) *replica {
	w.t.Helper()
	c, metrics := s.Config, prometheus.NewRegistry()
	if s.parts != nil {
		c.Registry = must.Get(engine.NewRegistry(settle.NewApp(s.parts...)))
	}
	c.Pool = must.Get(postgres.Open(w.t.Context(), cmp.Or(s.database, w.DatabaseURL), "replica"))
	c.NATS = must.Get(broker.Connect(cmp.Or(s.natsURL, w.NATSURL), "replica"))
	c.BackoffInitial, c.Metrics = cmp.Or(c.BackoffInitial, 5*time.Millisecond), metrics
	runner := start.NewConsumer(w.Env, c)
	task := testenv.Go(w.t, func(ctx context.Context) error {
		err := runner.Run(ctx)
		c.NATS.Close()
		go c.Pool.Close() // a stalled connection takes long to close
		return err
	})
	return &replica{runner, task, metrics}
}

// metric sums a metric over its labels.
func (r *replica) metric(name string) (sum float64) {
	for _, family := range must.Get(r.metrics.Gather()) {
		for _, m := range family.GetMetric() {
			if family.GetName() == name {
				sum += m.GetCounter().GetValue() + m.GetGauge().GetValue()
			}
		}
	}
	return sum
}

// sendMany stores n commands, in order.
func (w *world) sendMany(n int, nth func(int) (tail, body string)) {
	w.t.Helper()
	for i := range n {
		tail, body := nth(i)
		if i%1000 == 999 || i == n-1 {
			w.Send(tail, body)
		} else if err := w.NATS.PublishMsg(w.Message(tail, body)); err != nil {
			w.t.Fatal(err)
		}
	}
}

func (w *world) add(id string, items ...string) {
	w.t.Helper()
	for _, item := range items {
		w.Send("list.add."+id, itemBody(item))
	}
}

func itemBody(item string) string { return fmt.Sprintf(`{"item":%q}`, item) }

func (w *world) items(id string) []string {
	w.t.Helper()
	return testenv.Query[string](w.Env, `SELECT data->>'item' FROM settle.events WHERE stream = 'list/' || $1 ORDER BY version`, id)
}

func (w *world) awaitItems(id string, want ...string) {
	w.t.Helper()
	w.AwaitRows(len(want), `settle.events WHERE stream = 'list/' || $1`, id)
	equal(w.t, "items of "+id, w.items(id), want...)
}

// wantLetters checks the code and attempts of every dead letter, as "code×attempts".
func (w *world) wantLetters(want ...string) {
	w.t.Helper()
	equal(w.t, "dead letters", testenv.Query[string](w.Env, `SELECT code || '×' || attempts FROM settle.dead_letters ORDER BY id`), want...)
}

// wantNoAttemptSpent checks that every decision was a command's first and only.
func (w *world) wantNoAttemptSpent() {
	w.t.Helper()
	equal(w.t, "failed attempts", testenv.Query[string](w.Env, `SELECT detail::text FROM settle.journal WHERE outcome <> 'applied' OR attempt > 1`))
}

func (w *world) balance(id string) int64 {
	w.t.Helper()
	return testenv.Query[int64](w.Env, `
		SELECT coalesce((data->>'balance')::bigint, 0) FROM settle.events WHERE stream = 'account/' || $1 ORDER BY version DESC LIMIT 1`, id)[0]
}

func equal[T comparable](t testing.TB, what string, got []T, want ...T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s:\n got %.2000v\nwant %.2000v", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

// A gate holds handlers until the test opens it.
type gate struct {
	reached, opened chan struct{}
	arrive, open    func()
}

func newGate(t *testing.T) *gate {
	g := &gate{reached: make(chan struct{}), opened: make(chan struct{})}
	g.arrive, g.open = sync.OnceFunc(func() { close(g.reached) }), sync.OnceFunc(func() { close(g.opened) })
	t.Cleanup(g.open)
	return g
}

func (g *gate) wait() {
	g.arrive()
	<-g.opened
}

func (g *gate) isOpen() bool {
	select {
	case <-g.opened:
		return true
	default:
		return false
	}
}

func numbers(n int) []string {
	out := make([]string, n)
	for i := range out {
		out[i] = fmt.Sprint(i)
	}
	return out
}

// addElsewhere appends to a list as another replica would, behind any cache.
func (w *world) addElsewhere(id string) {
	w.Exec(`
		WITH head AS (UPDATE settle.streams SET version = version + 1 WHERE stream = 'list/' || $1 RETURNING stream, version)
		INSERT INTO settle.events (version, recorded_at, id, schema_version, stream, type, data)
		SELECT version, now(), gen_random_uuid(), 1, stream, 'added', '{"item":"elsewhere"}' FROM head`, id)
}
