package subscription

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// A Gate is a transaction's right to write the live inline models. Which those are
// cannot change until the transaction ends.
type Gate struct {
	schema   postgres.Schema
	registry *engine.Registry
	tables   map[string][]table // by model; nil until the batch has run
}

// QueueGate queues the statements that must come before a commit of commands locks
// any stream. They fail, as in an outage, unless the registry's inline models are
// exactly the live ones. The Gate is ready once the batch has run.
func QueueGate(b *pgx.Batch, schema postgres.Schema, registry *engine.Registry) *Gate {
	g := &Gate{schema: schema, registry: registry}
	models := registry.InlineModels()
	if models != "" {
		b.Queue(prependPath, quote(ReadSchema(schema)))
	}
	b.Queue(schema.SQL(`SELECT name, tables FROM settle.pass_gate($1::text)`), models).Query(func(rows pgx.Rows) error {
		var name, encoded string
		g.tables = map[string][]table{}
		_, err := pgx.ForEachRow(rows, []any{&name, &encoded}, func() error {
			var tables []table
			err := json.Unmarshal([]byte(encoded), &tables)
			g.tables[name] = tables
			return err
		})
		return err
	})
	return g
}

// Hold passes the gate again in another transaction, as [QueueGate] would. It asks for no answer, since
// the same models have the same tables. Transactions may share a Gate that is ready.
func (g *Gate) Hold(calls *postgres.Calls) {
	models := g.registry.InlineModels()
	calls.Add(`settle.hold_gate(?::text)`, models)
	if models != "" {
		calls.Add(setPath+"?"+beforePath, quote(ReadSchema(g.schema)))
	}
}

// QueueWrites queues what the inline models make of new events.
func (g *Gate) QueueWrites(b *pgx.Batch, events []event.Record) error {
	_, err := g.QueueWritesAhead(b, events, nil)
	return err
}

// QueueWritesAhead is [Gate.QueueWrites] for a transaction that may not have begun. It reports whether a
// model has written SQL of its own, which cannot share a round trip with [Gate.Hold].
func (g *Gate) QueueWritesAhead(b *pgx.Batch, events []event.Record, twins []engine.Twin) (ownSQL bool, _ error) {
	if g.tables == nil {
		return false, newerr.InvalidState("read models were about to be written before the gate had answered")
	}
	for _, s := range g.registry.Subscribers() {
		if s.Kind != engine.Inline {
			continue
		}
		w := engine.Writes{List: make([]engine.Write, 0, len(events))}
		for i := range events {
			if err := s.Project(&w, &events[i], engine.TwinAt(twins, i)); err != nil {
				return false, err
			}
		}
		ownSQL = ownSQL || slices.ContainsFunc(w.List, func(w engine.Write) bool { return w.Table == "" })
		live := target{service: g.schema, model: s.Name, schema: ReadSchema(g.schema), tables: g.tables[s.Name]}
		if err := live.queue(b, w.List); err != nil {
			return false, err
		}
	}
	return ownSQL, nil
}

// closeGate waits for the commits and the relay's claim under way, and holds up later ones until tx
// ends. Neither this nor a later statement waits longer than timeout for a lock.
func closeGate(ctx context.Context, tx pgx.Tx, schema postgres.Schema, timeout time.Duration) error {
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('lock_timeout', $1::text, true), set_config('idle_in_transaction_session_timeout', '10s', true)`, milliseconds(timeout))
	b.Queue(schema.SQL(`SELECT pg_advisory_xact_lock('settle.subscriptions'::regclass::oid::integer, 0)`))
	return tx.SendBatch(ctx, b).Close()
}
