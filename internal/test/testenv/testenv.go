// Package testenv gives tests a real PostgreSQL and a real NATS server, ways to
// send commands and read rows there, and ways to break the connections.
// Package start runs a consumer, a relay or a whole service on them.
//
// The tests of a package share one pair of servers, started on first use, and
// each test has a namespace of its own:
//
//	func TestMain(m *testing.M) { testenv.Main(m) }
//
//	func TestSomething(t *testing.T) {
//		t.Parallel()
//		env := testenv.New(t)
//		...
//	}
package testenv

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
	"github.com/settle/settle/migrations"
)

const defaultPartitions = 4

// An Env is one test's namespace, and connections to the servers that hold it.
type Env struct {
	T testing.TB // nil in an example

	Namespace   wire.Namespace
	Schema      postgres.Schema
	Partitions  int
	DatabaseURL string // of a superuser
	NATSURL     string
	Pool        *pgxpool.Pool
	NATS        *nats.Conn
	JS          jetstream.JetStream
	Logger      *slog.Logger

	// Servers may be stopped, crashed and restarted. It is nil unless the test
	// asked for [OwnServers].
	Servers *Servers

	cleanups []func()
}

// An Option changes what [New] sets up.
type Option func(*settings)

type settings struct {
	bare, own  bool
	partitions int
	natsConfig string
}

// Bare leaves out the schema and the streams.
func Bare() Option { return func(s *settings) { s.bare = true } }

// Partitions sets the command stream's partition count, which is otherwise 4.
func Partitions(n int) Option { return func(s *settings) { s.partitions = n } }

// OwnServers starts servers for this test alone, which takes a second or two.
func OwnServers() Option { return func(s *settings) { s.own = true } }

// NATSConfig is [OwnServers] with further text for the NATS server's
// configuration file, such as "max_payload: 4096".
func NATSConfig(text string) Option { return func(s *settings) { s.own, s.natsConfig = true, text } }

// New returns a fresh namespace with its schema and streams. Everything is
// closed when the test ends.
func New(t testing.TB, options ...Option) *Env {
	t.Helper()
	env := &Env{T: t, Logger: NewLogger(t)}
	t.Cleanup(env.close)
	if err := env.open(options); err != nil {
		t.Fatalf("testenv: %v", err)
	}
	return env
}

// ForExample is [New] for an Example function, which has no test to fail: it
// panics instead, and logs nothing.
func ForExample(options ...Option) (env *Env, done func()) {
	env = &Env{Logger: slog.New(slog.DiscardHandler)}
	if err := env.open(options); err != nil {
		env.close()
		panic(err)
	}
	return env, env.close
}

var namespaces atomic.Int64

func (e *Env) open(options []Option) error {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	s := settings{partitions: defaultPartitions}
	for _, option := range options {
		option(&s)
	}
	servers, err := e.servers(ctx, s)
	if err != nil {
		return err
	}
	e.Namespace = wire.Namespace(fmt.Sprintf("test%d", namespaces.Add(1)))
	e.Schema, e.Partitions = postgres.Schema(e.Namespace), s.partitions
	e.DatabaseURL, e.NATSURL = servers.Postgres.URL(), servers.NATS.URL()

	e.Pool, err = postgres.Open(context.WithoutCancel(ctx), e.DatabaseURL, "testenv")
	if err != nil {
		return err
	}
	e.cleanups = append(e.cleanups, e.Pool.Close)
	e.NATS, err = broker.Connect(e.NATSURL, "testenv", nats.Timeout(Patience))
	if err != nil {
		return err
	}
	e.cleanups = append(e.cleanups, e.NATS.Close)
	e.JS, err = jetstream.New(e.NATS, jetstream.WithDefaultTimeout(Patience))
	if err != nil {
		return err
	}
	if !s.own {
		e.cleanups = append(e.cleanups, e.deleteStreams)
	}
	if s.bare {
		return nil
	}
	if err := migrations.Apply(ctx, e.Pool, string(e.Namespace)); err != nil {
		return err
	}
	return broker.Streams{Namespace: e.Namespace, Partitions: s.partitions}.Ensure(ctx, e.JS)
}

func (e *Env) servers(ctx context.Context, s settings) (_ *Servers, err error) {
	if !s.own {
		return sharedServers(ctx)
	}
	e.Servers, err = startServers(ctx, s.natsConfig)
	if err != nil {
		return nil, err
	}
	e.cleanups = append(e.cleanups, func() {
		if err := e.Servers.discard(); err != nil {
			e.Logger.Error("stopping the servers", "error", err)
		}
	})
	return e.Servers, nil
}

// deleteStreams spares the shared server the memory and timers of a finished test.
func (e *Env) deleteStreams() {
	for _, name := range []string{e.Namespace.CommandStream(), e.Namespace.EventStream(), e.Namespace.DeadLetterStream()} {
		_ = e.JS.DeleteStream(context.Background(), name) // the test may have none, or have closed the connection
	}
}

func (e *Env) close() {
	for _, cleanup := range slices.Backward(e.cleanups) {
		cleanup()
	}
}
