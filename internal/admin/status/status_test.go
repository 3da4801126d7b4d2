package status_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestAFullStreamOrAccountIsAProblemOfNATS(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.NATSConfig(`accounts {A: {jetstream: {max_file: 64KB}, users: [{user: a, password: a}]}}, no_auth_user: a`))
	// A diagnosis leaves the account out if NATS takes over a second to describe it.
	awaitWorst := func(kind status.Kind) (worst status.Problem) {
		testenv.Eventually(t, "the worst problem to be "+string(kind), func() bool {
			worst = status.Diagnose(t.Context(), env.Pool, env.JS, env.Namespace)[0]
			return worst.Kind == kind
		})
		return worst
	}
	fill := func() (refusal error) {
		awaitWorst(status.KindNoConsumer)
		for refusal == nil {
			_, refusal = env.JS.PublishMsg(t.Context(), env.Message("account.open.a", strings.Repeat(" ", 1000)))
		}
		require.True(t, awaitWorst(status.KindNATSFull).BlamesAServer())
		return broker.Classify("", refusal)
	}
	unlimited := must.Get(env.JS.Stream(t.Context(), env.Namespace.CommandStream())).CachedInfo().Config
	limited := unlimited
	limited.MaxBytes = 10_000
	must.Get(env.JS.UpdateStream(t.Context(), limited))
	require.ErrorContains(t, fill(), "maximum bytes")
	require.Contains(t, awaitWorst(status.KindNATSFull).Message, "_COMMANDS is full: max_bytes is 10000")

	must.Get(env.JS.UpdateStream(t.Context(), unlimited))
	require.ErrorContains(t, fill(), "the NATS account is full")
	require.Contains(t, awaitWorst(status.KindNATSFull).Message, "the account is full")
}

func TestAMembersTroubleIsAnOutageUnlessOthersDoItsWork(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Partitions(1))
	start.Relay(env)
	start.Consumer(env, consumer.Config{})
	await := func(what string, holds func(status.Problems) bool) {
		testenv.Eventually(t, what, func() bool { return holds(status.Diagnose(t.Context(), env.Pool, env.JS, env.Namespace)) })
	}
	await("no problem", func(found status.Problems) bool { return len(found) == 0 })

	env.Exec(`ALTER TABLE settle.snapshots RENAME TO gone`)
	env.Send("account.open.a", `{"owner":"A"}`)
	await("the consumer's own reason", func(found status.Problems) bool {
		return len(found) > 0 && found[0].BlamesAServer() && strings.Contains(found[0].Message, "PostgreSQL") && strings.Contains(found[0].Message, "snapshots")
	})
	env.Exec(`ALTER TABLE settle.gone RENAME TO snapshots`)
	await("its end", func(found status.Problems) bool { return len(found) == 0 })

	proxy, url := env.ProxyNATS(t)
	conn := must.Get(broker.Connect(url, "cut off"))
	t.Cleanup(conn.Close)
	start.Consumer(env, consumer.Config{NATS: conn})
	env.AwaitRows(2, `settle.members WHERE role = 'consumer'`)
	proxy.Refuse()
	await("a warning", func(found status.Problems) bool {
		return len(found) == 1 && found[0].Level == status.Warning && strings.Contains(found[0].Message, "not connected to NATS")
	})
}

func TestReportFollowsAPauseAndItsEnd(t *testing.T) {
	t.Parallel()
	env, ctx := testenv.New(t), t.Context()
	read := func() status.Report { return must.Get(status.Read(ctx, env.Pool, env.JS, env.Namespace)) }
	if hold, err := status.Pause(ctx, env.Pool, env.Namespace, "", "ada\x00"); err != nil || !hold.Changed {
		t.Fatalf("pause: %v, %v", hold.Changed, err)
	}
	for _, tail := range []string{"account.open.alice", "account.open.alice", "stray"} {
		env.Send(tail, `{"owner":"A"}`)
	}
	stop := start.Consumer(env, consumer.Config{})

	testenv.Eventually(t, "an owner and a consumer for each partition", func() bool {
		return !slices.ContainsFunc(read().Partitions, func(p status.Partition) bool { return p.Owner == "" || p.Waiting == nil })
	})
	r := read()
	var addressed int64
	for _, p := range r.Partitions[:env.Partitions] {
		addressed += *p.Waiting
	}
	if strays := r.Partitions[env.Partitions]; addressed != 2 || !strays.Strays || *strays.Waiting != 1 {
		t.Errorf("%d wait in the partitions, and the last is %+v", addressed, strays)
	}
	if !r.Paused || r.PausedBy != `ada\x00` || r.Lag.Waiting != 3 || r.Lag.Settled != 0 || r.Lag.OldestSeconds <= 0 {
		t.Errorf("while paused: %+v, %+v", r.Hold, r.Lag)
	}

	if hold, err := status.Resume(ctx, env.Pool, env.Namespace, ""); err != nil || !hold.Changed {
		t.Fatalf("resume: %v, %v", hold.Changed, err)
	}
	testenv.Eventually(t, "three verdicts", func() bool { return read().Lag.Settled == 3 })
	r = read()
	if r.Paused || r.DeadLetters.Open != 2 || r.Outbox.Events.Count != 1 || r.Members[0].Leases != env.Partitions+1 {
		t.Errorf("afterwards: %+v", r)
	}

	stop()
	r = must.Get(status.Read(ctx, env.Pool, nil, env.Namespace))
	if r.Lag != nil || r.NATSError == "" || len(r.Partitions) != env.Partitions+1 || r.Partitions[0].Owner != "" {
		t.Errorf("with no consumer and no NATS: %+v", r)
	}
}
