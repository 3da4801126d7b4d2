//go:build unix

package faults

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/faults/check"
)

// plantBreaches damages what the servers hold after a sound run, to show that
// the verdict on that run could have been another.
func plantBreaches(t *testing.T, r *rig, sound *check.Evidence) {
	const readings = 4
	ctx, cancel := context.WithTimeout(t.Context(), readings*readTimeout)
	defer cancel()
	for _, p := range r.allPrograms() { // a relay would mend the stream
		require.NoError(t, p.process.Stop(syscall.SIGKILL))
	}
	t.Run("ledger", func(t *testing.T) {
		wantLostRepeatedReordered(t, r.damage(ctx, t, sound, damageLedger), check.Journal, check.Events)
	})
	t.Run("sagas", func(t *testing.T) {
		wantLostRepeatedReordered(t, r.damage(ctx, t, sound, damageSagas), check.FollowUps, check.Timers, check.Reactions, check.Redrives)
	})
	t.Run("read models", func(t *testing.T) {
		findings := r.damage(ctx, t, sound, damageModels)
		wantFindings(t, findings, check.Wrong, check.BalancesTable, check.NamesTable, check.HoldersTable)
		wantFindings(t, findings, check.Refused, check.Claims)
	})
	t.Run("event stream", func(t *testing.T) {
		findings := r.damageStream(ctx, t, sound)
		wantLostRepeatedReordered(t, findings, check.EventStream)
		wantFindings(t, findings, check.Duplicate, check.Claims)
	})
}

// damageLedger opens one account last. Of two others, one loses its first command
// and the other has it twice.
const damageLedger = `
	CREATE TEMPORARY TABLE moved AS SELECT * FROM settle.journal WHERE stream = (
		SELECT stream FROM settle.journal WHERE stream NOT IN ('account/a1', 'account/a2') AND outcome = 'applied' AND command = 'deposit' LIMIT 1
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
	INSERT INTO settle.events TABLE effect`

// damageSagas has each tally's notes come in reverse, and each gate's redrives.
// In one of each, the later ones become copies of the first.
const damageSagas = `
	UPDATE settle.events SET version = -version WHERE stream LIKE 'tally/%';
	WITH notes AS (
		SELECT stream, version, data ->> 'Via' AS via, first_value(data) OVER w AS copy, count(*) OVER w AS place
		FROM settle.events WHERE stream LIKE 'tally/%' WINDOW w AS (PARTITION BY stream, data ->> 'Via' ORDER BY version DESC)
	), busiest AS (SELECT DISTINCT ON (via) via, stream FROM notes ORDER BY via, place DESC)
	UPDATE settle.events e SET data = n.copy FROM notes n JOIN busiest USING (via, stream) WHERE (e.stream, e.version) = (n.stream, n.version);

	CREATE TEMPORARY TABLE redrives AS SELECT * FROM settle.journal WHERE command = 'pass' AND outcome = 'applied';
	DELETE FROM settle.journal WHERE command = 'pass' AND outcome = 'applied';
	UPDATE redrives SET command_id = (SELECT command_id FROM redrives WHERE stream = 'gate/g0' ORDER BY seq DESC LIMIT 1), n = 9
	WHERE seq = (SELECT min(seq) FROM redrives WHERE stream = 'gate/g0');
	UPDATE redrives SET seq = 1e12 - seq;
	INSERT INTO settle.journal OVERRIDING SYSTEM VALUE TABLE redrives`

// damageModels changes one row of each table, and refuses a claim to a name that
// nobody else asked for.
const damageModels = `
	UPDATE settle_read.balances SET balance = balance + 1 WHERE account = 'a1';
	DELETE FROM settle_read.names WHERE holder = (SELECT min(holder) FROM settle_read.names);
	UPDATE settle_read.holders SET trail = reverse(trail) WHERE name = 'n1';
	UPDATE settle.journal SET outcome = 'dead_lettered' WHERE seq = (
		SELECT min(seq) FROM settle.journal WHERE command = 'claim' GROUP BY body HAVING count(*) = 1 LIMIT 1)`

// damage returns what the checker finds after some statements, and undoes them.
func (r *rig) damage(ctx context.Context, t *testing.T, sound *check.Evidence, statements string) []check.Finding {
	t.Helper()
	tx, err := r.pool.Begin(ctx)
	require.NoError(t, err)
	defer func() { require.NoError(t, tx.Rollback(ctx)) }()
	_, err = tx.Exec(ctx, statements)
	require.NoError(t, err)
	damaged := *sound
	require.NoError(t, damaged.ReadDatabase(ctx, tx))
	return damaged.Check()
}

// damageStream returns what the checker finds after one event has moved to the end
// of the stream, one has gone, and one has come again. The last is a claim to a name
// that is another user's by then.
func (r *rig) damageStream(ctx context.Context, t *testing.T, sound *check.Evidence) []check.Finding {
	t.Helper()
	events, err := r.js.Stream(ctx, namespace.EventStream())
	require.NoError(t, err)
	find := func(wanted func(check.Event) bool) *jetstream.RawStreamMsg {
		i := slices.IndexFunc(sound.PublishedEvents, wanted)
		require.GreaterOrEqual(t, i, 0, "the run has no such event")
		for sequence := uint64(i + 1); ; sequence++ { // strays may have come before it
			stored, err := events.GetMsg(ctx, sequence)
			require.NoError(t, err)
			if stored.Header.Get("ce-id") == sound.PublishedEvents[i].ID {
				return stored
			}
		}
	}
	moved := find(func(e check.Event) bool { return e.Type == "opened" && sound.Heads[e.Stream] > 1 })
	gone := find(func(e check.Event) bool { return e.Type == "deposited" })
	again := find(func(e check.Event) bool {
		var claimed struct{ Name string }
		require.NoError(t, json.Unmarshal([]byte(e.Data), &claimed))
		holder := sound.Final.Holders[claimed.Name].Holder
		return e.Type == "claimed" && holder != "" && e.Stream != "user/"+holder
	})
	for _, stored := range []*jetstream.RawStreamMsg{moved, again} {
		maps.DeleteFunc(stored.Header, func(name string, _ []string) bool { return strings.HasPrefix(name, "Nats-") })
		_, err = r.js.PublishMsg(ctx, &nats.Msg{Subject: stored.Subject, Header: stored.Header, Data: stored.Data})
		require.NoError(t, err)
	}
	require.NoError(t, events.DeleteMsg(ctx, moved.Sequence))
	require.NoError(t, events.DeleteMsg(ctx, gone.Sequence))
	require.NoError(t, r.awaitReplicas(ctx))
	damaged := *sound
	require.NoError(t, damaged.ReadStreams(ctx, r.js))
	return damaged.Check()
}

func wantLostRepeatedReordered(t *testing.T, findings []check.Finding, places ...check.Place) {
	t.Helper()
	for _, kind := range []check.Kind{check.Lost, check.Repeated, check.Reordered} {
		wantFindings(t, findings, kind, places...)
	}
}

func wantFindings(t *testing.T, findings []check.Finding, kind check.Kind, places ...check.Place) {
	t.Helper()
	for _, place := range places {
		if !slices.ContainsFunc(findings, func(f check.Finding) bool { return f.Kind == kind && f.Place == place }) {
			t.Errorf("%q was not found in the %s, among %d findings", kind, place, len(findings))
		}
	}
}
