// Package history imports events that happened elsewhere.
//
// A row names its event's version, so PostgreSQL alone says whether the row has
// been imported, and an import keeps no record of its own. Stored events cannot be
// taken back, so [Importer.Check] reads every row before [Importer.Import] writes one.
package history

import (
	"context"
	"fmt"
	"iter"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/releases"
)

const (
	// A batch is one transaction. It is short, since commands to its aggregates wait for it.
	batchRows  = 2000
	batchBytes = 4 << 20

	defaultCacheBytes = 64 << 20

	// clockSlack is how far an event's time may be ahead of this machine's.
	clockSlack = time.Hour
)

// A Row is one event, or the reason why a line holds none.
type Row struct {
	Line   int
	Event  event.Record // its ID and SchemaVersion may be zero
	Claims []Claim
	Err    error
}

func (row *Row) size() int {
	size := len(row.Event.Data) + len(row.Event.Headers.String())
	for _, c := range row.Claims {
		size += len(c.Scope) + len(c.Key) + len(c.digest)
	}
	return size
}

// A RowError says why a row cannot be imported.
type RowError struct {
	Line int
	Err  error
}

func (e *RowError) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Err) }

// Unwrap returns the cause.
func (e *RowError) Unwrap() error { return e.Err }

// Totals count the rows so far.
type Totals struct {
	New     int64 `json:"new"`     // imported, or ready to be
	Present int64 `json:"present"` // stored before, exactly as given
	Bad     int64 `json:"bad"`
}

// An Importer is one build's way to add history to a namespace.
type Importer struct {
	Pool     *pgxpool.Pool
	Schema   postgres.Schema
	Registry *engine.Registry

	CacheBytes int          // of the aggregates that are remembered between batches; 0 for the default
	Progress   func(Totals) // if set, it is called after each batch
}

// Check writes nothing, and calls bad for each row that cannot be imported. If the
// rows interleave more aggregates than the cache holds, a gap in their versions and
// a failing applier may be left for [Importer.Import] to find.
func (im Importer) Check(ctx context.Context, rows iter.Seq[Row], bad func(*RowError)) (Totals, error) {
	return im.each(ctx, rows, func(r *run, batch []Row) error {
		p, err := r.plan(ctx, batch)
		if err != nil {
			return err
		}
		for _, problem := range p.problems {
			bad(problem)
		}
		r.count(p)
		return nil
	})
}

// Import stores the rows that are new, a batch at a time. It stops at the first bad
// row, with a [RowError] and every earlier row stored.
func (im Importer) Import(ctx context.Context, rows iter.Seq[Row]) (Totals, error) {
	return im.each(ctx, rows, func(r *run, batch []Row) error {
		r.writing = true
		return r.store(ctx, batch)
	})
}

// A run is one pass over the rows.
type run struct {
	Importer
	heads  *heads
	shapes *releases.Recorder
	totals Totals

	forgotten *forgotten

	claimed map[[16]byte]uint64 // in a check, a hash of the holder of each key so far

	writing bool
	garbled bool // a row could not be read, so a gap in the versions proves nothing
}

func (r *run) count(p *plan) {
	r.totals.New += int64(len(p.events))
	r.totals.Present += p.present
	r.totals.Bad += int64(len(p.problems))
}

// each calls do for one batch while it reads the next.
func (im Importer) each(ctx context.Context, rows iter.Seq[Row], do func(*run, []Row) error) (Totals, error) {
	if err := im.admit(ctx); err != nil {
		return Totals{}, err
	}
	var reading sync.WaitGroup
	defer reading.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	batches := make(chan []Row)
	reading.Go(func() {
		defer close(batches)
		for batch := range im.batches(rows) {
			select {
			case batches <- batch:
			case <-ctx.Done():
				return
			}
		}
	})

	r := &run{Importer: im, heads: newHeads(im.CacheBytes), shapes: releases.NewRecorder(im.Registry), claimed: map[[16]byte]uint64{}, forgotten: newForgotten()}
	for batch := range batches {
		if err := do(r, batch); err != nil {
			return r.totals, err
		}
		if im.Progress != nil {
			im.Progress(r.totals)
		}
	}
	return r.totals, ctx.Err()
}

// batches groups the rows, each with its event in the form that this build stores.
func (im Importer) batches(rows iter.Seq[Row]) iter.Seq[[]Row] {
	return func(yield func([]Row) bool) {
		batch, size := make([]Row, 0, batchRows), 0
		for row := range rows {
			if row.Err == nil {
				row.Err = im.convert(&row)
			}
			batch, size = append(batch, row), size+row.size()
			if len(batch) < batchRows && size < batchBytes {
				continue
			}
			if !yield(batch) {
				return
			}
			batch, size = make([]Row, 0, batchRows), 0
		}
		if len(batch) > 0 {
			yield(batch)
		}
	}
}

func (im Importer) convert(row *Row) (err error) {
	for i, c := range row.Claims {
		row.Claims[i].digest, err = engine.ClaimKeyOf(c.Scope, c.Key)
		if err != nil {
			return err
		}
	}
	e := &row.Event
	e.Time, e.Imported = e.Time.UTC().Truncate(time.Microsecond), true
	switch {
	case e.Version < 1:
		return fmt.Errorf("the version is %d, and an aggregate's events count from 1", e.Version)
	case time.Until(e.Time) > clockSlack:
		return fmt.Errorf("the time %s is in the future", e.Time.Format(time.RFC3339))
	case e.Time.Year() < 1 || e.Time.IsZero():
		return fmt.Errorf("the time %s stands for none, and an event needs one", e.Time.Format(time.RFC3339))
	}
	return im.Registry.ConvertEvent(e)
}
