// Package holds lists the outbox's messages that have been refused, and retries or drops them.
// Each is the first of its key, and holds up the rest.
package holds

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
)

// A Service works on one namespace's outbox.
type Service action.Store

// The states of a [Message].
const (
	Held     = "held"      // the relay keeps trying it
	SetAside = "set_aside" // it waits for an operator
)

// A Message is one that the relay could not publish.
type Message struct {
	ID        int64      `json:"id"`
	State     string     `json:"state"`
	Topic     string     `json:"topic"`
	Key       string     `json:"key"`
	MessageID string     `json:"message_id"`
	Bytes     int        `json:"bytes"`
	Since     time.Time  `json:"since"`
	Attempts  int        `json:"attempts"`
	NextTry   *time.Time `json:"next_try"` // nil if it is set aside
	Error     string     `json:"error"`
	Behind    int64      `json:"behind"` // later messages of its key
}

// Identify implements [action.Item].
func (m Message) Identify() (int64, action.Subject) {
	subject := action.Subject{MessageID: m.MessageID, Target: fmt.Sprintf("message %d to %s, of %d bytes", m.ID, m.Topic, m.Bytes)}
	if stream := event.ParseStreamID(m.Key); stream.Validate() == nil {
		subject.Aggregate, subject.AggregateID = stream.Aggregate, stream.ID
	}
	return m.ID, subject
}

const (
	state   = `CASE WHEN h.retry_at IS NULL THEN '` + SetAside + `' ELSE '` + Held + `' END`
	columns = `
		o.id, ` + state + `, o.topic, o.key, o.message_id, octet_length(o.body), o.created_at AT TIME ZONE 'UTC', h.attempts,
		h.retry_at AT TIME ZONE 'UTC', h.error, (SELECT count(*) FROM settle.outbox l WHERE l.held AND l.hold = h.key AND l.id > o.id)`

	// firsts leaves out a hold with no error: its key is draining, and its first message has not been refused.
	firsts = ` FROM settle.outbox o JOIN settle.outbox_holds h ON h.key = o.hold AND h.outbox_id = o.id WHERE o.held AND h.error <> ''`

	matching = firsts + `
		AND (cardinality(@ids::bigint[]) = 0 OR o.id = ANY (@ids::bigint[]))
		AND @topic::text IN ('', o.topic) AND @key::text IN ('', o.key) AND @state::text IN ('', ` + state + `)`
)

// A Filter chooses messages. An empty field matches any.
type Filter struct {
	IDs   []int64 `json:"ids"`
	Topic string  `json:"topic"`
	Key   string  `json:"key"`
	State string  `json:"state"`
}

// Narrowed reports whether the filter has any condition.
func (f Filter) Narrowed() bool { return len(f.IDs) > 0 || f.Topic+f.Key+f.State != "" }

func (f Filter) args() (pgx.NamedArgs, error) {
	if f.State != "" && f.State != Held && f.State != SetAside {
		return nil, errors.Invalid("the state must be %s or %s, not %.40q", Held, SetAside, f.State)
	}
	return pgx.NamedArgs{"ids": append([]int64{}, f.IDs...), "topic": f.Topic, "key": f.Key, "state": f.State}, action.CheckText("a filter", f.Topic, f.Key)
}

// A Listing is a page of messages, oldest first.
type Listing struct {
	Messages []Message `json:"messages"`
	Next     int64     `json:"next,omitempty,string"` // the cursor of the next page
}

// List returns the messages after a cursor, or with 0 the oldest.
func (s Service) List(ctx context.Context, f Filter, cursor int64, limit int) (Listing, error) {
	args, err := f.args()
	if err != nil {
		return Listing{}, err
	}
	args["after"], args["limit"] = cursor, limit+1
	found, err := action.Query(ctx, action.Store(s), "list the held messages", pgx.RowToStructByPos[Message],
		`SELECT `+columns+matching+` AND o.id > @after::bigint ORDER BY o.id LIMIT @limit::integer`, args)
	if len(found) <= limit {
		return Listing{Messages: found}, err
	}
	return Listing{Messages: found[:limit], Next: found[limit-1].ID}, err
}

// A Whole is a message with its content.
type Whole struct {
	Message
	Headers string `json:"headers"` // as stored: a JSON object, unless they are what is wrong
	Body    []byte `json:"body"`
}

// Show returns one message, or a not_found error.
func (s Service) Show(ctx context.Context, id int64) (Whole, error) {
	found, err := action.Query(ctx, action.Store(s), "read a held message", pgx.RowToStructByPos[Whole],
		`SELECT `+columns+`, o.headers::text, o.body`+firsts+` AND o.id = @id::bigint`, pgx.NamedArgs{"id": id})
	switch {
	case err != nil:
		return Whole{}, err
	case len(found) == 0:
		return Whole{}, newerr.Repository(errors.CodeNotFound, "", fmt.Errorf("the outbox holds no message %d: it may have been published or dropped", id))
	}
	return found[0], nil
}

// Refused sums up the owed commands that the command stream does not take. The relay sends them again by itself.
type Refused struct {
	Count int64  `json:"count"`
	Error string `json:"error,omitempty"` // of one of them
}

// RefusedCommands counts the commands that wait in the table obligations, and so have no [Message].
func (s Service) RefusedCommands(ctx context.Context) (r Refused, err error) {
	err = s.Pool.QueryRow(ctx, action.Store(s).Schema().SQL(`
		SELECT count(*), coalesce(min(reason), '') FROM settle.obligations WHERE sequence IS NULL AND reason IS NOT NULL`)).Scan(&r.Count, &r.Error)
	return r, postgres.Classify("count the refused commands", err)
}

// Plan finds the messages that a filter matches now. Those behind them are never part of it.
func (s Service) Plan(ctx context.Context, f Filter) (plan action.Plan[Message], err error) {
	args, err := f.args()
	if err != nil {
		return plan, err
	}
	ids, err := action.Query(ctx, action.Store(s), "choose the held messages", pgx.RowTo[int64], `SELECT o.id`+matching+` ORDER BY o.id`, args)
	first := Listing{Messages: []Message{}}
	if err == nil && len(ids) > 0 {
		first, err = s.List(ctx, Filter{IDs: ids[:min(len(ids), action.Shown)]}, 0, action.Shown)
	}
	return action.NewPlan(f.IDs, ids, first.Messages), err
}

// madeDue has the relay look at some holds at once. It returns the messages as they were.
const madeDue = `
	WITH chosen AS MATERIALIZED (SELECT h.* ` + firsts + ` AND o.id = ANY ($1::bigint[]) FOR UPDATE),
	due AS (UPDATE settle.outbox_holds SET retry_at = now(), attempts = 0 WHERE key = ANY (ARRAY(SELECT key FROM chosen)))`

const selectChosen = ` SELECT ` + columns + ` FROM chosen h JOIN settle.outbox o ON o.held AND o.id = h.outbox_id ORDER BY o.id`

// Retry has the relay try messages again at once.
func (s Service) Retry(ctx context.Context, plan action.Plan[Message], by action.By) (action.Result[Message], error) {
	return action.Change[Message]{Verb: action.RetryMessage, Scan: pgx.RowToStructByPos[Message], Statement: madeDue + selectChosen}.
		Apply(ctx, action.Store(s), plan, by)
}

// Drop deletes messages, which lets the rest of their keys go. One that the relay is trying at that moment may still arrive.
func (s Service) Drop(ctx context.Context, plan action.Plan[Message], by action.By) (action.Result[Message], error) {
	return action.Change[Message]{
		Verb: action.DropMessage, Scan: pgx.RowToStructByPos[Message], Statement: madeDue + `,
		dropped AS (DELETE FROM settle.outbox WHERE held AND id = ANY (ARRAY(SELECT outbox_id FROM chosen)))` + selectChosen,
	}.Apply(ctx, action.Store(s), plan, by)
}
