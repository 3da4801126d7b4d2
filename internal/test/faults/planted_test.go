//go:build unix

package faults

import (
	"context"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/faults/check"
)

// plantBreaches damages what the servers hold after a sound run, to show that
// the verdict on that run could have been another.
func plantBreaches(t *testing.T, r *rig, sound *check.Evidence) {
	ctx, cancel := context.WithTimeout(t.Context(), readTimeout)
	defer cancel()
	for _, p := range r.allPrograms() { // a relay would mend the stream
		require.NoError(t, p.process.Stop(syscall.SIGKILL))
	}
	// One account is opened last. Of two others, one loses its first command and
	// the other has it twice.
	tx, err := r.pool.Begin(ctx)
	require.NoError(t, err)
	defer tx.Rollback(ctx) //nolint:errcheck // the server is about to be discarded
	_, err = tx.Exec(ctx, `
		CREATE TEMPORARY TABLE moved AS SELECT * FROM settle.journal WHERE stream = (
			SELECT stream FROM settle.journal WHERE stream NOT IN ('account/a1', 'account/a2') AND outcome = 'applied' AND command <> 'open' LIMIT 1
		) AND command = 'open';
		DELETE FROM settle.journal j USING moved m WHERE (j.stream, j.command_id) = (m.stream, m.command_id);
		UPDATE moved SET seq = (SELECT max(seq) + 1 FROM settle.journal);
		INSERT INTO settle.journal OVERRIDING SYSTEM VALUE TABLE moved;
		UPDATE settle.events e SET version = 1e12 FROM moved m WHERE e.stream = m.stream AND e.version = 1;

		DELETE FROM settle.journal WHERE stream = 'account/a1' AND command_id = 'c1';
		DELETE FROM settle.events WHERE stream = 'account/a1' AND version = 1;

		CREATE TEMPORARY TABLE verdict AS SELECT * FROM settle.journal WHERE stream = 'account/a2' AND command_id = 'c2';
		CREATE TEMPORARY TABLE effect AS SELECT * FROM settle.events WHERE stream = 'account/a2' AND version = 1;
		UPDATE verdict SET n = 2;
		UPDATE effect SET version = 1e12;
		INSERT INTO settle.journal OVERRIDING SYSTEM VALUE TABLE verdict;
		INSERT INTO settle.events TABLE effect`)
	require.NoError(t, err)
	damaged := *sound
	require.NoError(t, damaged.ReadDatabase(ctx, tx))
	wantBreaches(t, &damaged, check.Journal, check.Events)

	// In the stream, one event moves to the end, one goes, and one comes again.
	stream, err := r.js.Stream(ctx, namespace.EventStream())
	require.NoError(t, err)
	second := slices.IndexFunc(sound.PublishedEvents, func(e check.Event) bool { return e.Version == 2 })
	first := slices.IndexFunc(sound.PublishedEvents, func(e check.Event) bool { return e.Account == sound.PublishedEvents[second].Account })
	last := len(sound.PublishedEvents) - 1
	for _, i := range []int{first, last} {
		stored, err := stream.GetMsg(ctx, uint64(i+1))
		require.NoError(t, err)
		maps.DeleteFunc(stored.Header, func(name string, _ []string) bool { return strings.HasPrefix(name, "Nats-") })
		_, err = r.js.PublishMsg(ctx, &nats.Msg{Subject: stored.Subject, Header: stored.Header, Data: stored.Data})
		require.NoError(t, err)
	}
	require.NoError(t, stream.DeleteMsg(ctx, uint64(first+1)))
	require.NoError(t, stream.DeleteMsg(ctx, uint64(last)))
	require.NoError(t, r.awaitReplicas(ctx))
	damaged = *sound
	require.NoError(t, damaged.ReadStreams(ctx, r.js))
	wantBreaches(t, &damaged, check.EventStream)
}

func wantBreaches(t *testing.T, damaged *check.Evidence, places ...check.Place) {
	t.Helper()
	findings := damaged.Check()
	for _, place := range places {
		for _, kind := range []check.Kind{check.Lost, check.Repeated, check.Reordered} {
			if !slices.ContainsFunc(findings, func(f check.Finding) bool { return f.Kind == kind && f.Place == place }) {
				t.Errorf("nothing was found %s in the %s, among %d findings", kind, place, len(findings))
			}
		}
	}
}
