package consumer

import (
	"testing"
	"time"
)

func TestLivenessFailsOnlyOnceABatchIsPastEveryDeadline(t *testing.T) {
	b := &batch{}
	r := &Runner{config: Config{HandlerTimeout: time.Minute}, scheduler: scheduler{running: map[*batch]bool{b: true}}}
	limit := stuckAfter + maxRounds*time.Minute
	for age, alive := range map[time.Duration]bool{0: true, limit - time.Minute: true, limit + time.Second: false} {
		b.progressed.Store(int64(now()) - int64(age))
		if err := r.Alive(); (err == nil) != alive {
			t.Errorf("after %s without progress, Alive returned %v", age, err)
		}
	}
}
