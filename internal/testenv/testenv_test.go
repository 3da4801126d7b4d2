package testenv_test

import (
	"testing"

	"github.com/settle/settle/internal/testenv"
	"github.com/settle/settle/internal/wire"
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
		if err := (wire.Streams{Namespace: env.Namespace, Partitions: 2}).Check(t.Context(), env.JS); (err == nil) != want {
			t.Errorf("streams of %s: %v, want present = %t", env.Namespace, err, want)
		}
	}
}
