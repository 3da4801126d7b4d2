package consumer

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
)

// dropErased takes the streams that have been erased since it last ran out of the cache, so that
// an idle aggregate's data does not stay in memory. No decision depends on it: an erasure
// moves the head, and a load that meets its event starts afresh. One goroutine calls it.
func (s *states) dropErased(ctx context.Context) error {
	if !s.loader.Registry.HasPersonalFields() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var stream string
	rows, _ := s.loader.DB.Query(ctx, s.loader.Schema.SQL(`
		SELECT id, stream FROM settle.erased_streams
		WHERE id > coalesce($1::bigint, (SELECT max(id) - 1 FROM settle.erased_streams)) ORDER BY id LIMIT 10000`), s.lastErased)
	if s.lastErased == nil {
		s.lastErased = new(int64)
	}
	_, err := pgx.ForEachRow(rows, []any{s.lastErased, &stream}, func() error {
		s.cache.Invalidate(event.ParseStreamID(stream))
		s.poisoned.Invalidate(event.ParseStreamID(stream))
		return nil
	})
	return postgres.Classify("read the erasures", err)
}
