package trace

import (
	"context"
	"fmt"
	"slices"

	"github.com/google/uuid"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// maxSenders bounds the search among decisions that have one id, which may be used in many aggregates.
const maxSenders = 20_000

// A cause is what led to a step.
type cause struct {
	start
	link *Link  // nil if there is none, or it cannot be found
	note string // why it cannot be found
}

func (w *walk) decisionCause(e *journal.Entry) cause {
	return cause{start: start{key: e.Key}, link: new(w.linkTo(e))}
}

func eventCause(record *event.Record) cause {
	return cause{start: start{record: record}, link: new(eventLink(record))}
}

// climb returns the root above a start, with no effects yet. Producers choose their causation
// ids, so causes can form a circle.
func (w *walk) climb(ctx context.Context, from start) (*Step, error) {
	met := map[place]bool{}
	for {
		at := placeOf(from)
		met[at], w.path[at] = true, true
		above, err := w.causeOf(ctx, from)
		if err != nil {
			return nil, err
		}
		if above.link != nil && !met[placeOf(above.start)] && len(met) <= maxClimb && !w.seen[at] {
			from = above.start
			continue
		}
		root := w.stepAt(at)
		root.Origin, root.Above = above.note, above.link
		return root, nil
	}
}

func (w *walk) causeOf(ctx context.Context, s start) (cause, error) {
	if s.record != nil {
		return w.writerOf(ctx, s.record)
	}
	if _, isDelivery := deliveredVersion(s.key); isDelivery {
		return w.causeOfDelivery(ctx, s.key)
	}
	first, err := w.firstDecision(ctx, s.key)
	if first == nil {
		return cause{}, err
	}
	if id := correlationOf(first); id != "" {
		if _, err := w.correlated(ctx, id); err != nil {
			return cause{}, err
		}
	}
	return w.causeOfDecision(ctx, first)
}

func (w *walk) causeOfDelivery(ctx context.Context, key journal.Key) (cause, error) {
	record, err := w.deliveredEvent(ctx, key)
	if record == nil {
		return cause{note: "its event is not in PostgreSQL"}, err
	}
	return eventCause(record), nil
}

func (w *walk) writerOf(ctx context.Context, record *event.Record) (cause, error) {
	writers, err := journal.FindWriters(ctx, w.db, w.Schema, record.Stream, []event.Record{*record})
	switch i := slices.IndexFunc(writers, func(e journal.Entry) bool { return e.Wrote(record) }); {
	case err != nil:
		return cause{}, err
	case i >= 0:
		return w.decisionCause(&writers[i]), nil
	case record.Imported:
		return cause{note: "it was imported"}, nil
	case record.CommandID == "":
		return cause{note: "no command wrote it"}, nil
	}
	return cause{note: fmt.Sprintf("its command %q is not in the journal, which may have been pruned", record.CommandID)}, nil
}

func (w *walk) firstDecision(ctx context.Context, key journal.Key) (first *journal.Entry, err error) {
	b := postgres.NewPinnedBatch()
	w.queueEntries(b, func(e *journal.Entry) { first = e }, `
		SELECT `+briefColumns+` FROM settle.journal j WHERE stream = $1::text AND command_id = $2::text ORDER BY n LIMIT 1`,
		key.Stream.String(), key.CommandID)
	err = w.send(ctx, b)
	return first, err
}

func (w *walk) causeOfDecision(ctx context.Context, e *journal.Entry) (cause, error) {
	if _, isDelivery := deliveredVersion(e.Key); isDelivery {
		return w.causeOfDelivery(ctx, e.Key)
	}
	if e.Redrive != uuid.Nil {
		if from, err := w.redrivenFrom(ctx, e); err != nil || from.link != nil {
			return from, err
		}
	}
	id := e.Headers[wire.HeaderCausationID]
	switch {
	case id == "":
		return cause{}, nil
	case isProduced(e):
		return w.declaredCause(ctx, e, id)
	}
	sender, err := w.senderOf(ctx, e.CommandID, e.Headers, e.Seq)
	if sender == nil {
		return cause{note: fmt.Sprintf("its cause %q is not in the journal, which may have been pruned", id)}, err
	}
	return w.decisionCause(sender), nil
}

// redrivenFrom returns the command that a redrive has turned into e, with another address or id.
func (w *walk) redrivenFrom(ctx context.Context, e *journal.Entry) (from cause, err error) {
	b := postgres.NewPinnedBatch()
	w.queueEntries(b, func(last *journal.Entry) {
		if last.Key != e.Key && last.Seq < e.Seq {
			from = w.decisionCause(last)
		}
	}, `SELECT `+briefColumns+` FROM settle.dead_letter_actions a CROSS JOIN LATERAL (
			SELECT * FROM settle.journal WHERE stream = a.from_stream AND command_id = a.from_journal_id ORDER BY n LIMIT 1) j
		WHERE a.token = $1::text::uuid`, e.Redrive.String())
	err = w.send(ctx, b)
	return from, err
}

// selectSender reads the latest decision under a key, before the number $2, whose detail has the text $3.
func selectSender(key string) string {
	return `SELECT ` + briefColumns + ` FROM (
			SELECT * FROM settle.journal WHERE settle.is_correlated(detail) AND ` + key + ` = hashtextextended($1::text, 0) AND seq < $2::bigint
			ORDER BY seq DESC LIMIT $4::integer) j
		WHERE strpos(j.detail::text, $3::text) > 0 ORDER BY j.seq DESC LIMIT 1`
}

// senderOf returns the decision that sent a message, or nil. A handler may have given
// the message another causation id, and the correlation id is then the way.
func (w *walk) senderOf(ctx context.Context, messageID string, headers map[string]string, before int64) (sender *journal.Entry, err error) {
	for _, way := range [][2]string{{causeKey, headers[wire.HeaderCausationID]}, {correlationKey, spellings(headers[wire.HeaderCorrelationID])[0]}} {
		b := postgres.NewPinnedBatch()
		w.queueEntries(b, func(e *journal.Entry) {
			for i := range e.Messages {
				if e.Messages[i].ID == messageID {
					sender = e
				}
			}
		}, selectSender(way[0]), way[1], before, `{"id":"`+messageID+`"`, maxSenders)
		if err := w.send(ctx, b); err != nil || sender != nil {
			return sender, err
		}
	}
	return nil, nil //nolint:nilnil // The journal does not have it.
}

// declaredCause finds the command or event that a producer has named as the cause of e, among those with its correlation id.
func (w *walk) declaredCause(ctx context.Context, e *journal.Entry, id string) (found cause, err error) {
	found.note = fmt.Sprintf("its producer gave the causation id %q", id)
	correlation := e.Headers[wire.HeaderCorrelationID]
	if correlation == "" {
		return found, nil
	}
	members, err := w.correlated(ctx, correlation)
	if err != nil {
		return found, err
	}
	if !slices.ContainsFunc(w.declared[id], func(m member) bool { return m.Key == e.Key }) { // it may be beyond the first members
		w.declared[id] = append(w.declared[id], member{Key: e.Key})
	}
	var appended []journal.Read
	for _, m := range members {
		if m.CommandID == id && m.Key != e.Key {
			first, err := w.firstDecision(ctx, m.Key)
			if first != nil {
				found = w.decisionCause(first)
			}
			return found, err
		}
		appended = append(appended, m.reads...)
	}
	if !isUUID(id) {
		return found, nil
	}
	return w.eventAmong(ctx, id, appended, found)
}

// eventAmong returns the event with an id among those that some decisions appended, or else the fallback.
func (w *walk) eventAmong(ctx context.Context, id string, appended []journal.Read, fallback cause) (cause, error) {
	records, err := postgres.Select(ctx, w.db, "look for an event", scanEventPlace, w.Schema.SQL(`
		SELECT e.* FROM unnest($1::text[], $2::bigint[], $3::bigint[]) AS want (stream, after, appended)
		CROSS JOIN LATERAL (
			SELECT stream, version FROM settle.events
			WHERE stream = want.stream AND version > want.after AND version <= want.after + want.appended AND id = $4::text::uuid OFFSET 0) e
		LIMIT 1`),
		postgres.Column(appended, func(r *journal.Read) string { return r.Stream.String() }),
		postgres.Column(appended, func(r *journal.Read) int64 { return r.Version }),
		postgres.Column(appended, func(r *journal.Read) int64 { return int64(r.Appended) }), id)
	if err != nil || len(records) == 0 {
		return fallback, err
	}
	err = eventlog.Load(ctx, w.db, w.Schema, records, 0)
	return eventCause(records[0]), err
}
