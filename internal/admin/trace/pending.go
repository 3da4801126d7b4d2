package trace

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/engine/lossless"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

const (
	maxSameDueTime    = 20_000 // scheduled messages that are searched for one with no name
	maxLaterDecisions = 1000   // of each kind, that are searched for what replaced or withdrew a timer
)

// selectOwed reads the obligations of the lanes $1 that have one of the names $2. That of a delivery is its event's version.
const selectOwed = `
	SELECT lane, name, coalesce(reason, '') FROM unnest($1::text[]) AS want (wanted) CROSS JOIN LATERAL (
		SELECT lane, reason, CASE WHEN reaction IS NULL THEN message_id ELSE split_part(message_id, '-', 2) END AS name
		FROM settle.obligations WHERE lane = wanted OFFSET 0) o
	WHERE name = ANY ($2::text[])`

// selectInOutbox gives each message the refusal that holds it up, unless the refused message has been dropped.
const selectInOutbox = `
	SELECT message_id, coalesce(h.error, ''), h.retry_at
	FROM ((SELECT * FROM settle.outbox WHERE NOT held ORDER BY id LIMIT $2::integer)
	      UNION ALL (SELECT * FROM settle.outbox WHERE held ORDER BY id LIMIT $2::integer)) o
	LEFT JOIN LATERAL (
		SELECT * FROM settle.outbox_holds WHERE key = o.hold AND EXISTS (SELECT FROM settle.outbox WHERE held AND id = outbox_id OFFSET 0) LIMIT 1) h ON true
	WHERE message_id = ANY ($1::text[])`

const (
	selectNamedTimer = `SELECT due_at FROM settle.outbox_schedule WHERE timer = $2::text AND message_id = $1::text`

	selectUnnamedTimer = `
		SELECT due_at FROM (
			SELECT * FROM settle.outbox_schedule WHERE due_at BETWEEN $2::timestamptz AND $3::timestamptz ORDER BY due_at, id LIMIT $4::integer) s
		WHERE message_id = $1::text LIMIT 1`
)

// readQueues looks for the steps that have no verdict in the obligations, the outbox and the schedule.
func (w *walk) readQueues(ctx context.Context, steps []*Step) error {
	open := slices.DeleteFunc(slices.Clone(steps), func(s *Step) bool { return s.State != "" && !s.State.Open() || s.Kind == ReadModel })
	if len(open) == 0 {
		return nil
	}
	b := postgres.NewPinnedBatch()
	w.queueOwed(b, open)
	w.queueWaits(b, open)
	unsent := slices.DeleteFunc(slices.Clone(open), func(s *Step) bool { return s.State != "" || s.sender == nil })
	if len(unsent) > 0 {
		w.queueInOutbox(b, unsent)
	}
	for _, s := range unsent {
		if s.Timer != nil {
			w.queueScheduled(b, s)
		}
	}
	return w.send(ctx, b)
}

func (w *walk) queueOwed(b *pgx.Batch, steps []*Step) {
	var lanes, names []string
	wanted := map[[2]string]*Step{}
	for _, s := range steps {
		lane, name := wire.Address{Aggregate: s.place.stream.Aggregate, Spelling: wire.EscapeID(s.place.stream.ID)}.Lane(), s.place.id
		if s.isDelivery() {
			name = strconv.FormatInt(s.place.version, 10)
		}
		lanes, names, wanted[[2]string{lane, name}] = append(lanes, lane), append(names, name), s
	}
	slices.Sort(lanes)
	var lane, name, reason string
	b.Queue(w.Schema.SQL(selectOwed), slices.Compact(lanes), names).Query(postgres.ForEach([]any{&lane, &name, &reason}, func() error {
		switch s := wanted[[2]string{lane, name}]; {
		case s == nil:
		case reason != "":
			s.leave(Waiting, reason)
		case s.State == "":
			s.leave(Owed, "")
		}
		return nil
	}))
}

const selectWaits = `
	SELECT stream, command_id, command, error, due_at FROM unnest($1::text[]) AS want (id)
	CROSS JOIN LATERAL (SELECT * FROM settle.waits WHERE aggregate_id = want.id OFFSET 0) w`

// queueWaits reads what the consumers say of the commands that wait. The journal has no row for a try that spent no attempt.
func (w *walk) queueWaits(b *pgx.Batch, steps []*Step) {
	wanted := map[place]*Step{}
	for _, s := range steps {
		wanted[s.place] = s
	}
	var (
		stream, id, command, reason string
		due                         time.Time
	)
	b.Queue(w.Schema.SQL(selectWaits), aggregateIDs(steps)).Query(postgres.ForEach([]any{&stream, &id, &command, &reason, &due}, func() error {
		key := journal.Key{Stream: event.ParseStreamID(stream), CommandID: id}
		if s := wanted[placeOf(start{key: key})]; s != nil {
			s.leave(Waiting, reason)
			s.Name, s.ID, s.NextTry = cmp.Or(s.Name, command), id, due.UTC()
		}
		return nil
	}))
}

// aggregateIDs lists once the id of each aggregate that a step is for, or that has sent it to a topic.
func aggregateIDs(steps []*Step) []string {
	ids := postgres.Column(steps, func(s **Step) string {
		if (*s).Kind == Message {
			return (*s).sender.stream.ID
		}
		return (*s).Stream.ID
	})
	slices.Sort(ids)
	return slices.Compact(ids)
}

const selectActions = `
	SELECT message_id, action, actor, acted_at, note FROM unnest($1::text[]) AS want (aggregate)
	CROSS JOIN LATERAL (SELECT * FROM settle.operator_actions WHERE aggregate_id = want.aggregate OFFSET 0) a
	WHERE message_id = ANY ($2::text[]) ORDER BY a.id`

// readActions adds what operators have done to the steps' timers, waits and held messages.
func (w *walk) readActions(ctx context.Context, steps []*Step) error {
	wanted := map[string]*Step{}
	for _, s := range steps {
		if s.ID != "" {
			wanted[s.ID] = s
		}
	}
	b := postgres.NewPinnedBatch()
	var (
		id string
		a  Action
	)
	b.Queue(w.Schema.SQL(selectActions), aggregateIDs(steps), slices.AppendSeq([]string{}, maps.Keys(wanted))).Query(postgres.ForEach([]any{&id, &a.Action, &a.Actor, &a.Time, &a.Note}, func() error {
		s := wanted[id]
		a.Time = a.Time.UTC()
		s.Actions = append(s.Actions[max(len(s.Actions)-maxDecisions+1, 0):], a)
		switch verb := action.Verb(a.Action); {
		case verb == action.FireTimer && s.Timer != nil:
			s.Timer.Fired = true
		case verb == action.CancelTimer && s.State == "":
			s.State = Cancelled
		case verb == action.DropMessage && s.State == "":
			s.State = Dropped
		}
		return nil
	}))
	return w.send(ctx, b)
}

// leave gives a step a state that it can have only after any timer has fired.
func (s *Step) leave(state State, reason string) {
	s.State, s.Reason = state, reason
	if s.Timer != nil {
		s.Timer.Fired = true
	}
}

func (w *walk) queueInOutbox(b *pgx.Batch, steps []*Step) {
	wanted := map[string]*Step{}
	for _, s := range steps {
		wanted[s.ID] = s
	}
	var (
		id, reason string
		retryAt    *time.Time
	)
	b.Queue(w.Schema.SQL(selectInOutbox), postgres.Column(steps, func(s **Step) string { return (*s).ID }), maxQueuedSearch).Query(postgres.ForEach([]any{&id, &reason, &retryAt}, func() error {
		s := wanted[id]
		if reason == "" { // also under a hold, if its key is draining
			s.leave(InOutbox, "")
			return nil
		}
		s.leave(Held, reason)
		if retryAt != nil {
			s.NextTry = retryAt.UTC()
		}
		return nil
	}))
}

func (w *walk) queueScheduled(b *pgx.Batch, s *Step) {
	sql, args := selectNamedTimer, []any{s.ID, fmt.Sprintf("%q %s", s.sender.stream, s.Timer.Name)}
	if s.Timer.Name == "" {
		sql, args = selectUnnamedTimer, []any{s.ID, s.Timer.DueAt, s.latestDue(), maxSameDueTime}
	}
	var due time.Time
	b.Queue(w.Schema.SQL(sql), args...).Query(postgres.ForEach([]any{&due}, func() error {
		s.State, s.Timer.DueAt = Scheduled, due.UTC()
		return nil
	}))
}

// latestDue bounds the time under which a step's timer is stored. One that had passed at the commit is stored as the time of the commit.
func (s *Step) latestDue() time.Time {
	return slices.MaxFunc([]time.Time{s.Timer.DueAt, s.SentAt.Add(time.Minute)}, time.Time.Compare)
}

// These say whether [selectInOutbox], [selectUnnamedTimer] and [selectNextMention] stop
// short of rows that matter. For the last, those are the decisions up to the time $5.
const (
	selectOutboxCut = `
		SELECT EXISTS (SELECT FROM settle.outbox WHERE NOT held OFFSET $1::integer) OR EXISTS (SELECT FROM settle.outbox WHERE held OFFSET $1::integer)`

	selectScheduleCut = `SELECT EXISTS (SELECT FROM settle.outbox_schedule WHERE due_at BETWEEN $1::timestamptz AND $2::timestamptz OFFSET $3::integer)`

	selectMentionsCut = `
		SELECT coalesce(least(
			(SELECT decided_at FROM settle.journal WHERE stream = $1::text AND appended = 0 AND seq > $2::bigint ORDER BY seq OFFSET $4::integer LIMIT 1),
			(SELECT recorded_at FROM settle.events WHERE stream = $1::text AND version > $3::bigint ORDER BY version OFFSET $4::integer LIMIT 1)
		) <= $5::timestamptz, false)`
)

// queueDoubts finds the steps that a search may have missed, and gives the reason for each.
func (w *walk) queueDoubts(b *pgx.Batch, steps []*Step) map[*Step]string {
	doubts := map[*Step]string{}
	ask := func(about []*Step, reason, sql string, args ...any) {
		var cut bool
		b.Queue(w.Schema.SQL(sql), args...).Query(postgres.ForEach([]any{&cut}, func() error {
			if cut {
				for _, s := range about {
					doubts[s] = reason
				}
			}
			return nil
		}))
	}
	ask(steps, "it may still await the relay: the outbox is too long to search", selectOutboxCut, maxQueuedSearch)
	for _, s := range steps {
		switch {
		case s.Timer == nil || s.Timer.Fired:
		case s.Timer.Name == "":
			ask([]*Step{s}, "it may still be scheduled: too many timers are due at its time to search them",
				selectScheduleCut, s.Timer.DueAt, s.latestDue(), maxSameDueTime)
		case s.Kind == Message:
			ask([]*Step{s}, "it may have been replaced or withdrawn: its aggregate has too many later decisions to search",
				selectMentionsCut, s.sender.stream.String(), s.sender.seq, s.sender.version, maxLaterDecisions, s.Timer.DueAt)
		}
	}
	return doubts
}

// selectNextMention reads the first decision of the stream $1 after the number $2 whose detail has the text $4 or $5.
// It looks among those that appended no event, and among those of the events after the version $3.
var selectNextMention = `
	SELECT ` + briefColumns + ` FROM (
		(SELECT * FROM (SELECT * FROM settle.journal WHERE stream = $1::text AND appended = 0 AND seq > $2::bigint ORDER BY seq LIMIT $6::integer) later
		 WHERE strpos(detail::text, $4::text) + strpos(detail::text, $5::text) > 0 ORDER BY seq LIMIT 1)
		UNION ALL
		(SELECT later.* FROM (
			SELECT version, command_id FROM settle.events WHERE stream = $1::text AND version > $3::bigint ORDER BY version LIMIT $6::integer) e
		 CROSS JOIN LATERAL (SELECT * FROM settle.journal WHERE stream = $1::text AND command_id = e.command_id AND seq > $2::bigint OFFSET 0) later
		 WHERE strpos(detail::text, $4::text) + strpos(detail::text, $5::text) > 0 ORDER BY e.version LIMIT 1)) j
	ORDER BY j.seq LIMIT 1`

// explainMissing gives a state to the commands and messages that are in no queue and have no decision.
func (w *walk) explainMissing(ctx context.Context, steps []*Step) error {
	missing := slices.DeleteFunc(slices.Clone(steps), func(s *Step) bool { return s.State != "" || s.isDelivery() })
	if len(missing) == 0 {
		return nil
	}
	b := postgres.NewPinnedBatch()
	doubts := w.queueDoubts(b, missing)
	for _, s := range missing {
		if s.Timer != nil && s.Timer.Name != "" && !s.Timer.Fired {
			plain, escaped := encodings(s.Timer.Name)
			w.queueEntries(b, func(e *journal.Entry) { w.endTimer(s, e, doubts[s] != "") }, selectNextMention, s.sender.stream.String(), s.sender.seq, s.sender.version,
				`"timer":`+plain, `"timer":`+escaped, maxLaterDecisions)
		}
	}
	if err := w.send(ctx, b); err != nil {
		return err
	}
	for _, s := range missing {
		early := s.Timer != nil && !s.Timer.Fired && s.Timer.DueAt.After(time.Now())
		switch {
		case s.State != "":
		case early && s.Timer.Name == "": // too many are due at its time to find it, and no handler can withdraw it
			s.State = Scheduled
		case doubts[s] != "" && !early:
			s.State, s.Reason = Unknown, doubts[s]
		case s.Kind == Message && !early:
			s.leave(Published, "")
		case s.Timer != nil && s.Timer.Name != "":
			s.State, s.Reason = NoRecord, "it is no longer scheduled, and the decision that ended it was not found"
		default:
			s.State, s.Reason = NoRecord, "PostgreSQL has nothing of it: the journal may have been pruned, or it is still in NATS from before an upgrade"
		}
	}
	return nil
}

// endTimer takes the next decision that names a step's timer. One that was due by then may have fired
// unseen, if it is in doubt or is a message to a topic, which leaves no record.
func (w *walk) endTimer(s *Step, e *journal.Entry, inDoubt bool) {
	for _, m := range e.Messages {
		if m.Timer != s.Timer.Name || (inDoubt || s.Kind == Message) && e.Time.After(s.Timer.DueAt) {
			continue
		}
		s.State, s.Timer.By = Replaced, new(w.linkTo(e))
		if m.Cancel {
			s.State = Withdrawn
		}
	}
}

// encodings returns text as JSON in two ways. The consumer writes a decision without escapes for HTML, and an erasure with them.
func encodings(text string) (string, string) {
	plain, _ := lossless.Marshal(text) // a string always encodes
	escaped, _ := json.Marshal(text)
	return string(plain), string(escaped)
}
