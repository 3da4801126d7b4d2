// Package obligation is the table of the commands that commits owe.
//
// The relay adds a row before it sends the command, and sends it again if NATS
// loses it. The consumer deletes the row in the transaction of the verdict, and
// decides no obligation while an earlier one of its lane is in the table. So
// order never depends on when a loss is noticed.
package obligation

import (
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Ref is what a message says about its obligation. The zero Ref names none.
type Ref struct{ ID, Nonce int64 }

// String returns the value of the header [wire.HeaderObligation].
func (r Ref) String() string {
	return strconv.FormatInt(r.ID, 10) + "." + strconv.FormatInt(r.Nonce, 10)
}

// RefOf reads a message's header. Only the relay writes it, so it has one spelling.
func RefOf(headers map[string][]string) (r Ref) {
	if values := headers[wire.HeaderObligation]; len(values) == 1 {
		id, nonce, _ := strings.Cut(values[0], ".")
		r.ID, _ = strconv.ParseInt(id, 10, 64) // nonsense will match no row
		r.Nonce, _ = strconv.ParseInt(nonce, 10, 64)
	}
	return r
}

// An Open is an obligation that has no verdict.
type Open struct {
	Ref
	Topic    string
	Previous int64  // the id of the obligation before it in its lane; 0 if it is the first
	Reason   string // why it waits; empty if it has not failed
	Withheld []byte // its body, if that was too large to send

	Earlier []string // the topics of the obligations before it in its lane, if they were asked for
}

// QueueFind reads those of the obligations that are open into the returned map,
// which is complete once the batch has run. With no ids, it queues nothing.
// It reads Earlier for those that are in withEarlier too.
func QueueFind(b *pgx.Batch, schema postgres.Schema, ids, withEarlier []int64) map[Ref]*Open {
	if len(ids) == 0 {
		return nil
	}
	var o Open
	found := make(map[Ref]*Open, len(ids))
	// With "lane = o.lane", the primary key would give the order, and the planner may walk it.
	b.Queue(schema.SQL(`
		SELECT id, nonce, topic, coalesce(reason, ''), withheld, coalesce((
			SELECT p.id FROM settle.obligations p WHERE (p.lane, p.id) < (o.lane, o.id) AND p.lane >= o.lane
			ORDER BY p.lane DESC, p.id DESC LIMIT 1), 0),
			CASE WHEN id = ANY ($2::bigint[]) THEN ARRAY(
				SELECT DISTINCT p.topic FROM settle.obligations p WHERE (p.lane, p.id) < (o.lane, o.id) AND p.lane >= o.lane) END
		FROM settle.obligations o WHERE id = ANY ($1::bigint[])`), ids, withEarlier,
	).Query(postgres.ForEach([]any{&o.ID, &o.Nonce, &o.Topic, &o.Reason, &o.Withheld, &o.Previous, &o.Earlier}, func() error {
		found[o.Ref] = new(o)
		return nil
	}))
	return found
}

// QueueClose deletes the obligations whose verdicts the transaction commits.
func QueueClose(b *pgx.Batch, schema postgres.Schema, ids []int64) {
	if len(ids) > 0 {
		b.Queue(schema.SQL(`DELETE FROM settle.obligations WHERE id = ANY ($1::bigint[])`), ids)
	}
}

// A Failure is why an obligation has to wait.
type Failure struct {
	ID     int64
	Reason string
}

// NewFailure makes a reason fit to be stored and shown.
func NewFailure(id int64, reason string) Failure {
	const maxReasonBytes = 512
	return Failure{ID: id, Reason: wire.Printable(reason, maxReasonBytes)}
}

// QueueFailures records why a consumer has obligations wait. It waits for the rows'
// locks, since the next attempt may be hours away.
func QueueFailures(b *pgx.Batch, schema postgres.Schema, failures []Failure) {
	queueReasons(b, schema, `unnest($1::bigint[], $2::text[]) AS f (id, reason) WHERE o.id = ANY ($1::bigint[]) AND o.id = f.id`, failures)
}

// QueueRefusals records why the relay could not send obligations. It waits for no lock, and so may leave a row out.
func QueueRefusals(b *pgx.Batch, schema postgres.Schema, failures []Failure) {
	queueReasons(b, schema, Unlocked(`$2::text[]`, "reason"), failures)
}

func queueReasons(b *pgx.Batch, schema postgres.Schema, from string, failures []Failure) {
	if len(failures) == 0 {
		return
	}
	b.Queue(schema.SQL(`UPDATE settle.obligations o SET reason = f.reason, failed_at = now() FROM `+from),
		postgres.Column(failures, func(f *Failure) int64 { return f.ID }),
		postgres.Column(failures, func(f *Failure) string { return f.Reason }))
}

// Unlocked is the end of an UPDATE of the table, under the alias o. It pairs the ids
// in $1 with an array, as the column f.NAME, and skips the rows that are locked: the
// relay and the consumers write to the same rows in no fixed order.
func Unlocked(array, name string) string {
	return `unnest($1::bigint[], ` + array + `) AS f (id, ` + name + `)
		CROSS JOIN LATERAL (SELECT id FROM settle.obligations WHERE id = f.id FOR UPDATE SKIP LOCKED) free
		WHERE o.id = ANY (ARRAY[free.id])` // a plain = would let a plan that was made for an empty table hash all of it
}
