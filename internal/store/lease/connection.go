package lease

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/internal/store/postgres"
)

const (
	// ownConns is the size of a keeper's pool. A keeper uses one connection, but one
	// that has hung keeps its place in the pool for as long as pgx tries to close it.
	ownConns = 8

	// closeTimeout keeps a connection that has hung from delaying a stop.
	closeTimeout = 250 * time.Millisecond
)

// connect gives the keeper a pool of its own, with the settings and hooks of the shared
// one. Otherwise a few slow queries, which may be another library's, would cost every lease.
func (k *Keeper) connect(ctx context.Context) (disconnect func()) {
	config := k.pool.Config()
	config.MaxConns, config.MinConns, config.MinIdleConns = ownConns, 0, 0
	postgres.RequireWritable(config) // the shared pool may be an application's own
	own, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
	if err != nil {
		panic(err) // only a size below one is refused
	}
	k.own = own
	return func() {
		k.own = k.pool
		closed := make(chan struct{})
		go func() {
			defer close(closed)
			own.Close()
		}()
		select {
		case <-closed:
		case <-time.After(closeTimeout):
		}
	}
}

// DB returns the keeper's own connection. Only [Config.Beat] may call it.
func (k *Keeper) DB() postgres.Querier { return k.own }
