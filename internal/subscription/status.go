package subscription

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/store/postgres"
)

// A State says whether a subscription is being kept up to date.
type State string

// The states.
const (
	Live       State = "live"
	Paused     State = "paused"
	Building   State = "building"   // the live tables are not yet those that this build declares
	Blocked    State = "blocked"    // the same, and they will not be until the Problem is solved
	Undeclared State = "undeclared" // this build does not have it
)

// A Status describes a subscription. The JSON form is that of the command line.
type Status struct {
	Name   string      `json:"name"`
	Kind   engine.Kind `json:"kind"`
	State  State       `json:"state"`
	Tables []string    `json:"tables"`

	Behind    int64     `json:"behind"`              // events that it has not dealt with yet, the held ones included
	Held      int64     `json:"held"`                // events that failed, or wait behind one that did
	HeldSince time.Time `json:"held_since,omitzero"` // of the oldest
	Reason    string    `json:"reason,omitempty"`    // of the latest failure

	RebuildLeft *int64 `json:"rebuild_left"` // events that tables which are not live yet have still to read
	Problem     string `json:"problem"`      // why its tables cannot be written, or new ones cannot go live
	Replacing   bool   `json:"replacing"`    // a running replica waits for new tables to go live

	// Problem is one of these two, or is left over from a declaration that no running replica has.
	WriteProblem   string `json:"-"` // why running replicas cannot write an async model's live tables
	RebuildProblem string `json:"-"` // why new tables cannot go live
}

// List describes every subscription in the database, by name. With no Registry, none is [Undeclared].
func (s Store) List(ctx context.Context) ([]Status, error) {
	var (
		all       copies
		statuses  []Status
		committed int64
		builds    []string
		waiting   []obligation.Waiting
	)
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('jit', 'off', true)`)
	s.queueCopies(b, &all, ``)
	b.Queue(s.Schema.SQL(`SELECT (` + eventlog.SelectCommitted + `), ARRAY(SELECT DISTINCT build FROM ` + runningConsumers + `)`)).
		QueryRow(func(row pgx.Row) error { return row.Scan(&committed, &builds) })
	b.Queue(s.Schema.SQL(`
		SELECT s.name, s.kind, EXISTS (SELECT FROM settle.paused_subscriptions WHERE name = s.name),
		       coalesce(s.position, c.position, 0), h.count, h.since, coalesce(latest.reason, '')
		FROM settle.subscriptions s LEFT JOIN settle.model_copies c ON c.name = s.name AND c.live
		CROSS JOIN LATERAL (SELECT count(*), min(held_at) FROM settle.held_events WHERE copy = c.id) h (count, since)
		LEFT JOIN LATERAL (SELECT reason FROM settle.held_events WHERE copy = c.id AND reason IS NOT NULL ORDER BY failed_at DESC LIMIT 1) latest ON true
		ORDER BY s.name`)).Query(postgres.CollectInto(&statuses, func(row pgx.CollectableRow) (Status, error) {
		var (
			status   = Status{State: Live, Tables: []string{}}
			paused   bool
			position int64
			since    *time.Time
		)
		err := row.Scan(&status.Name, &status.Kind, &paused, &position, &status.Held, &since, &status.Reason)
		if since != nil {
			status.HeldSince = since.UTC()
		}
		if status.Kind != engine.Inline {
			status.Behind = max(committed-position, 0) + status.Held
		}
		if paused {
			status.State = Paused
		}
		return status, err
	}))
	obligation.QueueWaiting(b, s.Schema, &waiting)
	if err := s.Pool.SendBatch(ctx, b).Close(); err != nil {
		return nil, postgres.Classify("read the subscriptions", err)
	}
	for i := range statuses {
		status := &statuses[i]
		if status.Kind == engine.Reaction {
			status.describeDeliveries(waiting)
		} else {
			s.describeCopies(status, all, committed, builds)
		}
		if s.Registry != nil && s.Registry.Subscriber(status.Name) == nil {
			status.State = Undeclared
		}
	}
	return statuses, nil
}

// describeDeliveries adds the events that a reaction has been given, and has not finished
// with. While one of them is failing all count as held, since the reaction may only be probing.
func (status *Status) describeDeliveries(waiting []obligation.Waiting) {
	for _, w := range waiting {
		if w.Reaction != status.Name {
			continue
		}
		status.Behind += w.Count
		if w.Reason != "" {
			status.Held, status.HeldSince, status.Reason = w.Count, w.Since, w.Reason
		}
	}
}

// describeCopies reports on a model's live tables, and on those that this build or a
// running replica wants live. A rebuild counts until the build that began it has gone.
func (s Store) describeCopies(status *Status, all copies, committed int64, builds []string) {
	live, mine := all.live(status.Name), s.fingerprint(status.Name)
	if live != nil {
		status.Tables, status.Problem = postgres.Column(live.Tables, func(t *table) string { return ReadSchema(s.Schema) + "." + t.Name }), live.Problem
		if live.Deployed && live.Kind == engine.Async {
			status.WriteProblem = live.Problem
		}
	}
	if mine != "" && (live == nil || live.Fingerprint != mine) {
		status.State = Building
	}
	for _, c := range all {
		again := live != nil && c.Fingerprint == live.Fingerprint
		switch {
		case c.Name != status.Name, c.Live, c.Fingerprint != mine && !c.Deployed:
			continue
		case again && (c.RebuiltBy == nil || len(builds) > 0 && !slices.Contains(builds, *c.RebuiltBy)):
			continue
		}
		status.RebuildLeft, status.Problem = new(max(committed-c.Position, 0)), cmp.Or(c.Problem, status.Problem)
		status.RebuildProblem = cmp.Or(c.Problem, status.RebuildProblem)
		status.Replacing = status.Replacing || c.Deployed && !again
		if c.Fingerprint == mine && !again && c.Problem != "" {
			status.State = Blocked
		}
	}
}

// A Standstill means that consumers are running and commands wait all the same,
// because none of them has the live inline models.
type Standstill struct {
	Since   time.Time `json:"since"`
	Reasons []string  `json:"reasons"`
}

// ReadStandstill returns nil if there is none.
func ReadStandstill(ctx context.Context, db postgres.Querier, schema postgres.Schema) (*Standstill, error) {
	var (
		since   *time.Time
		waiting copies
		end     int64
	)
	b := &pgx.Batch{}
	b.Queue(schema.SQL(`
		SELECT (` + eventlog.SelectEnd + `), (
			SELECT greatest(min(m.started_at), (
				SELECT max(expires_at) FROM settle.members, settle.live_inline WHERE role = 'consumer' AND coalesce(catalog ->> 'inline models', '') = models))
			FROM ` + runningConsumers + ` HAVING count(*) > 0 AND NOT (` + selectServed + `))`)).
		QueryRow(func(row pgx.Row) error { return row.Scan(&end, &since) })
	Store{Schema: schema}.queueCopies(b, &waiting, `WHERE NOT live AND kind = 'inline' AND `+isDeployed)
	if err := db.SendBatch(ctx, b).Close(); err != nil || since == nil {
		return nil, postgres.Classify("read the state of the read models", err)
	}
	standstill := &Standstill{Since: since.UTC(), Reasons: []string{}}
	for _, c := range waiting {
		standstill.Reasons = append(standstill.Reasons, cmp.Or(c.Problem, describeWorkLeft(&c, end)))
	}
	return standstill, nil
}

// describeWorkLeft says what a copy has still to read, and how long that takes at its pace.
func describeWorkLeft(c *modelCopy, end int64) string {
	left := end - c.Position
	if left <= 0 {
		return "the new tables of " + c.Name + " have caught up"
	}
	text := fmt.Sprintf("the new tables of %s have read %d of %d events", c.Name, c.Position, end)
	if c.Pace > 0 {
		text += fmt.Sprint(", and need about ", time.Duration(math.Ceil(float64(left)/c.Pace))*time.Second, " more")
	}
	return text
}
