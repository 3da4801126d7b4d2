package relay

import (
	"context"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

const (
	maxSubjectHeader = 4096

	// appenderHeaderRoom covers the header block's frame, Settle-Truncated, and what the appender adds.
	appenderHeaderRoom = 256
)

// deadLetterRevision names one failure of the dead letter l. It is the message id of
// its copy, by which an audit tells a current copy from a stale one.
const deadLetterRevision = `concat(l.id, '-', to_hex(hashtextextended(
	concat_ws(' ', l.code, l.class, l.stage, l.attempts, extract(epoch FROM l.failed_at), l.message), 0)))`

// selectChanges finds a letter by its id alone, which leaves the planner no index but the primary key.
const selectChanges = `
	SELECT change, letter, old_code, id IS NOT NULL, through >= $3::bigint,
	       coalesce(code, ''), coalesce(class, ''), coalesce(stage, ''), coalesce(message, ''), coalesce(attempts, 0), coalesce(command_id, ''),
	       ` + deadLetterRevision + `, subject, headers, substring(body FOR $4::integer), coalesce(octet_length(body), 0)
	FROM (
		SELECT c.id AS change, c.letter, c.old_code, d.*, sum(coalesce(d.size, 0)) OVER (ORDER BY c.id) AS through
		FROM (SELECT * FROM settle.dead_letter_outbox WHERE id >= $1::bigint ORDER BY id LIMIT $2::integer) c
		LEFT JOIN LATERAL (
			SELECT *, octet_length(body) + octet_length(headers) + octet_length(message) AS size
			FROM (SELECT * FROM settle.dead_letters WHERE id = c.letter LIMIT 1) found WHERE ` + unresolved + `
		) d ON true
	) l WHERE through - coalesce(size, 0) < $3::bigint ORDER BY change`

// A change is a row of dead_letter_outbox, with the current state of its dead letter.
type change struct {
	id         int64
	oldCode    *string
	unresolved bool
	deadLetter deadLetter // only the id, unless unresolved
}

type deadLetter struct {
	id                                             int64
	code, class, stage, reason, commandID, version string
	attempts, bodySize                             int
	subject, headers, body                         []byte
}

// readChanges reads the oldest changes, and at most room bytes of each body.
func (d *deadLetterPublisher) readChanges(ctx context.Context, room int64) (changes []change, full bool, err error) {
	err = d.read(ctx, "read dead letters", func(b *pgx.Batch) {
		b.Queue(d.schema.SQL(selectChanges), d.deadLetterWatermark.get(), maxDeadLettersPerBatch, maxBatchBytes, room).Query(func(rows pgx.Rows) (err error) {
			changes, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (c change, err error) {
				l := &c.deadLetter
				err = row.Scan(&c.id, &l.id, &c.oldCode, &c.unresolved, &full, &l.code, &l.class, &l.stage, &l.reason, &l.attempts,
					&l.commandID, &l.version, &l.subject, &l.headers, &l.body, &l.bodySize)
				return c, err
			})
			return err
		})
	})
	return changes, full || len(changes) == maxDeadLettersPerBatch, err
}

// toMessage returns the dead letter's copy for the stream, in at most room bytes. It
// has no Nats-Msg-Id, or a copy that was lost could not be published again.
func (l *deadLetter) toMessage(namespace wire.Namespace, room int) Message {
	h := map[string]string{}
	m := Message{ID: l.version, Topic: namespace.DeadLetterSubject(subjectCode(l.code), l.id), Headers: h, Body: l.body}
	h[wire.HeaderDeadLetterID] = strconv.FormatInt(l.id, 10)
	h[wire.HeaderAttempts] = strconv.Itoa(l.attempts)
	h[wire.HeaderSubject] = wire.Printable(string(l.subject), min(maxSubjectHeader, room/4))
	h[wire.HeaderError] = wire.Printable(l.reason, min(maxErrorBytes, room/4))
	into(h).text(wire.HeaderCommandID, l.commandID)
	into(h).text(wire.HeaderErrorCode, l.code)
	into(h).text(wire.HeaderErrorClass, l.class)
	into(h).text(wire.HeaderErrorStage, l.stage)
	carried := wire.ReadEnvelope(wire.DecodeHeaders(l.headers), nil).Carried
	for _, name := range []string{wire.HeaderCorrelationID, wire.HeaderCausationID, wire.HeaderTraceparent} {
		into(h).text(name, carried[name])
	}

	room -= appenderHeaderRoom
	for name, value := range h {
		room -= len(name) + len(": \r\n") + len(value)
	}
	room = max(room, 0)
	if l.bodySize > room {
		m.Body, h[wire.HeaderTruncated] = l.body[:room], "true"
	}
	return m
}

// subjectCode returns the token that stands for a code in a subject. A handler
// can make up a code of its own.
func subjectCode(code string) string {
	if wire.CheckName("code", code) != nil {
		return string(errors.CodeOther)
	}
	return code
}
