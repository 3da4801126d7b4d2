package testenv

import (
	"fmt"

	"github.com/jackc/pgx/v5"
)

// Check fails the test at once if err is not nil.
func (e *Env) Check(err error) {
	e.T.Helper()
	if err != nil {
		e.T.Fatal(err)
	}
}

// Exec runs SQL in which "settle." stands for the test's schema.
func (e *Env) Exec(sql string, args ...any) {
	e.T.Helper()
	_, err := e.Pool.Exec(e.T.Context(), e.Schema.SQL(sql), args...)
	e.Check(err)
}

// Query is [Env.Exec] for a query of one column, and returns that column.
func Query[T any](e *Env, sql string, args ...any) []T {
	e.T.Helper()
	rows, _ := e.Pool.Query(e.T.Context(), e.Schema.SQL(sql), args...)
	values, err := pgx.CollectRows(rows, pgx.RowTo[T])
	e.Check(err)
	return values
}

// Count counts the rows of a FROM clause, such as "settle.events WHERE version > $1".
func (e *Env) Count(from string, args ...any) int {
	e.T.Helper()
	return Query[int](e, "SELECT count(*) FROM "+from, args...)[0]
}

// AwaitRows waits until [Env.Count] gives at least n.
func (e *Env) AwaitRows(n int, from string, args ...any) {
	e.T.Helper()
	Eventually(e.T, fmt.Sprintf("%d rows in %s", n, from), func() bool { return e.Count(from, args...) >= n })
}
