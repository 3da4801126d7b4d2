package history

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	minSnapshotGap   = 128
	maxSnapshotBytes = 16 << 20 // in one batch
)

const byAnErasure = "which an erasure has added, and history cannot follow that: leave the aggregate's later rows out"

// A plan is what a batch of rows comes to.
type plan struct {
	events   []event.Record // the new ones, in the order of the rows
	present  int64
	problems []*RowError // by line

	moves         []eventsql.Move
	claims        map[engine.ClaimKey]engine.Claim
	snapshots     []eventsql.Snapshot
	snapshotBytes int
}

// A group is the rows of a batch that belong to one aggregate.
type group struct {
	head
	stream event.StreamID
	rows   []*entry

	dropped bool // earlier rows, which are not stored, may have taken the aggregate past its head

	from  int64    // the head's version before the batch
	fresh []*entry // the rows that are new, and can be applied
}

// An entry is a row, with what the plan makes of it.
type entry struct {
	Row
	present bool // its version is stored
}

// plan judges a batch's rows, and moves the remembered heads past them.
func (r *run) plan(ctx context.Context, batch []Row) (*plan, error) {
	p := &plan{events: make([]event.Record, 0, len(batch))}
	if err := r.readErasures(ctx); err != nil {
		return nil, err
	}
	entries, groups := r.sort(batch)
	if err := r.readHeads(ctx, groups); err != nil {
		return nil, err
	}
	for _, g := range groups {
		g.place(r.garbled)
	}
	if err := r.compare(ctx, entries); err != nil {
		return nil, err
	}
	if err := r.judgeClaims(ctx, entries, p); err != nil {
		return nil, err
	}
	if err := r.apply(ctx, groups, p); err != nil {
		return nil, err
	}
	for i := range entries {
		switch e := &entries[i]; {
		case e.Err != nil:
			p.problems = append(p.problems, &RowError{e.Line, e.Err})
		case e.present:
			p.present++
		default:
			if e.Event.ID == uuid.Nil && r.writing {
				e.Event.ID = uuid.New()
			}
			p.events = append(p.events, e.Event)
		}
	}
	return p, nil
}

func (r *run) sort(batch []Row) (entries []entry, groups []*group) {
	entries = make([]entry, len(batch))
	byStream := map[event.StreamID]*group{}
	for i, row := range batch {
		entries[i].Row = row
		r.forgotten.blank(r.Registry, &entries[i].Row)
		stream := row.Event.Stream
		if row.Err != nil && (stream.Validate() != nil || row.Event.Version < 1) {
			r.garbled = true
			continue
		}
		if byStream[stream] == nil {
			byStream[stream] = &group{stream: stream}
			groups = append(groups, byStream[stream])
		}
		byStream[stream].rows = append(byStream[stream].rows, &entries[i])
	}
	return entries, groups
}

// place checks that each row is stored already or comes next. It goes on after a
// bad row as if that had been good, so that one mistake is reported once.
func (g *group) place(allowGaps bool) {
	g.from = g.version
	for _, e := range g.rows {
		version := e.Event.Version
		var misplaced error
		switch {
		case version <= g.stored:
			e.present = true
			continue
		case version <= g.version:
			misplaced = fmt.Errorf("%s is at version %d by now, and this row has version %d: give each version once, in order", name(g.stream), g.version, version)
		case g.live && g.erased:
			misplaced = fmt.Errorf("%s has a version %d, %s", name(g.stream), g.stored, byAnErasure)
		case g.live:
			misplaced = fmt.Errorf("%s has an event that was not imported, at version %d, and history cannot follow it", name(g.stream), g.stored)
		case version > g.version+1 && !allowGaps && !g.dropped:
			misplaced = fmt.Errorf("%s needs version %d next, and this row has version %d", name(g.stream), g.version+1, version)
		}
		e.Err = cmp.Or(e.Err, misplaced)
		g.unknown = g.unknown || e.Err != nil || version != g.version+1
		g.version, g.live, g.dropped = max(g.version, version), false, false
		if !g.unknown {
			g.fresh = append(g.fresh, e)
		}
	}
}

// compare checks that the rows whose versions are stored say what is stored.
func (r *run) compare(ctx context.Context, entries []entry) error {
	var (
		present []*entry
		stored  []*event.Record
	)
	for i := range entries {
		if e := &entries[i]; e.present && e.Err == nil {
			present, stored = append(present, e), append(stored, &event.Record{Stream: e.Event.Stream, Version: e.Event.Version})
		}
	}
	if len(stored) == 0 {
		return nil
	}
	if err := eventlog.Load(ctx, r.Pool, r.Schema, stored, eventlog.MaxBulkData); err != nil {
		return err
	}
	for i, e := range present {
		whole, err := eventlog.Whole(ctx, r.Pool, r.Schema, *stored[i])
		if err != nil {
			return err
		}
		if difference := r.difference(&whole, &e.Event); difference != "" {
			e.Err = fmt.Errorf("%s already has a version %d, %s", name(whole.Stream), whole.Version, difference)
		}
	}
	return nil
}

func (r *run) difference(stored, given *event.Record) string {
	switch {
	case stored.Type == event.ErasedType:
		return byAnErasure
	case !stored.Imported:
		return "which was not imported: history must come before an aggregate's first command"
	case !stored.Time.Equal(given.Time):
		return "with the time " + stored.Time.Format(time.RFC3339Nano)
	case given.ID != uuid.Nil && given.ID != stored.ID:
		return "with the event id " + stored.ID.String()
	case stored.Headers != given.Headers:
		return "with other headers"
	case !r.Registry.SameEvent(*stored, *given, r.forgotten.has):
		return fmt.Sprintf("which is %q with other data", stored.Type)
	}
	return ""
}

// apply folds each group's new events into its state, and remembers its head.
func (r *run) apply(ctx context.Context, groups []*group, p *plan) error {
	loader := eventsql.Loader{DB: r.Pool, Schema: r.Schema, Registry: r.Registry}
	loads, err := r.startLoads(ctx, loader, groups)
	if err != nil {
		return err
	}
	for _, g := range groups {
		if load, needed := loads[g]; needed {
			g.state, _, err = loader.Run(ctx, load)
			if err != nil {
				return err
			}
		}
		if len(g.fresh) > 0 {
			g.fold(r.Registry)
		}
		if g.unknown {
			g.state = nil
		}
		if r.writing && !g.unknown && g.version > g.from {
			p.moves = append(p.moves, eventsql.Move{Stream: g.stream, From: g.from, By: g.version - g.from})
			p.addSnapshot(r.Registry, g)
			g.stored = g.version // a write that fails forgets every head
		}
		r.heads.put(g.stream, g.head)
		g.state = nil
	}
	return nil
}

// startLoads reads, in one round trip, the start of each state that is needed and not remembered.
func (r *run) startLoads(ctx context.Context, loader eventsql.Loader, groups []*group) (map[*group]eventsql.Load, error) {
	var (
		loading []*group
		ranges  []eventsql.Range
	)
	loads := map[*group]eventsql.Load{}
	for _, g := range groups {
		switch {
		case len(g.fresh) == 0, g.state != nil:
		case g.from == 0:
			g.state = r.Registry.Empty(g.stream)
		default:
			loads[g] = eventsql.Load{From: r.Registry.Empty(g.stream), Through: g.from}
			loading, ranges = append(loading, g), append(ranges, loader.Range(loads[g]))
		}
	}
	if len(loading) == 0 {
		return loads, nil
	}
	b := postgres.NewPinnedBatch()
	pages := eventsql.QueueRead(b, r.Schema, ranges, eventsql.Limit{Events: minSnapshotGap, Bytes: batchBytes / len(ranges), Strict: true})
	for i, g := range loading {
		load := loads[g]
		load.First = &pages[i]
		loads[g] = load
	}
	return loads, postgres.Classify("load the aggregates", r.Pool.SendBatch(ctx, b).Close())
}

// fold runs the appliers. If one fails, it finds the row by running them one at a time.
func (g *group) fold(registry *engine.Registry) {
	events := postgres.Column(g.fresh, func(e **entry) event.Record { return (*e).Event })
	if state, err := registry.Fold(g.state, events); err == nil {
		g.state = state
		return
	}
	for i := range events {
		state, err := registry.Fold(g.state, events[i:i+1])
		if err != nil {
			g.fresh[i].Err, g.unknown = fmt.Errorf("it cannot be applied: %w", errors.Unwrap(err)), true
			return
		}
		g.state = state
	}
}

// addSnapshot spaces snapshots more widely as a history grows, so that their total size
// stays in proportion to it. A state that cannot be snapshotted is folded from its events.
func (p *plan) addSnapshot(registry *engine.Registry, g *group) {
	gap := max(minSnapshotGap, int64(1)<<bits.Len64(uint64(g.version))/32)
	if g.version/gap == g.from/gap || p.snapshotBytes+g.state.Weight() > maxSnapshotBytes {
		return
	}
	if data, err := registry.Snapshot(g.state); err == nil {
		p.snapshots = append(p.snapshots, eventsql.Snapshot{Stream: g.stream, Version: g.version, Shape: registry.Shape(g.stream.Aggregate), State: data})
		p.snapshotBytes += len(data)
	}
}

// before returns the rows that precede a problem.
func before(batch []Row, problem *RowError) []Row {
	return batch[:slices.IndexFunc(batch, func(row Row) bool { return row.Line == problem.Line })]
}

func name(stream event.StreamID) string { return fmt.Sprintf("%s %q", stream.Aggregate, stream.ID) }
