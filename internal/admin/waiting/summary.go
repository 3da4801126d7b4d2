package waiting

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/waits"
)

// MaxCounted bounds the waits that a [Summary] reads, and so its cost. Those behind them are all counted.
const MaxCounted = 20_000

// A Group is the waits that have one cause.
type Group struct {
	Cause     string      `json:"cause"`
	Code      errors.Code `json:"code"`
	Kind      waits.Kind  `json:"kind"`
	Aggregate string      `json:"aggregate"`
	Handler   string      `json:"handler"`
	State     waits.State `json:"state"`
	Pattern   string      `json:"pattern"` // the error, without what differs between the waits
	Error     string      `json:"error"`   // of one of them

	Count   int64     `json:"count"`
	Behind  int64     `json:"behind"`
	Since   time.Time `json:"since"`    // of the oldest
	NextTry time.Time `json:"next_try"` // the earliest
}

// A Summary counts waits, and groups them by cause.
type Summary struct {
	Count       int64     `json:"count"`
	Unavailable int64     `json:"unavailable"` // of Count; the others are retrying
	Behind      int64     `json:"behind"`
	Since       time.Time `json:"since,omitzero"` // of the oldest

	// More means that only the oldest [MaxCounted] waits were counted, and there may be others.
	More bool `json:"more,omitempty"`

	Causes int64   `json:"causes"`
	Groups []Group `json:"groups"` // those that hold up most commands come first
}

var selectGroups = `
	SELECT cause, min(kind), min(aggregate), min(handler), min(state), min(error COLLATE "C"), count(*), sum(behind)::bigint,
	       min(since) AT TIME ZONE 'UTC', min(due_at) AT TIME ZONE 'UTC',
	       count(*) OVER (), (sum(count(*)) OVER ())::bigint, (sum(count(*) FILTER (WHERE state = 'unavailable')) OVER ())::bigint,
	       (sum(sum(behind)) OVER ())::bigint, min(min(since)) OVER () AT TIME ZONE 'UTC'
	FROM (` + oldest(`since, cause, kind, aggregate, handler, state, error, behind, due_at`, `true`, `since`) + `) counted
	GROUP BY cause ORDER BY count(*) + sum(behind) DESC, min(since), cause LIMIT @groups::integer`

// Summarise counts the waits that match a filter, and returns at most that many groups, and one at least.
// It is one query, which reads nothing but two empty indexes while nothing waits.
func (s Service) Summarise(ctx context.Context, f Filter, groups int) (summary Summary, err error) {
	args, err := f.args()
	if err != nil {
		return summary, err
	}
	args["limit"], args["groups"] = MaxCounted, max(groups, 1)
	scan := func(row pgx.CollectableRow) (g Group, err error) {
		err = row.Scan(&g.Cause, &g.Kind, &g.Aggregate, &g.Handler, &g.State, &g.Error, &g.Count, &g.Behind, &g.Since, &g.NextTry,
			&summary.Causes, &summary.Count, &summary.Unavailable, &summary.Behind, &summary.Since)
		g.Code, g.Pattern = codeOf(g.Cause), journal.Pattern(g.Error)
		return g, err
	}
	found, err := action.Query(ctx, action.Store(s), "count the waiting commands", scan, selectGroups, args)
	summary.Groups, summary.More = found, summary.Count == MaxCounted
	return summary, err
}
