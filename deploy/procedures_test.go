//go:build deploy

package deploy

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

// newBank migrates the ledger with the least privilege. The grants date from the first release, so they must cover each later migration.
func newBank(t *testing.T, settings ...string) (*site, *release) {
	t.Helper()
	s, r := newRestricted(t, natsUsers(), settings...)
	must.Get(s.pool.Exec(t.Context(), "SET LOCAL ROLE settle_owner;"+read("../internal/test/fixture/testdata/v0.1.0/schema.sql")+read("grants.sql")))
	r.complete(migration)
	return s, r
}

// asOperator returns the flag that gives a subcommand the permissions of nats-permissions-operator.conf.
func (s *site) asOperator() string { return "--nats-url=nats://operator:o@" + s.nats.Addr() }

func (s *site) partitions() int {
	return broker.PartitioningOf(must.Get(s.js.Stream(s.t.Context(), "SETTLE_COMMANDS")).CachedInfo().Config).Count
}

func TestARepartitionOutlastsUpgradesWithTheOldCountAndTheNew(t *testing.T) {
	t.Parallel()
	s, before := newBank(t, "streams.partitions=4")
	after := newRelease(t, before.secrets, asOwner, "streams.partitions=8")
	consumers := []*pod{before.serve(consumer)}
	before.serve(relay)
	stop := s.load.start(t)
	s.progress()
	if p := after.launch(migration); p.exit(t) == nil || !strings.Contains(p.log(), "consumer repartition 8") {
		t.Fatalf("another count was not refused:\n%s", p.log())
	}
	upgrade := func(r *release, want int) {
		t.Helper()
		r.complete(migration)
		s.roll(r, consumer, consumers)
		require.Equal(t, want, s.partitions())
		testenv.Eventually(t, "a lease for each partition", func() bool {
			return s.count(`SELECT count(*) FROM settle.leases WHERE role = 'consumer' AND NOT retired`) == want+1
		})
	}

	before.complete(consumer, "repartition", "8", "--yes", s.asOperator())
	upgrade(before, 8)
	upgrade(after, 8)
	after.complete(consumer, "repartition", "2", "--yes", s.asOperator())
	upgrade(after, 2)
	stop()
	s.verify()
	require.Zero(t, s.load.refused.Load())
	after.complete(consumer, "doctor")
}

// documented runs a nats command that docs/operations.md gives.
func (s *site) documented(command string) {
	s.t.Helper()
	require.Contains(s.t, read("../docs/operations.md"), command)
	run(s.t, "", append(strings.Fields(command), "--server="+s.nats.URL(), "--timeout=60s")...)
}

func TestMakingTheCommandStreamAnewWhileProducersSend(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, "")
	r := newRelease(t, s.secrets(), "streams.partitions=4")
	r.complete(migration)
	old := []*pod{r.serve(consumer), r.serve(relay)}
	stop := s.load.start(t)
	s.progress()
	r.complete(consumer, "repartition", "8", "--yes") // the chart's value is now out of date

	s.documented("nats stream edit SETTLE_COMMANDS --subjects settle.cmd.closed.closed.closed --force")
	testenv.Eventually(t, "the stream to empty", func() bool { return s.stored("SETTLE_COMMANDS") == 0 && s.load.refused.Load() > 0 })
	r.terminate(old...)
	s.documented("nats stream rm SETTLE_COMMANDS --force")
	r.complete(migration)
	require.Equal(t, 8, s.partitions())
	r.serve(consumer)
	r.serve(relay)
	s.progress()
	stop()

	// The new stream counts from 1. Each account's commands are listed in the order confirmed.
	for i := range s.load.sent {
		s.load.sent[i].Sequence = uint64(i + 1)
	}
	s.verify()
	r.complete(consumer, "doctor")
}

func TestRestoringABackupThatNATSIsAheadOf(t *testing.T) {
	t.Parallel()
	s, r := newBank(t)
	serve := func() []*pod { return []*pod{r.serve(consumer), r.serve(relay)} }
	work := func() {
		pods, stop := serve(), s.load.start(t)
		s.progress()
		stop()
		s.verify()
		r.terminate(pods...)
	}
	work()
	backup := run(t, "", "pg_dump", "--schema=settle", "--schema=settle_read", s.postgres.URL())
	kept, next := len(s.load.sent), s.load.next
	work()
	published := s.stored("SETTLE_EVENTS")
	must.Get(s.pool.Exec(t.Context(), `DROP SCHEMA settle, settle_read CASCADE`))
	run(t, backup, "psql", "--single-transaction", "--set=ON_ERROR_STOP=1", "--file=-", s.postgres.URL())
	s.pool.Reset()

	// A command that waits in the stream must outlast the procedure.
	s.load.sent, s.load.next = s.load.sent[:kept], next
	must.Get(0, s.load.send(t.Context(), 0))
	for _, p := range []*pod{r.launch(consumer), r.launch(relay), r.launch(consumer, "doctor")} {
		if p.exit(t) == nil || !strings.Contains(p.log(), "ahead of PostgreSQL") {
			t.Fatalf("nothing was noticed:\n%s", p.log())
		}
	}

	lost := filepath.Join(t.TempDir(), "lost.jsonl")
	r.complete(consumer, "reconcile", "--save="+lost, "--yes", s.asOperator())
	require.Equal(t, published-s.count(`SELECT count(*) FROM settle.events`), strings.Count(read(lost), `"kind":"event"`))
	r.complete(migration)
	serve()
	// Producers send what was lost again, under the same ids.
	stop := s.load.start(t)
	s.progress()
	stop()
	testenv.Eventually(t, "the lost dead letters to leave their stream", func() bool {
		return s.stored("SETTLE_COMMANDS") == 0 && s.stored("SETTLE_DEAD_LETTERS") == s.count(`SELECT count(*) FROM settle.dead_letters`)
	})
	s.verify()
	r.complete(consumer, "doctor")
}

func TestLosingEveryStream(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, "")
	r := newRelease(t, s.secrets())
	r.complete(migration)
	pods, stop := []*pod{r.serve(consumer), r.serve(relay)}, s.load.start(t)
	s.progress()
	stop()
	s.awaitQuiet()
	testenv.Eventually(t, "the relay to see the streams", func() bool { return s.count(`SELECT count(*) FROM settle.seen_streams`) == 3 })
	r.terminate(pods...)
	for _, stream := range []string{"SETTLE_COMMANDS", "SETTLE_EVENTS", "SETTLE_DEAD_LETTERS"} {
		must.Get(0, s.js.DeleteStream(t.Context(), stream))
	}
	r.serve(consumer)
	r.serve(relay)
	testenv.Eventually(t, "the dead letters to return", func() bool {
		return s.stored("SETTLE_DEAD_LETTERS") == s.count(`SELECT count(*) FROM settle.dead_letters`)
	})
	s.verify()
}
