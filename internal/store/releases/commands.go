package releases

import (
	"context"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// sentByHandler is true of a row of the outbox, its schedule or the obligations that a handler sent,
// and whose body was therefore checked. Such a message has a derived id, which is a version 8 UUID,
// and a cause. A forwarded command has neither, and nor has one that a program enqueued.
const sentByHandler = `(message_id LIKE '________-____-8___-____-____________' AND headers ->> '` + wire.HeaderCausationID + `' IS NOT NULL)`

// Checked answers [engine.StoredEnv]. PostgreSQL must hold this very command, with these
// bytes, so no header can claim it. A failure is retryable, so that no command is blamed for it.
func Checked(ctx context.Context, db postgres.Querier, namespace wire.Namespace, in engine.Input) (checked bool, err error) {
	subject := namespace.CommandSubject(in.Stream.Aggregate, in.Command, in.Stream.ID)
	err = db.QueryRow(ctx, postgres.Schema(namespace).SQL(`
		SELECT EXISTS (
			SELECT FROM settle.journal WHERE stream = $1::text AND command_id = $2::text AND command = $3::text AND body = $4::bytea AND handled
		) OR EXISTS (
			SELECT FROM settle.obligations WHERE lane = $5::text AND topic = $6::text AND body = $4::bytea AND `+sentByHandler+`
			  AND coalesce(headers ->> '`+wire.HeaderCommandID+`', message_id) = $2::text)`),
		in.Stream.String(), in.CommandID, in.Command, append([]byte{}, in.Body...), namespace.ParseAddress(subject).Lane(), subject).Scan(&checked)
	if err != nil {
		return false, newerr.Storage(errors.Retryable, "look up a stored command", err)
	}
	return checked, nil
}
