package rig

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	countVerdicts = `SELECT count(*) FROM settle.journal WHERE outcome = 'applied'`

	// promises spells each event as the application's reaction does.
	promises = `SELECT stream || '@' || version FROM settle.events WHERE type = 'promised'`
)

// awaitReactions returns a time by which every command, follow-up and reaction had its verdict.
func (r *run) awaitReactions(ctx context.Context, sample func()) (ended time.Time, err error) {
	want := uint64(r.plan.Events + r.plan.Reactions) // each command and follow-up has one event
	err = r.await(ctx, progressPoll, fmt.Sprintf("%d verdicts", want), func() (verdicts uint64, _ bool, _ error) {
		sample()
		// Counting the journal takes CPU from the system, so it waits until no command does.
		state, err := r.state(ctx, r.namespace.CommandStream())
		if err != nil || state.Msgs > 0 {
			return state.FirstSeq, false, err
		}
		ended = time.Now()
		err = r.pool.QueryRow(ctx, r.sql(countVerdicts)).Scan(&verdicts)
		if verdicts > want {
			return verdicts, false, fmt.Errorf("there are %d verdicts, and should be %d", verdicts, want)
		}
		return verdicts, verdicts == want, err
	})
	return ended, err
}

// verifyReactions makes sure that the reaction was called for each of its events. It may be called again, which is noted.
func (r *run) verifyReactions(ctx context.Context) error {
	text, err := os.ReadFile(filepath.Join(r.dir, "calls"))
	if err != nil {
		return err
	}
	rows, _ := r.pool.Query(ctx, r.sql(promises))
	events, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return err
	}
	calls := strings.Fields(string(text))
	slices.Sort(calls)
	slices.Sort(events)
	called := slices.Compact(slices.Clone(calls))
	if !slices.Equal(called, events) {
		return fmt.Errorf("the reaction's calls, for %d events, are not for each of its %d events", len(called), len(events))
	}
	if repeats := len(calls) - len(called); repeats > 0 {
		r.result.Notes = append(r.result.Notes, fmt.Sprintf("%d calls of the reaction were repeats", repeats))
	}
	return nil
}
