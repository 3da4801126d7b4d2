package deadletter

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
)

// maxBacklogStreams is how many streams a run's commits keep in their backlog.
const maxBacklogStreams = 50_000

// A backlog knows each aggregate's open letters, so that no redrive overtakes
// one. Business rejections do not count: they have had their answer.
type backlog struct {
	schema  postgres.Schema
	ignored bool // the request may overtake, or runs nothing

	open    map[event.StreamID][]openLetter // of the streams that are loaded, oldest first
	removed map[int64]bool
}

type openLetter struct {
	id       int64
	conflict bool // its code is id_conflict
}

func (s *Service) newBacklog(r Request) *backlog {
	return &backlog{
		schema: s.schema, ignored: r.Overtake || r.Verb == Discard, open: map[event.StreamID][]openLetter{}, removed: map[int64]bool{},
	}
}

// load reads the open letters of the streams that are not loaded yet. Letters
// whose subject had no id belong to no aggregate, and have no order.
func (b *backlog) load(ctx context.Context, db postgres.Querier, streams ...event.StreamID) error {
	var names []string
	for _, stream := range streams {
		if _, loaded := b.open[stream]; !loaded && !b.ignored && stream.ID != "" {
			names = append(names, stream.String())
		}
	}
	slices.Sort(names)
	for names := range slices.Chunk(slices.Compact(names), MaxLimit) {
		found := map[string][]openLetter{}
		batch := postgres.NewPinnedBatch()
		batch.Queue(b.schema.SQL(`
			SELECT want, d.id, d.code = 'id_conflict' FROM unnest($1::text[]) AS want
			CROSS JOIN LATERAL (
				SELECT id, code FROM settle.dead_letters
				WHERE stream BETWEEN want AND want AND status = 'open' AND code <> 'rejected' -- see journal.QueueFindStops
				ORDER BY stream, id) d
			ORDER BY d.id`), names,
		).Query(func(rows pgx.Rows) error {
			var (
				name string
				l    openLetter
			)
			_, err := pgx.ForEachRow(rows, []any{&name, &l.id, &l.conflict}, func() error {
				found[name] = append(found[name], l)
				return nil
			})
			return err
		})
		if err := db.SendBatch(ctx, batch).Close(); err != nil {
			return postgres.Classify("look for earlier dead letters", err)
		}
		for _, name := range names {
			b.open[event.ParseStreamID(name)] = found[name]
		}
	}
	return nil
}

// ahead returns the id of a loaded stream's oldest open letter if that is earlier than id, and otherwise 0.
func (b *backlog) ahead(stream event.StreamID, id int64) int64 {
	letters := b.open[stream]
	for len(letters) > 0 && b.removed[letters[0].id] {
		delete(b.removed, letters[0].id)
		letters = letters[1:]
		b.open[stream] = letters
	}
	if len(letters) == 0 || letters[0].id >= id {
		return 0
	}
	return letters[0].id
}

// remove notes that a letter is redriven or closed, so that later ones may follow it.
func (b *backlog) remove(id int64) {
	if !b.ignored {
		b.removed[id] = true
	}
}

func whyBehind(earlier int64) string {
	return fmt.Sprintf("it would run ahead of dead letter %d of the same aggregate", earlier)
}
