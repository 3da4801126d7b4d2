package erasure_test

import (
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/timers"
	"github.com/settle/settle/internal/admin/waiting"
	"github.com/settle/settle/internal/store/waits"
	"github.com/settle/settle/internal/test/must"
)

// The command has no journal row, and nothing in its body names the person.
func TestAWaitThatQuotesAPersonIsBlanked(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	parcels := handlers.NewAggregate[struct{}]("parcel")
	handlers.CreateOrHandle(parcels, "ship", func(ctx *handlers.Context, _ struct{}, _ struct{}) (handlers.Events, error) {
		to, err := handlers.Load[customer](ctx, "customer", ctx.AggregateID())
		if err != nil {
			return nil, err
		}
		return nil, errors.RetryAfter(time.Hour, "nobody delivers to %s", to.State.Name)
	})
	r.more = append(r.more, parcels)
	r.serve()
	for id, name := range map[string]string{"a1": ann, "b2": bob} {
		r.enrol(id, name)
		r.Send("parcel.ship."+id, `{}`)
	}
	r.AwaitRows(2, `settle.waits`)
	service := waiting.Service{Pool: r.Pool, Namespace: r.Namespace}
	must.Get(service.TryNow(t.Context(), waiting.Filter{}, action.By{Actor: "test", Note: ann + " has called"}, false))
	r.AwaitRows(2, `settle.waits WHERE asked_at IS NULL`)
	require.Subset(t, r.places(ann), []string{"waits", "operator_actions"})

	// A replica's report on a try is held up until the erasure is over.
	b := &pgx.Batch{}
	waits.Table{Schema: r.Schema}.QueuePut(b, []waits.Row{{
		Place: waits.Place{Sequence: 1 << 40, Lane: []byte("parcel.late")}, TriedAt: time.Now(), State: waits.Unavailable, Error: ann, About: []string{"customer/a1"},
	}})
	r.forget("a1")
	require.Empty(t, r.places(ann))
	require.Contains(t, r.places(bob), "waits")

	r.Check(r.Pool.SendBatch(t.Context(), b).Close())
	require.Empty(t, r.places(ann))
}

func TestNotesAndErrorsThatQuoteAPersonAreBlankedEverywhere(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.enrol("a1", ann)
	r.enrol("b2", bob)
	r.quiet()
	schedule := timers.Service{Pool: r.Pool, Namespace: r.Namespace}
	must.Get(schedule.Cancel(t.Context(), must.Get(schedule.Plan(t.Context(), timers.Filter{})), action.By{Actor: "test", Note: ann + " asked"}))
	r.Exec(`INSERT INTO settle.skipped_events (name, stream, version, position, actor, note) VALUES ('owed', 'invoice/other', 1, 1, 'test', $1)`, ann+" asked")
	r.Exec(`INSERT INTO settle.bulk_jobs (verb, actor, request, problem) VALUES ('redrive', 'test', '{}', $1)`, "no "+ann)
	for key, quoted := range map[string]string{"customer/a1": strings.ToUpper(ann), "newsletter": ann, "customer/b2": bob} {
		r.Exec(`
			WITH refused AS (
				INSERT INTO settle.outbox (message_id, topic, key, headers, body, held, hold) VALUES ($1::text, 'mail', $1, '{}', '', true, $1) RETURNING id)
			INSERT INTO settle.outbox_holds (key, outbox_id, attempts, error) SELECT $1, id, 1, $2 FROM refused`, key, "bad address "+quoted)
	}
	r.forget("a1")
	require.Empty(t, r.places(ann))
	require.Contains(t, r.places(bob), "outbox_holds")
}
