package status

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/internal/admin/waiting"
	"github.com/settle/settle/internal/store/waits"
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
