// Package trace tells the story of a command: what led to it and all that came of it,
// across aggregates, from what PostgreSQL already holds.
//
// The way down needs only primary keys, since a decision lists its messages and the versions
// of its events. The way up uses two indexes that hold only decisions with a correlation id.
//
//	step.go       what a trace is made of
//	find.go       from an id to the steps that have it
//	climb.go      from a step to its cause
//	grow.go       from a step to its effects, a level at a time
//	decided.go    a step's decisions and dead letters
//	pending.go    where a step is that has no verdict
//	reactions.go  an event's deliveries
//	neighbours.go one step up and down, for a timeline
package trace

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// DefaultLimit and MaxLimit are for [Query.Limit].
const (
	DefaultLimit = 500
	MaxLimit     = 5000
)

// Bounds on the shape of a trace.
const (
	maxWidth     = 50  // effects of one step, and roots
	maxClimb     = 60  // causes above the step that was asked for
	maxDepth     = 120 // levels below a root
	maxDecisions = 20  // of one step
	maxBody      = 512 // bytes of a body
)

// A Reader reads traces.
type Reader struct {
	Pool     *pgxpool.Pool
	Schema   postgres.Schema
	Registry *engine.Registry
}

// A Ref says what to trace.
type Ref struct {
	// ID is a command id, an event id, a correlation id, or an event as "aggregate/id@version".
	ID string `json:"id"`

	// In, unless zero, is the aggregate of the command or event that has the ID.
	In event.StreamID `json:"in,omitzero"`
}

// event reads an ID of the form "aggregate/id@version".
func (r Ref) event() (place, bool) {
	at := strings.LastIndexByte(r.ID, '@')
	version, err := strconv.ParseInt(r.ID[at+1:], 10, 64)
	stream := event.ParseStreamID(r.ID[:max(at, 0)])
	return place{stream: stream, version: version, isEvent: true}, err == nil && version > 0 && stream.Validate() == nil && !r.narrowed()
}

func (r Ref) narrowed() bool { return r.In != event.StreamID{} }

// A Query asks for a trace.
type Query struct {
	Ref

	// Limit is about how many steps to give below the one asked for, and as many again
	// elsewhere. Zero means [DefaultLimit].
	Limit int

	// Skip takes the Skip of a [Cut], to show what that has left out.
	Skip int
}

// Validate returns an error with the code invalid or invalid_identity for a query that could never match.
func (q Query) Validate() error {
	_, isEvent := q.event()
	switch {
	case q.Limit < 0 || q.Limit > MaxLimit:
		return errors.Invalid("the limit must be from 1 to %d", MaxLimit)
	case q.Skip < 0:
		return errors.Invalid("skip cannot be negative")
	case isEvent:
		return nil
	case q.narrowed() && (q.In.Aggregate == "" || wire.CheckID("", q.In.Aggregate) != nil || wire.CheckID("", cmp.Or(q.In.ID, "-")) != nil):
		return errors.Invalid("%.300q must be an aggregate and its id, such as order/o-1", q.In)
	}
	return wire.CheckID("the id", q.ID)
}

// A Trace is the causal trees in which an id occurs.
type Trace struct {
	// Steps are the roots, oldest first. There are several if a correlation id joins
	// them, or if commands to several aggregates have the same id.
	Steps []*Step `json:"steps"`
	Cut   *Cut    `json:"cut,omitempty"`

	// Notes say where the search stopped short.
	Notes []string `json:"notes,omitempty"`
}

// Trace reads the trace as of one instant. If nothing has the id, the error has the code
// not_found, and says what was searched.
func (r Reader) Trace(ctx context.Context, q Query) (*Trace, error) {
	if err := q.Validate(); err != nil {
		return nil, err
	}
	t := &Trace{Steps: []*Step{}}
	err := r.read(ctx, q, func(w *walk) error {
		found, err := w.find(ctx)
		if err != nil {
			return err
		}
		t.Notes = found.notes
		return w.plant(ctx, t, found)
	})
	return t, err
}

// A walk is the reading of one trace.
type walk struct {
	Reader
	db    postgres.Querier
	query Query

	focus  map[place]bool // the steps that were asked for
	path   map[place]bool // those and their causes, which no bound leaves out
	seen   map[place]bool // the steps that are in the trace
	left   map[bool]int   // how many more steps there is room for, by Step.belowFocus
	anyCut bool

	members     map[string][]member // by correlation id
	declared    map[string][]member // producers' commands, by the causation id that they gave
	subscribers []*subscriber
}

// read gives use a walk in one snapshot, so that a message is seen once as it moves from table to table.
func (r Reader) read(ctx context.Context, q Query, use func(*walk) error) error {
	tx, err := r.Pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly})
	if err != nil {
		return postgres.Classify("read a trace", err)
	}
	defer func() { _ = tx.Rollback(ctx) }() // it has written nothing
	limit := cmp.Or(q.Limit, DefaultLimit)
	w := &walk{
		Reader: r, db: tx, query: q, left: map[bool]int{false: limit, true: limit},
		focus: map[place]bool{}, path: map[place]bool{}, seen: map[place]bool{}, members: map[string][]member{}, declared: map[string][]member{},
	}
	if err := w.loadSubscribers(ctx); err != nil {
		return err
	}
	return use(w)
}

func (w *walk) send(ctx context.Context, b *pgx.Batch) error {
	return postgres.Classify("read a trace", w.db.SendBatch(ctx, b).Close())
}

// plant adds the tree of each start, and then those of the follow-ups whose senders are gone.
func (w *walk) plant(ctx context.Context, t *Trace, found findings) error {
	skip := 0
	if !found.exact {
		skip, w.query.Skip = min(w.query.Skip, len(found.starts)), 0
	}
	for i, start := range slices.Concat(found.starts, found.followUps)[skip:] {
		isFollowUp := skip+i >= len(found.starts)
		switch {
		case w.seen[placeOf(start)] || isFollowUp && (w.anyCut || skip > 0): // it may be among what is cut
			continue
		case len(t.Steps) == maxWidth || len(t.Steps) > 0 && min(w.left[false], w.left[true]) <= 0:
			t.Cut = t.Cut.add(skip+i, skip)
			continue
		}
		root, err := w.climb(ctx, start)
		if err != nil {
			return err
		}
		if w.seen[root.place] {
			continue
		}
		t.Steps = append(t.Steps, root)
		if err := w.grow(ctx, root); err != nil {
			return err
		}
	}
	return nil
}

// A place names a step, whether or not it has been decided.
type place struct {
	stream  event.StreamID
	id      string // of a command or a message
	version int64  // of an event, or of the event that is delivered to the stream
	isEvent bool
}

// A start is a command or an event from which a trace sets out.
type start struct {
	key    journal.Key
	record *event.Record // nil for a command
}

func placeOf(s start) place {
	if s.record != nil {
		return place{stream: s.record.Stream, version: s.record.Version, isEvent: true}
	}
	if version, ok := deliveredVersion(s.key); ok {
		return place{stream: s.key.Stream, version: version}
	}
	return place{stream: s.key.Stream, id: s.key.CommandID}
}
