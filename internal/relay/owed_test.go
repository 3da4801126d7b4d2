package relay_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

// owe adds an obligation to send the sink "a" a note, whose nonce is 7.
func (s *saga) owe(n int) {
	s.Exec(`
		INSERT INTO settle.obligations (created_at, nonce, lane, message_id, topic, headers, body)
		VALUES (now(), 7, 'sink.a', $1::text, $2, json_build_object('Settle-Command-Id', $1::text), $3)`,
		fmt.Sprint("owed-", n), s.Namespace.CommandSubject("sink", "note", "a"), fmt.Appendf(nil, `{"n":%d}`, n))
}

func TestWhatARestoredDatabaseDoesNotOweDoesNotRun(t *testing.T) {
	s := newIdleSaga(t, "")
	stop := start.Consumer(s.Env, consumer.Config{Registry: s.registry})
	s.tick(2, "a")
	stop()
	stop = s.startRelay()
	s.await(`settle.obligations WHERE sequence IS NOT NULL`, 6)
	stop()

	// The backup is from before the relay's work, and only the second tick's commands still wait in NATS.
	for _, sequence := range testenv.Query[uint64](s.Env, `SELECT min(sequence) FROM settle.obligations GROUP BY lane`) {
		require.NoError(t, s.commandStream().DeleteMsg(t.Context(), sequence))
	}
	s.Exec(`
		INSERT INTO settle.outbox (message_id, topic, key, headers, body)
		SELECT message_id, topic, lane, headers, body FROM settle.obligations WHERE reaction IS NULL ORDER BY id;
		DELETE FROM settle.obligations;
		UPDATE settle.subscriptions SET position = 0 WHERE kind = 'reaction'`)

	s.start()
	s.wantEffects("a")
	require.Equal(t, 3, s.count(`settle.dead_letters WHERE code = 'unauthorized' AND message LIKE '%restore%'`))
}

func TestAnOwedCreatingCommandPassesNoOtherThatCreates(t *testing.T) {
	s := newIdleSaga(t, "")
	s.owe(1) // NATS has lost it
	s.owe(2)
	start.Consumer(s.Env, consumer.Config{Registry: s.registry, MaxAttempts: 1000})
	s.publish("sink.amend.a", "waits", `{"n":0}`)
	testenv.Eventually(t, "the command to wait", func() bool { return s.count(`settle.journal`) > 0 })
	ack := must.Get(s.JS.PublishMsg(t.Context(), &nats.Msg{
		Subject: s.Namespace.CommandSubject("sink", "note", "a"), Data: []byte(`{"n":2}`),
		Header: nats.Header{wire.HeaderCommandID: {"owed-2"}, wire.HeaderObligation: {"2.7"}},
	}))
	testenv.Eventually(t, "the second to be acked", func() bool { return s.commandStream().CachedInfo().State.Msgs < ack.Sequence })
	s.startRelay()
	s.await(`settle.events`, 3)
	require.Equal(t, []string{"1", "2"}, testenv.Query[string](s.Env, `SELECT data ->> 'n' FROM settle.events WHERE data ->> 'n' <> '0' ORDER BY version`))
}

func TestTheSenderKeepsAReasonThatAConsumerRecorded(t *testing.T) {
	s := newIdleSaga(t, "")
	s.owe(1)
	s.Exec(`UPDATE settle.obligations SET reason = 'the receiver is down', failed_at = now()`)
	s.startRelay()
	s.await(`settle.obligations WHERE sequence IS NOT NULL`, 1)
	require.Equal(t, 1, s.count(`settle.obligations WHERE reason = 'the receiver is down' AND failed_at IS NOT NULL`))
}

func TestAReasonIsRecordedThoughTheSenderHasTheRow(t *testing.T) {
	s := newIdleSaga(t, "")
	s.owe(1)
	s.startRelay()
	s.await(`settle.obligations WHERE sequence IS NOT NULL`, 1)
	sender := must.Get(s.Pool.Begin(t.Context()))
	defer sender.Rollback(t.Context()) //nolint:errcheck // It has committed, unless the test has failed.
	must.Get(sender.Exec(t.Context(), s.Schema.SQL(`SELECT FROM settle.obligations FOR UPDATE`)))

	s.unavailable.Store(true)
	start.Consumer(s.Env, consumer.Config{Registry: s.registry, BackoffInitial: time.Hour, BackoffMax: time.Hour})
	s.await(fmt.Sprintf(`pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))`, sender.Conn().PgConn().PID()), 1)
	require.NoError(t, sender.Commit(t.Context()))
	s.await(`settle.obligations WHERE reason IS NOT NULL`, 1)
}
