package doctor

import (
	"context"
	"fmt"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
)

// readModels goes by what the running consumers declare, so that its findings do
// not depend on which program or build asks.
func (e *exam) readModels(ctx context.Context) (string, error) {
	schema := postgres.Schema(e.Namespace)
	statuses, err := subscription.Store{Pool: e.pool, Schema: schema}.List(ctx)
	for _, s := range statuses {
		switch {
		case s.Replacing && s.Problem != "":
			e.found(Problem, "Remove the cause, or roll the release back.", "the new tables of %s cannot go live: %s", s.Name, s.Problem)
		case s.Replacing:
			e.found(Warning, "Finish the rollout, or roll it back.", "%s has new tables that are not live yet, with %d events left to read", s.Name, *s.RebuildLeft)
		case s.Held > 0 && s.Kind == engine.Async:
			e.found(Warning, fmt.Sprintf("See `consumer projections held %s`.", s.Name), "%s holds %d events back: %s", s.Name, s.Held, s.Reason)
		}
	}
	return "those that the consumers declare are live", err
}
