// Package timers lists the scheduled messages, and fires or cancels them.
//
// A timer that is replaced gets a new id, and one that fires leaves the schedule. Changes go by
// id and lock the row, so each does all that its record says, or finds that the timer has gone.
package timers

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/wire"
)

// A Service works on one namespace's schedule.
type Service action.Store

// A Timer is a scheduled message: a command, or a message to a topic.
type Timer struct {
	ID    int64     `json:"id"`
	DueAt time.Time `json:"due_at"`
	Name  string    `json:"name,omitempty"`   // by which it can be replaced or withdrawn
	SetBy string    `json:"set_by,omitempty"` // the stream that gave it that name

	// Aggregate and AggregateID are the receiver of a command, and the sender of any other message.
	Aggregate   string `json:"aggregate,omitempty"`
	AggregateID string `json:"aggregate_id,omitempty"`
	Command     string `json:"command,omitempty"`
	Topic       string `json:"topic"`
	MessageID   string `json:"message_id"` // a command's id
}

// Sends returns the name of the command, or else the topic.
func (t Timer) Sends() string {
	if t.Command != "" {
		return t.Command
	}
	return t.Topic
}

// Identify implements [action.Item].
func (t Timer) Identify() (int64, action.Subject) {
	target := fmt.Sprintf("%s, due at %s", t.Sends(), t.DueAt.Format(time.RFC3339))
	if t.Name != "" {
		target = t.Name + ": " + target
	}
	return t.ID, action.Subject{Aggregate: t.Aggregate, AggregateID: t.AggregateID, MessageID: t.MessageID, Target: target}
}

const columns = `id, due_at AT TIME ZONE 'UTC', coalesce(timer, ''), topic, key, message_id`

func (s Service) scan(row pgx.CollectableRow) (t Timer, err error) {
	var key string
	err = row.Scan(&t.ID, &t.DueAt, &t.Name, &t.Topic, &key, &t.MessageID)
	if owner, err := strconv.QuotedPrefix(t.Name); err == nil && strings.HasPrefix(t.Name, owner+" ") && owner[0] == '"' {
		t.SetBy, _ = strconv.Unquote(owner) // QuotedPrefix has checked it
		t.Name = t.Name[len(owner)+1:]
	}
	if strings.HasPrefix(t.Topic, s.commandPrefix()) {
		address := s.Namespace.ParseAddress(t.Topic)
		t.Aggregate, t.AggregateID, t.Command = address.Aggregate, wire.UnescapeID(address.Spelling), address.Command
		if wire.CheckID("", t.AggregateID) != nil {
			t.AggregateID = address.Spelling
		}
	} else if sender := event.ParseStreamID(key); sender.Validate() == nil {
		t.Aggregate, t.AggregateID = sender.Aggregate, sender.ID
	}
	return t, err
}

func (s Service) commandPrefix() string { return string(s.Namespace) + ".cmd." }

// A Filter chooses timers. An empty field matches any.
type Filter struct {
	IDs []int64

	// Aggregate and AggregateID match those of a [Timer]. Together they also match
	// the named timers that this aggregate, or a reaction to it, has set for others.
	Aggregate, AggregateID string

	Name, Command string
	DueBefore     time.Time
}

// Narrowed reports whether the filter has any condition.
func (f Filter) Narrowed() bool {
	return len(f.IDs) > 0 || f.Aggregate+f.AggregateID+f.Name+f.Command != "" || !f.DueBefore.IsZero()
}

// matching finds the timers of a filter. A handler's timer is stored under its quoted stream, a space and its name.
const matching = `
	FROM settle.outbox_schedule WHERE (cardinality(@ids::bigint[]) = 0 OR id = ANY (@ids::bigint[]))
	AND (@before::timestamptz IS NULL OR due_at < @before::timestamptz)
	AND (@command::text = '' OR starts_with(topic, @prefix::text) AND split_part(topic, '.', 4) = @command::text)
	AND (@name::text = '' OR right(timer, length(@name::text)) = @name::text AND regexp_replace(timer, @owner_pattern::text, '') = @name::text)
	AND (@aggregate::text || @id::text = ''
		OR CASE WHEN starts_with(topic, @prefix::text)
			THEN @aggregate::text IN ('', split_part(topic, '.', 3)) AND (@id::text = '' OR topic = concat_ws('.',
				rtrim(@prefix::text, '.'), split_part(topic, '.', 3), split_part(topic, '.', 4), @spelling::text))
			ELSE strpos(key, '/') > 1 AND @aggregate::text IN ('', split_part(key, '/', 1)) AND @id::text IN ('', substr(key, strpos(key, '/') + 1)) END
		OR @owner::text <> '' AND strpos(timer, @owner::text) > 0 AND (starts_with(timer, '"' || @owner::text) OR EXISTS (
			SELECT FROM settle.subscriptions WHERE starts_with(timer, '"' || name || '-on-' || @owner::text))))`

func (s Service) args(f Filter) (pgx.NamedArgs, error) {
	args := pgx.NamedArgs{
		"ids": append([]int64{}, f.IDs...), "before": (*time.Time)(nil), "command": f.Command, "name": f.Name, "prefix": s.commandPrefix(),
		"aggregate": f.Aggregate, "id": f.AggregateID, "spelling": wire.EscapeID(f.AggregateID), "owner": "", "owner_pattern": `^"([^"\\]|\\.)*" `,
	}
	if !f.DueBefore.IsZero() {
		args["before"] = f.DueBefore
	}
	if f.Aggregate != "" && f.AggregateID != "" {
		args["owner"] = strconv.Quote(event.StreamID{Aggregate: f.Aggregate, ID: f.AggregateID}.String())[1:] + " "
	}
	return args, action.CheckText("a filter", f.Aggregate, f.AggregateID, f.Name, f.Command)
}

// A Listing is a page of timers, soonest first.
type Listing struct {
	Timers []Timer `json:"timers"`
	Next   string  `json:"next,omitempty"` // the cursor of the next page
}

// List returns the timers after a cursor, or with "" the soonest.
func (s Service) List(ctx context.Context, f Filter, cursor string, limit int) (Listing, error) {
	args, err := s.args(f)
	if err != nil {
		return Listing{}, err
	}
	var micros, id int64
	if _, err := fmt.Sscanf(cursor+";", "%d-%d;", &micros, &id); err != nil && cursor != "" {
		return Listing{}, errors.Invalid("the cursor is not one that a list of timers has given")
	}
	args["after"], args["after_id"], args["limit"] = time.UnixMicro(micros), id, limit+1
	found, err := action.Query(ctx, action.Store(s), "list the timers", s.scan,
		`SELECT `+columns+matching+` AND (due_at, id) > (@after::timestamptz, @after_id::bigint) ORDER BY due_at, id LIMIT @limit::integer`, args)
	if len(found) <= limit {
		return Listing{Timers: found}, err
	}
	last := found[limit-1]
	return Listing{Timers: found[:limit], Next: fmt.Sprintf("%d-%d", last.DueAt.UnixMicro(), last.ID)}, err
}

// Plan finds the timers that a filter matches now.
func (s Service) Plan(ctx context.Context, f Filter) (plan action.Plan[Timer], err error) {
	args, err := s.args(f)
	if err != nil {
		return plan, err
	}
	ids, err := action.Query(ctx, action.Store(s), "choose the timers", pgx.RowTo[int64], `SELECT id `+matching+` ORDER BY due_at, id`, args)
	first := Listing{Timers: []Timer{}}
	if err == nil && len(ids) > 0 {
		first, err = s.List(ctx, Filter{IDs: ids[:min(len(ids), action.Shown)]}, "", action.Shown)
	}
	return action.NewPlan(f.IDs, ids, first.Timers), err
}

const taken = `WITH taken AS (DELETE FROM settle.outbox_schedule WHERE id = ANY ($1::bigint[]) RETURNING *)`

// Fire moves timers to the outbox, as if they had fallen due. No handler can withdraw them after that.
func (s Service) Fire(ctx context.Context, plan action.Plan[Timer], by action.By) (action.Result[Timer], error) {
	return action.Change[Timer]{
		Verb: action.FireTimer, Scan: s.scan, Statement: taken + `,
		moved AS (
			INSERT INTO settle.outbox (message_id, topic, key, headers, body) SELECT message_id, topic, key, headers, body FROM taken ORDER BY due_at, id)
		SELECT ` + columns + ` FROM taken ORDER BY due_at, id`,
	}.Apply(ctx, action.Store(s), plan, by)
}

// Cancel deletes timers. Their aggregates are not told.
func (s Service) Cancel(ctx context.Context, plan action.Plan[Timer], by action.By) (action.Result[Timer], error) {
	return action.Change[Timer]{Verb: action.CancelTimer, Scan: s.scan, Statement: taken + ` SELECT ` + columns + ` FROM taken ORDER BY due_at, id`}.
		Apply(ctx, action.Store(s), plan, by)
}
