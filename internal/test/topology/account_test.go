package topology

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

func TestWhatAnAccountRefusesIsNoOutage(t *testing.T) {
	t.Parallel()
	const megabyte = 1 << 20
	env := testenv.New(t, testenv.Bare())
	cases := []struct {
		limits  string
		streams broker.Streams
		want    string
	}{
		{"max_bytes_required: true", broker.Streams{}, "set --stream-max-bytes to"},
		{"disk_max_stream_bytes: 1MB", broker.Streams{MaxBytes: 2 * megabyte}, "set --stream-max-bytes below"},
		{"max_file: 5MB", broker.Streams{MaxBytes: 2 * megabyte}, "lower --stream-max-bytes"},
		{"max_streams: 2", broker.Streams{}, "max_streams"},
		{"max_consumers: 16", broker.Streams{}, "the account's max_consumers is 16: raise it to 17, or use at most 15 partitions"},
	}
	var accounts string
	for i, c := range cases {
		accounts += fmt.Sprintf("A%d {jetstream {%s}, users: [{user: u%[1]d, password: p}]}\n", i, c.limits)
	}
	node := testenv.StartNode(t, "authorization {timeout: 60}\naccounts {\n"+accounts+"}")
	for i, c := range cases {
		err := migrate(t.Context(), env, fmt.Sprintf("nats://u%d:p@%s", i, node.Addr()), broker.API{}, c.streams)
		require.ErrorContains(t, err, c.want)
		require.False(t, errors.IsRetryable(err), "%v", err)
	}
}

func TestAPartitionThatGetsNoConsumerIsReported(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	config := must.Get(env.JS.Stream(t.Context(), env.Namespace.CommandStream())).CachedInfo().Config
	limit := func(consumers int) jetstream.StreamConfig {
		require.NoError(t, env.JS.DeleteStream(t.Context(), config.Name)) // older servers cannot change this limit
		config.MaxConsumers = consumers
		return must.Get(env.JS.CreateStream(t.Context(), config)).CachedInfo().Config
	}
	enough := limit(env.Partitions + 1)
	require.NoError(t, broker.CheckConsumerRoom(t.Context(), env.JS, enough, env.Partitions))
	require.ErrorContains(t, broker.CheckConsumerRoom(t.Context(), env.JS, enough, env.Partitions+1), "its max_consumers is 5")

	limit(env.Partitions)
	require.ErrorContains(t, broker.Streams{Namespace: env.Namespace}.Check(t.Context(), env.JS), "its max_consumers is 4")
	runner := start.NewConsumer(env, consumer.Config{}) // as if the limit had come after its start
	testenv.Serve(t, runner.Run)
	testenv.Eventually(t, "the reason", func() bool { return strings.Contains(fmt.Sprint(runner.Ready()), "raise max_consumers") })
}
