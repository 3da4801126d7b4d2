package deadletter

import (
	"context"
	"strings"
	"unicode"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
)

// maxSimilarIDs is enough to tell one similar id from several.
const maxSimilarIDs = 100

// similarIDs lists existing aggregates whose ids may differ from this one's only in
// letter case or surrounding space.
//
// An index on lower(stream) would slow down every new aggregate, and a scan would read
// them all. So this walks the primary key as a trie: it extends each prefix by
// every case of the next character, and keeps those that some stream starts with.
func (s *Service) similarIDs(ctx context.Context, id event.StreamID) ([]string, error) {
	var (
		places    []int64
		spellings []string
		runes     = []rune(strings.TrimSpace(id.ID))
	)
	for i, r := range runes {
		for other, first := r, true; first || other != r; other, first = unicode.SimpleFold(other), false {
			places, spellings = append(places, int64(i)), append(spellings, string(other))
		}
	}
	streams, err := postgres.Select(ctx, s.config.Pool, "look for an aggregate with a similar id", pgx.RowTo[string], s.schema.SQL(`
		WITH RECURSIVE walk (prefix, place) AS (
			SELECT $1::text COLLATE "C", 0::bigint
			UNION ALL
			SELECT prefix || c.spelling, walk.place + 1
			FROM walk JOIN unnest($2::bigint[], $3::text[]) AS c (place, spelling) USING (place)
			WHERE starts_with((SELECT min(stream) FROM settle.streams WHERE stream >= prefix || c.spelling), prefix || c.spelling))
		SELECT found.stream FROM walk CROSS JOIN LATERAL (
			SELECT stream FROM settle.streams
			WHERE stream >= prefix AND stream < prefix || '!' AND version > 0 -- the prefix itself, or with a space next
			LIMIT $5::integer) found
		WHERE place IN (0, $4::bigint) LIMIT 2 * $5::integer`), id.Aggregate+"/", places, spellings, len(runes), maxSimilarIDs)
	return postgres.Column(streams, func(stream *string) string { return event.ParseStreamID(*stream).ID }), err
}
