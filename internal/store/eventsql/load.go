package eventsql

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// pageTimeout bounds the reading of one page of a [Load].
const pageTimeout = 10 * time.Second

// foldTurn is how long a fold keeps its place in [Loader.Folds], so that one which hangs stops no other.
const foldTurn = 50 * time.Millisecond

// ErrLarge ends a [Load] whose state, or a piece of whose history, is over its MaxBytes.
var ErrLarge = newerr.Storage(errors.Retryable, "", errors.New("the aggregate needs more memory than is set aside for it"))

// A Loader turns stored events and snapshots into states.
type Loader struct {
	DB       postgres.Querier
	Schema   postgres.Schema
	Registry *engine.Registry

	// Turns, if set, holds a value while a load reads any page but its first. Its capacity thus bounds
	// the connections that long histories take, as when a new build folds them all again.
	Turns chan struct{}

	// Folds, if set, holds a value while a load with MaxBytes folds a page. A small event can make a
	// large state, which shows only afterwards, so its capacity bounds how many of those exist at once.
	Folds chan struct{}
}

// A Load asks for the state of a stream at a version.
type Load struct {
	From    *engine.State // an earlier state of the stream, such as the empty one
	Through int64         // a version, or Latest

	First    *Page // the first page of [Loader.Range], if it has been read already
	MaxBytes int   // of the state and of each page; 0 for no limit
}

// Range names what a load has to read.
func (l Loader) Range(load Load) Range {
	stream := load.From.Stream
	return Range{Stream: stream, After: load.From.Version, Through: load.Through, Shape: l.Registry.Shape(stream.Aggregate)}
}

// State returns the state of a stream at a version, which may be Latest.
func (l Loader) State(ctx context.Context, stream event.StreamID, version int64) (*engine.State, error) {
	state, _, err := l.Run(ctx, Load{From: l.Registry.Empty(stream), Through: version})
	return state, err
}

// Run returns the state that a load asks for, and how many events it folded. It
// passes over a snapshot that cannot be read, since the events are the truth.
// A failure of PostgreSQL is always retryable, so that no command is blamed for it.
func (l Loader) Run(ctx context.Context, load Load) (_ *engine.State, folded int, err error) {
	state, rest, page := load.From, l.Range(load), load.First
	afresh, erased := load.From.Version == 0, int64(0)
	for more := true; more; page = nil {
		if page == nil || page.Empty() && page.More {
			page, err = l.read(ctx, rest, load.MaxBytes, folded > 0)
			if err != nil {
				return nil, 0, err
			}
		}
		// An erasure changes the events before its own. A state that was read before it must go.
		last := lastErasure(page.Events)
		stale := last > erased && !afresh
		afresh, erased = stale, max(erased, last)
		if stale {
			load.From = l.Registry.Empty(state.Stream)
			state, rest = load.From, l.Range(load)
			continue
		}
		rest.Shape = ""
		if snapshot := page.Snapshot; snapshot != nil {
			restored, err := l.Registry.Restore(state.Stream, snapshot.Version, snapshot.State)
			if err != nil {
				continue
			}
			state = restored
		}
		state, err = l.fold(state, page.Events, load.MaxBytes)
		if err != nil {
			return nil, 0, err
		}
		folded, more, rest.After = folded+len(page.Events), page.More, state.Version
	}
	if load.Through != Latest && state.Version != load.Through {
		return nil, 0, newerr.Repository(errors.CodeUnreadableHistory, "",
			fmt.Errorf("stream %q is at version %d, but its events end at %d", state.Stream, load.Through, state.Version))
	}
	return state, folded, nil
}

func (l Loader) fold(state *engine.State, events []event.Record, maxBytes int) (*engine.State, error) {
	if maxBytes > 0 && len(events) > 0 && l.Folds != nil {
		l.Folds <- struct{}{}
		leave := sync.OnceFunc(func() { <-l.Folds })
		defer leave()
		defer time.AfterFunc(foldTurn, leave).Stop()
	}
	state, err := l.Registry.Fold(state, events)
	if err == nil && maxBytes > 0 && state.Weight() > maxBytes {
		return nil, ErrLarge
	}
	return state, err
}

// lastErasure returns the version of the last [event.Erased] among events, or 0.
func lastErasure(events []event.Record) int64 {
	for i := range slices.Backward(events) {
		if events[i].Type == event.ErasedType {
			return events[i].Version
		}
	}
	return 0
}

func (l Loader) read(ctx context.Context, r Range, maxBytes int, inTurn bool) (*Page, error) {
	if inTurn && l.Turns != nil {
		select {
		case l.Turns <- struct{}{}:
			defer func() { <-l.Turns }()
		case <-ctx.Done():
			return nil, newerr.Storage(errors.Retryable, "", ctx.Err())
		}
	}
	limit := FullPage
	if maxBytes > 0 {
		limit.Bytes, limit.Strict = maxBytes, true
	}
	ctx, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	page, err := Read(ctx, l.DB, l.Schema, r, limit)
	switch {
	case err != nil:
		return nil, newerr.Storage(errors.Retryable, "", err)
	case page.Empty() && page.More:
		return nil, ErrLarge
	}
	return &page, nil
}
