// Package waits writes the table of the commands that have failed and will be tried again.
// It is a copy of what the replicas' schedulers know, by which operators see them and ask for tries.
package waits

import (
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// A Kind says what waits. The values are stored.
type Kind string

// The kinds.
const (
	Command   Kind = "command"    // from a producer
	FollowUp  Kind = "follow_up"  // from a handler, a timer or the outbox
	Redrive   Kind = "redrive"    // of a dead letter
	Reaction  Kind = "reaction"   // an event on its way to a reaction
	Source    Kind = "source"     // a message of another stream
	ReadModel Kind = "read_model" // an event that an async model holds, which has no row here
)

// A State says what a wait costs. The values are stored.
type State string

// The states.
const (
	Retrying    State = "retrying"    // each try spends an attempt
	Unavailable State = "unavailable" // no try does, so it can wait for ever
)

// A Place is where a command waits in its partition.
type Place struct {
	Sequence uint64 `json:"sequence"`
	Lane     []byte `json:"lane"`
	Behind   int    `json:"behind"`
}

// A Row is a command's latest failure. The migration explains its columns.
type Row struct {
	Place
	Since       time.Time `json:"since"`
	TriedAt     time.Time `json:"tried_at"`
	DueAt       time.Time `json:"due_at"`
	Attempts    int       `json:"attempts"`
	N           int       `json:"n"`
	Stream      string    `json:"stream"`
	CommandID   string    `json:"command_id"`
	Kind        Kind      `json:"kind"`
	Aggregate   string    `json:"aggregate"`
	AggregateID string    `json:"aggregate_id"`
	Handler     string    `json:"handler"`
	Command     string    `json:"command"`
	State       State     `json:"state"`
	Cause       string    `json:"cause"`
	Error       string    `json:"error"`
	About       []string  `json:"about"`

	// Overtaken means that the replica has heard a request since the try began.
	Overtaken bool `json:"-"`
}

// A Request is an operator's wish that a command be tried now.
type Request struct {
	Place
	N       int
	AskedAt time.Time
}

// A Table is the rows of one partition.
type Table struct {
	Schema    postgres.Schema
	Partition int
}

// put moves times from the replica's clock, which reads $3, to PostgreSQL's. It leaves out
// an error that may quote someone whose erasure had not finished when the try began. A
// report's own delay makes the try look later, so an erasure counts for a minute more.
// A sequence can come to name another command, once NATS has lost data.
// JSON has a lane in base64, which arrives as the bytes of that text.
const put = `
	WITH given AS (
		SELECT *, since + (now() - $3::timestamptz) AS failed,
		       tried_at + (now() - $3::timestamptz) AS tried, due_at + (now() - $3::timestamptz) AS due
		FROM json_populate_recordset(NULL::settle.waits, $2::text::json)),
	erased AS MATERIALIZED (
		SELECT until, ARRAY(SELECT stream FROM settle.erased_streams WHERE erasure = e.id) || e.subject AS streams
		FROM settle.erasures e, coalesce(e.finished_at + interval '1 minute', 'infinity') AS until WHERE until > (SELECT min(tried) FROM given))
	INSERT INTO settle.waits AS w (
		partition, sequence, since, tried_at, due_at, behind, attempts, n, lane, stream, command_id,
		kind, aggregate, aggregate_id, handler, command, state, cause, about, error)
	SELECT $1::integer, sequence, failed, tried, due, behind, attempts, n, decode(encode(lane, 'escape'), 'base64'), stream, command_id,
	       kind, aggregate, aggregate_id, handler, command, state, cause, about,
	       CASE WHEN EXISTS (SELECT FROM erased WHERE until > tried AND streams && about COLLATE "C") THEN $4::text ELSE error END
	FROM given
	ON CONFLICT (partition, sequence) DO UPDATE SET
		since = CASE WHEN (w.stream, w.command_id) = (excluded.stream, excluded.command_id) THEN w.since ELSE excluded.since END,
		(tried_at, due_at, behind, attempts, n, lane, stream, command_id, kind, aggregate, aggregate_id, handler, command, state, cause, about, error) = (
			excluded.tried_at, excluded.due_at, excluded.behind, excluded.attempts, excluded.n, excluded.lane, excluded.stream,
			excluded.command_id, excluded.kind, excluded.aggregate, excluded.aggregate_id, excluded.handler, excluded.command, excluded.state,
			excluded.cause, excluded.about, excluded.error),
		asked_at = CASE WHEN NOT w.heard OR w.sequence = ANY ($5::bigint[]) OR w.asked_at > excluded.tried_at THEN w.asked_at END,
		heard = w.heard AND w.n = excluded.n`

// QueuePut adds or replaces rows. A try meets an operator's request only if it began after the replica had heard that:
// its time alone cannot tell, since a slow report makes a try look later than it was. An earlier try has set a new due
// time, so the request must be heard again.
func (t Table) QueuePut(b *pgx.Batch, rows []Row) {
	if len(rows) == 0 {
		return
	}
	var overtaken []uint64
	for i := range rows {
		if rows[i].Overtaken {
			overtaken = append(overtaken, rows[i].Sequence)
		}
	}
	document, _ := json.Marshal(rows) // its times are near the present, and the rest always encodes
	b.Queue(t.Schema.SQL(put), t.Partition, string(document), time.Now(), engine.Erased, overtaken)
}

// QueueCounts records how many commands are behind those that have rows.
func (t Table) QueueCounts(b *pgx.Batch, places []Place) {
	if len(places) > 0 {
		b.Queue(t.Schema.SQL(`
			UPDATE settle.waits SET behind = ($3::integer[])[array_position($2::bigint[], sequence)]
			WHERE partition = $1::integer AND sequence = ANY ($2::bigint[])`), t.Partition,
			postgres.Column(places, func(p *Place) uint64 { return p.Sequence }), postgres.Column(places, func(p *Place) int { return p.Behind }))
	}
}

// QueueDelete removes the rows of commands that no longer wait.
func (t Table) QueueDelete(b *pgx.Batch, sequences []uint64) {
	if len(sequences) > 0 {
		b.Queue(t.Schema.SQL(`DELETE FROM settle.waits WHERE partition = $1::integer AND sequence = ANY ($2::bigint[])`), t.Partition, sequences)
	}
}

// QueueDeleteLater removes the rows of higher partitions, for when there are none any more.
func (t Table) QueueDeleteLater(b *pgx.Batch) {
	b.Queue(t.Schema.SQL(`DELETE FROM settle.waits WHERE partition > $1::integer`), t.Partition)
}

// QueueInherit reads the next rows after a sequence, and has the requests on them heard again.
func (t Table) QueueInherit(b *pgx.Batch, after uint64, limit int, into *[]Place) {
	b.Queue(t.Schema.SQL(`
		WITH page AS (SELECT * FROM settle.waits WHERE partition = $1::integer AND sequence > $2::bigint ORDER BY sequence LIMIT $3::integer),
		renewed AS (
			UPDATE settle.waits SET heard = false
			WHERE partition = $1::integer AND sequence = ANY (ARRAY(SELECT sequence FROM page WHERE asked_at IS NOT NULL AND heard)))
		SELECT sequence, lane, behind FROM page ORDER BY sequence`), t.Partition, after, limit,
	).Query(postgres.CollectInto(into, pgx.RowToStructByPos[Place]))
}

// QueueHeard records that some requests have been heard, unless they have changed since. It comes before [Table.QueuePut].
func (t Table) QueueHeard(b *pgx.Batch, heard []Request) {
	if len(heard) > 0 {
		b.Queue(t.Schema.SQL(`
			UPDATE settle.waits SET heard = true WHERE partition = $1::integer AND sequence = ANY ($2::bigint[])
			  AND n = ($3::integer[])[array_position($2::bigint[], sequence)] AND asked_at = ($4::timestamptz[])[array_position($2::bigint[], sequence)]`),
			t.Partition, postgres.Column(heard, func(r *Request) uint64 { return r.Sequence }),
			postgres.Column(heard, func(r *Request) int { return r.N }), postgres.Column(heard, func(r *Request) time.Time { return r.AskedAt }))
	}
}

// QueueRequests reads the next requests that have not been heard.
func (t Table) QueueRequests(b *pgx.Batch, limit int, into *[]Request) {
	b.Queue(t.Schema.SQL(`
		SELECT sequence, lane, behind, n, asked_at FROM settle.waits
		WHERE partition = $1::integer AND asked_at IS NOT NULL AND NOT heard ORDER BY sequence LIMIT $2::integer`), t.Partition, limit,
	).Query(postgres.CollectInto(into, pgx.RowToStructByPos[Request]))
}
