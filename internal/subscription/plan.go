package subscription

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// A Build is the work that deploying this build would cause for one read model.
type Build struct {
	Name   string      `json:"name"`
	Kind   engine.Kind `json:"kind"`
	Events int64       `json:"events"` // about how many it would have to read
}

// copiesOfVersion1 is the live copies that the migration from schema version 1 will make.
const copiesOfVersion1 = `(
	SELECT name, fingerprint, position, true AS live, true AS inherited FROM settle.subscriptions WHERE kind <> 'reaction' AND NOT stale) copies`

// Plan lists the read models whose live tables are not those that this build declares. It changes
// nothing, and works on a schema of any version.
func (s Store) Plan(ctx context.Context) ([]Build, error) {
	const op = "read the state of the read models"
	var migrated bool
	if err := s.Pool.QueryRow(ctx, s.Schema.SQL(`SELECT to_regclass('settle.model_copies') IS NOT NULL`)).Scan(&migrated); err != nil {
		return nil, postgres.Classify(op, err)
	}
	table := `settle.model_copies`
	if !migrated {
		table = copiesOfVersion1
	}
	var builds []Build
	b := &pgx.Batch{}
	for _, m := range s.Models() {
		b.Queue(s.Schema.SQL(`
			SELECT coalesce(bool_or(live), false), greatest(min(log.last) - coalesce(max(position), min(origin)), 0)
			FROM (`+eventlog.SelectEnd+`) log (last)
			CROSS JOIN LATERAL (SELECT CASE WHEN $4::text = 'inline' THEN 0 ELSE coalesce(
				(SELECT origin FROM settle.subscriptions WHERE name = $1::text), CASE WHEN $5::boolean THEN log.last ELSE 0 END) END) o (origin)
			LEFT JOIN `+table+` ON name = $1::text AND (fingerprint = $2::text OR inherited AND fingerprint = $3::text)`),
			m.Name, m.Fingerprint, m.FirstFingerprint(), string(m.Kind), m.FromNow).QueryRow(func(row pgx.Row) error {
			build, live := Build{Name: m.Name, Kind: m.Kind}, false
			err := row.Scan(&live, &build.Events)
			if !live {
				builds = append(builds, build)
			}
			return err
		})
	}
	err := s.Pool.SendBatch(ctx, b).Close()
	return builds, postgres.Classify(op, err)
}
