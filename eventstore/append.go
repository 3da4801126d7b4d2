package eventstore

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

const opAppend = "append events"

// A Write is one stream's part of an append.
type Write struct {
	Stream event.StreamID

	// ExpectedVersion is the version that the stream must have: the number of
	// its events, so 0 for a new stream.
	ExpectedVersion int64

	// Events need only Type and Data. Append sets Stream and Version, and
	// fills in ID, Time and SchemaVersion if they are zero. With no events, the
	// Write only requires the version, which guards a decision that read the
	// stream against one that changes it.
	Events []event.Record
}

// Append adds events to any number of streams, and returns them as stored. The
// streams stay locked until tx ends.
//
// If a stream is not at its expected version, Append returns a
// concurrent_write error and adds nothing, and tx is still usable. So it is
// after a Write is refused as invalid, or because an inline read model handles
// one of its events. After any other error, roll tx back.
func (s *Store) Append(ctx context.Context, tx pgx.Tx, writes ...Write) ([]event.Record, error) {
	moves, events, err := s.prepare(writes)
	if err != nil || len(moves) == 0 {
		return nil, err
	}
	if err := s.checkNoInlineModel(ctx, tx, events); err != nil {
		return nil, err
	}
	var conflict error
	lock := &pgx.Batch{}
	eventsql.QueueMoves(lock, s.schema, moves, func(stream event.StreamID, version int64) {
		conflict = newerr.Repository(errors.CodeConcurrentWrite, opAppend,
			fmt.Errorf("stream %q is at version %d, which is not the expected one", stream, version))
	})
	if err := tx.SendBatch(ctx, lock).Close(); err != nil {
		return nil, postgres.Classify(opAppend, err)
	}

	finish := &pgx.Batch{}
	if conflict == nil {
		eventsql.QueueEvents(finish, s.schema, events)
	} else {
		for i := range moves {
			moves[i].By = -moves[i].By
		}
		eventsql.QueueMoves(finish, s.schema, moves, func(event.StreamID, int64) {})
		events = nil
	}
	if err := tx.SendBatch(ctx, finish).Close(); err != nil {
		return nil, postgres.Classify(opAppend, err)
	}
	return events, conflict
}

func (s *Store) prepare(writes []Write) (moves []eventsql.Move, events []event.Record, err error) {
	now := time.Now()
	seen := make(map[event.StreamID]bool, len(writes))
	for _, w := range writes {
		if err := w.Stream.Validate(); err != nil {
			return nil, nil, err
		}
		if seen[w.Stream] {
			return nil, nil, newerr.Repository(errors.CodeDuplicateInBatch, opAppend, fmt.Errorf("stream %q is named twice", w.Stream))
		}
		if w.ExpectedVersion < 0 {
			return nil, nil, newerr.Repository(errors.CodeInvalidState, opAppend,
				fmt.Errorf("stream %q cannot be at version %d", w.Stream, w.ExpectedVersion))
		}
		seen[w.Stream] = true
		moves = append(moves, eventsql.Move{Stream: w.Stream, From: w.ExpectedVersion, By: int64(len(w.Events))})
		for i, e := range w.Events {
			if err := s.check(&e); err != nil {
				return nil, nil, err
			}
			e.Stream, e.Version = w.Stream, w.ExpectedVersion+int64(i)+1
			e.SchemaVersion = max(e.SchemaVersion, 1)
			e.Time = cmp.Or(e.Time, now).UTC().Truncate(time.Microsecond)
			if e.ID == uuid.Nil {
				e.ID = uuid.New()
			}
			events = append(events, e)
		}
	}
	return moves, events, nil
}

// check refuses what PostgreSQL could not store or NATS could not carry.
func (s *Store) check(e *event.Record) error {
	if err := wire.CheckName("event type", e.Type); err != nil {
		return err
	}
	if len(e.Data) > s.maxBytes {
		return newerr.HandlerAt(errors.StageExecution, errors.CodeTooLarge,
			fmt.Errorf("event %s is %d bytes, and the limit is %d", e.Type, len(e.Data), s.maxBytes))
	}
	if !utf8.Valid(e.Data) || !json.Valid(e.Data) {
		return newerr.Repository(errors.CodeEncoding, opAppend, fmt.Errorf("the data of event %s is not valid JSON", e.Type))
	}
	for _, text := range []string{e.CommandID, e.CorrelationID, e.CausationID, e.Traceparent} {
		if err := wire.CheckID("event metadata", text); text != "" && err != nil {
			return err
		}
	}
	return nil
}
