package deadletter

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
)

// A selected is what a run remembers of a letter that it has selected. A run may
// have a million, so it reads the rest of each when its page comes.
type selected struct {
	id       int64
	failedAt time.Time
	status   Status         // empty if the filter names the id and no letter matches
	stream   event.StreamID // that its redrive would go to

	matched  bool  // the filter matches it; otherwise it is only taken along
	precedes bool  // a later letter that the filter matches goes to the same stream
	unfit    bool  // its name or body did not fit the build that ran it
	behind   int64 // the earlier open letter that it is left out for
}

func selectedOf(l *Letter) selected {
	return selected{id: l.ID, failedAt: l.FailedAt, status: l.Status, stream: l.Stream(), unfit: isUnfit(l.Code, l.Stage)}
}

func isUnfit(code errors.Code, stage errors.Stage) bool {
	return code == errors.CodeUnknownCommand || stage == errors.StageSyntax || stage == errors.StageSchema
}

func compareIDs(a, b selected) int { return cmp.Compare(a.id, b.id) }

// selectLetters fixes the letters that the run works on. No other letter is changed, whatever happens later.
func (r *run) selectLetters(ctx context.Context) error {
	report := Report{Filter: r.Filter}
	if err := r.selectMatches(ctx, &report); err != nil {
		return err
	}
	if !r.backlog.ignored {
		if err := r.keepOrder(ctx, &report); err != nil {
			return err
		}
	}
	slices.SortFunc(r.selected, compareIDs)
	r.updateReport(func(into *Report) { *into = report })
	return nil
}

// keepOrder compares the matches with the other open letters of their aggregates.
// It takes a page of aggregates at a time, so that it need not hold them all.
func (r *run) keepOrder(ctx context.Context, report *Report) error {
	slices.SortFunc(r.selected, func(a, b selected) int {
		return cmp.Or(cmp.Compare(a.stream.Aggregate, b.stream.Aggregate), cmp.Compare(a.stream.ID, b.stream.ID))
	})
	var takenAlong []selected
	for rest := r.selected; len(rest) > 0; {
		n := min(MaxLimit, len(rest))
		for n < len(rest) && rest[n].stream == rest[n-1].stream {
			n++
		}
		backlog := r.newBacklog(r.Request)
		page, err := r.selectEarlier(ctx, rest[:n:n], backlog, report)
		if err == nil && r.Verb == Redrive { // where a repaired letter goes is known only once it is diagnosed
			err = r.leaveOutOvertaking(ctx, page, backlog)
		}
		if err != nil {
			return err
		}
		for _, l := range page {
			if l.matched || l.status == "" {
				rest[0], rest = l, rest[1:]
			} else {
				takenAlong = append(takenAlong, l)
			}
		}
	}
	r.selected = append(r.selected, takenAlong...)
	return nil
}

// selectMatches selects the open letters that the filter matches. Letters that are
// named by id are selected whatever their status, so that each gets an answer.
func (r *run) selectMatches(ctx context.Context, report *Report) error {
	f, missing := r.Filter, map[int64]bool{}
	f.Status = Open
	for _, id := range f.IDs {
		f.Status, missing[id] = AnyStatus, true
	}
	// Running a rejection or an id conflict can pay what is not owed: a refused
	// overdraft, or a command that its producer has since sent again under a new id.
	leavesOut := func(code errors.Code) bool { return r.Verb != Discard && !f.names(code) }
	through, failedBy := int64(-1), time.Time{}
	for page, more := (Page{Limit: MaxLimit}), true; more && !report.More; {
		listing, err := r.List(ctx, f, page)
		if err != nil {
			return err
		}
		page.After, more = listing.Next, listing.Next != 0
		for _, l := range listing.Letters {
			if r.maxMatches > 0 && len(r.selected) == r.maxMatches {
				report.More = true
				break
			}
			delete(missing, l.ID)
			through = l.ID
			if l.FailedAt.After(failedBy) {
				failedBy = l.FailedAt
			}
			switch {
			case l.Code == errors.CodeRejected && leavesOut(l.Code):
				report.RejectionsLeftOut++
			case l.Code == errors.CodeIDConflict && leavesOut(l.Code):
				report.ConflictsLeftOut++
			default:
				r.selectMatch(&l, report)
			}
		}
	}
	for id := range missing {
		r.selected = append(r.selected, selected{id: id})
	}
	if len(f.IDs) == 0 {
		report.Filter.Through, report.Filter.FailedBy = through, failedBy
	}
	return nil
}

func (r *run) selectMatch(l *Letter, report *Report) {
	match := selectedOf(l)
	match.matched, match.stream = true, r.Edit.streamOf(l)
	r.selected = append(r.selected, match)
	if l.Status == Open {
		report.Selected++
		if l.Code == errors.CodeIDConflict {
			report.Conflicts++
		}
	}
}

// selectEarlier counts the open letters that come before a page's matches in their aggregates,
// and adds them if the request takes them along. It returns the page in the order of its ids.
func (r *run) selectEarlier(ctx context.Context, page []selected, backlog *backlog, report *Report) ([]selected, error) {
	slices.SortFunc(page, compareIDs)
	last := map[event.StreamID]int64{}
	for _, l := range page {
		if l.status == Open {
			last[l.stream] = l.id
		}
	}
	if err := backlog.load(ctx, r.config.Pool, slices.Collect(maps.Keys(last))...); err != nil {
		return nil, err
	}
	var earlier []int64
	for stream, id := range last {
		for _, l := range backlog.open[stream] {
			_, matched := slices.BinarySearchFunc(page, selected{id: l.id}, compareIDs)
			if l.id < id && !matched && !l.conflict { // an id conflict runs only if the filter names it
				earlier = append(earlier, l.id)
			}
		}
	}
	report.Earlier += int64(len(earlier))
	if r.WithEarlier {
		for ids := range slices.Chunk(earlier, MaxLimit) {
			listing, err := r.List(ctx, Filter{IDs: ids, Status: Open}, Page{Limit: MaxLimit})
			if err != nil {
				return nil, err
			}
			for _, l := range listing.Letters {
				page = append(page, selectedOf(&l))
				report.Selected++
			}
		}
		slices.SortFunc(page, compareIDs)
	}
	for i, l := range page {
		page[i].precedes = l.id < last[l.stream]
	}
	return page, nil
}

// leaveOutOvertaking marks the letters whose redrives would run ahead of a letter
// that stays open: one that is not redriven, or one that is sure to fail again.
func (r *run) leaveOutOvertaking(ctx context.Context, page []selected, backlog *backlog) error {
	for i := range page {
		l := &page[i]
		if l.status != Open {
			continue
		}
		l.behind = backlog.ahead(l.stream, l.id)
		if l.behind != 0 {
			continue
		}
		failsAgain, err := r.failsAgain(ctx, *l)
		if err != nil {
			return err
		}
		if !failsAgain {
			backlog.remove(l.id)
		}
	}
	return nil
}

// failsAgain reports whether a letter that others follow still does not fit this build.
func (r *run) failsAgain(ctx context.Context, l selected) (bool, error) {
	if !l.unfit || !l.precedes || r.config.Registry.IsEventHandler(l.stream.Aggregate) {
		return false, nil
	}
	c, err := r.content(ctx, l.id)
	if err != nil {
		return false, err
	}
	registry, command := r.config.Registry, cmp.Or(r.editFor(l).Command, c.command)
	return !registry.Knows(l.stream.Aggregate, command) || registry.Check(l.stream.Aggregate, command, c.body) != nil, nil
}

// read returns a page's letters as they are now. One that was not found has only its id.
func (r *run) read(ctx context.Context, page []selected) ([]Letter, error) {
	letters, ids := make([]Letter, len(page)), make([]int64, len(page))
	for i, l := range page {
		letters[i].ID, ids[i] = l.id, l.id
	}
	listing, err := r.List(ctx, Filter{IDs: ids}, Page{Limit: len(ids)})
	for _, l := range listing.Letters {
		if i, _ := slices.BinarySearch(ids, l.ID); page[i].status != "" {
			letters[i] = l
		}
	}
	return letters, err
}

// eachLetter calls use with every selected letter, in the order of their ids.
func (r *run) eachLetter(ctx context.Context, use func(selected, Letter) error) error {
	for page := range slices.Chunk(r.selected, pageLetters) {
		letters, err := r.read(ctx, page)
		if err != nil {
			return err
		}
		for i, l := range page {
			if err := use(l, letters[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

const noSuchLetter = "there is no such dead letter"

// whyMissing says why one of the filter's ids gave no letter.
func (f Filter) whyMissing() string {
	f.IDs = nil
	if f.Narrowed() {
		return "no dead letter has that id and matches the filter"
	}
	return noSuchLetter
}
