package deadletter

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
)

// pageLetters is how many letters one transaction changes.
const pageLetters = 500

// A Verb is something that can be done to dead letters.
type Verb string

// The verbs. A dry run selects as Redrive does.
const (
	Redrive Verb = "redrive"
	Discard Verb = "discard"
	Repair  Verb = "repair"
)

// A Selection is what a change would apply to.
type Selection struct {
	Count int64 // open letters

	// Conflicts, of Count, are id_conflict letters, which a redrive runs as further commands.
	Conflicts int64

	// These match too, and are left out unless the filter names their code, their cause or their ids.
	RejectionsLeftOut int64
	ConflictsLeftOut  int64

	// Filter leaves out letters that come or reopen later, so that what was confirmed is what is done.
	Filter Filter
}

// Select counts the letters that a verb would change.
func (s *Service) Select(ctx context.Context, verb Verb, f Filter) (Selection, error) {
	narrow, err := f.narrow(verb)
	if err != nil {
		return Selection{}, err
	}
	leftOut := narrow.except
	narrow.except, narrow.Status = nil, Open
	where := narrow.clause()

	var (
		selection        = Selection{Filter: f}
		rejections, last int64
		latest           *time.Time
	)
	b := newSearch()
	b.Queue(s.schema.SQL(`
		SELECT count(*), count(*) FILTER (WHERE d.code = 'id_conflict'), count(*) FILTER (WHERE d.code = 'rejected'), coalesce(max(d.id), -1),
		       max(d.failed_at)
		FROM settle.dead_letters d WHERE `+where.String()), where.args...,
	).QueryRow(func(row pgx.Row) error {
		return row.Scan(&selection.Count, &selection.Conflicts, &rejections, &last, &latest)
	})
	if err := s.send(ctx, "count dead letters", b); err != nil {
		return Selection{}, err
	}
	if slices.Contains(leftOut, errors.CodeIDConflict) {
		selection.Count, selection.ConflictsLeftOut, selection.Conflicts = selection.Count-selection.Conflicts, selection.Conflicts, 0
	}
	if slices.Contains(leftOut, errors.CodeRejected) {
		selection.Count, selection.RejectionsLeftOut = selection.Count-rejections, rejections
	}
	if len(f.IDs) == 0 {
		if selection.Filter.Through = last; latest != nil {
			selection.Filter.FailedBy = latest.UTC()
		}
	}
	return selection, nil
}

// narrow returns the filter as a verb reads it. Letters that are named by id
// stay in whatever their status, so that each gets an answer.
func (f Filter) narrow(verb Verb) (Filter, error) {
	switch err := f.Validate(); {
	case err != nil:
		return f, err
	case !f.Narrowed() && !f.All:
		return f, errors.Invalid("say which dead letters to %s: by id, with a filter, or all", verb)
	case f.Status != "" && f.Status != Open:
		return f, errors.Invalid("cannot %s dead letters by the status %s: only open ones can be changed", verb, f.Status)
	}
	if f.Status = Open; len(f.IDs) > 0 {
		f.Status = AnyStatus
	}
	// Running these can pay what is not owed: a refused overdraft, or a command
	// that its producer has since sent again under a new id.
	f.except = nil
	for _, code := range []errors.Code{errors.CodeRejected, errors.CodeIDConflict} {
		if verb != Discard && !f.names(code) {
			f.except = append(f.except, code)
		}
	}
	return f, nil
}

// pages calls use with the letters that a verb applies to, in the order of
// their ids. It returns the ids that the filter names and does not match.
func (s *Service) pages(ctx context.Context, verb Verb, f Filter, size int, use func([]Letter) error) (missing []int64, err error) {
	if f, err = f.narrow(verb); err != nil {
		return nil, err
	}
	if f.Through == 0 && len(f.IDs) == 0 { // or a steady supply of new letters would never let it end
		newest, err := s.List(ctx, Filter{}, Page{Limit: 1, Newest: true})
		if err != nil || len(newest.Letters) == 0 {
			return nil, err
		}
		f.Through = newest.Letters[0].ID
	}
	seen := map[int64]bool{}
	for page := (Page{Limit: size}); ; {
		listing, err := s.List(ctx, f, page)
		if err != nil {
			return nil, err
		}
		if len(f.IDs) > 0 {
			for _, l := range listing.Letters {
				seen[l.ID] = true
			}
		}
		if err := use(listing.Letters); err != nil {
			return nil, err
		}
		if page.After = listing.Next; page.After == 0 {
			ids := slices.Compact(slices.Sorted(slices.Values(f.IDs)))
			return slices.DeleteFunc(ids, func(id int64) bool { return seen[id] }), nil
		}
	}
}
