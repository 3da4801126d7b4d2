// Package waiting shows the work that has failed and will be tried again, and has it tried now.
//
// It reads the table waits, which the owner of each partition keeps, and the events that
// async read models hold. So it needs no running process, and gives the same answer anywhere.
package waiting

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/store/waits"
)

// A Service reads and hurries one namespace's waits.
type Service action.Store

// What can keep a wait from being tried when it is due.
const (
	HeldByPause      = "pause"
	HeldByNoConsumer = "no_consumer"
)

// A Wait is the first command of an aggregate's queue, which has failed and will be tried again.
type Wait struct {
	Kind        waits.Kind `json:"kind"`
	Aggregate   string     `json:"aggregate"` // of a reaction or a read model: that of the event
	AggregateID string     `json:"aggregate_id"`
	Handler     string     `json:"handler"` // the name of the command, reaction, source or read model
	Command     string     `json:"command"` // of a reaction or a read model: the event's type
	CommandID   string     `json:"command_id,omitempty"`

	// Stream and CommandID are its key in the journal. A read model's event has neither.
	Stream string `json:"stream,omitempty"`

	State    waits.State `json:"state"`
	Attempts int         `json:"attempts"` // spent so far
	Behind   int64       `json:"behind"`   // how many are queued behind it

	Since   time.Time `json:"since"`
	TriedAt time.Time `json:"tried_at"`
	NextTry time.Time `json:"next_try"`
	Asked   bool      `json:"asked,omitempty"`   // an operator wants it tried now
	HeldBy  string    `json:"held_by,omitempty"` // why it will not be tried, even if it is due

	Cause string      `json:"cause"`
	Code  errors.Code `json:"code"`
	Error string      `json:"error"`

	// Queue has the first of those behind it, after [Service.AddQueues].
	Queue []Queued `json:"queue,omitempty"`

	place place
}

// A place is a wait's row, and its position in a list.
type place struct {
	Since  time.Time
	Part   int32  // the partition; of a read model, minus its copy
	Number int64  // the sequence; of a read model, the event's version
	Lane   []byte // of a read model, the event's stream
}

// A Filter chooses waits. An empty field matches any.
type Filter struct {
	Aggregate   string `json:"aggregate,omitempty"`
	AggregateID string `json:"aggregate_id,omitempty"`
	Handler     string `json:"handler,omitempty"`
	CommandID   string `json:"command_id,omitempty"`
	Cause       string `json:"cause,omitempty"`
}

// Narrowed reports whether the filter has any condition.
func (f Filter) Narrowed() bool { return f != Filter{} }

func (f Filter) args() (pgx.NamedArgs, error) {
	return pgx.NamedArgs{"aggregate": f.Aggregate, "id": f.AggregateID, "handler": f.Handler, "command_id": f.CommandID, "cause": f.Cause},
		action.CheckText("a filter", f.Aggregate, f.AggregateID, f.Handler, f.CommandID, f.Cause)
}

// A row of commands outlives its verdict for a moment, or for as long as its partition has no owner.
const (
	commands = `
		SELECT since, partition AS part, sequence AS number, lane, kind, aggregate, aggregate_id, handler, command, command_id, stream,
		       state, attempts, behind::bigint, tried_at, due_at, asked_at IS NOT NULL AS asked, cause, error
		FROM settle.waits w WHERE NOT EXISTS (
			SELECT FROM settle.journal j WHERE (j.stream, j.command_id) = (w.stream, w.command_id) AND j.n > w.n AND j.outcome <> 'retry' OFFSET 0)`

	heldEvents = `
		SELECT held_at AS since, -copy AS part, version AS number, convert_to(stream, 'UTF8') AS lane, 'read_model' AS kind,
		       split_part(stream, '/', 1) COLLATE "default" AS aggregate, substr(stream, strpos(stream, '/') + 1) AS aggregate_id, c.name AS handler,
		       coalesce((SELECT type FROM settle.events e WHERE (e.stream, e.version) = (h.stream, h.version)), '') AS command,
		       '' COLLATE "C" AS command_id, '' COLLATE "C" AS stream, 'retrying' AS state, attempts,
		       (SELECT count(*) FROM settle.held_events l WHERE (l.copy, l.stream) = (h.copy, h.stream) AND l.version > h.version) AS behind,
		       coalesce(failed_at, held_at) AS tried_at, greatest(due_at, failed_at, held_at) AS due_at, false AS asked, cause, reason AS error
		FROM settle.held_events h JOIN settle.model_copies c ON c.id = h.copy WHERE c.live AND reason IS NOT NULL AND letter IS NULL`

	matches = `
		(@aggregate::text = '' OR aggregate = @aggregate::text) AND (@id::text = '' OR aggregate_id = @id::text)
		AND (@handler::text = '' OR handler = @handler::text) AND (@command_id::text = '' OR command_id = @command_id::text)
		AND (@cause::text = '' OR cause = @cause::text)`
)

// oldest is a query for some columns of the first @limit waits that match the filter and a condition.
func oldest(columns, condition, order string) string {
	end := ` ORDER BY ` + order + ` LIMIT @limit::integer`
	first := func(from string) string {
		return `(SELECT ` + columns + ` FROM (` + from + `) w WHERE ` + matches + ` AND ` + condition + end + `)`
	}
	return first(commands) + ` UNION ALL ` + first(heldEvents) + end
}

// A Listing is a page of waits, oldest first.
type Listing struct {
	Waits []Wait `json:"waits"`
	Next  string `json:"next,omitempty"` // the cursor of the next page
}

var selectPage = `
	SELECT since AT TIME ZONE 'UTC', part, number, lane, kind, aggregate, aggregate_id, handler, command, command_id, stream, state, attempts, behind,
	       tried_at AT TIME ZONE 'UTC', due_at AT TIME ZONE 'UTC', asked, cause, error, CASE
		WHEN (SELECT paused_at IS NOT NULL FROM settle.service)
		  OR kind IN ('reaction', 'source', 'read_model') AND handler IN (SELECT name FROM settle.paused_subscriptions) THEN '` + HeldByPause + `'
		WHEN NOT EXISTS (
			SELECT FROM settle.leases l JOIN settle.members m ON m.id = l.owner
			WHERE l.role = 'consumer' AND (l.slot = part OR part < 0) AND m.expires_at > now()) THEN '` + HeldByNoConsumer + `'
		ELSE '' END
	FROM (` + oldest(`*`, `since >= @since::timestamptz AND (since, part, number, lane) > (@since::timestamptz, @part::integer, @number::bigint, @lane::bytea)`,
	`since, part, number, lane`) + `) page ORDER BY since, part, number, lane`

// List returns the waits after a cursor, or with "" the oldest.
func (s Service) List(ctx context.Context, f Filter, cursor string, limit int) (Listing, error) {
	args, err := f.args()
	if err != nil {
		return Listing{}, err
	}
	after := place{Lane: []byte{}}
	if cursor != "" {
		data, err := base64.RawURLEncoding.DecodeString(cursor)
		if err != nil || json.Unmarshal(data, &after) != nil {
			return Listing{}, errors.Invalid("the cursor is not one that a list of waits has given")
		}
	}
	args["since"], args["part"], args["number"], args["lane"], args["limit"] = after.Since, after.Part, after.Number, after.Lane, limit+1
	found, err := action.Query(ctx, action.Store(s), "list the waiting commands", scanWait, selectPage, args)
	if len(found) <= limit {
		return Listing{Waits: found}, err
	}
	last, _ := json.Marshal(found[limit-1].place) // it always encodes
	return Listing{Waits: found[:limit], Next: base64.RawURLEncoding.EncodeToString(last)}, err
}

func scanWait(row pgx.CollectableRow) (w Wait, err error) {
	err = row.Scan(&w.Since, &w.place.Part, &w.place.Number, &w.place.Lane, &w.Kind, &w.Aggregate, &w.AggregateID, &w.Handler, &w.Command,
		&w.CommandID, &w.Stream, &w.State, &w.Attempts, &w.Behind, &w.TriedAt, &w.NextTry, &w.Asked, &w.Cause, &w.Error, &w.HeldBy)
	w.place.Since, w.Code = w.Since, codeOf(w.Cause)
	return w, err
}

func codeOf(cause string) errors.Code {
	code, _, _ := strings.Cut(cause, "-")
	return errors.Code(code)
}
