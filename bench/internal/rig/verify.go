package rig

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/bench/internal/workload"
)

const (
	balancesInEvents = `
		SELECT stream, version, coalesce((data->>'balance')::bigint, 0) FROM settle.events
		JOIN (SELECT stream, max(version) AS version FROM settle.events GROUP BY stream) latest USING (stream, version)`
	balancesInModel = `SELECT stream, version, balance FROM settle.streams JOIN settle_read.balances ON stream = 'account/' || account`
	setInTotals     = `SELECT 'account/' || account, version, balance FROM settle_read.totals`
	addedInTotals   = `SELECT 'account/' || account, events, received FROM settle_read.totals`
	balancesOfPeer  = `SELECT stream, version, balance FROM settle.accounts`

	countFailures = `
		SELECT (SELECT count(*) FROM settle.dead_letters), count(*), count(DISTINCT (stream, command_id))
		FROM settle.journal WHERE outcome = 'retry'`
)

// verify compares what the system left behind with the plan's answers.
func (r *run) verify(ctx context.Context) error {
	err := r.await(ctx, progressPoll, "the command stream to empty", func() (uint64, bool, error) {
		state, err := r.state(ctx, r.namespace.CommandStream())
		return state.Msgs, state.Msgs == 0, err
	})
	if err != nil {
		return err
	}
	if r.isPeer() {
		err = r.verifyBalances(ctx, balancesOfPeer)
	} else {
		err = errors.Join(r.verifyBalances(ctx, balancesInEvents), r.verifyBalances(ctx, balancesInModel), r.verifyFailures(ctx))
	}
	switch r.workload.Name {
	case workload.Saga:
		err = errors.Join(err, r.verifyReactions(ctx))
	case workload.CatchUp:
		err = errors.Join(err, r.verifyBalances(ctx, setInTotals), r.verifyBalances(ctx, addedInTotals))
	}
	if err != nil {
		return err
	}
	for _, want := range r.outputs() {
		state, err := r.state(ctx, want.stream)
		if err != nil {
			return err
		}
		if state.Msgs != want.messages {
			return fmt.Errorf("%s has %d messages, and should have %d", want.stream, state.Msgs, want.messages)
		}
	}
	return r.verifyEvents(ctx)
}

func (r *run) verifyBalances(ctx context.Context, query string) error {
	var (
		stream string
		got    workload.Account
	)
	rows, _ := r.pool.Query(ctx, r.sql(query))
	tag, err := pgx.ForEachRow(rows, []any{&stream, &got.Version, &got.Balance}, func() error { return r.plan.Check(stream, got) })
	if err == nil && tag.RowsAffected() != int64(len(r.plan.Accounts)) {
		return fmt.Errorf("there are %d accounts, and should be %d", tag.RowsAffected(), len(r.plan.Accounts))
	}
	return err
}

// verifyFailures also makes sure that the retries which a workload promises took place.
func (r *run) verifyFailures(ctx context.Context) error {
	var letters, retries, retried int
	if err := r.pool.QueryRow(ctx, r.sql(countFailures)).Scan(&letters, &retries, &retried); err != nil {
		return err
	}
	if letters != r.plan.DeadLetters || retried != r.plan.Retried {
		return fmt.Errorf("%d commands were dead-lettered and %d retried, and should be %d and %d", letters, retried, r.plan.DeadLetters, r.plan.Retried)
	}
	if letters+retries > 0 {
		r.result.Notes = append(r.result.Notes, fmt.Sprintf("%d dead letters; %d retries of %d commands", letters, retries, retried))
	}
	return nil
}
