// Package releases remembers the shapes of stored events and what each release
// declared, and refuses a build that would misread what is stored.
package releases

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/postgres"
)

// A Store is one build's view of a namespace.
type Store struct {
	DB       postgres.Querier
	Schema   postgres.Schema
	Registry *engine.Registry
}

// An Inspection is what a database holds, and what this build would make of it.
type Inspection struct {
	shape.History
	Problems []shape.Problem

	exists   bool // the database has a schema
	inferred []example
}

// An example is an event with its shape.
type example struct {
	*event.Record
	shape *shape.Shape
}

// A Refusal is the error for a build that must not run on a database.
type Refusal struct{ Problems []shape.Problem } //nolint:errname // As in "the refusal names the field".

func (r *Refusal) Error() string {
	var text strings.Builder
	text.WriteString("this build cannot safely read the stored events:")
	for _, p := range r.Problems {
		fmt.Fprintf(&text, "\n%s: %s\nTo fix it: %s", p.Event, p.Problem, p.Fix)
	}
	return text.String()
}

// Admit fails with a [Refusal] if this build would misread the stored events, and also if it would misread a command. Like
// [Store.Inspect] it writes nothing, so call it before a migration shuts older builds out.
func (s Store) Admit(ctx context.Context) error {
	_, err := s.admit(ctx)
	return err
}

func (s Store) admit(ctx context.Context) (Inspection, error) {
	found, err := s.Inspect(ctx)
	if err == nil && len(found.Problems) > 0 {
		err = newerr.Repository(errors.CodeInvalidState, "", &Refusal{found.Problems})
	}
	if err == nil && found.exists {
		err = s.admitCommands(ctx, found.History)
	}
	return found, err
}

// Inspect judges this build against a schema of any version, or none. It only reads.
// Unless this build has started before, it also samples the events, and decodes them.
func (s Store) Inspect(ctx context.Context) (found Inspection, err error) {
	defer func() { err = postgres.Classify("read the shapes of the stored events", err) }()
	found.Problems = []shape.Problem{}
	var empty, remembers bool
	err = s.DB.QueryRow(ctx, s.Schema.SQL(`SELECT to_regclass('settle.events') IS NULL, to_regclass('settle.releases') IS NOT NULL`)).Scan(&empty, &remembers)
	if err != nil || empty {
		return found, err
	}
	found.exists = true
	if remembers {
		found.History, err = s.history(ctx)
		if err != nil {
			return found, err
		}
	}
	samples := sync.OnceValue(func() (byEvent map[shape.Event][]event.Record) {
		byEvent, err = s.sample(ctx, remembers)
		return byEvent
	})
	found.Samples = func(e shape.Event) []event.Record { return samples()[e] }
	own := s.Registry.Release()
	var decode func(event.Record) error
	if !slices.ContainsFunc(found.Releases, func(r shape.Release) bool { return r.Build == own.Build && text(&r) == text(own) }) {
		found.infer(s.Registry, samples())
		decode = func(record event.Record) error {
			_, _, err := s.Registry.DecodeEvent(record)
			return err
		}
	}
	found.Problems = found.Judge(own, decode)
	return found, err
}

// Superseded reports whether a failure is that of an event whose fields another build has stored with new types.
// What needs the event should wait for that build.
func (s Store) Superseded(ctx context.Context, failure error) (bool, error) {
	undecodable, is := errors.AsType[*engine.Undecodable](failure)
	if !is {
		return false, nil
	}
	e := undecodable.Event
	rows, _ := s.DB.Query(ctx, s.Schema.SQL(`
		SELECT shape FROM settle.event_shapes WHERE (aggregate, type, schema_version) = ($1::text, $2::text, $3::integer)`), e.Aggregate, e.Type, e.Version)
	shapes, err := pgx.CollectRows(rows, pgx.RowTo[*shape.Shape])
	if err != nil {
		return false, newerr.Storage(errors.Retryable, "read the shapes of an event", err)
	}
	reader := s.Registry.Release().Reader(e)
	return slices.ContainsFunc(shapes, func(stored *shape.Shape) bool { return !reader.Knows(stored) }), nil
}

func (s Store) history(ctx context.Context) (h shape.History, err error) {
	b := &pgx.Batch{}
	// Releases come first: once one is there, so are the shapes that it inferred.
	b.Queue(s.Schema.SQL(`SELECT declared, build, first_started_at FROM settle.releases ORDER BY last_started_at DESC`)).
		Query(postgres.CollectInto(&h.Releases, func(row pgx.CollectableRow) (r shape.Release, err error) {
			err = row.Scan(&r, &r.Build, &r.StartedAt)
			return r, err
		}))
	b.Queue(s.Schema.SQL(`
		SELECT aggregate, type, schema_version, shape, coalesce(since, 'epoch') FROM settle.event_shapes
		ORDER BY aggregate, type, schema_version, digest`)).Query(postgres.CollectInto(&h.Stored, pgx.RowToStructByPos[shape.Stored]))
	err = s.DB.SendBatch(ctx, b).Close()
	return h, err
}
