package subscription

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// A Gate says which read models a transaction may write. That cannot change
// until the transaction ends.
type Gate struct {
	schema   postgres.Schema
	registry *engine.Registry
	open     map[string]openModel // nil until the batch has run
}

type openModel struct {
	generation int64
	tables     []table
}

// QueueGate queues the statements that must come before a commit of commands locks
// any stream. The Gate is ready once the batch has run.
func QueueGate(b *pgx.Batch, schema postgres.Schema, registry *engine.Registry) *Gate {
	g := &Gate{schema: schema, registry: registry}
	models := []string{}
	for _, s := range registry.Subscribers() {
		if s.Kind != engine.Reaction {
			models = append(models, s.Name+" "+s.Fingerprint)
		}
	}
	if len(models) > 0 {
		b.Queue(prependPath, quote(ReadSchema(schema)))
	}
	b.Queue(schema.SQL(`SELECT * FROM settle.pass_gate($1::text[])`), models).Query(func(rows pgx.Rows) error {
		var (
			name, tables string
			generation   int64
		)
		g.open = map[string]openModel{}
		_, err := pgx.ForEachRow(rows, []any{&name, &generation, &tables}, func() error {
			model := openModel{generation: generation}
			err := json.Unmarshal([]byte(tables), &model.tables)
			g.open[name] = model
			return err
		})
		return err
	})
	return g
}

// QueueWrites queues what the inline models make of new events.
func (g *Gate) QueueWrites(b *pgx.Batch, events []event.Record) error {
	if g.open == nil {
		return refuse("read models were about to be written before the gate had answered")
	}
	for _, s := range g.registry.Subscribers() {
		model, open := g.open[s.Name]
		if !open {
			continue
		}
		var w engine.Writes
		if s.Kind == engine.Inline {
			w.List = make([]engine.Write, 0, len(events))
			for i := range events {
				if err := s.Project(&w, &events[i]); err != nil {
					return err
				}
			}
		}
		if err := (target{model: s.Name, schema: ReadSchema(g.schema), tables: model.tables}).queue(b, w.List); err != nil {
			return err
		}
	}
	return nil
}

// closeGate waits for the commits under way, and holds up later ones until tx
// ends. Neither this nor a later statement waits longer than patience for a lock.
func closeGate(ctx context.Context, tx pgx.Tx, schema postgres.Schema, patience time.Duration) error {
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('lock_timeout', $1::text, true), set_config('idle_in_transaction_session_timeout', '10s', true)`,
		fmt.Sprintf("%dms", patience.Milliseconds()))
	b.Queue(schema.SQL(`SELECT pg_advisory_xact_lock('settle.subscriptions'::regclass::oid::integer, 0)`))
	return tx.SendBatch(ctx, b).Close()
}
