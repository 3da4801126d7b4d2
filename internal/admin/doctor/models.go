package doctor

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
)

// readModels goes by what the running consumers declare, so that its findings do
// not depend on which program or build asks.
func (e *exam) readModels(ctx context.Context) (string, error) {
	rows, _ := e.pool.Query(ctx, postgres.Schema(e.Namespace).SQL(`
		SELECT s.name, coalesce(s.problem, ''), EXISTS (SELECT FROM settle.rebuilds r WHERE r.subscription = s.id),
		       count(declared) < count(*) OR count(DISTINCT declared) > 1
		FROM settle.subscriptions s, settle.members m, LATERAL (SELECT m.catalog ->> ('subscriber ' || s.name)) d (declared)
		WHERE m.role = $1 AND m.expires_at > now()
		GROUP BY s.id
		HAVING count(declared) > 0 AND (s.stale OR bool_or(declared <> s.fingerprint))
		ORDER BY s.name`), lease.RoleConsumer) // ForEachRow returns the error
	var name, failure string
	var rebuilding, mixed bool
	_, err := pgx.ForEachRow(rows, []any{&name, &failure, &rebuilding, &mixed}, func() error {
		rebuild := fmt.Sprintf("`consumer projections rebuild %s` as the schema's owner.", name)
		switch {
		case mixed:
			e.found(Warning, "Finish the rollout, or roll it back.", "%s is stale until all consumers declare it alike", name)
		case failure != "":
			e.found(Problem, "Remove the cause, or run "+rebuild, "%s is stale, and its latest rebuild failed: %s", name, failure)
		case rebuilding:
			e.found(Warning, "Wait. `consumer projections` shows how much is left.", "%s is being rebuilt", name)
		default:
			e.found(Problem, "If no rebuild starts within a minute, run "+rebuild, "%s is stale", name)
		}
		return nil
	})
	return "none that a consumer declares is stale", err
}
