package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// rememberedDays is how long a loss or a stray stays a finding.
const rememberedDays = 7

// losses reports the latest time that the relay found each stream to have lost data.
func (e *exam) losses(ctx context.Context) (string, error) {
	schema := postgres.Schema(e.Namespace)
	rows, _ := e.pool.Query(ctx, schema.SQL(`
		SELECT DISTINCT ON (stream) stream, noticed_at, evidence FROM settle.stream_losses
		WHERE noticed_at > now() - make_interval(days => $1::integer) ORDER BY stream, id DESC`), rememberedDays) // ForEachRow returns the error
	var (
		stream, evidence string
		noticed          time.Time
	)
	_, err := pgx.ForEachRow(rows, []any{&stream, &noticed, &evidence}, func() error {
		fix := "The relay publishes it again, so subscribers may see repeats."
		if stream == e.Namespace.CommandStream() {
			fix = "The relay sends again what commits owe. Have producers resend the commands that got no verdict, under the same ids."
		}
		e.found(Warning, fix+schema.SQL(" Each loss is in the table settle.stream_losses."),
			"NATS lost data of %s, as noticed at %s: %s", stream, noticed.UTC().Format(time.RFC3339), evidence)
		return nil
	})
	return fmt.Sprintf("NATS has lost no data in %d days, as far as the relay has seen", rememberedDays), err
}

// strays reports the messages that others have published to the event stream.
func (e *exam) strays(ctx context.Context) (string, error) {
	const maxSubjectBytes = 200
	schema := postgres.Schema(e.Namespace)
	rows, _ := e.pool.Query(ctx, schema.SQL(`
		SELECT count(*) OVER (), stored_at, subject FROM settle.stray_events
		WHERE stored_at > now() - make_interval(days => $1::integer) ORDER BY stored_at DESC LIMIT 1`), rememberedDays) // ForEachRow returns the error
	var (
		count   int
		stored  time.Time
		subject []byte
	)
	_, err := pgx.ForEachRow(rows, []any{&count, &stored, &subject}, func() error {
		e.found(Warning, schema.SQL("Let only the service publish there, as deploy/nats-permissions.conf does. The table settle.stray_events has copies."),
			"messages that others have published to %s: %d, the latest at %s to %s",
			e.Namespace.EventStream(), count, stored.UTC().Format(time.RFC3339), wire.Printable(string(subject), maxSubjectBytes))
		return nil
	})
	return fmt.Sprintf("only the relay has published events in %d days", rememberedDays), err
}
