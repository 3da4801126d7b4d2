package journal

import (
	"context"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
)

// MarkStart commits a marker which says that member is about to run a command.
// It returns how many other members have died with such a marker in place. A
// member that lost its lease or shut down in good order does not count.
func MarkStart(ctx context.Context, db postgres.Querier, schema postgres.Schema, key Key, member uuid.UUID) (deaths int, err error) {
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('synchronous_commit', 'off', true)`) // the marker must survive a crash of this process, not of the server
	b.Queue(schema.SQL(`
		WITH marked AS (INSERT INTO settle.start_markers VALUES ($1::text, $2::text, $3::uuid) ON CONFLICT DO NOTHING)
		SELECT count(*) FROM settle.start_markers s JOIN settle.members m ON m.id = s.member
		WHERE s.stream = $1::text AND s.command_id = $2::text AND m.id <> $3::uuid AND m.expires_at <= now() AND NOT m.leaving`),
		key.Stream.String(), key.CommandID, member,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&deaths) })
	err = db.SendBatch(ctx, b).Close()
	return deaths, postgres.Classify("mark a suspect command", err)
}

// QueueClearMarkers deletes a command's markers, whoever left them.
func QueueClearMarkers(b *pgx.Batch, schema postgres.Schema, key Key) {
	b.Queue(schema.SQL(`DELETE FROM settle.start_markers WHERE stream = $1::text AND command_id = $2::text`), key.Stream.String(), key.CommandID)
}

// CrashedStreams returns the streams that have a dead letter, open or closed, for killing the process.
func CrashedStreams(ctx context.Context, db postgres.Querier, schema postgres.Schema) ([]event.StreamID, error) {
	return postgres.Select(ctx, db, "find commands that have crashed", func(row pgx.CollectableRow) (id event.StreamID, err error) {
		err = row.Scan(postgres.Stream(&id))
		return id, err
	}, schema.SQL(`SELECT DISTINCT stream FROM settle.dead_letters WHERE code = 'crashed'`))
}
