package console

import (
	"maps"
	"slices"
	"sync"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/repair"
)

// A report is what came of an order.
type report struct {
	Selected int64 `json:"selected"` // open letters

	// See [deadletter.Selection].
	RejectionsLeftOut int64 `json:"rejections_left_out"`
	ConflictsLeftOut  int64 `json:"id_conflicts_left_out"`

	Diagnoses map[repair.Outcome]int64     `json:"diagnoses,omitempty"`
	Guesses   int64                        `json:"guesses,omitempty"`  // among the repaired
	Approval  string                       `json:"approval,omitempty"` // names the guesses of a dry run
	Trials    map[deadletter.Outcome]int64 `json:"trials,omitempty"`
	Effects   map[deadletter.Effect]int64  `json:"effects,omitempty"`
	Verdicts  map[deadletter.Outcome]int64 `json:"verdicts,omitempty"`

	Results   []result `json:"results"`
	Truncated bool     `json:"truncated"`      // there were more results than these
	More      bool     `json:"more,omitempty"` // a repair took as many as it can at once
}

// A result is what came of an order for one letter.
type result struct {
	ID       int64               `json:"id"`
	Proposal *repair.Proposal    `json:"proposal,omitempty"`
	Trial    *deadletter.Trial   `json:"trial,omitempty"`
	Receipt  *deadletter.Receipt `json:"receipt,omitempty"`
	Verdict  *deadletter.Verdict `json:"verdict,omitempty"`
}

// Done counts the letters that the order has reached.
func (r report) Done() int64 {
	return max(total(r.Diagnoses), total(r.Trials), total(r.Effects))
}

func total[K comparable](counts map[K]int64) (sum int64) {
	for _, n := range counts {
		sum += n
	}
	return sum
}

// A tally builds a report, which others may read meanwhile.
type tally struct {
	limit int // of results

	mu    sync.Mutex
	sofar report
	index map[int64]int // of a letter's result
}

func newTally(limit int) *tally {
	return &tally{limit: limit, index: map[int64]int{}, sofar: report{
		Diagnoses: map[repair.Outcome]int64{}, Trials: map[deadletter.Outcome]int64{},
		Effects: map[deadletter.Effect]int64{}, Verdicts: map[deadletter.Outcome]int64{}, Results: []result{},
	}}
}

func (t *tally) report() report {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.sofar
	r.Diagnoses, r.Trials, r.Effects, r.Verdicts = maps.Clone(r.Diagnoses), maps.Clone(r.Trials), maps.Clone(r.Effects), maps.Clone(r.Verdicts)
	r.Results = slices.Clone(r.Results)
	return r
}

// resultOf returns a letter's place in the report, or past the limit a scrap one.
func (t *tally) resultOf(id int64) *result {
	if _, known := t.index[id]; !known {
		if len(t.index) == t.limit {
			t.sofar.Truncated = true
			return &result{}
		}
		t.index[id], t.sofar.Results = len(t.sofar.Results), append(t.sofar.Results, result{ID: id})
	}
	return &t.sofar.Results[t.index[id]]
}

func (t *tally) selected(s deadletter.Selection) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sofar.Selected, t.sofar.RejectionsLeftOut, t.sofar.ConflictsLeftOut = s.Count, s.RejectionsLeftOut, s.ConflictsLeftOut
}

func (t *tally) offer(approval string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sofar.Approval = approval
}

func (t *tally) stoppedShort() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sofar.More = true
}

func (t *tally) proposal(p deadletter.Proposal) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sofar.Diagnoses[p.Outcome]++
	if p.Outcome == repair.Repaired && p.Guess {
		t.sofar.Guesses++
	}
	t.resultOf(p.ID).Proposal = &p.Proposal
}

func (t *tally) trial(trial deadletter.Trial) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sofar.Trials[trial.Outcome]++
	t.resultOf(trial.ID).Trial = &trial
	return nil
}

func (t *tally) receipt(r deadletter.Receipt) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sofar.Effects[r.Effect]++
	t.resultOf(r.ID).Receipt = &r
}

func (t *tally) verdict(v deadletter.Verdict) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sofar.Verdicts[v.Outcome]++
	t.resultOf(v.ID).Verdict = &v
	return nil
}
