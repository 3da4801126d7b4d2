package deadletter

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestFiltersAndPages(t *testing.T) {
	r := newRig(t)
	r.kill("account.deposit.a/b", `{`, "c1")
	r.kill("account.deposit.bob", `{"amount":1}`)
	r.kill("account.deposit.eve", `{"amount":2}`)
	r.kill("accounts.close.bob", `{}`)
	r.discard(byID(r.kill("diary.note.bob", `{}`)))
	third := r.show(3)

	for _, c := range []struct {
		Filter
		want []int64
	}{
		{Filter{}, []int64{1, 2, 3, 4}},
		{Filter{Status: AnyStatus, AggregateID: "bob"}, []int64{2, 4, 5}},
		{Filter{Status: Discarded}, []int64{5}},
		{Filter{IDs: []int64{5, 1}}, []int64{1, 5}},
		{Filter{Aggregate: "account"}, []int64{1, 2, 3}},
		{Filter{AggregateID: "a/b"}, []int64{1}},
		{Filter{Aggregate: "account", AggregateID: "bob"}, []int64{2}},
		{Filter{Cause: third.Cause}, []int64{2, 3}},
		{Filter{Code: errors.CodeUnknownCommand}, []int64{4}},
		{Filter{Stage: errors.StageSyntax}, []int64{1}},
		{Filter{Command: "close"}, []int64{4}},
		{Filter{CommandID: "c1"}, []int64{1}},
		{Filter{Since: third.FailedAt}, []int64{3, 4}},
		{Filter{Until: third.FailedAt}, []int64{1, 2}},
		{Filter{Command: "' OR true --"}, nil},
	} {
		for _, newest := range []bool{false, true} {
			var got []int64
			for page := (Page{Limit: 2, Newest: newest}); ; {
				listing := must.Get(r.List(r.ctx, c.Filter, page))
				for _, l := range listing.Letters {
					if newest {
						got = append([]int64{l.ID}, got...)
					} else {
						got = append(got, l.ID)
					}
				}
				if page.After = listing.Next; page.After == 0 {
					break
				}
			}
			equal(t, string(must.Get(json.Marshal(c.Filter))), got, c.want)
		}
	}
	equal(t, "the largest group", must.Get(r.Groups(r.ctx, Filter{}, 1)), Grouping{Causes: 3, Letters: 4, Groups: []Group{{
		Cause: third.Cause, Code: errors.CodeNotFound, Stage: errors.StageExecution, Aggregate: "account", Command: "deposit",
		Pattern: `account "…" does not exist`, Count: 2, FirstAt: r.show(2).FailedAt, LastAt: third.FailedAt, Example: 2,
		NextStep: adviceByCode[errors.CodeNotFound],
	}}})
}

func TestBytesSurviveJSON(t *testing.T) {
	t.Parallel()
	for _, want := range []Bytes{nil, {}, Bytes("é\x00<"), Bytes("\xff\xfe{\x00")} {
		var got Bytes
		if err := json.Unmarshal(must.Get(json.Marshal(want)), &got); err != nil || string(got) != string(want) || (got == nil) != (want == nil) {
			t.Errorf("%q came back as %q, %v", want, got, err)
		}
	}
	if err := json.Unmarshal([]byte(`{"amount":1}`), new(Bytes)); err == nil {
		t.Error("an object was taken for a body")
	}
}

// fill stores n resolved letters, and then n open ones with 50 causes. The last five have a code of their own.
func fill(tb testing.TB, env *testenv.Env, n, accounts int) {
	tb.Helper()
	for _, statement := range []string{
		`ALTER TABLE settle.dead_letters DISABLE TRIGGER USER`,
		`INSERT INTO settle.dead_letters (status, subject, headers, body, command_id, stream, journal_id, n, command, code, class, stage,
		                                  message, attempts, failed_at, cause)
		 SELECT CASE WHEN i > n THEN 'open' ELSE 'resolved' END, 'subject', '', repeat('x', 100)::bytea, 'c' || i, 'account/a' || i % accounts,
		        'c' || i, 1, 'deposit', CASE WHEN i > 2 * n - 5 THEN 'panic' ELSE 'malformed' END, 'permanent', 'syntax',
		        'byte 12: expected a key, found "}"', 1, now() - (2 * n - i) * interval '1 ms', i % 50
		 FROM (VALUES (` + fmt.Sprint(n, ",", accounts) + `)) size (n, accounts), generate_series(1, 2 * n) AS i`,
		`VACUUM ANALYZE settle.dead_letters`,
	} {
		must.Get(env.Pool.Exec(tb.Context(), env.Schema.SQL(statement)))
	}
}

// What keeps these quick at any size is their plans, so this checks those and no clock.
func TestSearchesUseTheirIndexes(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	fill(t, env, 10_000, 10_000)
	// Another test's snapshot can keep a vacuum from marking the pages, which an index-only scan needs.
	testenv.Eventually(t, "pages that are visible to all", func() (visible bool) {
		must.Get(env.Pool.Exec(t.Context(), env.Schema.SQL(`VACUUM settle.dead_letters`)))
		err := env.Pool.QueryRow(t.Context(), env.Schema.SQL(`
			SELECT relallvisible > 0.9 * relpages FROM pg_class WHERE oid = 'settle.dead_letters'::regclass`)).Scan(&visible)
		return err == nil && visible
	})
	explain := func(sql string, args []any) string {
		rows, _ := env.Pool.Query(t.Context(), "EXPLAIN "+env.Schema.SQL(sql), args...)
		return strings.Join(must.Get(pgx.CollectRows(rows, pgx.RowTo[string])), "\n")
	}
	for _, c := range []struct{ plan, want string }{
		{explain(listQuery(Filter{}, Page{}, DefaultLimit)), "Index Scan using dead_letters_by_id"},
		{explain(listQuery(Filter{Status: Open}, Page{After: 15_000, Newest: true}, DefaultLimit)), "Index Scan Backward using dead_letters_by_id"},
		{explain(listQuery(Filter{Code: errors.CodePanic}, Page{}, DefaultLimit)), "dead_letters_by_cause"},
		{explain(listQuery(Filter{Cause: journal.CauseName(errors.CodePanic, 0)}, Page{}, DefaultLimit)), "dead_letters_by_cause"},
		{explain(listQuery(Filter{Aggregate: "account", AggregateID: "a1"}, Page{}, DefaultLimit)), "dead_letters_unresolved"},
		{explain(groupQuery(Filter{}, DefaultLimit)), "Index Only Scan using dead_letters_by_cause"},
	} {
		if !strings.Contains(c.plan, c.want) {
			t.Errorf("want %s in:\n%s", c.want, c.plan)
		}
	}
}

// BenchmarkMillion has a million open dead letters, behind a million resolved ones.
func BenchmarkMillion(b *testing.B) {
	const million = 1_000_000
	env, ctx := testenv.New(b), b.Context()
	fill(b, env, million, 10_000)
	s := New(Config{Namespace: env.Namespace, Pool: env.Pool, Registry: must.Get(engine.NewRegistry())})
	list := func(f Filter, page Page) func() { return func() { must.Get(s.List(ctx, f, page)) } }
	for _, c := range []struct {
		name string
		run  func()
	}{
		{"first_page", list(Filter{}, Page{})},
		{"last_page", list(Filter{}, Page{After: 2*million - DefaultLimit})},
		{"by_cause", list(Filter{Cause: journal.CauseName(errors.CodeMalformed, 7)}, Page{})},
		{"by_rare_code", list(Filter{Code: errors.CodePanic}, Page{})},
		{"by_aggregate", list(Filter{Aggregate: "account", AggregateID: "a7"}, Page{})},
		{"by_age", list(Filter{Since: time.Now().Add(time.Hour)}, Page{})},
		{"by_command_id", list(Filter{CommandID: "c1999999"}, Page{})},
		{"groups", func() { must.Get(s.Groups(ctx, Filter{}, 0)) }},
		{"select_all", func() { must.Get(s.Count(ctx, Request{Verb: Redrive, Filter: Filter{All: true}})) }},
		{"show", func() { must.Get(s.Show(ctx, million+7)) }},
	} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				c.run()
			}
		})
	}
}

// The consumer asks this for every batch, so one aggregate's heap of letters must not slow the others.
func TestLookingForAStopReadsOnlyThatAggregatesLetters(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	fill(t, env, 5000, 1)
	b := &pgx.Batch{}
	journal.QueueFindStops(b, env.Schema, []event.StreamID{{Aggregate: "account", ID: "healthy"}})
	query, plan := b.QueuedQueries[0], []string{}
	b = postgres.NewPinnedBatch()
	b.Queue("EXPLAIN "+query.SQL, query.Arguments...).Query(postgres.CollectInto(&plan, pgx.RowTo[string]))
	if err := env.Pool.SendBatch(t.Context(), b).Close(); err != nil || !strings.Contains(strings.Join(plan, ""), "dead_letters_unresolved") {
		t.Errorf("%v:\n%s", err, strings.Join(plan, "\n"))
	}
}
