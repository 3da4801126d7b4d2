package subscription

import (
	"context"
	"slices"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

// together reports whether nothing may come between two consecutive events: one
// command made them, and a deferred constraint need not hold after the first.
func (t *turn) together(a, b *eventlog.Entry) bool {
	return t.byCommand && a.CommandID != "" && a.CommandID == b.CommandID && a.Time.Equal(b.Time)
}

// completeCommand adds the rest of its last command's events to a page, up to limit.
func (t *turn) completeCommand(ctx context.Context, source eventlog.Source, page []eventlog.Entry, limit int64) ([]eventlog.Entry, error) {
	for step := int64(1); ; step *= 2 {
		last := page[len(page)-1].Position
		ahead, err := eventlog.Positions(ctx, t.tx, t.Schema, source, last-1, min(last+step, limit))
		if err != nil || len(ahead) < 2 {
			return page, err
		}
		records := postgres.Column(ahead, func(e *eventlog.Entry) *event.Record { return &e.Record })
		if err := eventlog.Load(ctx, t.tx, t.Schema, records, 0); err != nil {
			return nil, err
		}
		if n := slices.IndexFunc(ahead[1:], func(e eventlog.Entry) bool { return !t.together(&ahead[0], &e) }); n >= 0 {
			return append(page, ahead[1:1+n]...), nil
		}
		page = append(page, ahead[1:]...)
	}
}

// nextGroup returns about as many changes as are to be written together. It ends between
// commands, unless the first command has already failed as a whole.
func (t *turn) nextGroup(changes []change) []change {
	size := min(t.group, len(changes))
	if t.split[changes[0].id()] {
		return changes[:size]
	}
	inside := func(n int) bool { return n < len(changes) && t.together(&changes[n-1].Entry, &changes[n].Entry) }
	for n := size; n > 0; n-- {
		if !inside(n) {
			return changes[:n]
		}
	}
	for inside(size) {
		size++
	}
	return changes[:size]
}

// splitCommand lets a group that has failed be tried in parts, if it is one command's.
func (t *turn) splitCommand(group []change) {
	if t.together(&group[0].Entry, &group[len(group)-1].Entry) {
		for i := range group {
			t.split[group[i].id()] = true
		}
	}
}
