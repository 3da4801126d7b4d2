package projection

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/client"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
)

// A Waiter lets a program read its own writes from an [Async] model.
type Waiter struct {
	_ [0]func()

	// Pool is the one that the program reads the model's tables with.
	Pool *pgxpool.Pool

	// Namespace is the service's namespace. The default is "settle".
	Namespace string
}

// Wait returns nil once the tables of the named model have the effect of a
// verdict's events. It rides out outages until ctx ends, and then returns an
// error that wraps ctx's. It fails at once, with the code lock_poisoned, if a
// dead letter holds one of the events back, and with invalid if the command is
// still pending.
func (w Waiter) Wait(ctx context.Context, model string, verdict client.Verdict) error {
	schema, err := postgres.ParseSchema(w.Namespace)
	if err != nil {
		return err
	}
	return subscription.Waiter{DB: w.Pool, Schema: schema}.Wait(ctx, model, verdict)
}
