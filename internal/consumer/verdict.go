package consumer

import (
	"context"
	"encoding/json"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// sendVerdicts answers the producers that asked for their commands' verdicts.
func (b *batch) sendVerdicts(ctx context.Context, steps []*step) {
	var duplicates []*step
	for _, s := range steps {
		switch {
		case s.command.replyTo == "" || !s.acks():
		case s.kind == stepDecide:
			b.reply(s, s.decision.Events)
		case s.kind == stepDuplicate:
			duplicates = append(duplicates, s)
		}
	}
	if len(duplicates) == 0 {
		return
	}
	if err := b.replyToDuplicates(ctx, duplicates); err != nil {
		b.Logger.Debug("cannot answer resent commands", "error", err)
	}
}

// replyToDuplicates reads the events of stored verdicts. Most fit in one bulk
// read, and the rest are read one command at a time.
func (b *batch) replyToDuplicates(ctx context.Context, steps []*step) error {
	var ranges []eventsql.Range
	for _, s := range steps {
		for _, read := range s.entry.Reads() {
			ranges = append(ranges, eventsql.Range{Stream: read.Stream, After: read.Version, Through: read.Version + int64(read.Appended)})
		}
	}
	shares := max(len(ranges), 1)
	statements := postgres.NewPinnedBatch()
	pages := eventsql.QueueRead(statements, b.db.schema, ranges, eventsql.Limit{Events: bulkReadEvents/shares + 1, Bytes: bulkReadBytes / shares, Strict: true})
	if err := b.db.send(ctx, "load the events of verdicts", statements); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	for _, s := range steps {
		var events []event.Record
		for range s.entry.Reads() {
			page, rest := pages[0], ranges[0]
			pages, ranges = pages[1:], ranges[1:]
			events = append(events, page.Events...)
			if !page.More {
				continue
			}
			rest.After += int64(len(page.Events))
			for more, err := range eventsql.Events(ctx, b.Pool, b.db.schema, rest) {
				if err != nil {
					return err
				}
				events = append(events, more...)
			}
		}
		b.reply(s, events)
	}
	return nil
}

func (b *batch) reply(s *step, events []event.Record) {
	e := &s.entry
	verdict := wire.Verdict{
		CommandID: s.command.givenID, Outcome: string(e.Outcome), Duplicate: s.kind == stepDuplicate,
		Aggregate: e.Stream.Aggregate, AggregateID: e.Stream.ID, Version: max(e.Version, 0) + int64(e.Appended),
		Events: postgres.Column(events, func(e *event.Record) wire.VerdictEvent {
			return wire.VerdictEvent{Aggregate: e.Stream.Aggregate, AggregateID: e.Stream.ID, Version: e.Version, Type: e.Type, Data: e.Data}
		}),
	}
	if f := e.Failure; f != nil {
		verdict.Error = &wire.VerdictError{Code: f.Code, Class: f.Class, Stage: f.Stage, Message: f.Message}
	}
	// A verdict that does not fit loses its events' data, then half its events
	// at a time. The stream has them all.
	for stripped := false; ; stripped = true {
		data, err := json.Marshal(verdict)
		if err == nil && len(data) <= b.maxPayload || len(verdict.Events) == 0 {
			b.publish(s.command.replyTo, data)
			return
		}
		if stripped {
			verdict.Events = verdict.Events[:len(verdict.Events)/2]
		}
		for i := range verdict.Events {
			verdict.Events[i].Data = nil
		}
	}
}
