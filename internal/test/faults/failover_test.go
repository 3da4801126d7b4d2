//go:build unix

package faults

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/testenv"
)

var withStandby = flag.Bool("standby", false, "give PostgreSQL a synchronous standby, and add failovers to the kinds of fault")

var failover = &kind{name: "PostgreSQL: failover", lane: "server", maxHold: briefly, inject: failOver}

// possibleKinds returns the kinds of fault that the run's servers allow.
func possibleKinds() []*kind {
	if *withStandby {
		return append(slices.Clone(kinds), failover)
	}
	return slices.Clone(kinds)
}

// addStandby starts a second server, without which the first commits nothing.
func (r *rig) addStandby(t *testing.T) {
	t.Helper()
	r.standby = r.newPostgres(t, "standby")
	require.NoError(t, r.standby.Follow(t.Context(), r.postgres))
}

// postgresAddrs returns the addresses of the primary and of any standby.
func (r *rig) postgresAddrs() []string {
	if r.standby == nil {
		return []string{r.postgres.Addr()}
	}
	return []string{r.postgres.Addr(), r.standby.Addr()}
}

// postgresURL lists several hosts, and leaves the choice among them to Settle.
func (r *rig) postgresURL(addrs []string) string {
	return strings.Replace(r.postgres.URL(), r.postgres.Addr(), strings.Join(addrs, ","), 1)
}

// failOver kills the primary, promotes the standby, and brings the old primary back as
// its standby. So after every other failover, the first host in the URL is read-only.
func failOver(ctx context.Context, r *rig, f *fault) error {
	f.atWork = f.victim.aim(database, testenv.Pass, f.struck)
	if err := r.postgres.Crash(); err != nil {
		return err
	}
	if err := sleep(ctx, f.hold); err != nil {
		return err
	}
	if err := promote(ctx, r.standby); err != nil {
		return err
	}
	r.postgres, r.standby = r.standby, r.postgres
	if err := r.standby.Follow(ctx, r.postgres); err != nil {
		return err
	}
	err := await(ctx, "the old primary to be a synchronous standby", func(ctx context.Context) error {
		return r.pool.QueryRow(ctx, `SELECT FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'`).Scan()
	})
	if err != nil {
		return err
	}
	// Every program has to choose a server again, now that both answer.
	for _, p := range r.allPrograms() {
		for _, proxy := range p.proxies[database] {
			proxy.Cut()
		}
	}
	return nil
}

func promote(ctx context.Context, standby *devstack.Postgres) error {
	conn, err := pgx.Connect(ctx, standby.URL())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	var promoted bool
	if err := conn.QueryRow(ctx, `SELECT pg_promote(true, $1)`, int(testenv.Patience.Seconds())).Scan(&promoted); err != nil || promoted {
		return err
	}
	return fmt.Errorf("the standby at %s was not promoted in time", standby.Addr())
}
