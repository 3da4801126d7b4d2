package relay_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server/service"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

type (
	number struct {
		N int `json:"n"`
	}
	ticked number
	noted  number
)

// A saga is a running service in which each tick of a "src" sends a follow-up to the
// "sink" of that id, sets a timer for its "alarm", and has a reaction that sends to its "tally".
type saga struct {
	*testenv.Env
	t        *testing.T
	registry *engine.Registry
	server   *devstack.NATS
	store    string // the server's directory

	unavailable atomic.Bool // the receivers and the reaction wait
	failing     atomic.Bool // the receivers dead-letter
	stuck       sync.Map    // ids for which the reaction waits
	ticks       map[string]int
}

func newSaga(t *testing.T) *saga {
	t.Helper()
	t.Parallel()
	s := &saga{Env: testenv.New(t), t: t, store: t.TempDir(), ticks: map[string]int{}}
	s.server = must.Get(devstack.StartNATS(t.Context(), devstack.NATSOptions{Dir: s.store}))
	t.Cleanup(func() { require.NoError(t, s.server.Crash()) })
	shared := s.JS
	s.NATS = must.Get(broker.Connect(s.server.URL(), "saga"))
	s.JS = must.Get(jetstream.New(s.NATS))
	t.Cleanup(func() { s.NATS.Close(); s.JS = shared })
	require.NoError(t, broker.Streams{Namespace: s.Namespace, Partitions: 2}.Ensure(t.Context(), s.JS))

	s.registry = must.Get(engine.NewRegistry(source(), s.receiver("sink"), s.receiver("alarm"), s.receiver("tally"), s.reaction()))
	process := service.Consumer{Relay: true, Config: consumer.Config{
		Registry: s.registry, BackoffInitial: 20 * time.Millisecond, BackoffMax: 200 * time.Millisecond,
	}}
	start.Prepare(s.Env, s.registry)
	start.Services(s.Env, start.Host(s.Env), process.Services()...)
	return s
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
		if _, stuck := s.stuck.Load(e.AggregateID); stuck || s.unavailable.Load() {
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
	}
}

var ten = strings.Split("abcdefghij", "")

func TestWhatIsOwedIsDoneInOrderAfterALoss(t *testing.T) {
	for name, prepare := range map[string]func(*saga) (lose func()){
		"the tail":  (*saga).copyStore,
		"the store": func(s *saga) func() { return s.deleteStore },
		"a purge": func(s *saga) func() {
			return func() { require.NoError(s.t, s.commandStream().Purge(s.t.Context())) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSaga(t)
			s.tick(2, ten...)
			s.wantEffects(ten...)
			lose := prepare(s)
			s.unavailable.Store(true)
			s.tick(10, ten...)
			s.awaitStored(300)
			lose()
			s.tick(10, ten...)
			s.unavailable.Store(false)
			s.tick(5, ten...)
			s.wantEffects(ten...)
			s.await(`settle.obligations`, 0)
			require.Zero(t, s.count(`settle.dead_letters`))
			require.Equal(t, 2, broker.PartitionCount(s.commandStream().CachedInfo().Config))
			require.Equal(t, 10, s.count(`settle.outbox_schedule`), "only the last of each replaced timer is left")
		})
	}
}

func TestLossIsRecorded(t *testing.T) {
	s := newSaga(t)
	s.tick(1, "a")
	s.wantEffects("a")
	s.await(`settle.seen_streams WHERE last_sequence > 0 AND name LIKE '%COMMANDS'`, 1)
	s.deleteStore()
	s.await(`settle.stream_losses WHERE stream LIKE '%COMMANDS'`, 1)
}

func TestRedrivesInALostTailRun(t *testing.T) {
	s := newSaga(t)
	s.failing.Store(true)
	for _, id := range ten[:5] {
		s.publish("sink.note."+id, "first", `{"n":1}`)
	}
	s.await(`settle.dead_letters`, 5)
	restore := s.copyStore()
	s.unavailable.Store(true)
	s.failing.Store(false)
	letters := deadletter.New(deadletter.Config{Namespace: s.Namespace, Pool: s.Pool, Registry: s.registry})
	require.NoError(t, letters.Run(t.Context(), &deadletter.Operation{
		Request: deadletter.Request{Verb: deadletter.Redrive, Actor: "test", Filter: deadletter.Filter{All: true}},
	}))
	s.awaitStored(5)
	restore()
	s.unavailable.Store(false)
	s.await(`settle.dead_letters WHERE status = 'resolved'`, 5)
}

func TestWaitingCommandsAreNotSentAgainAfterAReconnect(t *testing.T) {
	s := newSaga(t)
	s.unavailable.Store(true)
	s.tick(2, ten...)
	s.awaitStored(60)
	s.await(`settle.obligations WHERE sequence IS NOT NULL`, 60)
	before := s.commandStream().CachedInfo().State.LastSeq
	for range 2 {
		s.restart(func() error { return nil })
	}
	s.tick(1, "a") // its three commands are sent after the sweep that the reconnect starts
	s.await(`settle.obligations WHERE sequence IS NOT NULL`, 63)
	require.Equal(t, 60, s.count(fmt.Sprint(`settle.obligations WHERE sequence <= `, before)))
	require.Zero(t, s.count(`settle.stream_losses`))
}

func TestEnqueuedCommandsAreOwedInAnySpelling(t *testing.T) {
	s := newSaga(t)
	s.unavailable.Store(true)
	_, err := s.Pool.Exec(t.Context(), s.Schema.SQL(`SELECT settle.enqueue($1 || id, '{"n":1}') FROM unnest(ARRAY['a', '%62']) AS id`), string(s.Namespace)+".cmd.sink.note.")
	require.NoError(t, err)
	s.publish("sink.note.%63", "forwarded", `{"n":1}`)
	s.await(`settle.obligations WHERE reason IS NOT NULL`, 3)
	s.deleteStore()
	s.unavailable.Store(false)
	s.await(`settle.events WHERE stream IN ('sink/a', 'sink/b', 'sink/c')`, 3)
	s.await(`settle.obligations`, 0)
}

func TestOwedCreatingCommandPassesThoseThatWaitForIt(t *testing.T) {
	s := newSaga(t)
	_, err := s.Pool.Exec(t.Context(), s.Schema.SQL(`
		SELECT settle.enqueue($1 || command || '.a', convert_to('{"n":' || n || '}', 'UTF8'), key => 'a')
		FROM unnest(ARRAY['amend', 'amend', 'note', 'amend'], ARRAY[2, 3, 1, 4]) AS c (command, n)`), string(s.Namespace)+".cmd.sink.")
	require.NoError(t, err)
	s.await(`settle.events WHERE (data ->> 'n')::integer = version`, 4)
	require.EqualValues(t, 4, s.commandStream().CachedInfo().State.LastSeq, "none was dropped and sent again")
}

func TestStuckAggregatesStopNoHealthyOne(t *testing.T) {
	s := newSaga(t)
	var stuck []string
	for i := range 60 {
		stuck = append(stuck, fmt.Sprint("stuck", i))
		s.stuck.Store(stuck[i], true)
	}
	s.tick(110, stuck...)
	s.tick(3, "healthy")
	s.wantEffects("healthy")
}

func TestStrayCommandToAReactionHoldsUpNoDelivery(t *testing.T) {
	s := newSaga(t)
	ids := []string{"stray", "event-1-1-000000000000000000000000", "event-1-1-000000000000000000000000"}
	for i, id := range ids {
		s.publish("counter-on-src.ticked.a", id, strings.Repeat("x", i*300<<10))
	}
	s.tick(3, "a")
	s.wantEffects("a")
	require.Equal(t, len(ids), s.count(`settle.dead_letters WHERE code = 'unauthorized'`))
}

func TestFollowUpPassesTimersThatFallDueTogether(t *testing.T) {
	const timers = 20_000
	s := newSaga(t)
	_, err := s.Pool.Exec(t.Context(), s.Schema.SQL(`
		INSERT INTO settle.outbox_schedule (due_at, message_id, topic, key, headers, body)
		SELECT now(), n, $1::text || n, n, '{}', '{"n":1}' FROM generate_series(1, $2::integer) AS n`), string(s.Namespace)+".cmd.alarm.note.", timers)
	require.NoError(t, err)
	most := 0
	for _, id := range slices.Repeat([]string{"a"}, 5) {
		s.tick(1, id)
		testenv.Eventually(t, "the follow-up", func() bool {
			most = max(most, int(s.commandStream().CachedInfo().State.Msgs)+s.count(`settle.outbox`))
			return s.count(`settle.events WHERE stream = 'sink/a'`) == s.ticks[id]
		})
	}
	require.Less(t, most, timers/4, "commands that a follow-up can find ahead of it")
}
