package relay

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/must"
)

// idleTerm returns a term that has no workers, and can only read.
func (r *rig) idleTerm() *term {
	return &term{
		Relay:            &Relay{pool: r.Pool, schema: r.Schema, log: slog.New(slog.DiscardHandler)},
		messageWatermark: newIDWatermark("outbox", "NOT held"),
	}
}

// owe adds open obligations, spread over lanes.
func (r *rig) owe(count, lanes int, reaction string) {
	r.exec(`
		INSERT INTO settle.obligations (created_at, lane, reaction, message_id, topic, headers, body)
		SELECT now(), 'a.' || n % $2::integer, nullif($3::text, ''), '', '', '{}', '' FROM generate_series(1, $1::integer) AS n`, count, lanes, reaction)
}

func TestAReactionWhoseCallsAllFailIsFedOnlyUpToACeiling(t *testing.T) {
	r := newRig(t)
	hasRoom := func() bool {
		return must.Get(newFeeder(r.idleTerm()).hasRoom(t.Context(), "dead", &window{}))
	}
	r.owe(100_000, 100_000, "dead")
	require.False(t, hasRoom())
	r.exec(`DELETE FROM settle.obligations WHERE id <= 1000`)
	require.True(t, hasRoom())
}

func TestTimersWaitForConsumersThatStandStillButNotForStuckAggregates(t *testing.T) {
	r := newRig(t)
	hasRoomAfter := func(pause time.Duration) bool {
		timers := &releaser{term: r.idleTerm(), crowded: true, pace: pace{wentAt: time.Now().Add(-pause)}}
		return must.Get(timers.hasRoom(t.Context()))
	}
	r.owe(3000, 10, "")
	require.True(t, hasRoomAfter(slowestPace), "a few slow aggregates")
	r.owe(3000, 1500, "")
	require.False(t, hasRoomAfter(slowestPace), "many that no consumer has reached")
	require.True(t, hasRoomAfter(longestTimerPause), "timers never stop altogether")
	r.exec(`UPDATE settle.obligations SET reason = 'down', failed_at = now() WHERE id IN (SELECT min(id) FROM settle.obligations GROUP BY lane)`)
	require.True(t, hasRoomAfter(slowestPace), "many that are stuck")
}
