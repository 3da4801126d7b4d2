package subscription

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func balances(schema string) target {
	return target{service: postgres.Schema(schema), model: "m", schema: schema, tables: []table{{Name: "balances", Key: []string{"account"}}}}
}

// deposits returns 1,000 units of one write each, over some accounts.
func deposits(accounts int) []engine.Write {
	var w engine.Writes
	for i := range 1000 {
		w.Set(w.Row(engine.Upsert, "balances", []any{fmt.Sprint(i % accounts)}), "balance", i)
		w.List[i].Event, w.List[i].Unit = i, i
	}
	return w.List
}

func TestRowsWithACheckAreWrittenAsASetUntilAnIndexIsAdded(t *testing.T) {
	env := testenv.New(t)
	exec := func(sql string) {
		t.Helper()
		if _, err := env.Pool.Exec(t.Context(), env.Schema.SQL(sql)); err != nil {
			t.Fatal(err)
		}
	}
	write := func(writes []engine.Write) (statements int, err error) {
		b := postgres.NewPinnedBatch()
		if err := balances(env.Schema.Name()).queue(b, writes); err != nil {
			t.Fatal(err)
		}
		return b.Len() - 1, pgx.BeginFunc(t.Context(), env.Pool, func(tx pgx.Tx) error { return tx.SendBatch(t.Context(), b).Close() })
	}
	expect := func(writes []engine.Write, want int) {
		t.Helper()
		if got, err := write(writes); got != want || err != nil {
			t.Fatalf("got %d statements and the error %v, want %d and none", got, err, want)
		}
	}
	const inspection = 3
	exec(`CREATE TABLE settle.balances (account text COLLATE "C" PRIMARY KEY, balance bigint NOT NULL DEFAULT 0 CHECK (balance >= 0))`)
	expect(deposits(1)[:1], inspection+2)
	expect(deposits(1)[:1], 2)
	expect(deposits(1), inspection+2)
	expect(deposits(300), inspection+2)
	expect(deposits(1000), inspection+1)
	sums := deposits(3)
	for i := range sums {
		sums[i].Cells[0].Add = true
	}
	expect(sums, inspection+2)

	exec(`CREATE UNIQUE INDEX ON settle.balances (balance)`)
	if _, err := write(deposits(1000)); err == nil || !strings.Contains(err.Error(), "has changed") {
		t.Fatalf("writes were folded past a new unique index: %v", err)
	}
	expect(deposits(1)[:1], inspection+2)
	expect(deposits(1000), inspection+1000)
}

// A plan is kept while its table grows, so it must find rows by key at any size.
func TestRowsAreFoundByKeyAtAnySize(t *testing.T) {
	env := testenv.New(t)
	must := func(_ any, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	to := balances(env.Schema.Name())
	steps, err := to.steps(deposits(1))
	must(nil, err)
	for _, size := range []int{0, 1, 100, 20_000} {
		tx, err := env.Pool.Begin(t.Context())
		must(nil, err)
		must(tx.Exec(t.Context(), env.Schema.SQL(fmt.Sprintf(`
			CREATE TABLE settle.balances (account text COLLATE "C" PRIMARY KEY, balance bigint);
			INSERT INTO settle.balances SELECT generate_series(1, %d); ANALYZE settle.balances; %s`, size, postgres.PinPlans))))
		rows, _ := tx.Query(t.Context(), "EXPLAIN "+to.writeSQL(&steps[0]), encodeRows(to.tables[0], []*step{&steps[0]}))
		lines, err := pgx.CollectRows(rows, pgx.RowTo[string])
		must(nil, err)
		if plan := strings.Join(lines, "\n"); !strings.Contains(plan, "Index Cond: (account = ANY") || !strings.Contains(plan, "hashed SubPlan") {
			t.Errorf("with %d rows:\n%s", size, plan)
		}
		must(nil, tx.Rollback(t.Context()))
	}
}
