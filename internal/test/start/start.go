// Package start runs Settle's parts in a test's namespace. Each part stops when
// the test ends, or sooner on request, and its error fails the test.
//
// It is apart from package testenv so that the relay and the server, which it
// imports, can use testenv in their own tests.
package start

import (
	"cmp"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/outbox"
)

// Build is the build id of what this package starts.
const Build = "test"

// Consumer starts a [NewConsumer].
func Consumer(env *testenv.Env, config consumer.Config) (stop func()) {
	env.T.Helper()
	return testenv.Serve(env.T, NewConsumer(env, config).Run)
}

// NewConsumer returns a consumer that is not running yet. The connections, the
// logger and the build that config lacks are the test's, and with no registry
// it runs the ledger.
func NewConsumer(env *testenv.Env, config consumer.Config) *consumer.Runner {
	env.T.Helper()
	config.Namespace, config.Build = env.Namespace, cmp.Or(config.Build, Build)
	config.Pool, config.NATS, config.Logger = cmp.Or(config.Pool, env.Pool), cmp.Or(config.NATS, env.NATS), cmp.Or(config.Logger, env.Logger)
	if config.Registry == nil {
		config.Registry = must.Get(engine.NewRegistry(ledger.Aggregate()))
	}
	Prepare(env, config.Registry)
	runner, err := consumer.New(config)
	env.Check(err)
	return runner
}

// Prepare registers an application's read models and reactions, if it has any.
func Prepare(env *testenv.Env, registry *engine.Registry) {
	env.T.Helper()
	if len(registry.Subscribers()) > 0 {
		env.Check(subscription.Store{Pool: env.Pool, Schema: env.Schema, Registry: registry}.Prepare(env.T.Context()))
	}
}

// Relay starts a relay that publishes to the test's NATS.
func Relay(env *testenv.Env) *outbox.Relay {
	env.T.Helper()
	relay, err := outbox.NewRelay(env.Pool, env.NATS, outbox.RelayOptions{Namespace: string(env.Namespace), Logger: env.Logger})
	env.Check(err)
	testenv.Serve(env.T, relay.Run)
	return relay
}

// Host returns what the services of one process share, on the test's connections.
func Host(env *testenv.Env) *server.Host {
	return &server.Host{
		Namespace: env.Namespace, Pool: env.Pool, NATS: env.NATS, Build: Build, Logger: env.Logger, Metrics: prometheus.NewRegistry(),
	}
}

// Services starts services on a [Host]. With those of a service.Consumer, that
// is a whole consumer process.
func Services(env *testenv.Env, host *server.Host, factories ...server.Factory) {
	env.T.Helper()
	for _, factory := range factories {
		service, err := factory(env.T.Context(), host)
		env.Check(err)
		testenv.Serve(env.T, service.Run)
	}
}
