package consumer_test

import (
	"testing"

	"github.com/settle/settle/internal/test/testenv"
)

// BenchmarkColdLoad times a command, from publish to verdict, for an aggregate
// that has a million events and is not in the cache.
func BenchmarkColdLoad(b *testing.B) {
	const events = 1_000_000
	w := &world{Env: testenv.New(b, testenv.Partitions(1)), t: b}
	w.Exec(`
		WITH head AS (INSERT INTO settle.streams VALUES ('list/long', $1::bigint))
		INSERT INTO settle.events (stream, version, recorded_at, id, schema_version, type, data)
		SELECT 'list/long', version, now(), gen_random_uuid(), 1, 'added', '{"item":"x"}' FROM generate_series(1, $1::bigint) AS version`, events)
	version := int64(events)

	for _, from := range []string{"events", "snapshot"} {
		b.Run(from, func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				if from == "events" {
					w.Exec(`DELETE FROM settle.snapshots`)
				}
				replica := w.start(running(lists(nil)))
				w.Ask("list.add.other", itemBody("x")) // so that it is up and connected
				b.StartTimer()
				verdict := w.Ask("list.add.long", itemBody("x"))
				b.StopTimer()
				version++
				equal(b, "version", []int64{verdict.Version}, version)
				equal(b, "stop", []error{replica.Stop()}, nil)
				b.StartTimer()
			}
		})
	}
}
