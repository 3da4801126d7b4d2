package relay

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
)

// A queue is nearly always empty, so that is when the relay's statements are planned.
func TestABacklogIsReadOnceByPlansMadeForEmptyQueues(t *testing.T) {
	const backlog, readsPerRow = 20_000, 12
	commands := func(r *rig, count int) {
		messages := make([]outgoing.Message, count)
		for i := range messages {
			id := strconv.Itoa(i)
			messages[i] = outgoing.Message{Topic: r.Namespace.CommandSubject("account", "open", id), Key: id}
		}
		r.enqueue(r.Pool, messages...)
	}
	for name, queue := range map[string]struct {
		fill   func(r *rig, count int)
		stream func(r *rig) string
	}{
		"commands": {
			commands,
			func(r *rig) string { return r.Namespace.CommandStream() },
		},
		"commands that NATS has lost": {
			func(r *rig, count int) {
				r.exec(`
					INSERT INTO settle.obligations (created_at, lane, message_id, topic, headers, body)
					SELECT now(), 'account.' || i, i, $2::text || i, '{}', '' FROM generate_series(1, $1::integer) i`,
					count, r.Namespace.CommandSubject("account", "open", "a"))
			},
			func(r *rig) string { return r.Namespace.CommandStream() },
		},
		"dead letters": {
			func(r *rig, count int) { r.addLetters(count, []byte("x")) },
			func(r *rig) string { return r.Namespace.DeadLetterStream() },
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			for _, table := range []string{"outbox", "obligations", "dead_letter_outbox", "dead_letters"} {
				r.exec(`ALTER TABLE settle.` + table + ` SET (autovacuum_enabled = off)`)
				r.exec(`VACUUM ANALYZE settle.` + table)
			}
			pool := must.Get(postgres.Open(t.Context(), r.DatabaseURL+"&pool_max_conns=1", string(r.Namespace)))
			defer pool.Close()
			relay := r.startOn(pool, r.NATS, Config{})
			for _, count := range []int{1, backlog} {
				want := r.Stored(queue.stream(r)) + count
				queue.fill(r, count)
				r.eventually(fmt.Sprint(want, " messages"), func() bool { return r.Stored(queue.stream(r)) >= want })
			}
			relay.stop()
			pool.Close()
			r.eventually("the server to have the relay's counts", func() bool {
				return r.Count(`pg_stat_activity WHERE application_name = $1`, string(r.Namespace)) == 0
			})
			reads := r.number(`SELECT sum(idx_tup_fetch + seq_tup_read) FROM pg_stat_user_tables WHERE schemaname = $1`, r.Schema.Name())
			if reads < backlog || reads > readsPerRow*backlog {
				t.Errorf("the relay read %d rows to publish %d", reads, backlog)
			}
		})
	}
}
