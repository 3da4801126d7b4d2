// Package check says what deploying this build would break or change. It only
// reads, and needs only PostgreSQL.
package check

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/migrations"
)

// A Checker checks one build against one namespace.
type Checker struct {
	Pool      *pgxpool.Pool
	Namespace wire.Namespace
	Registry  *engine.Registry
	Replayer  *replay.Replayer

	// Since is the time of the first decision to replay. If it is zero, the check replays a bounded
	// number of recent ones, and fails only for those of the build that decided last.
	Since time.Time
}

// A Report is the result of a check. Its JSON is an interface for scripts, in which no list is null.
type Report struct {
	OK         bool                 `json:"ok"` // the deploy would break nothing and change no decision
	Build      string               `json:"build"`
	Events     []shape.Problem      `json:"events"`
	Commands   []Refused            `json:"commands"`
	ReadModels []subscription.Build `json:"read_models"`
	Decisions  Decisions            `json:"decisions"`
	Rollback   Rollback             `json:"rollback"`
}

// Rollback says whether the previous release could run again after this one.
type Rollback struct {
	Safe    bool     `json:"safe"`
	To      string   `json:"to,omitempty"` // the previous build, if one is known
	Reasons []Reason `json:"reasons"`
}

// A Reason is why a release is one-way, and how to split it in two.
type Reason struct {
	Problem string `json:"problem"`
	Fix     string `json:"fix"`
}

func (c Checker) schema() postgres.Schema { return postgres.Schema(c.Namespace) }

// Run makes the check. It works before the migration that this build needs.
func (c Checker) Run(ctx context.Context) (*Report, error) {
	unfit := migrations.Check(ctx, c.Pool, string(c.Namespace))
	behind := unfit != nil && c.awaitsMigration(ctx)
	if unfit != nil && !behind {
		return nil, unfit // a gate that looks at an empty database must not pass
	}
	found, err := releases.Store{DB: c.Pool, Schema: c.schema(), Registry: c.Registry}.Inspect(ctx)
	if err != nil {
		return nil, err
	}
	own := c.Registry.Release()
	previous := found.Previous(own)
	r := &Report{Build: own.Build, Events: found.Problems, Rollback: rollback(own, previous, behind)}
	if r.Commands, err = c.commands(ctx, own, previous); err != nil {
		return nil, err
	}
	builds, err := subscription.Store{Pool: c.Pool, Schema: c.schema(), Registry: c.Registry}.Plan(ctx)
	if err != nil {
		return nil, err
	}
	r.ReadModels = append([]subscription.Build{}, builds...)
	if r.Decisions, err = c.decisions(ctx); err != nil {
		return nil, err
	}
	r.OK = len(r.Events)+len(r.Commands)+r.Decisions.Changed == 0
	return r, nil
}

// awaitsMigration reports whether the namespace has a schema that this build would upgrade.
func (c Checker) awaitsMigration(ctx context.Context) bool {
	var version int
	if c.Pool.QueryRow(ctx, c.schema().SQL(`SELECT max(version) FROM settle.schema_versions`)).Scan(&version) != nil {
		return false
	}
	script, _ := migrations.SQL(string(c.Namespace), version) // empty for a version that is too new
	return script != ""
}

// rollback judges the previous release against the events that this one writes.
func rollback(own, previous *shape.Release, migrates bool) Rollback {
	r := Rollback{Reasons: []Reason{}}
	switch {
	case previous != nil:
		r.To = previous.Build
		var written shape.History
		for _, reader := range own.Readers {
			if reader.Writes {
				written.Stored = append(written.Stored, shape.Stored{Event: reader.Event, Shape: reader.Shape})
			}
		}
		for _, p := range written.Judge(previous, func(event.Record) error { return nil }) {
			r.Reasons = append(r.Reasons, Reason{fmt.Sprintf("this release writes %s, and for the previous one %s", p.Event, p.Problem), split(p, previous)})
		}
	case migrates:
		r.Reasons = append(r.Reasons, Reason{"this release upgrades Settle's own schema, which the previous one may refuse",
			"upgrade Settle in a release that changes nothing else, and back the database up first"})
	}
	r.Safe = len(r.Reasons) == 0
	return r
}

// split says how to make the change behind a problem in two releases that can each be undone.
func split(p shape.Problem, previous *shape.Release) string {
	known := 0
	for previous.Reader(shape.Event{Aggregate: p.Aggregate, Type: p.Type, Version: known + 1}) != nil {
		known++
	}
	switch {
	case known == 0:
		return fmt.Sprintf("first release a build that reads %q and does not write it: with a handlers.On that no handler emits, or as an .Alias of the old name", p.Type)
	case p.Version > known:
		return fmt.Sprintf("release it with handlers.Downcast(event, %d, func(New) Old {...}), and remove that in the next release", known)
	}
	return "make the change a new version, with handlers.Upcast and handlers.Downcast, and remove the downcaster in the next release"
}
