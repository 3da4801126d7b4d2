package topology

import (
	"context"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/admin/reconcile"
	"github.com/settle/settle/internal/admin/repartition"
	"github.com/settle/settle/internal/consumer/partitions"
	"github.com/settle/settle/internal/consumer/pull"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

func TestAnOperatorReconcilesAndRepartitionsBehindALeaf(t *testing.T) {
	t.Parallel()
	env, leaf := testenv.BehindLeaf(t, func(env *testenv.Env) string {
		namespace := string(env.Namespace)
		return strings.NewReplacer(`"settle.`, `"`+namespace+".", ".SETTLE_", "."+strings.ToUpper(namespace)+"_", "$JS.API", "$JS.hub.API").
			Replace(string(must.Get(os.ReadFile("../../../deploy/nats-permissions-operator.conf")))) + `
			authorization {timeout: 60, users: [{user: admin, password: p}, {user: operator, password: p, permissions: $SETTLE_OPERATOR}]}`
	}, nats.UserInfo("admin", "p"))
	ctx := t.Context()
	require.NoError(t, migrate(ctx, env, "nats://admin:p@"+leaf.Addr(), hub, broker.Streams{}))

	// The database knows neither this lease nor this dead letter.
	must.Get(pull.CreateConsumer(ctx, must.Get(env.JS.Stream(ctx, env.Namespace.CommandStream())), []string{"*.cmd.>"}, 0, 7))
	must.Get(env.JS.Publish(ctx, env.Namespace.DeadLetterSubject("invalid", 1), make([]byte, large)))
	env.Send("a.b.c", strings.Repeat("x", large))

	conn := leaf.Connect(t, nats.UserInfo("operator", "p"), nats.CustomInboxPrefix(broker.ServiceInbox(env.Namespace)))
	js := hub.Open(conn, jetstream.WithDefaultTimeout(testenv.Patience/4))
	reconciler := reconcile.Reconciler{Servers: partitions.Servers{Namespace: env.Namespace, DB: env.Pool, JS: js}}
	require.NoError(t, broker.NamingRefusals(ctx, conn, func(ctx context.Context) error {
		lost, err := reconciler.Inspect(ctx, io.Discard)
		if err != nil {
			return err
		}
		require.Equal(t, 1, lost.DeadLetters)
		if err := reconciler.Apply(ctx, lost); err != nil {
			return err
		}
		changed, err := repartition.Request{Namespace: env.Namespace, Pool: env.Pool, JetStream: js, Count: 4}.Run(ctx, testenv.Patience)
		require.True(t, changed.Switched, "%v", err)
		return err
	}))
	require.Zero(t, leaf.Oversized())
}
