package relay

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A rig is a namespace, and ways to fill its outbox and read its streams. It
// sends no wake-ups, so whatever arrives was found by polling.
type rig struct {
	*testenv.Env
	t        *testing.T
	versions map[string]int64
}

func newRig(t *testing.T, options ...testenv.Option) *rig {
	t.Helper()
	t.Parallel()
	return &rig{testenv.New(t, options...), t, map[string]int64{}}
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// A running relay is stopped when its test ends.
type running struct {
	*Relay
	done chan error
	stop func()
}

func (r *rig) start() *running { return r.startOn(r.Pool, r.NATS, Config{}) }

func (r *rig) startOn(pool *pgxpool.Pool, conn *nats.Conn, config Config) *running {
	r.t.Helper()
	config.Namespace, config.Logger = r.Namespace, cmp.Or(config.Logger, r.Logger)
	config.LeaseTTL, config.CheckInterval = 2*time.Second, 100*time.Millisecond
	relay, err := New(pool, conn, config)
	r.must(err)
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	run := &running{relay, make(chan error, 1), func() { cancel(); wg.Wait() }}
	wg.Go(func() { run.done <- relay.Run(ctx) })
	r.t.Cleanup(run.stop)
	return run
}

// startProxied starts a relay that reaches both servers through proxies.
func (r *rig) startProxied(config Config) (relay *running, database, natsLink *testenv.Proxy) {
	r.t.Helper()
	database, databaseURL := r.ProxyDatabase(r.t)
	natsLink, natsURL := r.ProxyNATS(r.t)
	pool, err := postgres.Open(r.t.Context(), databaseURL, "test")
	r.must(err)
	r.t.Cleanup(pool.Close)
	conn, err := broker.Connect(natsURL, "test", nats.PingInterval(time.Hour)) // a frozen process sends no pings
	r.must(err)
	r.t.Cleanup(conn.Close)
	relay = r.startOn(pool, conn, config)
	r.eventually("the relay to lead", func() bool { t := relay.term.Load(); return t != nil && t.reconciled.Load() })
	return relay, database, natsLink
}

func (r *rig) eventually(what string, condition func() bool) {
	r.t.Helper()
	testenv.Eventually(r.t, what, condition)
}

func (r *rig) exec(sql string, args ...any) {
	r.t.Helper()
	_, err := r.Pool.Exec(r.t.Context(), r.Schema.SQL(sql), args...)
	r.must(err)
}

func (r *rig) number(sql string, args ...any) (n int64) {
	r.t.Helper()
	r.must(r.Pool.QueryRow(r.t.Context(), r.Schema.SQL(sql), args...).Scan(&n))
	return n
}

func (r *rig) begin() pgx.Tx {
	r.t.Helper()
	tx, err := r.Pool.Begin(r.t.Context())
	r.must(err)
	r.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	return tx
}

// records returns the next count events, spread over the accounts.
func (r *rig) records(count int, accounts ...string) []event.Record {
	records := make([]event.Record, count)
	for i := range records {
		id := accounts[i%len(accounts)]
		r.versions[id]++
		records[i] = event.Record{
			Stream: event.StreamID{Aggregate: "account", ID: id}, Version: r.versions[id], ID: uuid.New(),
			Type: "deposited", SchemaVersion: 1, Data: json.RawMessage(`{"amount":1}`), Time: time.Now(),
		}
	}
	return records
}

func (r *rig) store(db postgres.Querier, records []event.Record) []event.Record {
	r.t.Helper()
	b := &pgx.Batch{}
	eventsql.QueueEvents(b, r.Schema, records)
	r.must(db.SendBatch(r.t.Context(), b).Close())
	return records
}

func (r *rig) append(count int) []event.Record {
	r.t.Helper()
	return r.store(r.Pool, r.records(count, "alice", "bob", "carol"))
}

func (r *rig) enqueue(db postgres.Querier, messages ...outgoing.Message) {
	r.t.Helper()
	b := &pgx.Batch{}
	outgoing.Queue(b, r.Schema, messages)
	r.must(db.SendBatch(r.t.Context(), b).Close())
}

func (r *rig) handle(name string) jetstream.Stream {
	r.t.Helper()
	stream, err := r.JS.Stream(r.t.Context(), name)
	r.must(err)
	return stream
}

func (r *rig) reconfigure(name string, change func(*jetstream.StreamConfig)) {
	r.t.Helper()
	config := r.handle(name).CachedInfo().Config
	change(&config)
	_, err := r.JS.UpdateStream(r.t.Context(), config)
	r.must(err)
}

func (r *rig) recreate(name string) {
	r.t.Helper()
	r.must(r.JS.DeleteStream(r.t.Context(), name))
	r.must(broker.Streams{Namespace: r.Namespace}.Ensure(r.t.Context(), r.JS))
}

// contents returns what a stream holds.
func (r *rig) contents(name string) (messages []*jetstream.RawStreamMsg) {
	r.t.Helper()
	var next uint64
	r.eventually("the end of "+name, func() bool { // a cluster may be choosing a leader
		stream, err := r.JS.Stream(r.t.Context(), name)
		for err == nil {
			var m *jetstream.RawStreamMsg
			if m, err = stream.GetMsg(r.t.Context(), next+1, jetstream.WithGetMsgSubject(">")); err == nil {
				messages, next = append(messages, m), m.Sequence
			}
		}
		return errors.Is(err, jetstream.ErrMsgNotFound)
	})
	return messages
}

// await returns a stream's contents once it holds count messages or more.
func (r *rig) await(name string, count int) []*jetstream.RawStreamMsg {
	r.t.Helper()
	r.eventually(fmt.Sprintf("%d messages in %s", count, name), func() bool {
		stream, err := r.JS.Stream(r.t.Context(), name)
		return err == nil && int(stream.CachedInfo().State.Msgs) >= count
	})
	return r.contents(name)
}

// wantEvents waits for the event stream to hold these, and no others, from sequence 1 on.
func (r *rig) wantEvents(parts ...[]event.Record) {
	r.t.Helper()
	want := slices.Concat(parts...)
	got := r.await(r.Namespace.EventStream(), len(want))
	if len(got) != len(want) {
		r.t.Fatalf("the stream has %d events, want %d", len(got), len(want))
	}
	for i, m := range got {
		if m.Sequence != uint64(i+1) || m.Header.Get("ce-id") != want[i].ID.String() ||
			m.Header.Get(wire.HeaderAggregateVersion) != strconv.FormatInt(want[i].Version, 10) || string(m.Data) != string(want[i].Data) {
			r.t.Fatalf("message %d is sequence %d, %v; want version %d of %s", i+1, m.Sequence, m.Header, want[i].Version, want[i].Stream)
		}
	}
}

func (r *rig) backlog() Backlog {
	r.t.Helper()
	backlog, err := ReadBacklog(r.t.Context(), r.Pool, r.JS, r.Namespace)
	r.must(err)
	return backlog
}
