package timers_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/timers"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var ada = action.By{Actor: "ada", Note: "paid by phone"}

// set commits messages to the outbox, as a handler's commit does.
func set(env *testenv.Env, db postgres.Querier, messages ...outgoing.Message) {
	b := &pgx.Batch{}
	outgoing.Queue(b, env.Schema, messages)
	env.Check(db.SendBatch(env.T.Context(), b).Close())
}

func expiry(env *testenv.Env, messageID, setBy, name, order string) outgoing.Message {
	return outgoing.Message{
		ID: messageID, Topic: env.Namespace.CommandSubject("order", "expire", order), Key: "order/" + order,
		Timer: fmt.Sprintf("%q %s", setBy, name), At: time.Now().Add(time.Hour),
	}
}

func TestTimersAreFoundAndPaged(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	service := timers.Service{Pool: env.Pool, Namespace: env.Namespace}
	const odd = `a.b "é"/1`
	env.Exec(`INSERT INTO settle.subscriptions (name, kind, fingerprint, origin) VALUES ('cashier', 'reaction', '', 0)`)
	set(env, env.Pool,
		expiry(env, "own", "order/"+odd, "deadline", odd), expiry(env, "others", "payment/7", "late deadline", "2"),
		expiry(env, "reaction", "cashier-on-payment/7", "deadline", "3"),
		outgoing.Message{ID: "letter", Topic: "letters", Key: "payment/7", At: time.Now().Add(48 * time.Hour)})
	find := func(f timers.Filter) (ids []string) {
		for page := (timers.Listing{}); ; {
			page = must.Get(service.List(t.Context(), f, page.Next, 1))
			for _, timer := range page.Timers {
				ids = append(ids, timer.MessageID)
			}
			if page.Next == "" {
				return ids
			}
		}
	}
	require.Equal(t, []string{"own", "others", "reaction", "letter"}, find(timers.Filter{}))
	require.Equal(t, []string{"own"}, find(timers.Filter{AggregateID: odd}))
	require.Equal(t, []string{"own", "reaction"}, find(timers.Filter{Name: "deadline"}))
	require.Equal(t, []string{"others", "reaction", "letter"}, find(timers.Filter{Aggregate: "payment", AggregateID: "7"}))
	for _, f := range []timers.Filter{{Aggregate: "order"}, {Command: "expire"}, {DueBefore: time.Now().Add(24 * time.Hour)}} {
		require.Equal(t, []string{"own", "others", "reaction"}, find(f))
	}
	own := must.Get(service.List(t.Context(), timers.Filter{}, "", 1)).Timers[0]
	require.Equal(t, []string{"deadline", "order/" + odd, "order", odd, "expire"}, []string{own.Name, own.SetBy, own.Aggregate, own.AggregateID, own.Command})
}

// Each rival holds its change uncommitted until the operator is waiting for the timer's row.
func TestAnOperatorWhoLosesARaceChangesNothing(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	service := timers.Service{Pool: env.Pool, Namespace: env.Namespace}
	rivals := map[string]func(pgx.Tx){
		"replaced":  func(tx pgx.Tx) { set(env, tx, expiry(env, "new", "order/1", "deadline", "1")) },
		"withdrawn": func(tx pgx.Tx) { set(env, tx, outgoing.Message{Timer: `"order/1" deadline`, Cancel: true}) },
	}
	for name, rival := range rivals {
		for _, change := range []func(timers.Service, action.Plan[timers.Timer]) (action.Result[timers.Timer], error){
			func(s timers.Service, p action.Plan[timers.Timer]) (action.Result[timers.Timer], error) {
				return s.Fire(t.Context(), p, ada)
			},
			func(s timers.Service, p action.Plan[timers.Timer]) (action.Result[timers.Timer], error) {
				return s.Cancel(t.Context(), p, ada)
			},
		} {
			set(env, env.Pool, expiry(env, "old", "order/1", "deadline", "1"))
			plan := must.Get(service.Plan(t.Context(), timers.Filter{Name: "deadline"}))
			tx := must.Get(env.Pool.Begin(t.Context()))
			rival(tx)
			done := make(chan action.Result[timers.Timer], 1)
			go func() { done <- must.Get(change(service, plan)) }()
			env.AwaitRows(1, `pg_stat_activity WHERE $1::integer = ANY (pg_blocking_pids(pid))`, int(tx.Conn().PgConn().PID()))
			env.Check(tx.Commit(t.Context()))

			require.Equal(t, action.Result[timers.Timer]{Items: []timers.Timer{}, Gone: plan.IDs}, testenv.Receive(t, "the change", done), name)
			require.Equal(t, name == "replaced", env.Count(`settle.outbox_schedule WHERE message_id = 'new'`) == 1, name)
			require.Zero(t, env.Count(`settle.outbox`)+env.Count(`settle.operator_actions`), name)
		}
	}

	// The operator who wins has fired it for good, and only once.
	set(env, env.Pool, expiry(env, "old", "order/1", "deadline", "1"))
	plan := must.Get(service.Plan(t.Context(), timers.Filter{Name: "deadline"}))
	require.Equal(t, 1, must.Get(service.Fire(t.Context(), plan, ada)).Count)
	require.Zero(t, must.Get(service.Fire(t.Context(), plan, ada)).Count)
	set(env, env.Pool, outgoing.Message{Timer: `"order/1" deadline`, Cancel: true})
	require.Equal(t, []string{"old"}, testenv.Query[string](env, `SELECT message_id FROM settle.outbox`))
	require.Equal(t, []string{"fire_timer ada paid by phone order 1 old"},
		testenv.Query[string](env, `SELECT concat_ws(' ', action, actor, note, aggregate, aggregate_id, message_id) FROM settle.operator_actions`))
}
