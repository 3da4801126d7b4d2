package main

import (
	"os"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// guardedDesk starts a NATS server with deploy/nats-permissions.conf, and returns
// a desk that logs in as the service. The user "wide" may read every inbox under
// _INBOX, and nothing else.
func guardedDesk(t *testing.T) (d desk, loginAs func(user string) string) {
	env := testenv.New(t, testenv.Bare())
	namespace := string(env.Namespace)
	permissions := strings.NewReplacer(`"settle.`, `"`+namespace+".", ".SETTLE_", "."+strings.ToUpper(namespace)+"_").
		Replace(string(must.Get(os.ReadFile("../../deploy/nats-permissions.conf"))))
	server := must.Get(devstack.StartNATS(t.Context(), devstack.NATSOptions{
		Dir: t.TempDir(), Binary: os.Getenv(testenv.NATSServerVariable), Config: permissions + `
			authorization {timeout: 60, users: [
				{user: migrate, password: p, permissions: $SETTLE_MIGRATE}
				{user: service, password: p, permissions: $SETTLE_SERVICE}
				{user: producer, password: p, permissions: $SETTLE_PRODUCER}
				{user: wide, password: p, permissions: {subscribe: "_INBOX.>"}}]}`,
	}))
	t.Cleanup(func() { require.NoError(t, server.Crash()) })
	loginAs = func(user string) string { return "nats://" + user + ":p@" + server.Addr() }
	return newDesk(t, "DATABASE_URL="+env.DatabaseURL, "NATS_URL="+loginAs("service"), "SETTLE_NAMESPACE="+namespace), loginAs
}

func TestAProducerReadsOnlyItsOwnVerdicts(t *testing.T) {
	t.Parallel()
	d, loginAs := guardedDesk(t)
	connect := func(user string) *nats.Conn {
		conn := must.Get(nats.Connect(loginAs(user), nats.Timeout(testenv.Patience), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {})))
		t.Cleanup(conn.Close)
		return conn
	}
	wide := connect("wide")
	overheard := must.Get(wide.SubscribeSync("_INBOX.>"))
	require.NoError(t, wide.Flush())

	d.expect(true, "up to date", "migrate", "--nats-url", loginAs("migrate"))
	consumer, relay := d.start("--migrate=false"), start(t, d.dir, d.vars, "outbox-relay", "--migrate=false")
	consumer.await(`"msg":"ready"`)
	relay.await(`"msg":"ready"`)
	d.expect(true, "applied", "send", "account", "open", "a", `{"owner":"A"}`)

	// Even a user who may read all of _INBOX gets no delivery and no stored message.
	require.NoError(t, wide.Flush())
	pending, _, err := overheard.Pending()
	require.NoError(t, err)
	require.Positive(t, pending)
	for range pending {
		msg := must.Get(overheard.NextMsg(testenv.Patience))
		require.Regexp(t, `^\{"(command_id|stream)"`, string(msg.Data), "neither a verdict nor the answer to a publish, on %s", msg.Subject)
	}

	d.expect(true, "applied", "send", "account", "close", "a", "--nats-url", loginAs("producer"), "--inbox-prefix", "_INBOX.producer")
	d.expect(false, "may not subscribe to _INBOX.>", "send", "account", "close", "a", "--nats-url", loginAs("producer"))
	d.start("doctor").await("may do what consumers and relays do")
	for _, subject := range []string{">", "_INBOX.>", "_INBOX.*.*", "_INBOX.other.>", "*.inbox.>"} {
		producer := connect("producer")
		must.Get(producer.SubscribeSync(subject))
		require.NoError(t, producer.Flush())
		require.ErrorIs(t, producer.LastError(), nats.ErrPermissionViolation, subject)
	}
	for _, p := range []*process{consumer, relay} {
		p.drain()
		require.NotContains(t, strings.ToLower(p.output()), "permission")
	}
}

func TestAServiceThatMayNotReadItsInboxSaysSo(t *testing.T) {
	t.Parallel()
	d, loginAs := guardedDesk(t)
	for _, subcommand := range []string{"run", "migrate", "doctor"} {
		d.expect(false, ".inbox.>", subcommand, "--nats-url", loginAs("wide"))
	}
}
