package eventsql_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var stream = event.StreamID{Aggregate: "account", ID: "a"}

// deposits stores an account whose events have data of the given sizes.
func deposits(t *testing.T, sizes ...int) eventsql.Loader {
	t.Parallel()
	env := testenv.New(t)
	must.Get(env.Pool.Exec(t.Context(), env.Schema.SQL(`
		INSERT INTO settle.events (stream, version, recorded_at, id, schema_version, type, data)
		SELECT 'account/a', n, now(), gen_random_uuid(), 1, 'deposited', rpad(format('{"amount":1,"balance":%s}', n), size)::json
		FROM unnest($1::integer[]) WITH ORDINALITY AS e (size, n)`), sizes))
	return eventsql.Loader{DB: env.Pool, Schema: env.Schema, Registry: must.Get(engine.NewRegistry(ledger.Aggregate()))}
}

func storeSnapshot(t *testing.T, l eventsql.Loader, version int64, state string) {
	b := &pgx.Batch{}
	eventsql.QueueSnapshots(b, l.Schema, []eventsql.Snapshot{{Stream: stream, Version: version, Shape: l.Registry.Shape("account"), State: []byte(state)}})
	require.NoError(t, l.DB.SendBatch(t.Context(), b).Close())
}

func TestAPageKeepsToItsLimit(t *testing.T) {
	l := deposits(t, 100, 100, 50_000, 100)
	storeSnapshot(t, l, 3, strings.Repeat(" ", 500))
	for _, c := range []struct {
		after int64
		shape string
		limit eventsql.Limit
		want  string
	}{
		{0, "", eventsql.FullPage, "4 events"},
		{0, "", eventsql.Limit{Events: 1, Bytes: 200}, "1 events, more"},
		{0, "", eventsql.Limit{Events: 9, Bytes: 200}, "2 events, more"},
		{2, "", eventsql.Limit{Events: 9, Bytes: 200}, "1 events, more"},
		{2, "", eventsql.Limit{Events: 9, Bytes: 200, Strict: true}, "0 events, more"},
		{0, l.Registry.Shape("account"), eventsql.Limit{Events: 9, Bytes: 200}, "snapshot, 1 events"},
		{0, l.Registry.Shape("account"), eventsql.Limit{Events: 9, Bytes: 200, Strict: true}, "0 events, more"},
	} {
		page := must.Get(eventsql.Read(t.Context(), l.DB, l.Schema, eventsql.Range{Stream: stream, After: c.after, Through: eventsql.Latest, Shape: c.shape}, c.limit))
		got := fmt.Sprint(len(page.Events), " events")
		if page.Snapshot != nil {
			got = "snapshot, " + got
		}
		if page.More {
			got += ", more"
		}
		require.Equal(t, c.want, got, "%+v", c)
	}
}

func TestALoadPassesOverAnUnreadableSnapshot(t *testing.T) {
	l := deposits(t, 100, 900_000, 900_000, 100)
	storeSnapshot(t, l, 3, "[not a state")
	state := must.Get(l.State(t.Context(), stream, eventsql.Latest))
	require.Contains(t, string(must.Get(state.JSON())), `"balance":4`)

	_, _, err := l.Run(t.Context(), eventsql.Load{From: l.Registry.Empty(stream), Through: eventsql.Latest, MaxBytes: 64 << 10})
	require.ErrorIs(t, err, eventsql.ErrLarge)
}
