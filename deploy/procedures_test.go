//go:build deploy

package deploy

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// documented runs a nats command that docs/operations.md gives, with a value for each placeholder.
func (s *site) documented(command string, placeholders ...string) string {
	s.t.Helper()
	if !strings.Contains(read("../docs/operations.md"), command) {
		s.t.Errorf("the docs do not have %q", command)
	}
	command = strings.NewReplacer(append(placeholders, "'", "")...).Replace(command)
	return run(s.t, "", append(strings.Fields(command), "--server="+s.nats.URL(), "--timeout=60s")...)
}

func TestChangingThePartitionCountWhileProducersSend(t *testing.T) {
	t.Parallel()
	for name, count := range map[string]string{"more": "8", "fewer": "2"} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, nil, "")
			before, after := newRelease(t, s.secrets(), "streams.partitions=4"), newRelease(t, s.secrets(), "streams.partitions="+count)
			before.complete(migration)
			old := before.serve(consumer)
			oldRelay := before.serve(relay)
			stop := s.load.start(t)
			s.progress()
			if p := after.launch(migration); p.exit(t) == nil || !strings.Contains(p.log(), "docs/operations.md") {
				t.Fatalf("another count was not refused:\n%s", p.log())
			}

			s.documented("nats stream edit SETTLE_COMMANDS --subjects settle.cmd.closed.closed.closed --force")
			testenv.Eventually(t, "the stream to empty", func() bool { return s.stored("SETTLE_COMMANDS") == 0 && s.load.refused.Load() > 0 })
			before.terminate(old, oldRelay)
			s.documented("nats stream rm SETTLE_COMMANDS --force")
			after.complete(migration)
			after.serve(consumer)
			after.serve(relay)
			s.progress()
			stop()

			// The new stream counts from 1. Each account's commands are listed in the order confirmed.
			for i := range s.load.sent {
				s.load.sent[i].Sequence = uint64(i + 1)
			}
			s.verify()
			if report := after.complete(consumer, "doctor"); strings.Contains(report, "no owner") {
				t.Error(report)
			}
		})
	}
}

func TestRestoringABackupThatNATSIsAheadOf(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, "")
	r := newRelease(t, s.secrets())
	r.complete(migration)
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

	for _, stream := range []string{"SETTLE_EVENTS", "SETTLE_DEAD_LETTERS"} {
		s.documented("nats stream backup "+stream+" DIR", "DIR", filepath.Join(t.TempDir(), "saved"))
	}
	s.documented("nats stream rm SETTLE_EVENTS --force")
	for name := range strings.FieldsSeq(s.documented("nats consumer ls SETTLE_COMMANDS --names")) {
		s.documented("nats consumer rm SETTLE_COMMANDS NAME --force", "NAME", name)
	}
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
