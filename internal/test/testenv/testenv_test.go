package testenv_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
	"github.com/settle/settle/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestEachEnvHasItsOwnSchemaAndStreams(t *testing.T) {
	t.Parallel()
	full, bare := testenv.New(t, testenv.Partitions(2)), testenv.New(t, testenv.Bare())
	for env, want := range map[*testenv.Env]bool{full: true, bare: false} {
		if err := migrations.Check(t.Context(), env.Pool, string(env.Namespace)); (err == nil) != want {
			t.Errorf("schema of %s: %v, want present = %t", env.Namespace, err, want)
		}
		if err := (broker.Streams{Namespace: env.Namespace, Partitions: 2}).Check(t.Context(), env.JS); (err == nil) != want {
			t.Errorf("streams of %s: %v, want present = %t", env.Namespace, err, want)
		}
	}
}

func TestOwnServersComeBackWithTheirData(t *testing.T) {
	t.Parallel()
	env, neighbour := testenv.New(t, testenv.NATSConfig("max_payload: 4096")), testenv.New(t, testenv.Bare())
	if got := env.NATS.MaxPayload(); got != 4096 {
		t.Errorf("max_payload = %d, want 4096", got)
	}
	require.NoError(t, env.Servers.Postgres.Crash())
	require.NoError(t, env.Servers.NATS.Stop())
	if env.Pool.Ping(t.Context()) == nil {
		t.Error("the crashed server answers")
	}
	require.NoError(t, neighbour.Pool.Ping(t.Context()))

	require.NoError(t, env.Servers.Postgres.Restart(t.Context()))
	require.NoError(t, env.Servers.NATS.Restart(t.Context()))
	testenv.Eventually(t, "the schema and the streams", func() bool {
		return migrations.Check(t.Context(), env.Pool, string(env.Namespace)) == nil &&
			broker.Streams{Namespace: env.Namespace}.Check(t.Context(), env.JS) == nil
	})
}
