package repartition

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/consumer/partitions"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type step struct {
	N     int  `json:"n"`
	Waits bool `json:"waits,omitempty"` // until the rig is released
}

// A rig has counters, which reject a step that is not their next. So one that overtakes leaves a dead letter.
type rig struct {
	*testenv.Env
	t        *testing.T
	registry *engine.Registry
	released atomic.Bool
	resends  bool // NATS is a cluster, which loses a publish that meets an election

	mu   sync.Mutex
	sent map[string]int
}

func newRig(t *testing.T, options ...testenv.Option) *rig {
	t.Parallel()
	r := &rig{Env: testenv.New(t, options...), t: t, sent: map[string]int{}}
	counter := handlers.NewAggregate[step]("counter")
	handlers.On(counter, "stepped", func(c *step, e step) { c.N = e.N })
	take := func(_ *handlers.Context, c, s step) (handlers.Events, error) {
		switch {
		case s.N != c.N+1:
			return nil, errors.Rejected("step %d came after %d", s.N, c.N)
		case s.Waits && !r.released.Load():
			return nil, errors.New("not yet")
		}
		return handlers.Events{s}, nil
	}
	handlers.CreateOrHandle(counter, "step", take)
	handlers.Handle(counter, "go-on", take)
	r.registry = must.Get(engine.NewRegistry(counter))
	return r
}

func (r *rig) config() consumer.Config {
	return consumer.Config{Registry: r.registry, MaxAttempts: 1 << 20, BackoffMax: 500 * time.Millisecond}
}

func (r *rig) send(id string, waits bool) error {
	r.mu.Lock()
	r.sent[id]++
	n := r.sent[id]
	r.mu.Unlock()
	m := r.Message("counter.step."+id, fmt.Sprintf(`{"n":%d,"waits":%t}`, n, waits))
	publish := func() error {
		_, err := r.JS.PublishMsg(context.WithoutCancel(r.t.Context()), m)
		return err
	}
	if !r.resends {
		return publish()
	}
	m.Header.Set(wire.HeaderCommandID, strconv.Itoa(n))
	testenv.Eventually(r.t, "the cluster to store a step", func() bool { return publish() == nil })
	return nil
}

func (r *rig) sendToEach(prefix string, count int, waits bool) {
	for i := range count {
		r.Check(r.send(prefix+strconv.Itoa(i), waits))
	}
}

// load sends steps until it is stopped. A publish that is refused fails the test.
func (r *rig) load() (stop func()) {
	return testenv.Serve(r.t, func(ctx context.Context) error {
		for turn, ticks := 0, time.Tick(5*time.Millisecond); ctx.Err() == nil; turn++ {
			if err := r.send("busy"+strconv.Itoa(turn%16), false); err != nil {
				return err
			}
			<-ticks
		}
		return nil
	})
}

// flows waits until each of some aggregates, which reach most partitions, has had a further step.
func (r *rig) flows() {
	r.sendToEach("probe", 40, false)
	r.mu.Lock()
	version := r.sent["probe0"]
	r.mu.Unlock()
	r.AwaitRows(40, `settle.streams WHERE stream LIKE 'counter/probe%' AND version = $1`, version)
}

// verify checks that every step was applied, and so in order.
func (r *rig) verify() {
	r.released.Store(true)
	r.Drain()
	require.Empty(r.t, testenv.Query[string](r.Env, `SELECT stream || ': ' || message FROM settle.dead_letters WHERE stream LIKE 'counter/%'`))
	var steps int
	for _, n := range r.sent {
		steps += n
	}
	require.Equal(r.t, steps, r.Count(`settle.events`))
}

func (r *rig) request(count int) Request {
	return Request{Namespace: r.Namespace, Pool: r.Pool, JetStream: r.JS, Count: count, Actor: "for-" + strconv.Itoa(count)}
}

func (r *rig) repartition(count int) {
	r.t.Helper()
	report, err := r.request(count).Run(r.t.Context(), testenv.Patience)
	require.NoError(r.t, err)
	require.True(r.t, report.Done, "%+v", report)
}

func (r *rig) layout() layout.Record {
	return must.Get(r.request(0).servers().Layout().Read(r.t.Context()))
}

// status returns a whole report. One for which NATS was too slow says nothing of a change.
func (r *rig) status() (report status.Report) {
	testenv.Eventually(r.t, "NATS to answer in time", func() bool {
		report = must.Get(status.Read(r.t.Context(), r.Pool, r.JS, r.Namespace))
		return report.NATSError == ""
	})
	return report
}

// awaitRest waits until nothing is left of any change: each partition has one consumer, with one filter.
func (r *rig) awaitRest(count int) {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprint(count, " plain partitions"), func() bool {
		known, report := r.layout(), r.status()
		stream := must.Get(r.JS.Stream(r.t.Context(), r.Namespace.CommandStream()))
		return len(known.Whole) == 1 && len(known.Carried) == 0 && len(report.Partitions) == count+1 && stream.CachedInfo().State.Consumers == count+1 &&
			!slices.ContainsFunc(report.Partitions, func(p status.Partition) bool { return p.Owner == "" || p.Waiting == nil })
	})
}

func (r *rig) setTransform(p wire.Partitioning) {
	config := must.Get(r.JS.Stream(r.t.Context(), r.Namespace.CommandStream())).CachedInfo().Config
	config.SubjectTransform = broker.Transform(r.Namespace, p)
	must.Get(r.JS.UpdateStream(r.t.Context(), config))
}

func TestWaitingAggregatesKeepTheirOrderAndHoldUpNoOther(t *testing.T) {
	r := newRig(t)
	start.Consumer(r.Env, r.config())
	stopSecond := start.Consumer(r.Env, r.config())
	r.sendToEach("stuck", 20, true)
	r.Send("counter.go-on.late", `{"n":2}`) // it waits for its aggregate
	stopLoad := r.load()
	r.flows()

	for _, count := range []int{32, 6} {
		r.repartition(count)
		r.sendToEach("stuck", 20, false)
		r.flows()
		require.Len(t, r.status().Partitions, count+1)
		require.Nil(t, r.status().Repartition)
		require.Zero(t, r.Count(`settle.events WHERE stream LIKE 'counter/stuck%'`))
		stopSecond()
	}
	testenv.Eventually(t, "each waiting command to be listed once", func() bool { return r.Count(`settle.waits`) == 21 })
	require.Subset(t, r.layout().Carried, []string{"counter.stuck0", "counter.late"})

	// A command that creates the aggregate still passes one that was filed two counts ago.
	r.Check(r.send("late", false))
	r.mu.Lock()
	r.sent["late"]++
	r.mu.Unlock()
	r.AwaitRows(2, `settle.events WHERE stream = 'counter/late'`)
	require.Equal(t, "dead_lettered", r.Ask("stray", "{}").Outcome)

	r.released.Store(true)
	r.awaitRest(6)
	stopLoad()
	r.verify()
}

func TestARunThatWasInterruptedIsResumedOrCalledOff(t *testing.T) {
	r := newRig(t)
	start.Consumer(r.Env, r.config())
	r.sendToEach("stuck", 4, true)
	stopLoad := r.load()

	require.NoError(t, r.request(6).ask(t.Context()))
	r.flows()
	change := r.status().Repartition
	require.Equal(t, &layout.Change{To: 6, Serving: 2, By: "for-6", Since: change.Since, Unfinished: true}, change)

	// Left alone, the consumers go back to the count that the stream has.
	r.Exec(`UPDATE settle.partition_layout SET wanted_at = wanted_at - interval '1 hour'`)
	must.Get(r.request(0).servers().Layout().Replace(t.Context(), r.layout(), r.layout().Layout))
	testenv.Eventually(t, "the old partitions", func() bool { return r.layout().Partitions() == 4 })
	require.True(t, r.status().Repartition.Unfinished)
	r.repartition(4)
	require.Nil(t, r.status().Repartition)

	// Once the stream has the count, they need no operator.
	require.NoError(t, r.request(8).ask(t.Context()))
	require.NoError(t, r.request(8).follow(t.Context(), &Report{}))
	r.sendToEach("stuck", 4, false)
	testenv.Eventually(t, "the new partitions", func() bool { return r.layout().Partitions() == 8 })
	r.repartition(8)
	stopLoad()
	r.verify()
}

func TestOfTwoOperatorsTheLaterWins(t *testing.T) {
	r := newRig(t)
	start.Consumer(r.Env, r.config())
	stopLoad := r.load()
	require.NoError(t, r.request(8).ask(t.Context()))
	require.NoError(t, r.request(12).ask(t.Context()))
	require.ErrorContains(t, r.request(8).follow(t.Context(), &Report{}), "for-12 has asked for 12 partitions meanwhile")

	counts := []int{8, 2, 8}
	results := make([]error, len(counts))
	var operators sync.WaitGroup
	for i, count := range counts {
		operators.Go(func() { _, results[i] = r.request(count).Run(t.Context(), testenv.Patience) })
	}
	operators.Wait()
	var succeeded []int
	for i, err := range results {
		if err == nil {
			succeeded = append(succeeded, counts[i])
			continue
		}
		require.ErrorContains(t, err, "the later request stands")
	}
	require.Contains(t, succeeded, r.layout().Wanted.Count)
	r.awaitRest(r.layout().Wanted.Count)
	require.Nil(t, r.status().Repartition)
	stopLoad()
	r.verify()
}

func TestAFrozenReplicaCommitsNothingUnderTheOldCount(t *testing.T) {
	r := newRig(t, testenv.Partitions(8))
	database, databaseURL := r.ProxyDatabase(t)
	network, natsURL := r.ProxyNATS(t)
	frozen := r.config()
	frozen.Pool, frozen.NATS = must.Get(postgres.Open(t.Context(), databaseURL, "frozen")), must.Get(broker.Connect(natsURL, "frozen"))
	t.Cleanup(func() { frozen.NATS.Close(); go frozen.Pool.Close() })
	start.Consumer(r.Env, frozen)
	stopLoad := r.load()
	r.flows()

	// It has also frozen inside a transaction of a partition that is about to go, with a head locked.
	tx := must.Get(r.Pool.Begin(t.Context()))
	defer tx.Rollback(t.Context()) //nolint:errcheck // Its connection is ended.
	must.Get(tx.Exec(t.Context(), r.Schema.SQL(`SELECT settle.fence(ARRAY[id], ARRAY[epoch]) FROM settle.leases WHERE role = 'consumer' AND slot = 7;
		SELECT FROM settle.streams WHERE stream = 'counter/probe0' FOR UPDATE`)))
	database.Stall()
	network.Stall()
	start.Consumer(r.Env, r.config())
	r.repartition(2)
	r.flows()
	database.Resume()
	network.Resume()
	r.AwaitRows(2, `(SELECT DISTINCT owner FROM settle.leases WHERE owner IS NOT NULL) owners`)
	r.awaitRest(2)
	stopLoad()
	r.verify()
}

func TestAPausedServiceChangesAndTooLongAWaitIsExplained(t *testing.T) {
	r := newRig(t, testenv.Partitions(1))
	must.Get(status.Pause(t.Context(), r.Pool, r.Namespace, "", "test"))
	r.sendToEach("few", 100, false)

	// With no consumer, there is nothing to wait for.
	report := must.Get(r.request(2).Run(t.Context(), testenv.Patience))
	require.Equal(t, Report{From: 1, To: 2, Meanwhile: 1, Commands: 100, Switched: true, WaitsFor: "a consumer to start"}, report)
	start.Consumer(r.Env, r.config())
	r.AwaitRows(1, `settle.leases WHERE owner IS NOT NULL`)
	r.repartition(2)
	require.Len(t, r.layout().Carried, 100)

	r.sendToEach("few", 100, false)
	r.Check(r.send("Jos\uFFFD", false)) // no filter can name it
	require.True(t, must.Get(r.request(3).Run(t.Context(), 0)).Switched)
	r.AwaitRows(1, `settle.partition_layout WHERE waits_for LIKE '%at least 101 aggregates%'`)
	require.Equal(t, 1, r.status().Repartition.Serving)
	must.Get(status.Resume(t.Context(), r.Pool, r.Namespace, ""))
	r.verify()
}

func TestAReplicatedStreamKeepsBothCountsUntilEachServerIsBack(t *testing.T) {
	r := newRig(t)
	var routes []string
	for range 3 {
		routes = append(routes, fmt.Sprint("127.0.0.1:", must.Get(devstack.FreePort(t.Context()))))
	}
	var nodes []testenv.Node
	for i, route := range routes {
		nodes = append(nodes, testenv.StartNode(t, fmt.Sprintf(`server_name: n%d, cluster {name: c, listen: %q, no_advertise: true, routes: ["nats://%s"]}`,
			i, route, strings.Join(routes, `", "nats://`))))
	}
	r.NATS = nodes[0].Connect(t)
	r.JS, r.resends = broker.API{}.Open(r.NATS), true
	testenv.Eventually(t, "the streams", func() bool {
		return broker.Streams{Namespace: r.Namespace, Partitions: 1}.Ensure(t.Context(), r.JS) == nil
	})
	start.Consumer(r.Env, r.config())
	r.sendToEach("stuck", 10, true)
	r.flows()

	// The server that is away misses the change, and will file commands from after it by what it knows then.
	var leader string
	testenv.Eventually(t, "the stream's leader", func() bool {
		if stream, err := r.request(0).servers().Stream(t.Context()); err == nil {
			leader = stream.CachedInfo().Cluster.Leader
		}
		return leader != ""
	})
	away := 2
	if leader == "n2" {
		away = 1
	}
	r.Check(nodes[away].Stop())
	testenv.Eventually(t, "the stream to have the count", func() bool {
		report, err := r.request(2).Run(t.Context(), 0)
		return err == nil && report.Switched
	})
	r.sendToEach("stuck", 10, false)
	r.sendToEach("later", 10, true)
	r.AwaitRows(1, `settle.partition_layout WHERE waits_for LIKE $1`, fmt.Sprintf("the NATS server n%d,%%", away))
	r.flows()
	r.Check(nodes[away].Restart(t.Context()))
	r.repartition(2)
	r.sendToEach("later", 10, false)
	r.verify()
}

func TestTheCountOutlastsLossesOfNATS(t *testing.T) {
	r := newRig(t)
	start.Consumer(r.Env, r.config())
	start.Relay(r.Env)
	r.AwaitRows(3, `settle.seen_streams`)
	r.flows()
	r.repartition(8)
	r.awaitRest(8)

	// The stream is back at its old transform, and has a command that was filed by a count in between.
	r.setTransform(wire.LaterPartitioning(2))
	r.sendToEach("between", 1, false)
	r.setTransform(wire.FirstPartitioning(4))
	r.flows()
	r.Drain()
	require.True(t, r.status().Repartition.Unfinished)

	r.Check(r.JS.DeleteStream(t.Context(), r.Namespace.CommandStream()))
	testenv.Eventually(t, "the stream to return", func() bool { return r.Backlog() == 0 })
	require.Equal(t, wire.LaterPartitioning(8), partitions.Of(must.Get(r.request(0).servers().Stream(t.Context()))))
	r.flows()
	r.verify()
}

func TestASettingThatNamesTheOldCountHasNoEffect(t *testing.T) {
	r := newRig(t)
	migrate := func(count int) error {
		return server.Migrate(t.Context(), server.Config{
			Migrate: true, Logger: r.Logger, Servers: server.Servers{Pool: r.Pool, Conn: r.NATS}, Streams: broker.Streams{Namespace: r.Namespace, Partitions: count},
		})
	}
	require.ErrorContains(t, migrate(8), "first run `consumer repartition 8`")
	must.Get(r.request(8).Run(t.Context(), testenv.Patience))
	require.NoError(t, errors.Join(migrate(4), migrate(8)))
	r.setTransform(wire.FirstPartitioning(4))
	require.NoError(t, migrate(8))
	r.Check(r.JS.DeleteStream(t.Context(), r.Namespace.CommandStream()))
	require.NoError(t, migrate(4))
	require.Equal(t, wire.LaterPartitioning(8), partitions.Of(must.Get(r.request(0).servers().Stream(t.Context()))))
}

func TestAChangeThatWouldDoHarmIsRefused(t *testing.T) {
	r := newRig(t)
	config := broker.Streams{Namespace: r.Namespace, Partitions: 4}.Commands()
	config.MaxConsumers = 8
	r.Check(r.JS.DeleteStream(t.Context(), config.Name))
	must.Get(r.JS.CreateStream(t.Context(), config))
	stop := start.Consumer(r.Env, r.config())
	r.awaitRest(4)
	stop()
	_, err := r.request(8).Run(t.Context(), testenv.Patience)
	require.ErrorContains(t, err, "max_consumers is 8")
	r.Exec(`UPDATE settle.leases SET epoch = 0`)
	_, err = r.request(2).Run(t.Context(), testenv.Patience)
	require.ErrorContains(t, err, "NATS is ahead of PostgreSQL")
	require.Zero(t, r.layout().Wanted)
}
