package relay

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/holds"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestAMessageThatWasNotRefusedCannotBeDropped(t *testing.T) {
	r := newRig(t)
	service := holds.Service{Pool: r.Pool, Namespace: r.Namespace}
	var calls, droppable atomic.Int64
	r.enqueue(r.Pool, mail("t", "k", "1"), mail("t", "k", "2"))
	r.startOn(r.Pool, r.NATS, Config{Publisher: func(context.Context, Message) error {
		switch calls.Add(1) {
		case 1:
			return errors.Unavailable("not now")
		case 3: // the hold has moved on to the second message
			listed := must.Get(service.List(t.Context(), holds.Filter{}, 0, 10)).Messages
			dropped := must.Get(service.Drop(t.Context(), action.Plan[holds.Message]{IDs: []int64{1, 2}}, action.By{Actor: "ada"}))
			droppable.Add(int64(len(listed)+dropped.Count) + r.backlog().HeldKeys + r.number(`SELECT settle.outbox_drop(2)::integer`))
		}
		return nil
	}})
	r.awaitDrained()
	require.EqualValues(t, 3, calls.Load())
	require.Zero(t, droppable.Load())
}

func TestADropDuringARefusalFreesTheKey(t *testing.T) {
	r := newRig(t)
	drop, dropping := r.begin(), make(chan error, 1)
	var calls atomic.Int64
	r.enqueue(r.Pool, mail("t", "k", "1"), mail("t", "k", "2"))
	r.startOn(r.Pool, r.NATS, Config{Publisher: func(_ context.Context, m Message) error {
		switch call := calls.Add(1); {
		case call == 1:
			return errors.Unavailable("not now")
		case call == 2:
			_, err := drop.Exec(t.Context(), r.Schema.SQL(`SELECT settle.outbox_drop(1)`))
			dropping <- err
		case string(m.Body) == "2":
			return nil
		}
		return errors.Invalid("never")
	}})
	r.must(testenv.Receive(t, "the drop", dropping))
	r.eventually("the relay to wait for the drop", func() bool {
		return r.number(`SELECT count(*) FROM pg_locks WHERE NOT granted AND $1 = ANY (pg_blocking_pids(pid))`, drop.Conn().PgConn().PID()) > 0
	})
	r.must(drop.Commit(t.Context()))
	r.awaitDrained()
}

func TestARefusalDoesNotQuoteWhatWasErasedMeanwhile(t *testing.T) {
	r := newRig(t)
	r.enqueue(r.Pool, mail("t", "a", "ann"), mail("t", "b", "bob"))
	r.startOn(r.Pool, r.NATS, Config{Publisher: func(_ context.Context, m Message) error {
		r.exec(`UPDATE settle.outbox SET body = 'blank' WHERE key = 'a'`)
		return errors.Invalid("bad address %s", m.Body)
	}})
	r.eventually("both to be set aside", func() bool { return r.backlog().SetAside == 2 })
	require.Zero(t, r.number(`SELECT count(*) FROM settle.outbox_holds WHERE error LIKE '%ann%'`))
	require.EqualValues(t, 1, r.number(`SELECT count(*) FROM settle.outbox_holds WHERE error LIKE '%bob%'`))
}
