package deadletter

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/store/postgres"
)

// noStrategy is counted for a letter that no rule had a change for.
const noStrategy repair.Strategy = "none"

// A Finding is what came of repairing a letter.
type Finding string

// The findings.
const (
	Repaired    Finding = "repaired"      // it was redriven with an edit
	NeedsGuess  Finding = "needs_guess"   // the aggressive mode would try a change
	NeedsNoEdit Finding = "needs_no_edit" // a plain redrive would pass
	Unrepaired  Finding = "unrepaired"
)

// A RepairCount says how many letters a strategy was used on, with one result.
type RepairCount struct {
	Stage    errors.Stage    `json:"stage"`
	Strategy repair.Strategy `json:"strategy"`
	Result   Finding         `json:"result"`
	Count    int64           `json:"count"`
}

// RepairCounts returns the counts of all repairs that were approved or
// automatic, largest first. Previews are not counted.
func (s *Service) RepairCounts(ctx context.Context) ([]RepairCount, error) {
	rows, _ := s.config.Pool.Query(ctx, s.schema.SQL(`
		SELECT stage, strategy, result, count FROM settle.repair_counts ORDER BY count DESC, stage, strategy, result`))
	counts, err := pgx.CollectRows(rows, pgx.RowToStructByPos[RepairCount])
	return counts, postgres.Classify("read the repair counts", err)
}

// A repairEntry adds one letter to one count.
type repairEntry struct {
	id int64
	RepairCount
}

func addEntry(to []repairEntry, id int64, stage errors.Stage, strategy repair.Strategy, result Finding) []repairEntry {
	if t := (repairEntry{id, RepairCount{Stage: stage, Strategy: strategy, Result: result}}); !slices.Contains(to, t) {
		return append(to, t)
	}
	return to
}

// Finding returns the result that the proposal is counted under, once it is applied.
func (p *Proposal) Finding() Finding {
	switch {
	case p.Outcome == repair.Repaired:
		return Repaired
	case p.Outcome == repair.Redrive:
		return NeedsNoEdit
	case slices.ContainsFunc(p.Refusals, func(r repair.Refusal) bool { return r.Guess }):
		return NeedsGuess
	}
	return Unrepaired
}

// entries counts a proposal that is no repair, under the strategies that it could not use.
func (p *Proposal) entries() (all []repairEntry) {
	result := p.Finding()
	for _, r := range p.Refusals {
		all = addEntry(all, p.ID, r.Stage, r.Strategy, result)
	}
	if len(all) == 0 {
		return addEntry(nil, p.ID, p.Stage, noStrategy, result)
	}
	return all
}

// queueRepaired counts the repairs among committed changes, under the strategies that they used.
func (s *Service) queueRepaired(b *pgx.Batch, changes []change) {
	var all []repairEntry
	for _, c := range changes {
		var own []repairEntry
		for _, step := range c.steps() {
			own = addEntry(own, c.ID, step.Stage, step.Strategy, Repaired)
		}
		all = append(all, own...)
	}
	s.queueEntries(b, all)
}

// queueEntries counts each letter unless it had the same result the last time.
// Rows are locked in key order, so that two operators cannot deadlock.
func (s *Service) queueEntries(b *pgx.Batch, all []repairEntry) {
	b.Queue(s.schema.SQL(`
		WITH entry AS (SELECT * FROM unnest($1::bigint[], $2::text[], $3::text[], $4::text[]) AS t (id, stage, strategy, result)),
		news AS (
			INSERT INTO settle.repair_attempts AS a SELECT DISTINCT id, result FROM entry ORDER BY id
			ON CONFLICT (dead_letter) DO UPDATE SET result = excluded.result WHERE a.result <> excluded.result OR a.result = 'repaired'
			RETURNING dead_letter)
		INSERT INTO settle.repair_counts AS c
		SELECT stage, strategy, result, count(*) FROM entry WHERE id IN (SELECT dead_letter FROM news) GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
		ON CONFLICT (stage, strategy, result) DO UPDATE SET count = c.count + excluded.count`),
		postgres.Column(all, func(t *repairEntry) int64 { return t.id }),
		postgres.Column(all, func(t *repairEntry) string { return string(t.Stage) }),
		postgres.Column(all, func(t *repairEntry) string { return string(t.Strategy) }),
		postgres.Column(all, func(t *repairEntry) string { return string(t.Result) }))
}
