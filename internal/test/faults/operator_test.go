//go:build unix

package faults

import (
	"context"
	"errors"
	"fmt"
	"os/exec"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/test/testenv"
)

// operatorEnv leads the command line to the servers, past the proxies.
func (r *rig) operatorEnv() []string {
	return []string{"DATABASE_URL=" + r.databaseURL, "NATS_URL=" + r.natsURL, "RELEASE=" + firstRelease}
}

// redrive has the command line redrive the open dead letters of unlocked gates.
// It leaves alone a letter that is redriving, so a redrive that is lost stays lost
// unless Settle sends it again.
func (r *rig) redrive(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, testenv.Patience)
	defer cancel()
	rows, _ := r.pool.Query(ctx, `
		SELECT id::text FROM settle.dead_letters d
		WHERE status = 'open' AND stream LIKE 'gate/%' AND EXISTS (SELECT FROM settle.events e WHERE e.stream = d.stream) ORDER BY d.id`)
	ids, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil || len(ids) == 0 {
		return err
	}
	cmd := exec.CommandContext(ctx, r.app, append([]string{"dlq", "redrive", "--actor=harness"}, ids...)...)
	cmd.Dir, cmd.Env = r.dir, r.operatorEnv()
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("dlq redrive: %w: %s", err, output)
	}
	return nil
}

// sample keeps what the read models hold now. The checker will want them to be
// those of the release, or of any if that is empty.
func (r *rig) sample(ctx context.Context, release string) error {
	return pgx.BeginFunc(ctx, r.pool, func(tx pgx.Tx) error {
		sample, err := check.ReadSample(ctx, tx)
		if err == nil {
			sample.Release = release
			r.mu.Lock()
			defer r.mu.Unlock()
			r.samples = append(r.samples, sample)
		}
		return err
	})
}

// trySample is sample for any moment. A fault may keep it from reading the tables,
// but nothing may make one go missing.
func (r *rig) trySample(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := r.sample(ctx, "")
	const syntaxOrAccess = "42" // the SQLSTATE class of a missing table or column
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.Code[:2] == syntaxOrAccess {
		return fmt.Errorf("read the read models: %w", err)
	}
	return nil
}

// operate takes a sample and redrives, each time that it is due.
func (r *rig) operate(ctx context.Context, due <-chan struct{}) error {
	for range due {
		_ = r.redrive(ctx) // a fault may be in the way, and awaitQuiet redrives what is left
		if err := r.trySample(ctx); err != nil {
			return err
		}
	}
	return nil
}
