package deadletter

import (
	"cmp"
	"maps"
	"slices"

	"github.com/google/uuid"

	"github.com/settle/settle/internal/admin/repair"
)

// A Report is what has come of a request. Its JSON form is the answer of the HTTP API.
type Report struct {
	Selected  int64 `json:"selected"` // open letters
	Planned   int64 `json:"planned"`  // of Selected, those to be redriven or discarded
	Conflicts int64 `json:"-"`        // of Selected, the id conflicts, which run as further commands

	// These letters match too, and are left out unless the filter names their code, their cause or their ids.
	RejectionsLeftOut int64 `json:"rejections_left_out"`
	ConflictsLeftOut  int64 `json:"id_conflicts_left_out"`

	// OvertakingLeftOut counts the selected letters that would run ahead of an earlier open letter.
	OvertakingLeftOut int64 `json:"overtaking_left_out"`

	// Earlier counts the letters that [Request.WithEarlier] takes along, or would if it were set.
	Earlier int64 `json:"earlier"`

	// Approval is a digest of the planned letters and their edits. See [Request.Approval].
	Approval string `json:"approval,omitempty"`

	// Filter is the request's, without the letters that arrive or reopen later.
	Filter Filter `json:"-"`

	Diagnoses   map[repair.Outcome]int64 `json:"diagnoses,omitempty"`
	Guesses     int64                    `json:"guesses,omitempty"` // among the repaired
	NeedsGuess  int64                    `json:"-"`                 // among the unrepaired
	Predictions map[Outcome]int64        `json:"trials,omitempty"`
	Effects     map[Effect]int64         `json:"effects,omitempty"`
	Verdicts    map[Outcome]int64        `json:"verdicts,omitempty"`

	Results   []Result `json:"results"`        // of the first [Operation.MaxResults] letters
	Truncated bool     `json:"truncated"`      // there were more results than these
	More      bool     `json:"more,omitempty"` // a count or a repair took as many letters as one approval can cover
}

// A Result is what has come of a request for one letter.
type Result struct {
	ID         int64       `json:"id"`
	Behind     int64       `json:"behind,omitempty"` // the earlier open letter that it is left out for
	Proposal   *Proposal   `json:"proposal,omitempty"`
	Prediction *Prediction `json:"trial,omitempty"`
	Receipt    *Receipt    `json:"receipt,omitempty"`
	Verdict    *Verdict    `json:"verdict,omitempty"`
}

// An Effect is what a request did to one letter.
type Effect string

// The effects.
const (
	Changed   Effect = "changed"
	Resent    Effect = "resent"    // it was redriving already, and the same redrive was sent again
	Unchanged Effect = "unchanged" // it was already as the request wants it
	Refused   Effect = "refused"   // see the reason
)

// A Receipt says what was committed for one letter.
type Receipt struct {
	ID     int64     `json:"id"`
	Effect Effect    `json:"effect"`
	Status Status    `json:"status,omitempty"` // afterwards; empty if there is no such letter
	Reason string    `json:"reason,omitempty"`
	Token  uuid.UUID `json:"token,omitzero"` // of its redrive
}

// Progress returns how many letters the request has reached, and how many it will.
// A repair diagnoses them all before it redrives any, which counts only in a dry run.
func (r Report) Progress(dryRun bool) (done, all int64) {
	if dryRun {
		return total(r.Diagnoses) + total(r.Predictions), r.Selected
	}
	return total(r.Effects), r.Planned + r.OvertakingLeftOut
}

func total[K comparable](counts map[K]int64) (sum int64) {
	for _, n := range counts {
		sum += n
	}
	return sum
}

// Report returns what has come of the operation so far. Any goroutine may call it.
func (o *Operation) Report() Report {
	o.mu.Lock()
	defer o.mu.Unlock()
	r := o.report
	r.Diagnoses, r.Predictions = maps.Clone(r.Diagnoses), maps.Clone(r.Predictions)
	r.Effects, r.Verdicts = maps.Clone(r.Effects), maps.Clone(r.Verdicts)
	r.Results = append([]Result{}, r.Results...)
	return r
}

func (o *Operation) updateReport(update func(*Report)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	update(&o.report)
}

// record adds the latest step of each result to the report, and then calls
// OnResult. All are counted even if that fails, since they may be committed.
func (o *Operation) record(results ...Result) error {
	o.updateReport(func(r *Report) {
		for _, result := range results {
			r.count(result)
			r.keep(result, o.MaxResults, o.EditsFirst)
		}
	})
	if o.OnResult == nil {
		return nil
	}
	for _, result := range results {
		if err := o.OnResult(result); err != nil {
			return err
		}
	}
	return nil
}

func (r *Report) count(result Result) {
	switch p := result.Proposal; {
	case result.Verdict != nil:
		add(&r.Verdicts, result.Verdict.Outcome, 1)
	case result.Receipt != nil:
		add(&r.Effects, result.Receipt.Effect, 1)
	case result.Prediction != nil:
		add(&r.Predictions, result.Prediction.Outcome, 1)
	default:
		add(&r.Diagnoses, p.Outcome, 1)
		if p.Outcome == repair.Repaired && p.Guess {
			r.Guesses++
		}
		if p.Finding() == NeedsGuess {
			r.NeedsGuess++
		}
	}
}

func add[K comparable](counts *map[K]int64, key K, n int64) {
	if *counts == nil {
		*counts = map[K]int64{}
	}
	(*counts)[key] += n
}

func (r *Report) find(id int64) (index int, known bool) {
	return slices.BinarySearchFunc(r.Results, id, func(r Result, id int64) int { return cmp.Compare(r.ID, id) })
}

// keep stores a letter's result, in place of an earlier step's. The results stay in the order of their ids.
func (r *Report) keep(result Result, limit int, editsFirst bool) {
	i, known := r.find(result.ID)
	if known {
		r.Results[i] = result
		return
	}
	r.Results = slices.Insert(r.Results, i, result)
	if len(r.Results) <= limit {
		return
	}
	dropped := len(r.Results) - 1
	if editsFirst {
		dropped, _ = r.find(slices.MaxFunc(r.Results, CompareEditsFirst).ID)
	}
	r.Results, r.Truncated = slices.Delete(r.Results, dropped, dropped+1), true
}

// CompareEditsFirst orders results as an operator should review them: guesses, other edits, and then the rest.
func CompareEditsFirst(a, b Result) int {
	rank := func(p *Proposal) int {
		switch {
		case p == nil || p.Fixed == nil:
			return 2
		case p.Guess:
			return 0
		}
		return 1
	}
	return cmp.Or(cmp.Compare(rank(a.Proposal), rank(b.Proposal)), cmp.Compare(a.ID, b.ID))
}
