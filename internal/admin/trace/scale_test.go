package trace

import (
	"context"
	"flag"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	run "github.com/settle/settle/internal/test/start"
)

var decisions = flag.Int("decisions", 1_000_000, "size of the journal in BenchmarkTrace")

// crowdedSaga runs one saga, in a journal that has n older decisions. One in five of those is part of another saga.
func crowdedSaga(t testing.TB, n int) *rig {
	r := newRig(t)
	r.Exec(`
		INSERT INTO settle.journal (decided_at, version, n, attempt, appended, handled, stream, command_id, command, outcome, build, digest, body, detail)
		SELECT now() - interval '1 hour' - ($1::integer - i) * interval '1 second', 0, 1, 1, i % 2, true, 'node/old-' || i / 10, 'old-' || i, 'do', 'applied', '', '', '{}',
		       CASE WHEN i % 5 = 0 THEN ('{"headers":{"Settle-Correlation-Id":"saga-' || i / 20 || '"}}')::json END
		FROM generate_series(1, $1::integer) i`, n)
	r.Exec(`VACUUM ANALYZE settle.journal`)
	run.Relay(r.Env)
	r.ask("a", "root", `{"request":"b", "send":[{"to":"c", "fail":"always"}, {"to":"a", "timer":"t", "after":3600000}, {"to":"d", "after":3600000}]}`)
	r.ask("a", "stop", `{"withdraw":"t"}`)
	r.await(byID("node/b@1"), `
do node/a applied
  event requested node/a@1
    reaction caller on node/a@1 applied
      do node/b applied
        event noted node/b@1 *
  do node/c dead_lettered 2 decisions letter open
  do node/a withdrawn by stop
  do node/d scheduled`)
	return r
}

// A recorder keeps the queries of the batches that a pool sends.
type recorder struct {
	mu      sync.Mutex
	queries []pgx.TraceBatchQueryData
}

func (*recorder) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func (*recorder) TraceBatchStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceBatchStartData) context.Context {
	return ctx
}
func (*recorder) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}
func (*recorder) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData) {}

func (r *recorder) TraceBatchQuery(_ context.Context, _ *pgx.Conn, data pgx.TraceBatchQueryData) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.queries = append(r.queries, data)
}

// A plan is a node of EXPLAIN's output.
type plan struct {
	Relation string  `json:"Relation Name"`
	Rows     float64 `json:"Actual Rows"`
	Loops    float64 `json:"Actual Loops"`
	Filtered float64 `json:"Rows Removed by Filter"`
	Hit      int     `json:"Shared Hit Blocks"`
	Read     int     `json:"Shared Read Blocks"`
	Plans    []plan
}

func (p plan) journalRows() (rows float64) {
	if p.Relation == "journal" {
		rows = (p.Rows + p.Filtered) * p.Loops
	}
	for _, below := range p.Plans {
		rows += below.journalRows()
	}
	return rows
}

func TestATraceReadsOnlyItsOwnPartOfTheJournal(t *testing.T) {
	t.Parallel()
	const older = 20_000
	r := crowdedSaga(t, older)
	steps := stepsOf(r.trace(byID("root")))

	recorded, config := &recorder{}, r.Pool.Config()
	config.ConnConfig.Tracer = recorded
	r.reader.Pool = must.Get(pgxpool.NewWithConfig(t.Context(), config))
	defer r.reader.Pool.Close()
	for _, q := range []Query{byID("root"), byID("saga-7"), byID("node/b@1"), byID(steps[1].ID), byID(steps[3].ID), in("old-1", "old-11")} {
		r.trace(q)
	}
	explained := map[string]bool{}
	for _, query := range recorded.queries {
		if !strings.Contains(query.SQL, ".journal") || explained[query.SQL] {
			continue
		}
		explained[query.SQL] = true
		found, err := postgres.SelectValue[[]struct{ Plan plan }](t.Context(), r.Pool, "explain", `EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) `+query.SQL, query.Args...)
		require.NoError(t, err)
		require.Less(t, found[0].Plan.journalRows(), 20.0, query.SQL)
		require.Less(t, found[0].Plan.Hit+found[0].Plan.Read, 40, query.SQL)
	}
	require.GreaterOrEqual(t, len(explained), 7)

	// The indexes have the decisions of sagas, and nothing of plain commands.
	r.Exec(`VACUUM ANALYZE settle.journal`)
	for _, index := range []string{"journal_by_cause", "journal_by_correlation"} {
		require.Equal(t, 1, r.Count(`pg_class WHERE oid = ('settle.' || $1::text)::regclass AND reltuples BETWEEN $2::integer AND $2::integer + 10`, index, older/5))
	}
}

// BenchmarkTrace takes the size of the journal from -decisions.
func BenchmarkTrace(b *testing.B) {
	r := crowdedSaga(b, *decisions)
	for _, c := range []struct {
		name  string
		query Query
		found bool
	}{
		{"root", byID("root"), true},
		{"event", byID("node/b@1"), true},
		{"old correlation", byID("saga-7"), true},
		{"old plain command with its aggregate", in("old-1", "old-11"), true},
		{"recent plain command", byID("stop"), true},
		{"oldest plain command", byID("old-1"), *decisions < recentDecisions},
		{"unknown id", byID("00000000-0000-8000-8000-000000000000"), false},
	} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				if _, err := r.reader.Trace(b.Context(), c.query); (err == nil) != c.found {
					b.Fatal(err)
				}
			}
		})
	}
}
