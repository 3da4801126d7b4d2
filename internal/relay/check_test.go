package relay

import (
	"sync/atomic"
	"testing"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestSuccessorChecksTheLastBatchInFewRoundTrips(t *testing.T) {
	r := newRig(t)
	first := r.start()
	r.wantEvents(r.append(maxAppend))
	first.stop()

	database, databaseURL := r.ProxyDatabase(t)
	var trips atomic.Int64
	database.Intercept(func(d testenv.Direction, _ []byte) testenv.Action {
		if d == testenv.ToServer {
			trips.Add(1)
		}
		return testenv.Pass
	})
	pool := must.Get(postgres.Open(t.Context(), databaseURL, "test"))
	t.Cleanup(pool.Close)
	successor := r.startOn(pool, r.NATS, Config{})
	r.eventually("the successor to publish", func() bool { t := successor.term.Load(); return t != nil && t.reconciled.Load() })
	if got := trips.Load(); got >= maxAppend {
		t.Errorf("the successor asked PostgreSQL %d times before it went on after %d events", got, maxAppend)
	}
}
