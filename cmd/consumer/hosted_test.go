package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// operate runs both programs, and the subcommands that ask JetStream. The last step leaves
// the command stream empty and the dead letter published, so acks and the relay work too.
func (d desk) operate(stored func(kind string) int) {
	d.t.Helper()
	consumer, relay := d.start("--migrate=false"), start(d.t, d.dir, d.vars, "outbox-relay", "--migrate=false")
	consumer.await(`"msg":"ready"`)
	relay.await(`"msg":"ready"`)
	d.expect(true, "applied", "send", "account", "open", "a", `{"owner":"Annabelle"}`)
	d.expect(false, "insufficient funds", "send", "account", "withdraw", "a", `{"amount":1}`)
	testenv.Eventually(d.t, "the acks and the relay", func() bool { return stored("COMMANDS") == 0 && stored("EVENTS") == 1 && stored("DEAD_LETTERS") == 1 })
	d.expect(false, "Problems: 1.", "doctor") // the tests' PostgreSQL has fsync off
	d.expect(true, `"settled":`, "status", "--json")
	d.expect(true, "1 published events", "forget", "account", "a", "--yes")
	for _, p := range []*process{consumer, relay} {
		p.drain()
		require.NotContains(d.t, strings.ToLower(p.output()), "permission")
	}
}

func storedIn(env *testenv.Env) func(kind string) int {
	return func(kind string) int { return env.Stored(strings.ToUpper(string(env.Namespace)) + "_" + kind) }
}

func TestBehindALeafNodeWithTheLeastPrivilege(t *testing.T) {
	t.Parallel()
	env, leaf := testenv.BehindLeaf(t, func(env *testenv.Env) string {
		namespace := string(env.Namespace)
		return strings.NewReplacer(`"settle.`, `"`+namespace+".", ".SETTLE_", "."+strings.ToUpper(namespace)+"_", "$JS.API", "$JS.hub.API").
			Replace(string(must.Get(os.ReadFile("../../deploy/nats-permissions.conf")))) + `
			authorization {timeout: 60, users: [
				{user: admin, password: p}
				{user: migrate, password: p, permissions: $SETTLE_MIGRATE}
				{user: service, password: p, permissions: $SETTLE_SERVICE}
				{user: producer, password: p, permissions: $SETTLE_PRODUCER}]}`
	}, nats.UserInfo("admin", "p"))
	loginAs := func(user string) string { return "nats://" + user + ":p@" + leaf.Addr() }
	d := newDesk(t, "DATABASE_URL="+env.DatabaseURL, "NATS_URL="+loginAs("service"), "SETTLE_NAMESPACE="+string(env.Namespace), "SETTLE_NATS_DOMAIN=hub")

	d.expect(false, "--nats-domain", "run", "--migrate=false", "--nats-domain=", "--nats-url", loginAs("admin"))
	d.expect(false, "not both", "status", "--nats-api-prefix=js")
	d.expect(false, "would close a leaf link", "doctor")
	d.expect(true, "up to date", "migrate", "--nats-url", loginAs("migrate"))
	d.operate(storedIn(env))
	require.Zero(t, leaf.Logged("Violation"))
}

func TestInAnAccountThatImportsJetStreamWithLimits(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	node := testenv.StartNode(t, fmt.Sprintf(`
		authorization {timeout: 60}
		accounts {
			STORE {
				jetstream {max_bytes_required: true, max_consumers: 3}
				users: [{user: store, password: p}]
				exports: [{service: "$JS.API.>", response_type: stream}, {service: "$JS.ACK.>"}, {service: "%[1]s.>"}]
			}
			APP {
				users: [{user: app, password: p}]
				imports: [
					{service: {account: STORE, subject: "$JS.API.>"}, to: "JS.store.API.>"}
					{service: {account: STORE, subject: "$JS.ACK.>"}}
					{service: {account: STORE, subject: "%[1]s.cmd.>"}}
					{service: {account: STORE, subject: "%[1]s.evt.>"}}
					{service: {account: STORE, subject: "%[1]s.dlq.>"}}
				]
			}
		}`, env.Namespace))
	d := newDesk(t, "DATABASE_URL="+env.DatabaseURL, "NATS_URL=nats://app:p@"+node.Addr(), "SETTLE_NAMESPACE="+string(env.Namespace), "SETTLE_NATS_API_PREFIX=JS.store.API")

	d.expect(false, "consumer migrate --stream-max-bytes", "doctor")
	d.expect(false, "max_consumers is 3", "doctor")
	d.expect(false, "set --stream-max-bytes", "run")
	d.expect(false, "at most 2 partitions", "migrate", "--stream-max-bytes=8000000", "--partitions=3")
	d.expect(true, "up to date", "migrate", "--stream-max-bytes=8000000")
	store := *env
	store.JS = must.Get(jetstream.New(node.Connect(t, nats.UserInfo("store", "p"))))
	d.operate(storedIn(&store))
}
