package subscription

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// A State says whether a subscription is being kept up to date.
type State string

// The states.
const (
	Live       State = "live"
	Stale      State = "stale"      // it has missed events, or its declaration has changed, so it awaits a rebuild
	Undeclared State = "undeclared" // this build does not have it
)

// A Status describes a subscription. The JSON form is that of the command line.
type Status struct {
	Name        string      `json:"name"`
	Kind        engine.Kind `json:"kind"`
	State       State       `json:"state"`
	Tables      []string    `json:"tables"`
	Behind      int64       `json:"behind"`       // events of the log that have not been passed on to it yet
	RebuildLeft *int64      `json:"rebuild_left"` // events that an unfinished rebuild has still to read
	Problem     string      `json:"problem"`      // why the latest rebuild failed
}

// List describes every subscription in the database, by name.
func (s Store) List(ctx context.Context) ([]Status, error) {
	rows, _ := s.Pool.Query(ctx, s.Schema.SQL(`
		SELECT s.name, s.kind, s.stale, s.fingerprint, s.tables, coalesce(s.problem, ''),
		       CASE s.kind WHEN 'inline' THEN 0 ELSE greatest(log.last - s.position, 0) END,
		       CASE WHEN r.position IS NOT NULL THEN greatest(log.last - r.position, 0) END
		FROM settle.subscriptions s LEFT JOIN settle.rebuilds r ON r.subscription = s.id, (`+eventlog.SelectEnd+`) log (last)
		ORDER BY s.name`))
	statuses, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (Status, error) {
		var (
			status      = Status{State: Live}
			stale       bool
			fingerprint string
			tables      []table
		)
		err := row.Scan(&status.Name, &status.Kind, &stale, &fingerprint, &tables, &status.Problem, &status.Behind, &status.RebuildLeft)
		status.Tables = postgres.Column(tables, func(t *table) string { return ReadSchema(s.Schema) + "." + t.Name })
		if declared := s.Registry.Subscriber(status.Name); declared == nil {
			status.State = Undeclared
		} else if stale || fingerprint != declared.Fingerprint {
			status.State = Stale
		}
		return status, err
	})
	return statuses, postgres.Classify("read the subscriptions", err)
}
