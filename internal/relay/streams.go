package relay

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// sameLoss is how long further evidence about a stream counts as that of the same loss.
	sameLoss = time.Minute

	// keptRecords is how many of the latest losses, and of the latest strays, PostgreSQL keeps.
	keptRecords = 1000
)

const upsertSeenStream = `
	INSERT INTO settle.seen_streams VALUES ($1::text, $2::text, $3::bigint, $4::timestamptz)
	ON CONFLICT (name) DO UPDATE SET (config, last_sequence, seen_at) = (excluded.config, excluded.last_sequence, excluded.seen_at)`

// A seenStream is a row of the table seen_streams.
type seenStream struct {
	config string
	last   int64
	at     time.Time
}

// stream looks a stream up, reports any loss that this shows, and remembers the stream.
// It creates one that is missing, if that is allowed. Each stream has one worker that calls it.
func (t *term) stream(ctx context.Context, name string) (jetstream.Stream, error) {
	if err := t.connected(); err != nil {
		return nil, err
	}
	stream, err := t.lookUp(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		stream, err = t.create(ctx, name)
	}
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		err = fmt.Errorf("%w: run `consumer migrate`", err)
	}
	if err != nil {
		return nil, broker.Classify("look up stream "+name, err)
	}
	return stream, t.remember(ctx, stream.CachedInfo())
}

func (t *term) lookUp(ctx context.Context, name string) (jetstream.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return t.js.Stream(ctx, name)
}

func (t *term) create(ctx context.Context, name string) (jetstream.Stream, error) {
	if err := RestoreStreams(ctx, t.pool, t.js, t.config.Namespace); err != nil {
		return nil, fmt.Errorf("%w, and it cannot be created: %w", jetstream.ErrStreamNotFound, err)
	}
	if t.config.EnsureStreams != nil {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		if err := t.config.EnsureStreams(ctx); err != nil {
			return nil, err
		}
	}
	return t.lookUp(ctx, name)
}

// RestoreStreams creates those of the streams that a relay has seen and that are now
// missing. They get the configuration that they had, so limits stay the same, and the count of
// partitions that was last asked for.
// A command stream that an operator had closed is left for `migrate` to create.
func RestoreStreams(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	rows, _ := db.Query(ctx, postgres.Schema(namespace).SQL(`SELECT config::json FROM settle.seen_streams ORDER BY name`))
	configs, err := pgx.CollectRows(rows, pgx.RowTo[jetstream.StreamConfig])
	if err != nil {
		return postgres.Classify("read the streams' configurations", err)
	}
	known, err := layout.Store{DB: db, Schema: postgres.Schema(namespace)}.Read(ctx)
	if err != nil {
		return err
	}
	for _, config := range configs {
		if config.Name == namespace.CommandStream() && known.Wanted.Count > 0 {
			config.SubjectTransform = broker.Transform(namespace, known.Wanted)
		}
		if isClosed(namespace, config) {
			continue
		}
		if err := broker.CreateIfMissing(ctx, js, config); err != nil {
			return err
		}
	}
	return nil
}

// isClosed reports whether a stream is the command stream and takes no commands,
// which is how an operator begins to make it anew.
func isClosed(namespace wire.Namespace, config jetstream.StreamConfig) bool {
	open := broker.Streams{Namespace: namespace}.Commands()
	return config.Name == open.Name && !slices.Contains(config.Subjects, open.Subjects[0])
}

func (t *term) remember(ctx context.Context, info *jetstream.StreamInfo) error {
	name := info.Config.Name
	seen := t.seen[name]
	if seen.at.IsZero() {
		err := t.read(ctx, "read what is known of a stream", func(b *pgx.Batch) {
			b.Queue(t.schema.SQL(`SELECT config, last_sequence, seen_at FROM settle.seen_streams WHERE name = $1::text`), name).
				QueryRow(scanInto(&seen.config, &seen.last, &seen.at))
		})
		if err != nil && !errors.Is(err, pgx.ErrNoRows) {
			return err
		}
	}
	kept := info.Config
	kept.FirstSeq = 0 // or a stream that is created again would skip what it has lost
	config, err := json.Marshal(kept)
	if err != nil {
		return err
	}
	now := seenStream{config: string(config), last: int64(info.State.LastSeq), at: info.TimeStamp}
	evidence := seen.loss(now, info.Created)
	if isClosed(t.config.Namespace, kept) {
		now.last, evidence = 0, "" // it is about to be deleted, which will be no loss
	}
	if evidence != "" {
		t.doubt.Store(true)
		if err := t.reportLoss(ctx, name, evidence); err != nil {
			return err
		}
	}
	if evidence != "" || now.last != seen.last || now.config != seen.config {
		err = t.write(ctx, "remember a stream", func(b *pgx.Batch) {
			b.Queue(t.schema.SQL(upsertSeenStream), name, now.config, now.last, now.at)
		})
	}
	if err == nil {
		*seen = now
	}
	return err
}

// loss returns what shows that a stream has lost data since it was seen, or "".
func (s seenStream) loss(now seenStream, created time.Time) string {
	at := s.at.UTC().Format(time.RFC3339)
	switch {
	case s.last > 0 && created.After(s.at):
		return fmt.Sprintf("it has been created anew since %s, when it ended at sequence %d", at, s.last)
	case now.last < s.last:
		return fmt.Sprintf("it ends at sequence %d, and ended at %d at %s", now.last, s.last, at)
	}
	return ""
}

// reportLoss tells operators, in the log and through doctor, that NATS has lost data.
func (t *term) reportLoss(ctx context.Context, stream, evidence string) error {
	var isNew bool
	err := t.write(ctx, "record a loss", func(b *pgx.Batch) {
		b.Queue(t.schema.SQL(`
			WITH added AS (
				INSERT INTO settle.stream_losses (stream, evidence) SELECT $1::text, $2::text
				WHERE NOT EXISTS (SELECT FROM settle.stream_losses WHERE stream = $1::text AND noticed_at > now() - $3::bigint * interval '1 ms')
				RETURNING 1)
			SELECT count(*) > 0 FROM added`), stream, evidence, sameLoss.Milliseconds()).QueryRow(scanInto(&isNew))
		b.Queue(t.schema.SQL(`DELETE FROM settle.stream_losses WHERE id <= (SELECT max(id) FROM settle.stream_losses) - $1::integer`), keptRecords)
	})
	if err == nil && isNew {
		t.metrics.losses.WithLabelValues(stream).Inc()
		t.log.Error("NATS has lost data; what PostgreSQL holds is being sent again, and producers must resend commands that got no verdict",
			"stream", stream, "evidence", evidence)
	}
	return err
}
