package erasure

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// findings name what a sweep has to blank in the history. They grow with the person's data, and not with the log.
type findings struct {
	exists   bool                       // the person's own aggregate has events
	events   map[event.StreamID][]int64 // versions, by stream
	commands map[journal.Key]bool       // true if all of a command's bodies are the person's, whatever each shows
	messages []string                   // the ids of what those commands have sent
	raw      []int64                    // the obligations that are raw messages about the person
	letters  []int64                    // the dead letters that have or had their data, once a sweep has looked
	shared   map[event.StreamID]bool    // the streams that also have events of other people, as a ledger does
	scopes   map[string]bool            // of the keys that the decisions about the person have claimed
	untagged map[string]bool            // the strings that stay in the events of the person's own aggregate
	named    map[journal.Key]bool       // the failed commands whose bodies name the person
	adopted  map[journal.Key]bool       // those that an operator has said are the person's, whatever they address
	suspects int                        // see [Suspected.Decisions]
	dirty    bool                       // personal fields have been found, and not only texts that might quote them
}

// note reports whether blanking has changed a document. One that was made from blanks, as a
// handler joins a name and a street, is no reason to sweep again: there could be no end to that.
func (f *findings) note(document, blanked []byte) (changed bool) {
	changed = !bytes.Equal(document, blanked)
	f.dirty = f.dirty || changed && !body.HasPlaceholder(document)
	return changed
}

func (f *findings) empty() bool { return len(f.events)+len(f.commands) == 0 }

// search reads the history, and changes nothing. The person then knows which strings to look for in what has no tags.
func (x *erasure) search(ctx context.Context) (*findings, error) {
	found := &findings{
		events: map[event.StreamID][]int64{}, commands: map[journal.Key]bool{}, named: map[journal.Key]bool{}, adopted: map[journal.Key]bool{},
		shared: map[event.StreamID]bool{}, scopes: map[string]bool{}, untagged: map[string]bool{x.person.ID.ID: true},
	}
	if err := x.searchEvents(ctx, found); err != nil {
		return nil, err
	}
	if err := x.searchShared(ctx, found); err != nil {
		return nil, err
	}
	return found, x.searchJournal(ctx, found)
}

// sweep blanks what a search has found, and reports whether there were personal fields. The
// history goes last, so that after a crash it still leads to the rest.
func (x *erasure) sweep(ctx context.Context, found *findings) (dirty bool, err error) {
	x.step("Blanking the data of %s", x.name())
	x.report.Suspected = Suspected{Decisions: found.suspects}
	for _, part := range []func(context.Context, *findings) error{
		x.blankMessages, x.blankLetters, x.blankNotes, x.deleteStrays, x.freeClaims, x.blankRawJournal, x.blankEvents, x.blankJournal,
	} {
		if err := part(ctx, found); err != nil {
			return false, err
		}
	}
	return found.dirty, nil
}

// hasTrace reports whether a person who is not in the history has messages or dead letters.
func (x *erasure) hasTrace(ctx context.Context, found *findings) (bool, error) {
	trial := *x
	trial.report.DryRun = true
	err := errors.Join(trial.blankMessages(ctx, found), trial.blankLetters(ctx, found))
	return trial.report.Messages+trial.report.DeadLetters+len(trial.report.Suspected.DeadLetters) > 0, err
}

// streams lists the person's own stream, and those that have or had their data.
func (x *erasure) streams(found *findings) []event.StreamID {
	all := map[event.StreamID]int64{x.person.ID: 0}
	maps.Copy(all, x.erased)
	if found != nil {
		for stream := range found.events {
			all[stream] = 0
		}
	}
	return slices.Collect(maps.Keys(all))
}

// owns reports whether a stream has the person's data, and is not shared with other people.
func (x *erasure) owns(stream event.StreamID, found *findings) bool {
	return stream == x.person.ID || !found.shared[stream] && (x.erased[stream] > 0 || found.events[stream] != nil)
}

func names(streams []event.StreamID) []string {
	return postgres.Column(streams, (*event.StreamID).String)
}

// mayMention is SQL that is false if a bytea cannot hold the person's id, which is the argument $1.
// It is true of any value with a backslash, since JSON could spell the id with escapes.
func mayMention(column string) string {
	return `(position(convert_to($1::text, 'UTF8') IN ` + column + `) > 0 OR position('\x5c'::bytea IN ` + column + `) > 0)`
}

// scan passes on a query's rows as they arrive, so that a table of any size takes no memory.
func (x *erasure) scan(ctx context.Context, what, query string, args []any, each func(pgx.Rows) error) error {
	var failure error
	err := pgx.BeginTxFunc(ctx, x.Pool, pgx.TxOptions{AccessMode: pgx.ReadOnly}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `SELECT set_config('statement_timeout', '0', true), set_config('plan_cache_mode', 'force_custom_plan', true)`); err != nil {
			return err
		}
		rows, _ := tx.Query(ctx, x.sql(query), args...)
		defer rows.Close()
		for failure == nil && rows.Next() {
			failure = each(rows)
		}
		rows.Close()
		return rows.Err()
	})
	if failure != nil {
		return failure
	}
	return postgres.Classify("search "+what, err)
}

// into returns the function for [erasure.scan] that scans a row into targets, and then calls use.
func into(targets []any, use func() error) func(pgx.Rows) error {
	return func(row pgx.Rows) error {
		if err := row.Scan(targets...); err != nil {
			return err
		}
		return use()
	}
}

// write runs a transaction, unless this is a dry run. It gives way to commands, and tries again.
func (x *erasure) write(ctx context.Context, what string, work func(pgx.Tx) error) error {
	const attempts = 20
	if x.report.DryRun {
		return nil
	}
	if err := x.saveStrings(ctx); err != nil {
		return err
	}
	err := wait.Retry(ctx, backoff.WithMaxRetries(wait.Backoff(20*time.Millisecond, 2*time.Second), attempts), postgres.IsContention, func() error {
		return pgx.BeginTxFunc(ctx, x.Pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, `SELECT set_config('lock_timeout', '500ms', true), set_config('idle_in_transaction_session_timeout', '10s', true)`); err != nil {
				return err
			}
			return work(tx)
		})
	})
	return postgres.Classify("blank "+what, err)
}

// exec is write for one statement.
func (x *erasure) exec(ctx context.Context, what, statement string, args ...any) error {
	return x.write(ctx, what, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, x.sql(statement), args...)
		return err
	})
}
