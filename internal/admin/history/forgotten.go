package history

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// forgotten has the people who are on record as erased, whose data an import must not bring back.
type forgotten struct {
	people map[event.StreamID]bool
	last   int64  // the latest erasure that has been read
	salt   []byte // of this run's placeholders
}

func newForgotten() *forgotten {
	return &forgotten{people: map[event.StreamID]bool{}, salt: []byte(rand.Text())}
}

func (f *forgotten) has(person event.StreamID) bool { return f.people[person] }

// readErasures catches up with the erasures. They take turns, so their rows commit in order.
func (r *run) readErasures(ctx context.Context) error {
	if !r.Registry.HasPersonalFields() {
		return nil
	}
	var subject string
	rows, _ := r.Pool.Query(ctx, r.Schema.SQL(`SELECT id, subject FROM settle.erasures WHERE id > $1::bigint ORDER BY id`), r.forgotten.last)
	_, err := pgx.ForEachRow(rows, []any{&r.forgotten.last, &subject}, func() error {
		r.forgotten.people[event.ParseStreamID(subject)] = true
		return nil
	})
	return postgres.Classify("read the erasures", err)
}

// blank takes forgotten people's fields out of a row, and the claims whose keys have what was in them.
func (f *forgotten) blank(registry *engine.Registry, row *Row) {
	if len(f.people) == 0 || row.Err != nil {
		return
	}
	row.Event.Data = registry.BlankEvent(&row.Event, f.has, func(value string) []byte {
		word := strings.ToLower(strings.TrimSpace(value))
		row.Claims = slices.DeleteFunc(slices.Clone(row.Claims), func(c Claim) bool { return word != "" && engine.HasWord([]byte(strings.ToLower(c.Key)), word) })
		mac := hmac.New(sha256.New, f.salt)
		mac.Write([]byte(value))
		return mac.Sum(nil)
	})
}
