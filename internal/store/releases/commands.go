package releases

import (
	"bytes"
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// headers is the SQL for a message's headers with no NUL, at which PostgreSQL's operators would fail.
const headers = `replace(headers::text, '\u0000', '\u0020')::json`

// sentByHandler is true of a row of the outbox, its schedule or the obligations that a handler sent,
// and whose body was therefore checked. Such a message has a derived id, which is a version 8 UUID,
// and a cause. A forwarded command has neither, and nor has one that a program enqueued.
const sentByHandler = `(message_id LIKE '________-____-8___-____-____________' AND ` + headers + ` ->> '` + wire.HeaderCausationID + `' IS NOT NULL)`

// Checked answers [engine.StoredEnv]. PostgreSQL must hold this very command, with these
// bytes, so no header can claim it. A failure is retryable, so that no command is blamed for it.
func Checked(ctx context.Context, db postgres.Querier, namespace wire.Namespace, in engine.Input) (checked bool, err error) {
	subject := namespace.CommandSubject(in.Stream.Aggregate, in.Command, in.Stream.ID)
	err = db.QueryRow(ctx, postgres.Schema(namespace).SQL(`
		SELECT EXISTS (
			SELECT FROM settle.journal WHERE stream = $1::text AND command_id = $2::text AND command = $3::text AND body = $4::bytea AND handled
		) OR EXISTS (
			SELECT FROM settle.obligations WHERE lane = $5::text AND topic = $6::text AND body = $4::bytea AND `+sentByHandler+`
			  AND coalesce(`+headers+` ->> '`+wire.HeaderCommandID+`', message_id) = $2::text)`),
		in.Stream.String(), in.CommandID, in.Command, append([]byte{}, in.Body...), namespace.ParseAddress(subject).Lane(), subject).Scan(&checked)
	if err != nil {
		return false, newerr.Storage(errors.Retryable, "look up a stored command", err)
	}
	return checked, nil
}

// A Place is where a command waits.
type Place string

// The places.
const (
	Scheduled  Place = "scheduled"   // a timer that is not due
	Queued     Place = "queued"      // in the outbox, or an obligation
	DeadLetter Place = "dead_letter" // open, or being redriven
)

// A Command is one that PostgreSQL holds and that may yet be decided.
type Command struct {
	Place           Place
	Aggregate, Name string
	Body            []byte
	Checked         bool // what [Checked] will say of it
}

// selectMessages is the SQL for the commands in a table of messages. It leaves out those whose body
// is not the command: a redrive, for which its dead letter stands, and a forwarded CloudEvent.
func selectMessages(place Place, table string) string {
	return `
		SELECT '` + string(place) + `', split_part(topic, '.', 3), split_part(topic, '.', 4), body, ` + sentByHandler + ` FROM settle.` + table + `
		WHERE starts_with(topic, $1::text) AND ` + headers + ` ->> '` + wire.HeaderRedrive + `' IS NULL
		  AND ` + headers + ` ->> '` + wire.HeaderContentType + `' IS DISTINCT FROM '` + wire.CEStructuredType + `'
		UNION ALL`
}

// selectLetters leaves out the dead letters that never reached a handler, which no deploy can make worse.
const selectLetters = `
	SELECT '` + string(DeadLetter) + `', split_part(d.stream, '/', 1), d.command, coalesce(d.edited_body, d.body), j.checked
	FROM settle.dead_letters d CROSS JOIN LATERAL (
		SELECT count(*) AS runs, coalesce(bool_or(body = coalesce(d.edited_body, d.body)), false) AS checked
		FROM settle.journal WHERE stream = d.stream AND command_id = d.journal_id AND handled) j
	WHERE d.status IN ('open', 'redriving') AND j.runs > 0`

// Misread returns why this build, whose release is own, would take a checked command and lose a value of it, or nil.
func (s Store) Misread(h shape.History, own *shape.Release, c Command) error {
	stored, refusal := s.Registry.ReadStored(c.Aggregate, c.Name, c.Body)
	if refusal == nil && len(stored.Dropped) > 0 && !stored.Upcast {
		return h.CheckCommand(own, c.Aggregate+"."+c.Name, shape.Infer(s.Registry.Schema(c.Aggregate, c.Name), bytes.TrimSpace(c.Body)), c.Body)
	}
	return nil
}

// admitCommands fails if this build would misread a stored command. It reads them only if the build's commands are new.
func (s Store) admitCommands(ctx context.Context, h shape.History) error {
	own := s.Registry.Release()
	if len(h.Releases) > 0 && text(h.Releases[0].Commands) == text(own.Commands) {
		return nil
	}
	var misread error
	err := s.EachCommand(ctx, func(c Command) {
		if !c.Checked || misread != nil {
			return
		}
		if err := s.Misread(h, own, c); err != nil {
			misread = newerr.InvalidState("this build would misread a stored command %s.%s: %w", c.Aggregate, c.Name, err)
		}
	})
	return cmp.Or(err, misread)
}

// EachCommand gives use every [Command], as of one moment. It works on a schema of any version.
func (s Store) EachCommand(ctx context.Context, use func(Command)) (err error) {
	defer func() { err = postgres.Classify("read the stored commands", err) }()
	var hasObligations bool
	if err := s.DB.QueryRow(ctx, s.Schema.SQL(`SELECT to_regclass('settle.obligations') IS NOT NULL`)).Scan(&hasObligations); err != nil {
		return err
	}
	statement := selectMessages(Scheduled, "outbox_schedule") + selectMessages(Queued, "outbox")
	if hasObligations {
		statement += selectMessages(Queued, "obligations")
	}
	var c Command
	rows, _ := s.DB.Query(ctx, s.Schema.SQL(statement+selectLetters), wire.Namespace(s.Schema).Subject(wire.Address{}))
	_, err = pgx.ForEachRow(rows, []any{&c.Place, &c.Aggregate, &c.Name, &c.Body, &c.Checked}, func() error {
		use(c)
		return nil
	})
	return err
}
