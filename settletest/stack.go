package settletest

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/internal/base/testclock"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// waitTimeout is how long a Stack waits. Only a failing test waits that long.
	waitTimeout = 90 * time.Second
	pollEvery   = 20 * time.Millisecond
)

// A Stack is a namespace of one test's own, on a real PostgreSQL and a real NATS
// server that listen on loopback. Everything is stopped when the test ends.
type Stack struct {
	_ [0]func()

	Namespace   string
	DatabaseURL string
	NATSURL     string

	Pool   *pgxpool.Pool // finds the tables of read models without a schema
	NATS   *nats.Conn
	Client *client.Client

	t      testing.TB
	schema postgres.Schema
	clock  testclock.Clock
}

// Start runs an application on a new [Stack], and returns when it takes commands.
func Start(t testing.TB, app *settle.App, adjust ...func(*settle.Options)) *Stack {
	t.Helper()
	s := NewStack(t)
	s.Serve(app, adjust...)
	return s
}

// NewStack returns a Stack on which nothing runs yet.
func NewStack(t testing.TB) *Stack {
	t.Helper()
	s := &Stack{t: t}
	s.Namespace, s.DatabaseURL, s.NATSURL = shared.join(t)
	s.schema = postgres.Schema(s.Namespace)

	config, err := pgxpool.ParseConfig(s.DatabaseURL)
	s.must(err)
	config.ConnConfig.RuntimeParams["search_path"] = subscription.ReadSchema(s.schema) + ", public"
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeDescribeExec // a rebuild may change a table's columns
	s.Pool, err = pgxpool.NewWithConfig(context.Background(), config)
	s.must(err)
	t.Cleanup(s.Pool.Close)
	s.NATS, err = broker.Connect(s.NATSURL, "settletest", nats.Timeout(waitTimeout))
	s.must(err)
	t.Cleanup(s.NATS.Close)
	s.Client, err = client.New(s.NATS, client.Options{Namespace: s.Namespace, StoreTimeout: waitTimeout, VerdictTimeout: waitTimeout})
	s.must(err)
	t.Cleanup(s.Client.Close)
	return s
}

// Serve runs a replica of an application, with a relay, until stop is called or
// the test ends. Call it again for a second replica, a restart or a new build.
//
// The options differ from the defaults in having few partitions, short delays
// between attempts, and a log of warnings in the test's output.
func (s *Stack) Serve(app *settle.App, adjust ...func(*settle.Options)) (stop func()) {
	s.t.Helper()
	ready, done := make(chan struct{}), make(chan struct{})
	options := settle.Options{
		Namespace: s.Namespace, DatabaseURL: s.DatabaseURL, NATSURL: s.NATSURL, Relay: true, Build: "test",
		Partitions: 2, BackoffInitial: 10 * time.Millisecond, BackoffMax: 500 * time.Millisecond,
		Logger: slog.New(slog.NewTextHandler(s.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
	}
	for _, change := range adjust {
		change(&options)
	}
	onReady := options.OnReady
	options.OnReady = func() {
		if onReady != nil {
			onReady()
		}
		close(ready)
	}
	ctx, cancel := context.WithCancel(testclock.With(context.Background(), &s.clock))
	go func() {
		defer close(done)
		if err := settle.Run(ctx, app, options); err != nil {
			s.t.Errorf("the service failed: %v", err)
		}
	}()
	stop = sync.OnceFunc(func() { cancel(); <-done })
	s.t.Cleanup(stop)
	select {
	case <-ready:
	case <-done:
		s.t.FailNow()
	case <-time.After(waitTimeout):
		s.t.Fatalf("the service was not ready after %s", waitTimeout)
	}
	return stop
}

// Send sends a command, and fails the test unless it is applied. The body is as
// for [Scenario.When]. For a command that may fail, use [Stack.Client].
func (s *Stack) Send(aggregate, command, id string, body any) client.Verdict {
	s.t.Helper()
	if text, ok := body.(string); ok {
		body = []byte(text)
	}
	verdict, err := s.Client.Send(s.t.Context(), client.Command{Aggregate: aggregate, Name: command, AggregateID: id, Body: body})
	if err != nil {
		s.t.Fatalf("%s %s %q: %v", aggregate, command, id, err)
	}
	return verdict
}

// Wait returns when the service has nothing left to do: each command, follow-up,
// read model and reaction has run, and only messages that are not yet due remain.
// It does not wait for a read model or reaction that no running replica declares.
func (s *Stack) Wait() {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), waitTimeout)
	defer cancel()
	js := broker.API{}.Open(s.NATS)
	var lastReason string
	for {
		reason, err := s.busy(ctx, js)
		switch {
		case err != nil && lastReason != "" && ctx.Err() != nil:
			s.t.Fatalf("after %s, %s", waitTimeout, lastReason)
		case err != nil:
			s.t.Fatalf("wait: %v", err)
		case reason == "":
			return
		}
		lastReason = reason
		wait.Sleep(ctx, pollEvery, nil)
	}
}

// deployed holds for an obligation o, unless it is to a reaction that no running replica declares.
const deployed = `(o.reaction IS NULL OR EXISTS (SELECT FROM settle.members m WHERE m.expires_at > now() AND m.catalog ? ('subscriber ' || o.reaction)))`

// busy describes the work that remains. Work moves from PostgreSQL to NATS and
// back, so busy checks PostgreSQL both before and after it checks NATS.
func (s *Stack) busy(ctx context.Context, js jetstream.JetStream) (string, error) {
	if err := s.release(new(s.Now())); err != nil {
		return "", err
	}
	before, reason, err := s.busyInDatabase(ctx)
	if err != nil || reason != "" {
		return reason, err
	}
	stream, err := js.Stream(ctx, wire.Namespace(s.Namespace).CommandStream())
	if err != nil {
		return "", err
	}
	// What is owed to a reaction that no replica declares waits in the stream too.
	var undeployed uint64
	if err := s.Pool.QueryRow(ctx, s.schema.SQL(`SELECT count(*) FROM settle.obligations o WHERE sequence IS NOT NULL AND NOT `+deployed)).Scan(&undeployed); err != nil {
		return "", err
	}
	if n := stream.CachedInfo().State.Msgs; n > undeployed {
		return fmt.Sprintf("%d commands or deliveries of events have no verdict", n-undeployed), nil
	}
	if reason, err := s.unpublished(ctx, js); err != nil || reason != "" {
		return reason, err
	}
	after, reason, err := s.busyInDatabase(ctx)
	if reason == "" && after != before {
		reason = "commands keep coming"
	}
	return reason, err
}

// unpublished describes the events that have their positions, and have not reached the stream.
func (s *Stack) unpublished(ctx context.Context, js jetstream.JetStream) (string, error) {
	backlog, err := relay.ReadBacklog(ctx, s.Pool, js, wire.Namespace(s.Namespace))
	if err != nil || backlog.Events.Count == 0 {
		return "", err
	}
	return fmt.Sprintf("%d events are not published", backlog.Events.Count), nil
}

func (s *Stack) busyInDatabase(ctx context.Context) (decisions int64, reason string, err error) {
	err = s.Pool.QueryRow(ctx, s.schema.SQL(`
		SELECT (SELECT count(*) FROM settle.journal), coalesce(
			(SELECT 'the outbox is not empty' WHERE EXISTS (
				SELECT FROM settle.event_outbox UNION ALL SELECT FROM settle.outbox UNION ALL SELECT FROM settle.dead_letter_outbox
				UNION ALL SELECT FROM settle.outbox_schedule WHERE due_at <= greatest(now() + interval '100ms', $1::timestamptz))),
			(SELECT min(o.topic || ' has no verdict' || coalesce(': ' || o.reason, '')) FROM settle.obligations o WHERE `+deployed+`),
			(SELECT min(s.name || ' awaits new tables' || coalesce(': ' || c.problem, ''))
			 FROM settle.subscriptions s JOIN settle.members m ON m.expires_at > now() AND m.catalog ? ('subscriber ' || s.name)
			 LEFT JOIN settle.model_copies c ON c.name = s.name AND c.fingerprint = m.catalog ->> ('subscriber ' || s.name) AND NOT c.live
			 WHERE s.kind <> 'reaction' AND NOT EXISTS (
				SELECT FROM settle.model_copies WHERE name = s.name AND live AND fingerprint = m.catalog ->> ('subscriber ' || s.name))),
			(SELECT min(c.name || ' has not applied every event' || coalesce(': ' || c.problem, ''))
			 FROM settle.model_copies c JOIN settle.members m ON m.expires_at > now() AND m.catalog ? ('subscriber ' || c.name)
			 WHERE live AND kind = 'async' AND (position < (SELECT max(last_position) FROM settle.event_log)
				OR EXISTS (SELECT FROM settle.held_events WHERE copy = c.id AND due_at IS NOT NULL))),
			(SELECT min(s.name || ' has not been given every event')
			 FROM settle.subscriptions s JOIN settle.members m ON m.expires_at > now() AND m.catalog ? ('subscriber ' || s.name)
			 WHERE kind = 'reaction' AND position < (SELECT max(last_position) FROM settle.event_log)),
			'')`), s.Now()).Scan(&decisions, &reason)
	return decisions, reason, err
}

// Query returns the rows of a query. T is a column's type, or for several columns
// a struct with a field for each, in order.
func Query[T any](s *Stack, sql string, args ...any) []T {
	s.t.Helper()
	rows, _ := s.Pool.Query(s.t.Context(), sql, args...)
	values, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (T, error) {
		if len(row.FieldDescriptions()) == 1 {
			return pgx.RowTo[T](row)
		}
		return pgx.RowToStructByPos[T](row)
	})
	s.must(err)
	return values
}

func (s *Stack) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatalf("settletest: %v", err)
	}
}
