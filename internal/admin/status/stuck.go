package status

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/internal/admin/waiting"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/waits"
	"github.com/settle/settle/internal/subscription"
)

const (
	// stuckAfter lets a retry that succeeds at once go unmentioned.
	stuckAfter = 5 * time.Second

	stuckCauses = 20
)

var stuckTitles = map[waits.Kind]string{
	waits.Reaction: "A reaction is stuck", waits.Source: "A source is stuck", waits.ReadModel: "A read model is stuck",
}

// judgeWaits names the cause that holds up most work, among those that have been failing for a while.
func (r *Report) judgeWaits(ctx context.Context, pool *pgxpool.Pool) error {
	summary, err := waiting.Service{Pool: pool, Namespace: r.Namespace}.Summarise(ctx, waiting.Filter{}, stuckCauses)
	for _, g := range summary.Groups {
		age := r.Time.Sub(g.Since)
		if age < stuckAfter {
			continue
		}
		var others string
		if summary.Causes > 1 {
			others = fmt.Sprintf(" (one of %d causes)", summary.Causes)
		}
		r.Problems.add(KindStuck, Warning, cmp.Or(stuckTitles[g.Kind], "Commands are stuck"), "Run `consumer waiting`.",
			"the handler %s has been failing for %s, with %d waiting%s: %s", g.Handler, age.Round(time.Second), g.Count+g.Behind, others, g.Error)
		break
	}
	return err
}

// judgeSources names each source that cannot read its stream.
func (r *Report) judgeSources() {
	for _, s := range r.Sources {
		if s.Problem != "" {
			r.Problems.add(KindSource, Outage, "A source cannot read its stream",
				"Check the source's stream and filter, and that the relay's NATS user may read it.", "the source %s cannot read %s: %s", s.Name, s.Stream, s.Problem)
		}
	}
}

// judgeReadModels names each model that fails as a whole, and so has no wait for an event.
func (r *Report) judgeReadModels(ctx context.Context, pool *pgxpool.Pool) error {
	statuses, err := subscription.Store{Pool: pool, Schema: postgres.Schema(r.Namespace)}.List(ctx)
	for _, s := range statuses {
		if s.WriteProblem != "" {
			r.Problems.add(KindReadModel, Outage, "A read model cannot be written", "Remove the cause. The model then catches up by itself.",
				"the read model %s cannot be written: %s", s.Name, s.WriteProblem)
		}
		if s.RebuildProblem != "" && r.Standstill == nil { // a standstill gives its own reasons
			r.Problems.add(KindReadModel, Warning, "New tables cannot go live", "Remove the cause, or roll the release back.",
				"the new tables of %s cannot go live: %s", s.Name, s.RebuildProblem)
		}
	}
	return err
}
