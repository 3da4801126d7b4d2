package eventlog_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// sevenEvents logs versions 1 to 5 of one stream in two rows, at the same
// positions, and leaves versions 6 and 7 for the relay.
func sevenEvents(t *testing.T) *testenv.Env {
	t.Helper()
	env := testenv.New(t)
	_, err := env.Pool.Exec(t.Context(), env.Schema.SQL(`
		INSERT INTO settle.events (stream, version, recorded_at, id, schema_version, type, data)
		SELECT 'a/x', i, now(), gen_random_uuid(), 1, 'e', to_json(repeat('x', i)) FROM generate_series(1, 7) i;
		INSERT INTO settle.event_log VALUES (3, '{a/x,a/x,a/x}', '{1,2,3}'), (5, '{a/x,a/x}', '{4,5}');
		INSERT INTO settle.event_outbox (streams, versions) VALUES ('{a/x,a/x}', '{6,7}')`))
	require.NoError(t, err)
	return env
}

func TestEveryRangeHasItsEvents(t *testing.T) {
	t.Parallel()
	env, ctx := sevenEvents(t), t.Context()
	end, err := eventlog.End(ctx, env.Pool, env.Schema)
	require.NoError(t, err)
	require.Equal(t, int64(5), end)

	reader := eventlog.Reader{DB: env.Pool, Schema: env.Schema}
	for after := range end {
		var want []int64
		for through := after + 1; through <= end; through++ {
			want = append(want, through)
			events, err := reader.Read(ctx, after, through, nil)
			require.NoError(t, err)
			require.Equal(t, want, postgres.Column(events, func(e *event.Record) int64 { return e.Version }))
			entries, err := eventlog.Positions(ctx, env.Pool, env.Schema, eventlog.Logged, after, through)
			require.NoError(t, err)
			require.Equal(t, want, postgres.Column(entries, func(e *eventlog.Entry) int64 { return e.Position }))
		}
	}
	entries, err := eventlog.Positions(ctx, env.Pool, env.Schema, eventlog.LoggedAndQueued, 4, 100)
	require.NoError(t, err)
	require.Equal(t, []int64{5, 6, 7}, postgres.Column(entries, func(e *eventlog.Entry) int64 { return e.Version }))
}

func TestADeletedEventIsNotSkipped(t *testing.T) {
	t.Parallel()
	env, ctx := sevenEvents(t), t.Context()
	_, err := env.Pool.Exec(ctx, env.Schema.SQL(`DELETE FROM settle.events WHERE version = 2`))
	require.NoError(t, err)

	reader := eventlog.Reader{DB: env.Pool, Schema: env.Schema}
	events, err := reader.Read(ctx, 0, 5, nil)
	require.NoError(t, err)
	require.Len(t, events, 1)
	_, err = reader.Read(ctx, 1, 5, nil)
	require.Equal(t, errors.CodeUnreadableHistory, errors.CodeOf(err))

	stream := events[0].Stream
	large, deleted, small := event.Record{Stream: stream, Version: 7}, event.Record{Stream: stream, Version: 2}, event.Record{Stream: stream, Version: 1}
	require.NoError(t, eventlog.Load(ctx, env.Pool, env.Schema, []*event.Record{&large, &deleted, &small}, 5))
	require.Equal(t, []string{"e", "", "", `"x"`}, []string{large.Type, string(large.Data), deleted.Type, string(small.Data)})
}
