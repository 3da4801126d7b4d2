package migrations

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"
)

// A Build stands for a release that is yet to come.
type Build struct{ history }

// Later returns a build that has these migrations after this build's.
func Later(steps ...string) Build {
	h := thisBuild()
	h.steps = append(h.steps, steps...)
	return Build{h}
}

// First returns the build that had only the first migration.
func First() Build {
	h := thisBuild()
	h.steps, h.oldestCompatible = h.steps[:1], 1
	return Build{h}
}

// Breaking makes the build's last migration shut out earlier builds.
func (b Build) Breaking() Build {
	b.oldestCompatible = b.Version()
	return b
}

func (b Build) Version() int { return len(b.steps) }

func (b Build) Apply(ctx context.Context, pool *pgxpool.Pool, namespace string) error {
	return b.apply(ctx, pool, namespace)
}

func (b Build) Check(ctx context.Context, pool *pgxpool.Pool, namespace string) error {
	return b.check(ctx, pool, namespace)
}

func (b Build) SQL(namespace string, from int) (string, error) { return b.sql(namespace, from) }
