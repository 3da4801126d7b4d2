package consumer_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/outbox"
	"github.com/settle/settle/projection"
)

// fragile has a single attempt, so any attempt spent on an outage is a dead letter.
func fragile(parts ...handlers.Part) setup {
	return setup{parts: parts, Config: consumer.Config{MaxAttempts: 1}}
}

func TestDatabaseOutageSpendsNoAttempt(t *testing.T) {
	const (
		reconnect = `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '@'`
		refuse    = `CREATE FUNCTION settle.refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''closed for the day''; END';
			CREATE TRIGGER refuse BEFORE INSERT ON settle.events FOR EACH ROW EXECUTE FUNCTION settle.refuse()`
	)
	// In these statements, @ is the name of both the schema and the replica's role.
	for name, c := range map[string]struct{ begin, then, end, says string }{
		"read-only":        {`ALTER ROLE @ SET default_transaction_read_only = on`, reconnect, `ALTER ROLE @ RESET ALL`, "read-only"},
		"no logins":        {`ALTER ROLE @ NOLOGIN`, reconnect, `ALTER ROLE @ LOGIN`, "not permitted to log in"},
		"grant revoked":    {`REVOKE INSERT ON settle.journal FROM @`, "", `GRANT INSERT ON settle.journal TO @`, "permission denied for table journal"},
		"table missing":    {`ALTER TABLE settle.events RENAME TO gone`, "", `ALTER TABLE settle.gone RENAME TO events`, "does not exist"},
		"unknown SQLSTATE": {refuse, "", `DROP TRIGGER refuse ON settle.events`, "closed for the day"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			role := string(w.Namespace)
			admin := func(sql string) { w.Exec(strings.ReplaceAll(sql, "@", role)) }
			admin(`CREATE ROLE @ LOGIN PASSWORD 'p'; GRANT USAGE ON SCHEMA @ TO @; GRANT ALL ON ALL TABLES IN SCHEMA @ TO @`)
			database := must.Get(url.Parse(w.DatabaseURL))
			database.User = url.UserPassword(role, "p")
			s := fragile(lists(nil))
			s.database = database.String()
			r := w.start(s)
			w.Ask("list.add.a", itemBody("0"))

			admin(c.begin)
			admin(c.then)
			w.add("a", numbers(20)[1:]...)
			testenv.Eventually(t, "a pause that says why", func() bool {
				err := r.Ready()
				return err != nil && strings.Contains(err.Error(), c.says)
			})
			equal(t, "liveness", []error{r.Alive()}, nil)
			admin(c.end)
			w.awaitItems("a", numbers(20)...)
			w.wantNoAttemptSpent()
			testenv.Eventually(t, "readiness", func() bool { return r.Ready() == nil })
		})
	}
}

func TestWorkResumesInOrderAfterEitherServerRestarts(t *testing.T) {
	w := newWorld(t, testenv.OwnServers())
	r := w.start(fragile(lists(nil)))
	items := numbers(300)
	awaitReady := func(want bool) {
		testenv.Eventually(t, "health to follow the servers", func() bool { return (r.Ready() == nil) == want })
	}

	w.add("a", items[:100]...)
	w.AwaitRows(1, `settle.events`) // a partition that is not yet open has no batch to probe with
	_ = w.Servers.Postgres.Crash()
	w.add("a", items[100:200]...)
	awaitReady(false)
	testenv.Eventually(t, "several probes", func() bool { return r.metric("settle_batch_recoveries_total") > 3 })
	equal(t, "restart", []error{w.Servers.Postgres.Restart(t.Context())}, nil)
	w.Pool.Reset()
	awaitReady(true)

	equal(t, "stop", []error{w.Servers.NATS.Stop()}, nil)
	awaitReady(false)
	// A replica without NATS leaves its partitions to any that has it.
	testenv.Eventually(t, "the leases to be given up", func() bool { return w.Count(`settle.leases WHERE owner IS NOT NULL`) == 0 })
	equal(t, "restart", []error{w.Servers.NATS.Restart(t.Context())}, nil)
	testenv.Eventually(t, "the test's own connection", func() bool { return w.Backlog() >= 0 })
	w.add("a", items[200:]...)
	w.awaitItems("a", items...)
	w.wantNoAttemptSpent()
	awaitReady(true)
}

func TestAStopWhileStartingIsNoOutage(t *testing.T) {
	w := newWorld(t)
	proxy, natsURL := w.ProxyNATS(t)
	asked := newGate(t)
	proxy.Intercept(func(direction testenv.Direction, chunk []byte) testenv.Action {
		if direction == testenv.ToServer && bytes.Contains(chunk, []byte("STREAM.INFO")) {
			asked.wait()
		}
		return testenv.Pass
	})
	var warnings bytes.Buffer
	s := setup{natsURL: natsURL}
	s.Logger = slog.New(slog.NewTextHandler(&warnings, &slog.HandlerOptions{Level: slog.LevelWarn}))
	r := w.start(s)
	testenv.Receive(t, "the first request", asked.reached)
	equal(t, "stop", []error{r.Stop()}, nil)
	equal(t, "warnings", []string{warnings.String()}, "")
}

func TestTransactionOnADeadLinkIsEnded(t *testing.T) {
	w := newWorld(t)
	// The inner proxy swallows the commit and keeps the server's side open, while
	// the outer one hangs up on the client.
	inner, innerURL := w.ProxyDatabase(t)
	outer := testenv.NewProxy(t, inner.Addr())
	swallowed := newGate(t)
	var once atomic.Bool
	inner.Intercept(func(direction testenv.Direction, chunk []byte) testenv.Action {
		if direction == testenv.ToServer && bytes.Contains(chunk, []byte("orphan")) && once.CompareAndSwap(false, true) {
			swallowed.wait()
		}
		return testenv.Pass
	})
	s := fragile(lists(nil))
	s.database = strings.Replace(innerURL, inner.Addr(), outer.Addr(), 1)
	w.start(s)
	w.add("a", "orphan")
	testenv.Receive(t, "the commit to be swallowed", swallowed.reached)
	outer.Cut()
	w.awaitItems("a", "orphan")
	w.wantNoAttemptSpent()
}

func TestLockedHeadHoldsUpOnlyItsOwnAggregate(t *testing.T) {
	w := newWorld(t)
	tx := must.Get(w.Pool.Begin(t.Context()))
	defer tx.Rollback(t.Context()) //nolint:errcheck // It is committed below.
	must.Get(tx.Exec(t.Context(), w.Schema.SQL(`INSERT INTO settle.streams VALUES ('list/a', 0)`)))
	w.add("a", "A1", "A2")
	w.add("b", "B1")
	w.start(fragile(lists(nil)))
	w.awaitItems("b", "B1")
	w.add("b", "B2")
	w.awaitItems("b", "B1", "B2")
	equal(t, "items of a", w.items("a"))
	equal(t, "commit", []error{tx.Commit(t.Context())}, nil)
	w.awaitItems("a", "A1", "A2")
	w.wantNoAttemptSpent()
}

func TestShutdownDuringTheLastAttemptSpendsNothing(t *testing.T) {
	w := newWorld(t)
	g := newGate(t)
	// With leases that outlast the test, only a handover can move the partition.
	old := fragile(lists(func(ctx *handlers.Context, _ list, _ string) error {
		g.arrive()
		<-ctx.Done()
		return ctx.Err()
	}))
	old.LeaseTTL = time.Hour
	first := w.start(old)
	w.add("a", "1", "2")
	testenv.Receive(t, "the handler", g.reached)
	equal(t, "stop", []error{first.Stop()}, nil)
	w.start(fragile(lists(nil)))
	w.awaitItems("a", "1", "2")
	w.wantNoAttemptSpent()
}

func TestOldReplicaWaitsForWhatOnlyTheNewBuildKnows(t *testing.T) {
	type cleared struct{}
	newer := lists(nil)
	handlers.On(newer, "cleared", func(*list, cleared) {})
	handlers.CreateOrHandle(newer, "clear", func(*handlers.Context, list, struct{}) (handlers.Events, error) {
		return handlers.Events{cleared{}}, nil
	})
	w := newWorld(t)
	first := w.start(fragile(newer))
	w.Ask("list.clear.event", "")
	equal(t, "stop", []error{first.Stop()}, nil)

	old := w.start(fragile(lists(nil)))
	w.Send("list.clear.command", "")
	w.add("event", "after")
	equal(t, "a name that nobody knows", []string{summary(w.Ask("list.nonsense.x", ""))}, "dead_lettered v0 unknown_command")
	testenv.Eventually(t, "both to wait", func() bool { return old.metric("settle_retries_total") >= 6 })
	w.start(fragile(newer))
	equal(t, "stop", []error{old.Stop()}, nil)
	w.Drain()
	w.wantLetters("unknown_command×1")
	equal(t, "events", testenv.Query[string](w.Env, `SELECT stream || ' ' || type FROM settle.events ORDER BY 1`),
		"list/command cleared", "list/event added", "list/event cleared")
}

func TestDeletedConsumerIsRecreated(t *testing.T) {
	w := newWorld(t)
	g := newGate(t)
	w.start(patient(lists(failUntil(g, "2"))))
	w.add("a", "1", "2", "3")
	testenv.Receive(t, "the failure", g.reached)
	stream := must.Get(w.JS.Stream(t.Context(), w.Namespace.CommandStream()))
	for name := range stream.ConsumerNames(t.Context()).Name() {
		equal(t, "delete", []error{stream.DeleteConsumer(t.Context(), name)}, nil)
	}
	g.open()
	w.add("a", "4")
	w.Drain()
	w.awaitItems("a", "1", "2", "3", "4")
}

func TestOperatorsPauseHoldsWork(t *testing.T) {
	w := newWorld(t)
	w.Exec(`UPDATE settle.service SET paused_at = now()`)
	r := w.start(fragile(lists(nil)))
	w.add("a", "1")
	testenv.Eventually(t, "the command to be held", func() bool { return r.metric("settle_held_bytes") > 0 })
	equal(t, "paused, and batches", []float64{r.metric("settle_paused"), float64(w.Count(`settle.journal`))}, 1, 0)
	w.Exec(`UPDATE settle.service SET paused_at = NULL`)
	w.awaitItems("a", "1")
}

func TestStopsIfNATSIsAheadOfTheDatabase(t *testing.T) {
	for name, restore := range map[string]string{
		"consumers": `UPDATE settle.leases SET epoch = epoch - 1 WHERE role = 'consumer'`,
		"events":    `WITH log AS (DELETE FROM settle.event_log RETURNING *) INSERT INTO settle.event_outbox (streams, versions) SELECT streams, versions FROM log`,
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, testenv.OwnServers())
			stopRelay := testenv.Serve(t, must.Get(outbox.NewRelay(w.Pool, w.NATS, outbox.RelayOptions{Namespace: string(w.Namespace), Logger: w.Logger})).Run)
			s := fragile(lists(nil))
			proxy, url := w.ProxyDatabase(t)
			s.database = url
			first := w.start(s)
			w.add("a", "1")
			testenv.Eventually(t, "the event to be published, and each partition's consumer", func() bool {
				return must.Get(w.JS.Stream(t.Context(), w.Namespace.EventStream())).CachedInfo().State.Msgs == 1 &&
					must.Get(w.JS.Stream(t.Context(), w.Namespace.CommandStream())).CachedInfo().State.Consumers == 2
			})
			stopRelay()

			// The first replica lives through a failover to a server that was behind, and the second starts after it.
			proxy.Refuse()
			w.Exec(restore)
			w.Check(w.Servers.Postgres.Restart(t.Context()))
			w.Pool.Reset()
			w.add("a", "2")
			proxy.Resume()
			wantStop := func(r *replica) {
				testenv.Eventually(t, "the replica to stop, or to go on", func() bool {
					select {
					case <-r.Ended:
						return true
					default:
						return len(w.items("a")) > 1
					}
				})
				equal(t, "items", w.items("a"), "1")
				equal(t, "the cause", []errors.Code{errors.CodeOf(r.Stop())}, errors.CodeInvalidState)
			}
			wantStop(first)
			wantStop(w.start(s))
		})
	}
}

func TestAReplicaThatCannotTakeALeaseSaysSo(t *testing.T) {
	w := newWorld(t)
	s := fragile(lists(nil))
	s.LeaseTTL = 3 * time.Second
	first := w.start(s)
	w.Ask("list.add.a", itemBody("1"))
	w.Check(first.Stop())
	tx := must.Get(w.Pool.Begin(t.Context()))
	defer tx.Rollback(t.Context()) //nolint:errcheck // It is rolled back below.
	must.Get(tx.Exec(t.Context(), w.Schema.SQL(`SELECT FROM settle.leases FOR UPDATE`)))

	second := w.start(s)
	testenv.Eventually(t, "the probe to name the cause", func() bool { return strings.Contains(fmt.Sprint(second.Ready()), "take a lease") })
	w.AwaitRows(1, `settle.members WHERE trouble LIKE '%take a lease%'`)
	w.Check(tx.Rollback(t.Context()))
	w.Ask("list.add.a", itemBody("2"))
	testenv.Eventually(t, "the probe to pass", func() bool { return second.Ready() == nil })
}

func TestCommitThatNoStandbyConfirmedIsNotAcked(t *testing.T) {
	// Either function leaves a commit that waits for the standby in place on the primary alone.
	// After the first the client hears nothing, as after its own time-out. After the second it hears of a success.
	for _, function := range []string{"pg_terminate_backend", "pg_cancel_backend"} {
		t.Run(function, func(t *testing.T) { endWaitsForTheStandby(t, function) })
	}
}

func endWaitsForTheStandby(t *testing.T, function string) {
	w := newWorld(t, testenv.OwnServers())
	r := w.start(fragile(lists(nil)))
	w.Ask("list.add.a", itemBody("0"))
	w.AwaitRows(2, `settle.leases WHERE owner IS NOT NULL`)
	w.Exec(`ALTER SYSTEM SET synchronous_standby_names = 'absent'`)
	w.Exec(`SELECT pg_reload_conf()`)
	endWaits := func() int {
		return w.Count(`pg_stat_activity WHERE CASE WHEN wait_event = 'SyncRep' THEN ` + function + `(pid) END`)
	}
	testenv.Eventually(t, "commits to wait for the standby", func() bool {
		if w.Backlog() == 0 {
			w.add("a", "1")
		}
		return endWaits() > 0
	})
	testenv.Eventually(t, "a pause, or an ack", func() bool { return endWaits() >= 0 && (r.Ready() != nil || w.Backlog() == 0) })
	if w.Backlog() == 0 {
		t.Error("the command was acked")
	}
	w.Exec(`ALTER SYSTEM RESET synchronous_standby_names`)
	w.Exec(`SELECT pg_reload_conf()`)
	w.Drain()
	w.wantNoAttemptSpent()
}

func TestMissingReadModelTableIsAnOutage(t *testing.T) {
	w := newWorld(t)
	r := w.start(fragile(lists(nil), itemModel(func(w *projection.Writer, item string) { w.Row("items", item) })))
	w.Ask("list.add.a", itemBody("1"))
	w.Exec(`ALTER TABLE ` + string(w.Namespace) + `_read.items RENAME TO gone`)
	w.add("a", "2")
	testenv.Eventually(t, "a pause, or an ack", func() bool { return strings.Contains(fmt.Sprint(r.Ready()), "items") || w.Count(`settle.journal`) > 1 })
	w.Exec(`ALTER TABLE ` + string(w.Namespace) + `_read.gone RENAME TO items`)
	w.Drain()
	w.wantNoAttemptSpent()
}

func TestBacklogFlowsUnderTheServersLimitOnPulls(t *testing.T) {
	w := newWorld(t, testenv.NATSConfig("jetstream { limits { max_request_batch: 50 } }"))
	w.sendMany(500, func(i int) (string, string) { return "list.add.a", itemBody(fmt.Sprint(i)) })
	r := w.start(running(lists(nil)))
	testenv.Eventually(t, "the backlog, or a restart", func() bool { return w.Backlog() == 0 || r.metric("settle_partition_restarts_total") > 0 })
	equal(t, "items", w.items("a"), numbers(500)...)
}

func TestPartitionThatKeepsBeingRestartedIsNotReady(t *testing.T) {
	w := newWorld(t)
	proxy, url := w.ProxyNATS(t)
	mended := newGate(t)
	proxy.Intercept(func(direction testenv.Direction, chunk []byte) testenv.Action {
		if direction == testenv.ToServer && !mended.isOpen() {
			if at := bytes.Index(chunk, []byte(`{"batch":`)); at >= 0 {
				chunk[at+len(`{"batch"`)] = '?' // the server refuses the pull
			}
		}
		return testenv.Pass
	})
	r := w.start(setup{parts: []handlers.Part{lists(nil)}, natsURL: url})
	testenv.Eventually(t, "many restarts", func() bool { return r.metric("settle_partition_restarts_total") >= 10 })
	if err := r.Ready(); err == nil || !strings.Contains(err.Error(), "400") {
		t.Fatalf("Ready returned %v", err)
	}
	mended.open()
	w.Ask("list.add.a", itemBody("1"))
	testenv.Eventually(t, "readiness", func() bool { return r.Ready() == nil })
}
