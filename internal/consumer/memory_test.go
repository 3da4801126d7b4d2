package consumer_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"runtime/metrics"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// The aggregate "store" is as large as its events say.
type (
	store struct {
		Bytes   []byte
		Entries map[int]int
		Touched int
	}
	filled struct {
		Bytes   int    `json:"bytes"`
		Entries int    `json:"entries"`
		Padding string `json:"padding"`
	}
	touch struct {
		Millis int `json:"millis,omitempty"` // how long its handler takes
	}
	touched struct{}
)

func stores() *handlers.Aggregate[store] {
	a := handlers.NewAggregate[store]("store")
	handlers.On(a, "filled", func(s *store, e filled) {
		s.Bytes, s.Entries = make([]byte, e.Bytes), make(map[int]int, e.Entries)
		for i := range e.Entries {
			s.Entries[i] = i
		}
	})
	handlers.On(a, "touched", func(s *store, _ touched) { s.Touched++ })
	handlers.CreateOrHandle(a, "touch", func(ctx *handlers.Context, _ store, c touch) (handlers.Events, error) {
		if c.Millis > 0 {
			work, done := context.WithTimeout(ctx, time.Duration(c.Millis)*time.Millisecond)
			defer done()
			<-work.Done()
		}
		return handlers.Events{touched{}}, nil
	})
	return a
}

// A load is a backlog of touches, spread evenly over stores that each have a history.
type load struct {
	partitions, stores, commands int
	events                       int // in each store's history
	event                        filled
	body                         string
}

func padding(bytes int) string { return strings.Repeat(" ", bytes) }

// peak runs a replica with default settings in a process of its own until the
// load is done. It returns that process's largest live heap and resident set, in MB.
func (l load) peak(t testing.TB) (heap, resident int) {
	w := &world{Env: testenv.New(t, testenv.Partitions(l.partitions)), t: t}
	w.Exec(`
		WITH head AS (INSERT INTO settle.streams SELECT 'store/' || n, $2::bigint FROM generate_series(0, $1::integer - 1) n RETURNING stream)
		INSERT INTO settle.events (stream, version, recorded_at, id, schema_version, type, data)
		SELECT stream, version, now(), gen_random_uuid(), 1, 'filled', $3::json FROM head, generate_series(1, $2::bigint) version`,
		l.stores, l.events, l.event)
	for i := range l.commands {
		w.Send(fmt.Sprint("store.touch.", i%l.stores), l.body)
	}
	child := exec.CommandContext(t.Context(), os.Args[0], w.DatabaseURL, w.NATSURL)
	child.Env, child.Stderr = append(os.Environ(), measuredNamespace+"="+string(w.Namespace)), os.Stderr
	input, output := must.Get(child.StdinPipe()), must.Get(child.StdoutPipe())
	require.NoError(t, child.Start())
	w.Drain()
	require.NoError(t, input.Close())
	var reconnects int
	must.Get(fmt.Fscan(output, &heap, &resident, &reconnects))
	require.NoError(t, child.Wait())
	require.Zero(t, reconnects, "NATS cut the replica off")
	require.Equal(t, l.commands, w.Count(`settle.events WHERE type = 'touched'`))
	w.wantNoAttemptSpent()
	return heap, resident
}

const measuredNamespace = "CONSUMER_TEST_MEASURED"

// runMeasured is the process that load.peak starts. It reports when its input ends.
func runMeasured() {
	ctx, conn := context.Background(), must.Get(broker.Connect(os.Args[2], "measured"))
	runner := must.Get(consumer.New(consumer.Config{
		Namespace: wire.Namespace(os.Getenv(measuredNamespace)), Registry: must.Get(engine.NewRegistry(stores())),
		Pool: must.Get(postgres.Open(ctx, os.Args[1], "measured")), NATS: conn,
	}))
	go func() { panic(runner.Run(ctx)) }()
	var peak atomic.Uint64
	var afterCollection func(int)
	afterCollection = func(int) {
		live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
		metrics.Read(live)
		peak.Store(max(peak.Load(), live[0].Value.Uint64()))
		runtime.AddCleanup(new(*byte), afterCollection, 0)
	}
	afterCollection(0)
	bufio.NewScanner(os.Stdin).Scan()

	_, status, _ := strings.Cut(string(must.Get(os.ReadFile("/proc/self/status"))), "VmHWM:")
	var residentKB int
	must.Get(fmt.Sscan(status, &residentKB))
	fmt.Println(peak.Load()>>20, residentKB>>10, conn.Stats().Reconnects)
	os.Exit(0)
}

// Each load moves at least twice the limit through the replica.
func TestLiveHeapStaysWithinItsBudgets(t *testing.T) {
	const limit = 160 // MB
	// A concurrent collection counts what is allocated meanwhile as live, and on a busy machine that has no bound.
	t.Setenv("GODEBUG", "gcstoptheworld=1")
	for name, l := range map[string]load{
		"one large aggregate, slow handlers": {partitions: 1, stores: 1, commands: 100, events: 1, event: filled{Bytes: 8 << 20}, body: `{"millis":10}`},
		"many large aggregates":              {partitions: 1, stores: 100, commands: 100, events: 1, event: filled{Bytes: 4 << 20}, body: `{"millis":55}`},
		"large histories":                    {partitions: 1, stores: 100, commands: 100, events: 8, event: filled{Padding: padding(400 << 10)}},
		"large commands in many partitions":  {partitions: 128, stores: 800, commands: 800, body: "{}" + padding(400<<10)},
	} {
		t.Run(name, func(t *testing.T) {
			heap, _ := l.peak(t)
			t.Logf("live heap: %d MB", heap)
			require.Less(t, heap, limit)
		})
	}
}

// BenchmarkMemory reports the peak resident set of a replica under loads that are large in bytes.
func BenchmarkMemory(b *testing.B) {
	for name, l := range map[string]load{
		"busy aggregate":   {partitions: 16, stores: 1, commands: 800, events: 1, event: filled{Entries: 50_000}},
		"large aggregates": {partitions: 16, stores: 100, commands: 300, events: 1, event: filled{Entries: 50_000}},
		"cold histories":   {partitions: 16, stores: 400, commands: 400, events: 120, event: filled{Padding: padding(8 << 10)}},
		"large commands":   {partitions: 128, stores: 1500, commands: 1500, body: "{}" + padding(400<<10)},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				heap, resident := l.peak(b)
				b.ReportMetric(float64(heap), "live-MB")
				b.ReportMetric(float64(resident), "resident-MB")
			}
		})
	}
}
