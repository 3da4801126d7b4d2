package main

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

// The backup is a copy of the database's files. The operator has the least permissions, and so has the service.
func TestAServiceGoesOnFromARestoredDatabase(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	live, restored := string(env.Namespace)+"_live", string(env.Namespace)+"_restored"
	databaseURL := func(name string) string {
		u := must.Get(url.Parse(env.DatabaseURL))
		u.Path = "/" + name
		return u.String()
	}
	config := string(must.Get(os.ReadFile("../../deploy/nats-permissions.conf"))) + string(must.Get(os.ReadFile("../../deploy/nats-permissions-operator.conf")))
	server := must.Get(devstack.StartNATS(t.Context(), devstack.NATSOptions{
		Dir: t.TempDir(), Binary: os.Getenv(testenv.NATSServerVariable), Config: config + `
			authorization {timeout: 60, users: [
				{user: migrate, password: p, permissions: $SETTLE_MIGRATE}
				{user: service, password: p, permissions: $SETTLE_SERVICE}
				{user: producer, password: p, permissions: $SETTLE_PRODUCER}
				{user: operator, password: p, permissions: $SETTLE_OPERATOR}
				{user: forgetful, password: p, permissions: {publish: {deny: "$JS.API.STREAM.CREATE.>"}}}
				{user: admin, password: p}]}`,
	}))
	t.Cleanup(func() { require.NoError(t, server.Crash()) })
	login := func(user string) string { return "nats://" + user + ":p@" + server.Addr() }
	as := func(user string) string { return "--nats-url=" + login(user) }
	conn := must.Get(broker.Connect(login("admin"), "test"))
	t.Cleanup(conn.Close)
	env.Namespace, env.Schema, env.NATS, env.JS = "settle", "settle", conn, broker.API{}.Open(conn)

	env.Exec("CREATE DATABASE " + live)
	d := newDesk(t, "DATABASE_URL="+databaseURL(live), "NATS_URL="+login("service"))
	serve := func() (stop func()) {
		consumer, relay := d.start("--migrate=false"), start(t, d.dir, d.vars, "outbox-relay", "--migrate=false")
		consumer.await(`"msg":"ready"`)
		relay.await(`"msg":"ready"`)
		return func() { consumer.drain(); relay.drain() }
	}
	deposit := func(from, through int) {
		for n := from; n <= through; n++ {
			env.Send("account.deposit.a", fmt.Sprintf(`{"amount":%d}`, n), "Settle-Command-Id", fmt.Sprint("d", n))
		}
	}
	awaitStreams := func(events, deadLetters int) {
		testenv.Eventually(t, "the streams to settle", func() bool {
			return env.Backlog() == 0 && env.Stored("SETTLE_EVENTS") == events && env.Stored("SETTLE_DEAD_LETTERS") == deadLetters
		})
	}
	d.expect(true, "up to date", "migrate", "--event-max-age=3d", as("migrate"))
	stop := serve()
	env.Send("account.open.a", `{"owner":"A"}`)
	env.Send("account.withdraw.a", `{"amount":1}`, "Settle-Command-Id", "kept")
	deposit(1, 99)
	awaitStreams(100, 1)
	stop()
	env.Exec("CREATE DATABASE " + restored + " TEMPLATE " + live)

	// The backup misses commands, and two changes of the count. A command waits that was filed by the first.
	stop = serve()
	deposit(100, 249)
	env.Send("account.deposit.a", "\xff", "Settle-Command-Id", "garbled")
	awaitStreams(250, 2)
	stop()
	subscriber := must.Get(env.JS.CreateConsumer(t.Context(), "SETTLE_EVENTS", jetstream.ConsumerConfig{Durable: "statements", DeliverPolicy: jetstream.DeliverLastPolicy}))
	must.Get(subscriber.Next(jetstream.FetchMaxWait(testenv.Patience)))
	d.expect(false, "may not publish to $JS.API.STREAM.UPDATE.SETTLE_COMMANDS", "repartition", "3", "--yes")
	d.expect(true, "has 3 partitions", "repartition", "3", "--yes", as("operator"))
	env.Send("account.open.b", `{"owner":"B"}`)
	d.expect(true, "has 5 partitions", "repartition", "5", "--yes", as("operator"))
	env.Send("account.close.b", "{}")

	d.vars = append(d.vars, "DATABASE_URL="+databaseURL(restored))
	d.expect(false, "run `consumer reconcile`", "--migrate=false")
	d.expect(false, "is ahead of PostgreSQL", "status")
	d.expect(true, "150, of 1 aggregate", "reconcile", as("operator"))
	d.expect(true, "go with it: statements.", "reconcile", as("operator"))
	d.expect(false, "cannot be written", "reconcile", "--save=missing/lost.jsonl", "--yes", as("operator"))
	require.NoError(t, os.WriteFile(filepath.Join(d.dir, "taken"), []byte("mine"), 0o600))
	d.expect(false, "holds something else", "reconcile", "--save=taken", "--yes", as("operator"))
	d.expect(false, "is not a regular file", "reconcile", "--save=.", "--yes", as("operator"))
	require.NoError(t, os.WriteFile(filepath.Join(d.dir, "lost.jsonl.123.partial"), []byte("of a run that was killed"), 0o600))
	d.expect(false, "no terminal to ask", "reconcile", "--save=lost.jsonl", as("operator"))
	env.Pool = must.Get(pgxpool.New(t.Context(), databaseURL(restored)))
	t.Cleanup(env.Pool.Close)
	env.Exec(`UPDATE settle.members SET expires_at = now() + interval '1 hour' WHERE role = 'relay'`)
	d.expect(false, "stop the consumers and the relays first. Running: relay", "reconcile", "--save=lost.jsonl", "--yes", as("operator"))
	env.Exec(`UPDATE settle.members SET expires_at = now()`)
	require.Equal(t, 250, env.Stored("SETTLE_EVENTS"))

	// It stops once between deleting the stream and creating it.
	d.expect(false, "may not publish to $JS.API.STREAM.CREATE.SETTLE_EVENTS", "reconcile", "--save=lost.jsonl", "--yes", as("forgetful"))
	d.expect(true, `"interrupted":true,"reconciled":true`, "reconcile", "--save=lost.jsonl", "--yes", "--json", as("operator"))
	d.expect(false, "not ahead", "reconcile", "--save=lost.jsonl", "--yes", as("operator"))
	require.Equal(t, 72*time.Hour, must.Get(env.JS.Stream(t.Context(), "SETTLE_EVENTS")).CachedInfo().Config.MaxAge)

	file := filepath.Join(d.dir, "lost.jsonl")
	require.Equal(t, os.FileMode(0o600), must.Get(os.Stat(file)).Mode())
	require.Empty(t, must.Get(filepath.Glob(filepath.Join(d.dir, "*.partial"))))
	lines := strings.Split(strings.TrimSpace(string(must.Get(os.ReadFile(file)))), "\n")
	require.Len(t, lines, 152)
	for i, text := range lines[:150] {
		var line struct {
			Aggregate, ID, Event string
			Version              int
			CommandID            string `json:"command_id"`
			Data                 struct{ Amount int }
		}
		require.NoError(t, json.Unmarshal([]byte(text), &line))
		require.Equal(t, fmt.Sprintf("{account a deposited %d d%d {%[2]d}}", 101+i, 100+i), fmt.Sprint(line))
	}
	require.Regexp(t, `"kind":"dead_letter".*"command_id":"garbled".*"body_base64":"/w=="`, lines[151])
	require.Regexp(t, `^{"kind":"subscriber","name":"statements","delivered":250,"acknowledged":\d+,"config":{.*"deliver_policy":"last"`, lines[150])

	// Producers send again from before the backup.
	deposit(50, 249)
	stop = serve()
	awaitStreams(252, 1)
	d.start("doctor").await("NATS holds nothing that PostgreSQL has lost")
	stop()
	require.Equal(t, 249, env.Count(`settle.events WHERE stream = 'account/a' AND (data->>'amount')::bigint = version - 1`))
	require.Equal(t, []string{"opened", "closed"}, testenv.Query[string](env, `SELECT type FROM settle.events WHERE stream = 'account/b' ORDER BY version`))
	require.Zero(t, env.Count(`settle.stream_losses`))
	require.Equal(t, []int{5}, testenv.Query[int](env, `SELECT (wanted::json->>'count')::integer FROM settle.partition_layout`))
}
