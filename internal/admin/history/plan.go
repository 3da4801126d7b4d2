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

// A lane is a batch's rows of one aggregate.
type lane struct {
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
	entries, lanes := r.sort(batch)
	if err := r.readHeads(ctx, lanes); err != nil {
		return nil, err
	}
	for _, l := range lanes {
		l.place(r.garbled)
	}
	if err := r.compare(ctx, entries); err != nil {
		return nil, err
	}
	if err := r.judgeClaims(ctx, entries, p); err != nil {
		return nil, err
	}
	if err := r.apply(ctx, lanes, p); err != nil {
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

func (r *run) sort(batch []Row) (entries []entry, lanes []*lane) {
	entries = make([]entry, len(batch))
	byStream := map[event.StreamID]*lane{}
	for i, row := range batch {
		entries[i].Row = row
		r.forgotten.blank(r.Registry, &entries[i].Row)
		stream := row.Event.Stream
		if row.Err != nil && (stream.Validate() != nil || row.Event.Version < 1) {
			r.garbled = true
			continue
		}
		if byStream[stream] == nil {
			byStream[stream] = &lane{stream: stream}
			lanes = append(lanes, byStream[stream])
		}
		byStream[stream].rows = append(byStream[stream].rows, &entries[i])
	}
	return entries, lanes
}

// place checks that each row is stored already or comes next. It goes on after a
// bad row as if that had been good, so that one mistake is reported once.
func (l *lane) place(allowGaps bool) {
	l.from = l.version
	for _, e := range l.rows {
		version := e.Event.Version
		var misplaced error
		switch {
		case version <= l.stored:
			e.present = true
			continue
		case version <= l.version:
			misplaced = fmt.Errorf("%s is at version %d by now, and this row has version %d: give each version once, in order", name(l.stream), l.version, version)
		case l.live && l.erased:
			misplaced = fmt.Errorf("%s has a version %d, %s", name(l.stream), l.stored, byAnErasure)
		case l.live:
			misplaced = fmt.Errorf("%s has an event that was not imported, at version %d, and history cannot follow it", name(l.stream), l.stored)
		case version > l.version+1 && !allowGaps && !l.dropped:
			misplaced = fmt.Errorf("%s needs version %d next, and this row has version %d", name(l.stream), l.version+1, version)
		}
		e.Err = cmp.Or(e.Err, misplaced)
		l.unknown = l.unknown || e.Err != nil || version != l.version+1
		l.version, l.live, l.dropped = max(l.version, version), false, false
		if !l.unknown {
			l.fresh = append(l.fresh, e)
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

// apply folds each lane's new events into its state, and remembers its head.
func (r *run) apply(ctx context.Context, lanes []*lane, p *plan) error {
	loader := eventsql.Loader{DB: r.Pool, Schema: r.Schema, Registry: r.Registry}
	loads, err := r.startLoads(ctx, loader, lanes)
	if err != nil {
		return err
	}
	for _, l := range lanes {
		if load, needed := loads[l]; needed {
			l.state, _, err = loader.Run(ctx, load)
			if err != nil {
				return err
			}
		}
		if len(l.fresh) > 0 {
			l.fold(r.Registry)
		}
		if l.unknown {
			l.state = nil
		}
		if r.writing && !l.unknown && l.version > l.from {
			p.moves = append(p.moves, eventsql.Move{Stream: l.stream, From: l.from, By: l.version - l.from})
			p.addSnapshot(r.Registry, l)
			l.stored = l.version // a write that fails forgets every head
		}
		r.heads.put(l.stream, l.head)
		l.state = nil
	}
	return nil
}

// startLoads reads, in one round trip, the start of each state that is needed and not remembered.
func (r *run) startLoads(ctx context.Context, loader eventsql.Loader, lanes []*lane) (map[*lane]eventsql.Load, error) {
	var (
		loading []*lane
		ranges  []eventsql.Range
	)
	loads := map[*lane]eventsql.Load{}
	for _, l := range lanes {
		switch {
		case len(l.fresh) == 0, l.state != nil:
		case l.from == 0:
			l.state = r.Registry.Empty(l.stream)
		default:
			loads[l] = eventsql.Load{From: r.Registry.Empty(l.stream), Through: l.from}
			loading, ranges = append(loading, l), append(ranges, loader.Range(loads[l]))
		}
	}
	if len(loading) == 0 {
		return loads, nil
	}
	b := postgres.NewPinnedBatch()
	pages := eventsql.QueueRead(b, r.Schema, ranges, eventsql.Limit{Events: minSnapshotGap, Bytes: batchBytes / len(ranges), Strict: true})
	for i, l := range loading {
		load := loads[l]
		load.First = &pages[i]
		loads[l] = load
	}
	return loads, postgres.Classify("load the aggregates", r.Pool.SendBatch(ctx, b).Close())
}

// fold runs the appliers. If one fails, it finds the row by running them one at a time.
func (l *lane) fold(registry *engine.Registry) {
	events := postgres.Column(l.fresh, func(e **entry) event.Record { return (*e).Event })
	if state, err := registry.Fold(l.state, events); err == nil {
		l.state = state
		return
	}
	for i := range events {
		state, err := registry.Fold(l.state, events[i:i+1])
		if err != nil {
			l.fresh[i].Err, l.unknown = fmt.Errorf("it cannot be applied: %w", errors.Unwrap(err)), true
			return
		}
		l.state = state
	}
}

// addSnapshot spaces snapshots more widely as a history grows, so that their total size
// stays in proportion to it. A state that cannot be snapshotted is folded from its events.
func (p *plan) addSnapshot(registry *engine.Registry, l *lane) {
	gap := max(minSnapshotGap, int64(1)<<bits.Len64(uint64(l.version))/32)
	if l.version/gap == l.from/gap || p.snapshotBytes+l.state.Weight() > maxSnapshotBytes {
		return
	}
	if data, err := registry.Snapshot(l.state); err == nil {
		p.snapshots = append(p.snapshots, eventsql.Snapshot{Stream: l.stream, Version: l.version, Shape: registry.Shape(l.stream.Aggregate), State: data})
		p.snapshotBytes += len(data)
	}
}

// before returns the rows that precede a problem.
func before(batch []Row, problem *RowError) []Row {
	return batch[:slices.IndexFunc(batch, func(row Row) bool { return row.Line == problem.Line })]
}

func name(stream event.StreamID) string { return fmt.Sprintf("%s %q", stream.Aggregate, stream.ID) }
