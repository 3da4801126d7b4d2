// Package layout keeps the one [wire.Layout] that all consumers follow. Replacing it ends every
// term of theirs in the same transaction, so nothing commits under an earlier one.
package layout

import (
	"context"
	"encoding/json"
	"time"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Record is the layout, and what an operator has asked for.
type Record struct {
	wire.Layout       // it has no partitions until a consumer has started
	Epoch       int64 // the terms under this layout have higher epochs

	Wanted    wire.Partitioning // zero if the count has never been changed
	WantedBy  string
	WantedAt  time.Time
	WantedFor time.Duration // how long ago that was, by PostgreSQL's clock
	WaitsFor  string
}

// A Store is the layout of one namespace.
type Store struct {
	DB     postgres.Querier
	Schema postgres.Schema
}

// Read returns the record.
func (s Store) Read(ctx context.Context) (Record, error) { return s.read(ctx, "") }

// Lock returns the record, and keeps it as it is until the transaction in DB ends.
// PostgreSQL ends that if the client is silent for half a minute.
func (s Store) Lock(ctx context.Context) (Record, error) {
	if _, err := s.DB.Exec(ctx, `SELECT set_config('idle_in_transaction_session_timeout', '30s', true)`); err != nil {
		return Record{}, postgres.Classify("lock the partitions' layout", err)
	}
	return s.read(ctx, "FOR UPDATE")
}

func (s Store) read(ctx context.Context, lock string) (r Record, _ error) {
	var now time.Time
	err := s.DB.QueryRow(ctx, s.Schema.SQL(`
		SELECT coalesce(layout, '{}')::json, coalesce(epoch, 0), coalesce(wanted, '{}')::json, coalesce(wanted_by, ''),
		       coalesce(wanted_at, 'epoch'), now(), waits_for
		FROM settle.partition_layout `+lock),
	).Scan(&r.Layout, &r.Epoch, &r.Wanted, &r.WantedBy, &r.WantedAt, &now, &r.WaitsFor)
	r.WantedFor = now.Sub(r.WantedAt)
	return r, postgres.Classify("read the partitions' layout", err)
}

// Replace puts a layout in the place of the known one. It reports false if another has been quicker.
func (s Store) Replace(ctx context.Context, known Record, next wire.Layout) (bool, error) {
	return s.change(ctx, known, next, nil, "")
}

// Ask is [Store.Replace], and records that an operator wants a partitioning.
func (s Store) Ask(ctx context.Context, known Record, next wire.Layout, wanted wire.Partitioning, actor string) (bool, error) {
	text, err := json.Marshal(wanted)
	if err != nil {
		return false, err
	}
	return s.change(ctx, known, next, new(string(text)), actor)
}

func (s Store) change(ctx context.Context, known Record, next wire.Layout, wanted *string, actor string) (changed bool, _ error) {
	text, err := json.Marshal(next)
	if err != nil {
		return false, err
	}
	var epoch *int64
	if known.Partitions() > 0 {
		epoch = &known.Epoch
	}
	err = s.DB.QueryRow(ctx, s.Schema.SQL(`SELECT settle.change_layout($1::bigint, $2::text, $3::integer, $4::text, $5::text)`),
		epoch, string(text), next.Partitions()+1, wanted, actor).Scan(&changed)
	return changed, postgres.Classify("change the partitions' layout", err)
}

// Explain records what keeps the known layout from being replaced.
func (s Store) Explain(ctx context.Context, known Record, waitsFor string) error {
	_, err := s.DB.Exec(ctx, s.Schema.SQL(`UPDATE settle.partition_layout SET waits_for = $2::text WHERE epoch = $1::bigint`), known.Epoch, waitsFor)
	return postgres.Classify("record what a repartition waits for", err)
}

// A Change is a change of the partition count that has not ended.
type Change struct {
	To      int       `json:"to"`
	Serving int       `json:"serving"` // the partitions that have owners meanwhile
	By      string    `json:"by,omitempty"`
	Since   time.Time `json:"since,omitzero"`

	// Unfinished means that the stream does not have the new count, which only the command can give it.
	Unfinished bool   `json:"unfinished,omitempty"`
	WaitsFor   string `json:"waits_for,omitempty"`
}

// Change returns the change that is under way, or nil, given the stream's partitioning.
func (r Record) Change(stream wire.Partitioning) *Change {
	c := &Change{To: stream.Count, Serving: r.Partitions(), WaitsFor: r.WaitsFor}
	if r.Wanted.Count > 0 {
		c.To, c.By, c.Since, c.Unfinished = r.Wanted.Count, r.WantedBy, r.WantedAt.UTC(), r.Wanted.Count != stream.Count
	}
	if !c.Unfinished && (c.Serving == 0 || c.Serving == c.To) {
		return nil
	}
	return c
}
