package deadletter

import (
	"context"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// An Outcome is what came of a redrive, or would in a dry run.
type Outcome string

// The outcomes.
const (
	Applied      Outcome = "applied"
	Duplicate    Outcome = "duplicate" // it had been applied already, and changed nothing
	Rejected     Outcome = "rejected"
	DeadLettered Outcome = "dead_lettered"
	Pending      Outcome = "pending" // a redrive has no verdict yet
	NotRun       Outcome = "not_run" // a dry run left it out
)

// Passed reports whether the command has, or would have, taken effect.
func (o Outcome) Passed() bool { return o == Applied || o == Duplicate }

// A Verdict is the result of one redrive.
type Verdict struct {
	ID      int64           `json:"id"`
	Outcome Outcome         `json:"outcome"`
	Status  Status          `json:"status"`            // of the letter, now
	Version int64           `json:"version,omitempty"` // of the aggregate, after an applied command
	Error   *engine.Failure `json:"error,omitempty"`
}

// await records the verdicts of the awaited redrives as they come, and rides out
// an outage. When the time is up, the rest are recorded as pending, and still run.
func (r *run) await(ctx context.Context) error {
	if len(r.awaited) == 0 {
		return nil
	}
	waiting, timeout := r.awaited, r.Wait
	r.awaited = nil
	defer clear(r.proposals)
	if r.Report().Verdicts[Pending] > 0 { // an earlier part of this repair has timed out
		timeout = min(timeout, time.Second)
	}
	limited, cancel := context.WithCancel(ctx)
	defer cancel()
	timer := time.AfterFunc(timeout, cancel)
	defer timer.Stop()
	delays := wait.Backoff(20*time.Millisecond, time.Second)
	record := func(receipt Receipt, v Verdict) error {
		if r.WaitForEach {
			timer.Reset(timeout)
		}
		delays.Reset()
		return r.record(Result{ID: v.ID, Proposal: r.proposals[v.ID], Receipt: &receipt, Verdict: &v})
	}
	for limited.Err() == nil {
		var err error
		waiting, err = r.poll(limited, waiting, record)
		if err != nil || len(waiting) == 0 {
			return err
		}
		wait.Sleep(limited, delays.NextBackOff(), nil)
	}
	for _, receipt := range waiting {
		if err := record(receipt, Verdict{ID: receipt.ID, Outcome: Pending, Status: Redriving}); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// poll reports the verdicts that have come, and returns the receipts that are left.
func (s *Service) poll(ctx context.Context, waiting []Receipt, each func(Receipt, Verdict) error) (left []Receipt, err error) {
	for page := range slices.Chunk(waiting, MaxLimit) {
		verdicts, err := s.verdicts(ctx, page)
		if err != nil && ctx.Err() == nil && !errors.IsRetryable(err) {
			return nil, err
		}
		for _, r := range page {
			verdict, known := verdicts[r.Token]
			switch {
			case err == nil && !known:
				return nil, notFound(r.ID, pgx.ErrNoRows)
			case err != nil || verdict.Outcome == Pending:
				left = append(left, r)
			default:
				if err := each(r, verdict); err != nil {
					return nil, err
				}
			}
		}
	}
	return left, nil
}

// decisionOfAction joins the action a to its letter d, and to the journal row j that
// gave it its verdict, if any did. A redrive whose id turns out to be taken is decided
// under another, which the letter then has, or had at its next action.
const decisionOfAction = `
	CROSS JOIN LATERAL (SELECT * FROM settle.dead_letters WHERE id = a.dead_letter LIMIT 1) d
	LEFT JOIN LATERAL (
		SELECT outcome, version, appended, detail FROM settle.journal
		WHERE d.redrive IS DISTINCT FROM a.token AND stream = a.stream AND outcome <> 'retry'
		  AND command_id = ANY (ARRAY[a.journal_id, d.journal_id] ||
		                        ARRAY(SELECT from_journal_id FROM settle.dead_letter_actions WHERE dead_letter = d.id))
		  AND strpos(detail::text, a.token::text) > 0
		LIMIT 1) j ON true`

func (s *Service) verdicts(ctx context.Context, receipts []Receipt) (map[uuid.UUID]Verdict, error) {
	verdicts := map[uuid.UUID]Verdict{}
	b := postgres.NewPinnedBatch()
	b.Queue(s.schema.SQL(`
		SELECT a.token, d.id, d.status, d.redrive IS NOT DISTINCT FROM a.token, coalesce(j.outcome, ''),
		       coalesce(j.version + j.appended, 0), j.detail
		FROM unnest($1::uuid[]) AS want (token)
		CROSS JOIN LATERAL (SELECT * FROM settle.dead_letter_actions WHERE token = want.token LIMIT 1) a `+decisionOfAction),
		postgres.UUIDColumn(receipts, func(r *Receipt) [16]byte { return r.Token }),
	).Query(func(rows pgx.Rows) error {
		for rows.Next() {
			var (
				v       Verdict
				token   uuid.UUID
				pending bool
				detail  *journal.Detail
			)
			if err := rows.Scan(&token, &v.ID, &v.Status, &pending, &v.Outcome, &v.Version, &detail); err != nil {
				return err
			}
			switch {
			case pending:
				v.Outcome = Pending
			case detail == nil:
				v.Outcome = Duplicate // only a duplicate resolves a letter without a decision
			case detail.Failure != nil:
				v.Error, v.Version = detail.Failure, 0
			}
			verdicts[token] = v
		}
		return rows.Err()
	})
	return verdicts, s.send(ctx, "read verdicts", b)
}
