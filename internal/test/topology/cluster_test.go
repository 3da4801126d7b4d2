package topology

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

// migrate has a distant deadline, as the subcommand does.
func migrate(ctx context.Context, env *testenv.Env, natsURL string, api broker.API, streams broker.Streams) error {
	ctx, cancel := context.WithTimeout(ctx, testenv.Patience)
	defer cancel()
	streams.Namespace = env.Namespace
	return server.Migrate(ctx, server.Config{
		Logger: env.Logger, Migrate: true, Streams: streams, Servers: server.Servers{Pool: env.Pool, NATS: server.NATS{URL: natsURL}, API: api},
	})
}

func TestMigrateAsksAgainAfterADroppedRequest(t *testing.T) {
	t.Parallel()
	for _, request := range []string{"STREAM.INFO", "STREAM.CREATE"} {
		t.Run(request, func(t *testing.T) {
			t.Parallel()
			env := testenv.New(t, testenv.Bare())
			proxy, url := env.ProxyNATS(t)
			dropped := proxy.Once(testenv.ToServer, "PUB $JS.API."+request, testenv.Drop)
			require.NoError(t, migrate(t.Context(), env, url, broker.API{}, broker.Streams{}))
			testenv.Receive(t, "the dropped request", dropped)
			require.Zero(t, env.Backlog())
		})
	}
}

func TestMigrateBehindALeafOfAClusterThatHasNoLeaderYet(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	var routes []string
	for range 3 {
		routes = append(routes, fmt.Sprint("127.0.0.1:", must.Get(devstack.FreePort(t.Context()))))
	}
	startHub := func(i int) (node testenv.Node, leafConfig string) {
		config, leafConfig := testenv.Hub(t)
		return testenv.StartNode(t, config+fmt.Sprintf(`server_name: n%d, cluster {name: hub, listen: %q, routes: ["nats://%s"]}`,
			i, routes[i], strings.Join(routes, `", "nats://`))), leafConfig
	}
	first, leafConfig := startHub(0)
	leaf := testenv.StartNode(t, leafConfig)
	asked := must.Get(first.Connect(t).SubscribeSync("$JS.API.STREAM.INFO.>"))
	migration := testenv.Go(t, func(ctx context.Context) error { return migrate(ctx, env, leaf.URL(), hub, broker.Streams{}) })
	must.Get(asked.NextMsg(testenv.Patience))
	startHub(1)
	startHub(2)
	<-migration.Ended
	require.NoError(t, migration.Stop())

	js := hub.Open(leaf.Connect(t), jetstream.WithDefaultTimeout(testenv.Patience))
	info := must.Get(js.Stream(t.Context(), env.Namespace.CommandStream())).CachedInfo()
	require.Equal(t, broker.ClusterReplicas, info.Config.Replicas, "the leaf is in no cluster, and its hub is")
	require.False(t, broker.IsRemote(first.Connect(t), info))
	ack := must.Get(js.PublishMsg(t.Context(), env.Message("a.b.c", strings.Repeat("x", large))))
	impatient := hub.Open(js.Conn()) // a request that is dropped must leave time for the next
	testenv.Eventually(t, "the large message", func() bool {
		stored, err := broker.GetStored(t.Context(), impatient, info, ack.Sequence)
		return err == nil && len(stored.Data) == large
	})
}
