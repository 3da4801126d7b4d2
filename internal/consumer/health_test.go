package consumer

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestLivenessFailsOnlyOnceABatchIsPastEveryDeadline(t *testing.T) {
	h := newHealth(slog.Default())
	done := h.trying(&batch{})
	limit := stuckAfter + maxRounds*time.Minute
	for age, alive := range map[time.Duration]bool{0: true, limit - time.Minute: true, limit + time.Second: false} {
		if err := h.stuck(time.Now().Add(age), time.Minute); (err == nil) != alive {
			t.Errorf("after %s without progress, got %v", age, err)
		}
	}
	done()
	require.NoError(t, h.stuck(time.Now().Add(2*limit), time.Minute))
}
