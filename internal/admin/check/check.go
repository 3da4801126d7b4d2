// Package check says what deploying this build would break or change. It only
// reads, and needs only PostgreSQL.
package check

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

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
	// number of recent ones, and does not fail for a change that seems to be deployed already.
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

func (c Checker) schema() postgres.Schema { return postgres.Schema(c.Namespace) }

func (c Checker) releases() releases.Store {
	return releases.Store{DB: c.Pool, Schema: c.schema(), Registry: c.Registry}
}

// Run makes the check. It works before the migration that this build needs.
func (c Checker) Run(ctx context.Context) (*Report, error) {
	unfit := migrations.Check(ctx, c.Pool, string(c.Namespace))
	behind := unfit != nil && c.awaitsMigration(ctx)
	if unfit != nil && !behind {
		return nil, unfit // a gate that looks at an empty database must not pass
	}
	found, err := c.releases().Inspect(ctx)
	if err != nil {
		return nil, err
	}
	own := c.Registry.Release()
	previous := found.Previous(own)
	if previous != nil && !behind {
		behind, err = c.migratedSince(ctx, previous)
		if err != nil {
			return nil, err
		}
	}
	r := &Report{Build: own.Build, Events: found.Problems, Rollback: rollback(own, previous, behind)}
	r.Commands, err = c.commands(ctx, found.History, own)
	if err != nil {
		return nil, err
	}
	builds, err := subscription.Store{Pool: c.Pool, Schema: c.schema(), Registry: c.Registry}.Plan(ctx)
	if err != nil {
		return nil, err
	}
	r.ReadModels = append([]subscription.Build{}, builds...)
	r.Decisions, err = c.decisions(ctx, found.Releases)
	if err != nil {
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
