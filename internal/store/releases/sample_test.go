package releases_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/releases"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestASampleHasTheOneOddEventAmongThousandsAlike(t *testing.T) {
	const usual, odd = `{"amount":1,"balance":1}`, `{"amount":1,"balance":1,"fee":1}`
	env := testenv.New(t)
	env.Exec(`
		INSERT INTO settle.events (stream, version, recorded_at, id, schema_version, type, data)
		SELECT 'account/a', n, now(), gen_random_uuid(), 1, 'deposited', CASE n WHEN 7000 THEN $2::text ELSE $1::text END::json
		FROM generate_series(1, 20000) n`, usual, odd)
	store := releases.Store{DB: env.Pool, Schema: env.Schema, Registry: must.Get(engine.NewRegistry(ledger.Aggregate()))}

	sampled := map[string]int{}
	for _, e := range must.Get(store.Inspect(t.Context())).Samples(shape.Event{Aggregate: "account", Type: "deposited", Version: 1}) {
		sampled[string(e.Data)]++
	}
	require.Equal(t, map[string]int{usual: 199, odd: 1}, sampled)
}
