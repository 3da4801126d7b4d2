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

// QueueAllEvents is SQL after which every event awaits a relay for its position, as some do when commits overlap.
const QueueAllEvents = `
	CREATE OR REPLACE FUNCTION settle.place_events(streams text[], versions bigint[]) RETURNS bigint LANGUAGE sql
	AS 'INSERT INTO settle.event_outbox (streams, versions) VALUES ($1, $2) RETURNING 0'`

// AwaitRows waits until [Env.Count] gives at least n.
func (e *Env) AwaitRows(n int, from string, args ...any) {
	e.T.Helper()
	Eventually(e.T, fmt.Sprintf("%d rows in %s", n, from), func() bool { return e.Count(from, args...) >= n })
}
