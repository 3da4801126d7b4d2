package relay_test

import (
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestAReactionThatWaitsSaysSo(t *testing.T) {
	s := newSaga(t)
	for _, id := range ten {
		s.stuck.Store(id, true)
	}
	s.tick(3, ten...)
	s.await(`settle.events WHERE type = 'noted'`, 60)
	s.await(`settle.obligations WHERE reaction = 'counter'`, 30)
	s.Exec(`UPDATE settle.obligations SET created_at = now() - interval '1 hour' WHERE id = (SELECT min(id) FROM settle.obligations WHERE reaction = 'counter')`)
	s.awaitMetrics(
		`settle_subscription_behind_events{name="counter"} 30`, `settle_subscription_held_events{name="counter"} 30`,
		`settle_subscription_held_oldest_seconds{name="counter"} 3\d\d\d.*`,
		`settle_retries_total{aggregate="counter-on-src",code="unavailable",command="ticked"} .*`,
		`settle_commands_waiting 0`, `settle_commands_oldest_age_seconds 0`,
	)
	s.awaitLog(`name=counter held=30`)
	require.NotContains(t, regexp.MustCompile(`.*held=30.*`).FindString(s.log.String()), "the provider is down", "a reason may quote data")
	require.Regexp(t, `warning, reactions: counter has 30 events waiting, the oldest for 1h0m.*the provider is down`, s.examine())

	s.unavailable.Store(true)
	sent := time.Now()
	s.publish("sink.note.waits", "first", `{"n":1}`)
	s.awaitMetrics(`settle_commands_waiting 1`)
	testenv.Eventually(t, "the age of the command, and of no delivery", func() bool {
		lag := must.Get(status.Read(t.Context(), s.Pool, s.JS, s.Namespace)).Lag
		return lag != nil && lag.Deliveries == 30 && lag.OldestSeconds > 0 && lag.OldestSeconds <= time.Since(sent).Seconds()
	})

	s.unavailable.Store(false)
	s.stuck.Clear()
	s.wantEffects(ten...)
	s.awaitMetrics(`settle_subscription_behind_events{name="counter"} 0`, `settle_subscription_held_oldest_seconds{name="counter"} 0`)
}
