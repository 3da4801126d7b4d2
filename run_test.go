package settle_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/test/testenv"
)

// run returns when the app takes commands.
func run(t *testing.T, env *testenv.Env, app *settle.App, options settle.Options) (stop func()) {
	t.Helper()
	ready, done := make(chan struct{}), make(chan struct{})
	options.DatabaseURL, options.NATSURL, options.Namespace = env.DatabaseURL, env.NATSURL, string(env.Namespace)
	options.Relay, options.Logger, options.OnReady = true, env.Logger, func() { close(ready) }
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer close(done)
		if err := settle.Run(ctx, app, options); err != nil {
			t.Error(err)
		}
	}()
	stop = func() { cancel(); <-done }
	t.Cleanup(stop)
	testenv.Receive(t, "readiness", ready)
	return stop
}

func openAccount(t *testing.T, env *testenv.Env, id, body string, want client.Outcome) {
	t.Helper()
	verdict, err := newClient(t, env).Send(t.Context(), client.Command{Aggregate: "account", Name: "open", AggregateID: id, ID: id, Body: []byte(body)})
	if verdict.Outcome != want {
		t.Fatalf("got %q (%v), want %q", verdict.Outcome, err, want)
	}
}

func TestRunAsksRetry(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	run(t, env, jobs(), settle.Options{Retry: thrice, Build: "embedded", BackoffInitial: time.Hour, BackoffMax: time.Hour})
	wantThreeAttempts(t, env, "embedded")
}

func TestRunTakesAWrappedRegisterer(t *testing.T) {
	t.Parallel()
	env, registry := testenv.New(t), prometheus.NewRegistry()
	run(t, env, settle.NewApp(ledger.Aggregate()), settle.Options{
		Metrics: prometheus.WrapRegistererWithPrefix("bank_", registry), OpsAddr: "127.0.0.1:0",
	})
	openAccount(t, env, "alice", `{"owner": "Alice"}`, client.Applied)
	testenv.Eventually(t, "the command is counted", func() bool {
		families, _ := registry.Gather() // what it could gather is enough
		for _, family := range families {
			if family.GetName() == "bank_settle_verdicts_total" {
				return family.GetMetric()[0].GetCounter().GetValue() == 1
			}
		}
		return false
	})
}

func TestRunRepairs(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	run(t, env, settle.NewApp(ledger.Aggregate()), settle.Options{AutoRepair: true})
	openAccount(t, env, "alice", `{"owner": "Alice",}`, client.DeadLettered)
	testenv.Eventually(t, "the repaired command applies", func() bool {
		return slices.Equal(column(t, env, `SELECT status FROM settle.dead_letters`), []string{"resolved"})
	})
}

func TestRunPrunes(t *testing.T) {
	t.Parallel()
	env, app := testenv.New(t), settle.NewApp(ledger.Aggregate())
	stop := run(t, env, app, settle.Options{})
	for _, id := range []string{"old", "middling", "young"} {
		openAccount(t, env, id, `{"owner": "Alice"}`, client.Applied)
	}
	openAccount(t, env, "broken", `{}`, client.DeadLettered)
	stop()
	column(t, env, `
		WITH closed AS (UPDATE settle.dead_letters SET status = 'discarded', closed_at = now() - interval '2 hours')
		UPDATE settle.journal SET decided_at = now() - CASE command_id WHEN 'middling' THEN interval '4 hours' ELSE '6 hours' END
		WHERE command_id <> 'young' RETURNING command_id`)

	run(t, env, app, settle.Options{RetainDeadLetters: time.Hour, RetainBodies: 3 * time.Hour, RetainJournal: 5 * time.Hour})
	testenv.Eventually(t, "old records are pruned", func() bool {
		return slices.Equal(column(t, env, `
			SELECT command_id || CASE WHEN body IS NULL THEN ', erased' ELSE '' END FROM settle.journal
			UNION ALL SELECT 'a dead letter' FROM settle.dead_letters ORDER BY 1`), []string{"middling, erased", "young"})
	})
}

func TestRunRefusesWhatTheFlagsRefuse(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	for want, options := range map[string]settle.Options{
		"at least 1h":      {RetainJournal: 6 * time.Minute},
		"for less time":    {RetainJournal: time.Hour, RetainBodies: time.Hour},
		"above zero":       {HandlerTimeout: -1},
		"with no wildcard": {InboxPrefix: "_INBOX.>"},
		"is below":         {BackoffInitial: time.Minute, BackoffMax: time.Second},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		options.DatabaseURL, options.NATSURL, options.Namespace = env.DatabaseURL, env.NATSURL, string(env.Namespace)
		options.Logger, options.OnReady = env.Logger, cancel
		if err := settle.Run(ctx, jobs(), options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		cancel()
	}
}
