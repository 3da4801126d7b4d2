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

func queueBalances(t *testing.T, schema string) *pgx.Batch {
	t.Helper()
	var w engine.Writes
	for i := range 1000 {
		w.Set(w.Row("balances", []any{fmt.Sprint(i % 300)}), "balance", i)
	}
	b := &pgx.Batch{}
	if err := (target{schema: schema, tables: []table{{Name: "balances", Key: []string{"account"}}}}).queue(b, w.List); err != nil {
		t.Fatal(err)
	}
	return b
}

func TestChangesOfOneShapeAreOneStatement(t *testing.T) {
	b := queueBalances(t, "s")
	if rows := strings.Count(fmt.Sprint(b.QueuedQueries[0].Arguments), "{"); b.Len() != 1 || rows != 300 {
		t.Errorf("got %d statements, the first with %d rows; want one with 300", b.Len(), rows)
	}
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
	statement := queueBalances(t, env.Schema.Name()).QueuedQueries[0]
	for _, size := range []int{0, 1, 100, 20_000} {
		tx, err := env.Pool.Begin(t.Context())
		must(nil, err)
		must(tx.Exec(t.Context(), env.Schema.SQL(fmt.Sprintf(`
			CREATE TABLE settle.balances (account text COLLATE "C" PRIMARY KEY, balance bigint);
			INSERT INTO settle.balances SELECT generate_series(1, %d); ANALYZE settle.balances; %s`, size, postgres.PinPlans))))
		rows, _ := tx.Query(t.Context(), "EXPLAIN "+statement.SQL, statement.Arguments...)
		lines, err := pgx.CollectRows(rows, pgx.RowTo[string])
		must(nil, err)
		if plan := strings.Join(lines, "\n"); !strings.Contains(plan, "Index Cond: (account = ANY") || !strings.Contains(plan, "hashed SubPlan") {
			t.Errorf("with %d rows:\n%s", size, plan)
		}
		must(nil, tx.Rollback(t.Context()))
	}
}
