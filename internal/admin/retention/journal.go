package retention

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
)

// batchPages is how many of the journal's 8 KiB pages one batch looks at: about
// 700 small commands. The journal has no index that orders it by time, and a
// run of pages bounds a batch without one.
const batchPages = 16

// A period holds the times with from <= t < until.
type period struct{ from, until time.Time }

// A treatment deletes or erases the journal rows of a due command. Its SQL calls
// the journal j.
type treatment struct {
	what    string
	pending string // a condition that holds for a row that is not treated yet
	change  string // the statement, which joins j with the due commands
}

var (
	deletion = treatment{"Deleting commands", `true`, `DELETE FROM settle.journal j USING due`}
	erasure  = treatment{
		"Erasing bodies", `j.body IS NOT NULL`, `UPDATE settle.journal j SET body_digest = sha256(j.body), body = NULL FROM due`,
	}
)

// dueCommands finds each command by its last row, so that exactly one batch
// takes all of its rows.
//
// An unresolved dead letter keeps the command that failed last, the one whose id
// it clashed with, and each that a redrive has moved it from or to.
const dueCommands = `
	WITH finished AS MATERIALIZED (
		SELECT j.stream, j.command_id FROM settle.journal j
		WHERE j.ctid >= $1::text::tid AND j.ctid < $2::text::tid AND %s
		  AND j.decided_at >= $3::timestamptz AND j.decided_at < $4::timestamptz AND j.outcome <> 'retry'
		  AND NOT EXISTS (
			SELECT FROM settle.journal later
			WHERE later.stream = j.stream AND later.command_id = j.command_id AND later.n > j.n OFFSET 0)
	), due AS MATERIALIZED (
		SELECT stream, command_id FROM finished
		EXCEPT
		SELECT unnest(ARRAY[a.stream, a.from_stream]), unnest(ARRAY[a.journal_id, a.from_journal_id])
		FROM settle.dead_letter_actions a JOIN settle.dead_letters d ON d.id = a.dead_letter
		WHERE d.status IN ('open', 'redriving')
		EXCEPT
		SELECT d.stream, unnest(ARRAY[d.journal_id, d.command_id]) FROM settle.dead_letters d
		WHERE d.stream = ANY (ARRAY(SELECT DISTINCT stream FROM finished)) AND d.status IN ('open', 'redriving')
	)`

func (t treatment) statement(dryRun bool) string {
	match := ` WHERE j.stream = due.stream AND j.command_id = due.command_id AND ` + t.pending
	rows := t.change + match + ` RETURNING 1`
	if dryRun {
		rows = `SELECT FROM settle.journal j, due` + match
	}
	return fmt.Sprintf(dueCommands, t.pending) + `, treated AS (` + rows + `)
		SELECT (SELECT count(*) FROM due), (SELECT count(*) FROM treated)`
}

// pruneJournal treats the commands whose last decision falls in a period, and
// adds them and their rows to the counts.
func (p Pruner) pruneJournal(ctx context.Context, t treatment, within period, commands, rows *int64) error {
	// A row that moves to another page from now on is left to the next pass.
	found, _ := p.Pool.Query(ctx, p.schema().SQL(`
		SELECT DISTINCT (j.ctid::text::point)[0]::bigint / $3::bigint AS run FROM settle.journal j
		WHERE j.decided_at >= $1::timestamptz AND j.decided_at < $2::timestamptz AND `+t.pending+` ORDER BY run`),
		pgx.QueryExecModeExec, within.from, within.until, batchPages)
	runs, err := pgx.CollectRows(found, pgx.RowTo[int64])
	if err != nil {
		return postgres.Classify("look for old commands", err)
	}
	p.begin(t.what, len(runs))
	statement := t.statement(p.DryRun)
	for _, run := range runs {
		var c, r int64
		args := []any{fmt.Sprintf("(%d,0)", run*batchPages), fmt.Sprintf("(%d,0)", (run+1)*batchPages), within.from, within.until}
		if err := p.batch(ctx, "prune the journal", statement, args, &c, &r); err != nil {
			return err
		}
		*commands, *rows = *commands+c, *rows+r
	}
	return nil
}
