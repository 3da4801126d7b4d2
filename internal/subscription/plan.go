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

// Plan lists the read models whose live tables are not those that this build declares. It changes nothing.
func (s Store) Plan(ctx context.Context) ([]Build, error) {
	var builds []Build
	b := &pgx.Batch{}
	for _, m := range s.Registry.Subscribers() {
		if m.Kind == engine.Reaction {
			continue
		}
		b.Queue(s.Schema.SQL(`
			SELECT EXISTS (SELECT FROM settle.subscriptions WHERE name = $1::text AND fingerprint = $2::text), (`+eventlog.SelectEnd+`)`),
			m.Name, m.Fingerprint).QueryRow(func(row pgx.Row) error {
			build, live := Build{Name: m.Name, Kind: m.Kind}, false
			err := row.Scan(&live, &build.Events)
			if !live {
				builds = append(builds, build)
			}
			return err
		})
	}
	err := s.Pool.SendBatch(ctx, b).Close()
	return builds, postgres.Classify("read the read models", err)
}
