package relay_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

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
			require.Equal(t, 2, broker.PartitioningOf(s.commandStream().CachedInfo().Config).Count)
			require.Equal(t, 10, s.count(`settle.outbox_schedule`), "only the last of each replaced timer is left")
		})
	}
}

func TestLossIsReported(t *testing.T) {
	s := newSaga(t)
	s.tick(1, "a")
	s.wantEffects("a")
	s.await(`settle.seen_streams WHERE last_sequence > 0 AND name LIKE '%COMMANDS'`, 1)
	s.deleteStore()
	s.awaitLog("NATS has lost data")
	s.awaitMetrics(`settle_stream_loss_age_seconds{stream="\w+_COMMANDS"} \d.*`, `settle_stream_loss_age_seconds{stream="\w+_DEAD_LETTERS"} \+Inf`)
	s.await(`settle.stream_losses WHERE stream LIKE '%COMMANDS'`, 1)
	require.Regexp(t, `warning, losses: NATS lost data of SETTLE_COMMANDS, as noticed at \d{4}-\S+Z: it has been created anew`, s.examine())
}

func TestATailThatIsLostUnderLoadLosesNoEffect(t *testing.T) {
	s := newSaga(t)
	s.tick(5, ten...)
	restore := s.copyStore()
	for range 3 {
		s.tick(20, ten...) // their effects are still on the way
		restore()
	}
	s.tick(5, ten...)
	s.wantEffects(ten...)
}

func TestAServiceWithLeastPrivilegeStartsAfterALossAndPassesAStray(t *testing.T) {
	s := newIdleSaga(t, string(must.Get(os.ReadFile("../../deploy/nats-permissions.conf")))+`
		no_auth_user: admin
		authorization {timeout: 30, users: [
			{user: admin, password: a}, {user: service, password: s, permissions: $SETTLE_SERVICE}
			{user: migrate, password: m, permissions: $SETTLE_MIGRATE}, {user: producer, password: p, permissions: $SETTLE_PRODUCER}]}`)
	grants, _, _ := strings.Cut(string(must.Get(os.ReadFile("../../deploy/grants.sql"))), "ALTER DEFAULT") // those would outlast the test
	s.Exec(strings.ReplaceAll(`CREATE ROLE settle_service;`+grants, "settle", string(s.Namespace)))
	s.servers.Pool = must.Get(postgres.Open(t.Context(), s.DatabaseURL+"&role="+string(s.Namespace)+"_service", "saga"))
	t.Cleanup(s.servers.Pool.Close)
	s.servers.Conn = must.Get(broker.Connect(s.server.URL(), "saga", nats.UserInfo("service", "s"), nats.CustomInboxPrefix(broker.ServiceInbox(s.Namespace))))
	t.Cleanup(s.servers.Conn.Close)

	stop := s.start()
	s.unavailable.Store(true)
	s.tick(3, ten...)
	s.awaitStored(90)
	s.await(`settle.seen_streams`, 3)
	stop()
	s.deleteStore()
	s.unavailable.Store(false)
	s.start()
	s.wantEffects(ten...)
	require.Equal(t, 2, broker.PartitioningOf(s.commandStream().CachedInfo().Config).Count)

	must.Get(s.JS.Publish(t.Context(), s.Namespace.EventSubject("account", "opened", "x"), []byte("{}")))
	s.tick(1, "a")
	s.wantEffects("a")
	s.await(`settle.stray_events`, 1)
	report := s.examine()
	require.Regexp(t, `warning, strays: .* SETTLE_EVENTS: 1, .*evt.account.opened.x`, report)
	require.Contains(t, report, "ok, grants")
	require.Contains(t, report, "ok, permissions")
	require.NotContains(t, strings.ToLower(s.log.String()), "permission")
}

// The steps are those of "Making the command stream anew" in docs/operations.md, with the relay left running.
func TestAStreamThatWasClosedIsNotBroughtBack(t *testing.T) {
	s := newIdleSaga(t, "")
	relay := start.Relay(s.Env)
	s.publish("sink.note.a", "first", `{"n":1}`)
	config := s.commandStream().CachedInfo().Config
	config.Subjects = []string{s.Namespace.CommandSubject("closed", "closed", "closed")}
	must.Get(s.JS.UpdateStream(t.Context(), config))
	s.await(`settle.seen_streams WHERE config LIKE '%closed%'`, 1)
	require.NoError(t, s.JS.DeleteStream(t.Context(), config.Name))
	s.Exec(`SELECT settle.enqueue($1, '{"n":1}')`, s.Namespace.CommandSubject("sink", "note", "a"))
	testenv.Eventually(t, "the relay to miss the stream", func() bool {
		require.Negative(t, s.Backlog(), "the stream is back")
		return errors.Is(relay.Ready(), jetstream.ErrStreamNotFound)
	})
	require.NoError(t, broker.Streams{Namespace: s.Namespace, Partitions: 3}.Ensure(t.Context(), s.JS))
	s.awaitStored(1)
	s.await(`settle.seen_streams WHERE config LIKE '%partition(3%'`, 1)
	require.Zero(t, s.count(`settle.stream_losses`))
}

func TestDeliveriesThatTheLastReleaseSentRunOnceAndInOrder(t *testing.T) {
	s := newIdleSaga(t, "")
	stop := start.Consumer(s.Env, consumer.Config{Registry: s.registry})
	s.tick(5, "a")
	stop()
	// That release stopped after it had sent three deliveries to each, and before it recorded so.
	for _, name := range []string{"counter", "totals"} {
		secret := testenv.Query[string](s.Env, `SELECT secret::text FROM settle.subscriptions WHERE name = $1`, name)[0]
		generation := testenv.Query[int](s.Env, `SELECT generation FROM settle.subscriptions WHERE name = $1`, name)[0]
		for version := 1; version <= 3; version++ {
			id, mac := fmt.Sprintf("event-%d-%d-", version, generation), hmac.New(sha256.New, []byte(secret))
			mac.Write([]byte(id + "src/a"))
			s.publish(name+"-on-src.ticked.a", fmt.Sprintf("%s%x", id, mac.Sum(nil)[:12]), "{}")
		}
	}
	s.start()
	s.wantEffects("a")
	s.awaitStored(0)
	require.Zero(t, s.count(`settle.dead_letters`))
}

func TestFollowUpsThatTheStreamRefusesShowInTheOutbox(t *testing.T) {
	s := newIdleSaga(t, "")
	config := s.commandStream().CachedInfo().Config
	config.MaxMsgs = 1
	must.Get(s.JS.UpdateStream(t.Context(), config))
	s.Exec(`SELECT settle.enqueue($1, '{"n":1}') FROM generate_series(1, 3)`, s.Namespace.CommandSubject("sink", "note", "a"))
	start.Relay(s.Env)
	s.await(`settle.obligations WHERE reason IS NOT NULL`, 1)
	require.EqualValues(t, 2, must.Get(status.Read(t.Context(), s.Pool, s.JS, s.Namespace)).Outbox.Messages.Count)

	config.MaxMsgs = -1
	must.Get(s.JS.UpdateStream(t.Context(), config))
	s.await(`settle.obligations WHERE sequence IS NOT NULL`, 3)
	require.Zero(t, s.count(`settle.obligations WHERE reason IS NOT NULL`))
}

func TestAnEventIsPassedOnWithoutItsExpectedSequence(t *testing.T) {
	s := newSaga(t)
	s.tick(2, "a")
	s.wantEffects("a")
	must.Get(s.JS.CreateStream(t.Context(), jetstream.StreamConfig{Name: "OWN", Subjects: []string{"own"}}))
	var stored *jetstream.RawStreamMsg
	testenv.Eventually(t, "the second event", func() bool {
		stored, _ = must.Get(s.JS.Stream(t.Context(), s.Namespace.EventStream())).GetMsg(t.Context(), 2)
		return stored != nil
	})
	m := &nats.Msg{Subject: "own", Header: stored.Header, Data: stored.Data}
	_, err := s.JS.PublishMsg(t.Context(), m)
	require.ErrorContains(t, err, "wrong last sequence")
	m.Header.Del("Nats-Expected-Last-Sequence")
	must.Get(s.JS.PublishMsg(t.Context(), m))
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
	s := newIdleSaga(t, "")
	s.backoffMax = 5 * time.Second
	s.start()
	var stuck []string
	for i := range 60 {
		stuck = append(stuck, fmt.Sprint("stuck", i))
		s.stuck.Store(stuck[i], true)
	}
	s.tick(110, stuck...)
	s.tick(3, "healthy")
	s.wantEffects("healthy")
}

func TestMoreStuckAggregatesThanAWindowStopNoHealthyOne(t *testing.T) {
	s := newIdleSaga(t, "")
	s.backoffMax = time.Minute
	s.stuck.Store("many", true)
	s.Exec(`
		INSERT INTO settle.events (stream, version, recorded_at, id, schema_version, type, data)
		SELECT 'src/many-' || n, 1, now(), gen_random_uuid(), 1, 'ticked', '{"n":1}' FROM generate_series(1, 6000) AS n;
		INSERT INTO settle.event_outbox (streams, versions) SELECT array_agg(stream), array_agg(version) FROM settle.events`)
	s.start()
	s.tick(3, ten...)
	s.wantEffects(ten...)
}

func TestStrayCommandToASubscriberHoldsUpNoDelivery(t *testing.T) {
	s := newSaga(t)
	ids := []string{"stray", "event-1-1-000000000000000000000000", "event-1-1-000000000000000000000000"}
	for i, id := range ids {
		s.publish("counter-on-src.ticked.a", id, strings.Repeat("x", i*300<<10))
		s.publish("totals-on-src.ticked.a", id, strings.Repeat("x", i*300<<10))
	}
	s.tick(3, "a")
	s.wantEffects("a")
	s.awaitStored(0)
	require.Equal(t, 2*len(ids), s.count(`settle.dead_letters WHERE code = 'unauthorized'`))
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
