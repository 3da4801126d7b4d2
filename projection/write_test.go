package projection_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/projection"
)

func TestOneBadRowInAThousandFailsAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	audit := projection.Inline("audit", `CREATE TABLE audit (id text)`)
	projection.On(audit, func(w *projection.Writer, e event.Of[counted]) {
		w.Exec(`INSERT INTO audit VALUES ($1)`, e.AggregateID)
	})
	r.Serve(app(audit, totals(projection.Inline)))()

	commands := make([]client.Command, 1000)
	for i := range commands {
		commands[i] = client.Command{Aggregate: "counter", Name: "count", AggregateID: fmt.Sprint(i), Body: count{N: 1}}
	}
	commands[637].Body = count{N: -1, Note: "announce"}
	for result := range r.Client.PublishAll(t.Context(), slices.Values(commands)) {
		r.must(result.Err)
	}
	r.Serve(app(audit, totals(projection.Inline)))
	r.Wait()

	r.expect(`SELECT stream, code, class, attempts, message LIKE '%read model totals%totals_sum_check%' FROM settle.dead_letters`, "(counter/637,storage,permanent,1,t)")
	for _, table := range []string{"totals", "audit", "settle.events"} {
		r.expect(`SELECT count(*) FROM `+table, "(999)")
	}
	r.expect(`SELECT count(*) FROM settle.outbox_schedule`, "(0)")
}

func TestAnInlineModelIsWrittenBeforeTheVerdict(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Serve(app(totals(projection.Inline)))
	for i, n := range []int64{5, -3, 7} { // a row of -3 alone would break the CHECK
		r.Send("counter", "count", "a", count{N: n})
		r.expect(`SELECT sum, last FROM totals`, fmt.Sprintf("(%d,%d)", []int{5, 2, 9}[i], i+1))
	}
}

func TestValuesArriveInEveryQueryMode(t *testing.T) {
	t.Parallel()
	m := projection.Inline("things", `
		CREATE TABLE owners (id text PRIMARY KEY);
		CREATE TABLE "Odd ""Things""" (
			owner text REFERENCES owners, "select" bigint, serial bigserial, fixed text NOT NULL DEFAULT 'default',
			big bigint, text text, bytes bytea, time timestamptz, list text[], doc jsonb, nothing int DEFAULT 1, exact numeric,
			PRIMARY KEY ("select", owner)) -- a comment ends it`)
	const text = "é\"\\\n'; DROP TABLE owners; --"
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
		w.Row("owners", e.AggregateID)
		w.Row(`Odd "Things"`, e.Data.N, e.AggregateID).Set("big", int64(math.MinInt64)).Set("text", text).Set("bytes", []byte{0, 255}).
			Set("time", time.Unix(86400, 1000)).Set("list", []string{"a,b"}).Set("doc", map[string]int{"a": 1}).Set("nothing", nil).
			Add("exact", math.MaxInt64)
		if e.Version == 3 {
			w.Exec(`DELETE FROM owners WHERE id <> $1`, e.AggregateID)
		}
	})
	for _, mode := range []string{"cache_statement", "cache_describe", "exec"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.DatabaseURL += "&default_query_exec_mode=" + mode
			r.Serve(app(m, totals(projection.Async)))
			r.Send("counter", "count", "a.b c", count{N: 7, Times: 2})
			r.Send("counter", "count", "a.b c", count{N: 7})
			for range 2 {
				r.expect(`SELECT owner, "select", fixed, big, text = $$`+text+`$$, encode(bytes, 'hex'), extract(epoch FROM time), list[1], doc -> 'a', nothing, exact
					FROM "Odd ""Things"""`, `("a.b c",7,default,-9223372036854775808,t,00ff,86400.000001,"a,b",1,,27670116110564327421)`)
				r.expectExact()
				r.must(r.store(m).Rebuild(t.Context(), "things", subscription.RebuildOptions{}))
			}
		})
	}
}

func TestRowsAndStatementsKeepTheirOrder(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		m := kind("m", `CREATE TABLE t (id int PRIMARY KEY, n numeric)`)
		projection.On(m, func(w *projection.Writer, _ event.Of[counted]) {
			w.Row("t", 1).Add("n", 1)
			w.Exec(`UPDATE t SET n = n * $1 WHERE id = 1`, 10)
			w.Row("t", 1).Add("n", 2)
			w.Row("t", 2).Add("n", 100).Set("n", 5).Add("n", -1)
			w.Row("t", 3).Set("n", 0.5).Add("n", 1)
		})
		r := newRig(t)
		r.Serve(app(m))
		r.Send("counter", "count", "a", count{Times: 2})
		r.Wait()
		r.expect(`SELECT * FROM t`, "(1,132) (2,4) (3,1.5)")
	})
}

func TestReplicasShareARow(t *testing.T) {
	eachKind(t, func(t *testing.T, kind declare) {
		m := kind("m", `CREATE TABLE t (id bigint PRIMARY KEY, events bigint NOT NULL)`)
		projection.On(m, func(w *projection.Writer, e event.Of[counted]) { w.Row("t", e.Data.N).Add("events", 1) })
		r := newRig(t)
		r.Serve(app(m))
		r.Serve(app(m))
		more, stop := r.flow()
		for range 10 {
			more()
		}
		stop()
		r.Wait()
		r.expect(`SELECT * FROM t`, r.rows(`SELECT (data ->> 'n')::bigint, count(*) FROM settle.events GROUP BY 1`))
		r.expect(selectLetters, "")
	})
}

func TestAMistakeInAWriteIsNamed(t *testing.T) {
	t.Parallel()
	mistakes := map[string]func(*projection.Writer){
		`declares no table "nope"`:     func(w *projection.Writer) { w.Row("nope", 1) },
		"names no table":               func(w *projection.Writer) { w.Row("", 1) },
		"has no primary key":           func(w *projection.Writer) { w.Row("keyless", 1) },
		"is (id), and Row was given 2": func(w *projection.Writer) { w.Row("t", 1, 2) },
		"id is in the primary key":     func(w *projection.Writer) { w.Row("t", 1).Set("id", 2) },
		`column "typo"`:                func(w *projection.Writer) { w.Row("t", 1).Set("typo", 2) },
		"encode a value for s":         func(w *projection.Writer) { w.Row("t", 1).Set("s", math.NaN()) },
		"Unicode escape":               func(w *projection.Writer) { w.Row("t", 1).Set("s", "\x00") },
		"would cut the column name":    func(w *projection.Writer) { w.Row("t", 1).Set(strings.Repeat("c", 64), 2) },
		`cut the column name "s\x00"`:  func(w *projection.Writer) { w.Row("t", 1).Set("s\x00", 2) },
		`column "S"`:                   func(w *projection.Writer) { w.Row("t", 1).Set("S", 2) },
		"not a decimal number":         func(w *projection.Writer) { w.Row("t", 1).AddDecimal("s", "1,5") },
		"is +Inf":                      func(w *projection.Writer) { w.Row("t", 1).AddFloat("s", math.Inf(1)) },
		"both changed and deleted":     func(w *projection.Writer) { w.Row("t", 1).Set("s", "").Delete() },
		"syntax error":                 func(w *projection.Writer) { w.Exec("SELEC") },
		"panic: oops":                  func(*projection.Writer) { panic("oops") },
	}
	m := projection.Inline("m", `CREATE TABLE t (id int PRIMARY KEY, s text, `+strings.Repeat("c", 64)+` int); CREATE TABLE keyless (id int)`)
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) { mistakes[e.Data.Note](w) })
	r := newRig(t)
	r.Serve(app(m))
	for text := range mistakes {
		_, err := r.Client.Send(t.Context(), client.Command{Aggregate: "counter", Name: "count", AggregateID: "a", Body: count{Note: text}})
		expectError(t, err, text)
		if errors.IsRetryable(err) {
			t.Errorf("%v is retryable", err)
		}
	}
	r.expect(`SELECT count(*) FROM settle.events`, "(0)")
}

func TestWiringMistakesAreReportedTogether(t *testing.T) {
	t.Parallel()
	model := func(m *projection.Model) *projection.Model {
		projection.On(m, func(*projection.Writer, event.Of[counted]) {})
		return m
	}
	wrong := model(model(projection.Async("wrong", "x")))
	projection.On(wrong, func(*projection.Writer, event.Of[count]) {})
	projection.On[string](wrong, nil)
	expectError(t, app(
		wrong, handlers.NewReaction("wrong"), handlers.NewReaction("idle"), model(projection.Async("a.b", "x")),
		model(projection.Inline("late", "x").FromNow()), model(projection.Inline("bare", " ")),
		model(projection.Async(strings.Repeat("x", 60), "x")), model(projection.Async("m", "x")), handlers.NewAggregate[int]("m-on-counter"),
	).Check(),
		"counted twice", "count is no aggregate's event", "for string is nil", "has that name", `"idle" handles no event`, `"a.b" must be`,
		"cannot start from now", "declares no table", "over the limit of 64", "that name is taken")
}

func TestABadDeclarationStopsTheStart(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	run := func(app *settle.App, skipMigrate bool) error {
		return settle.Run(t.Context(), app, settle.Options{Namespace: r.Namespace, DatabaseURL: r.DatabaseURL, NATSURL: r.NATSURL, SkipMigrate: skipMigrate})
	}
	r.Serve(app(totals(projection.Inline)))()
	for tables, text := range map[string]string{
		"CREATE TABEL t ()":                              "syntax error",
		"CREATE TABLE t (id int REFERENCES nowhere)":     `"nowhere" does not exist`,
		"CREATE TABLE totals ()":                         "already exists",
		"CREATE TABLE IF NOT EXISTS totals ()":           "already exists",
		"CREATE TABLE public.elsewhere ()":               "creates no table",
		"CREATE TABLE t (); CREATE VIEW v AS SELECT 1":   "not view",
		"CREATE TYPE e AS ENUM (); CREATE TABLE t (e e)": "not type",
	} {
		m := projection.Inline("bad", tables)
		projection.On(m, func(*projection.Writer, event.Of[counted]) {})
		expectError(t, run(app(totals(projection.Inline), m), false), text, "read model bad")
		expectError(t, run(app(m), true), "consumer migrate")
	}
	reaction := handlers.NewReaction("totals")
	handlers.React(reaction, func(*handlers.ReactionContext, event.Of[counted]) error { return nil })
	expectError(t, run(app(reaction), false), "give it a new name")
	r.expect(`SELECT name FROM settle.subscriptions`, "(totals)")
}
