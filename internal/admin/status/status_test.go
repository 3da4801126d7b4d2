package status_test

import (
	"slices"
	"testing"

	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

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
