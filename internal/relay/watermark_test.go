package relay

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/postgres"
)

func TestWatermarkWaitsForEarlierWritersOnly(t *testing.T) {
	type probe struct {
		next    int64
		writers []string
		safe    int64 // 0: the watermark stays
	}
	for name, probes := range map[string][]probe{
		"no writers":          {{5, nil, 5}},
		"always some writer":  {{5, []string{"a"}, 0}, {9, []string{"b"}, 5}, {12, []string{"c"}, 9}},
		"one slow writer":     {{5, []string{"a", "b"}, 0}, {9, []string{"a"}, 0}, {12, []string{"c"}, 5}},
		"it is prepared":      {{5, []string{"a"}, 0}, {9, []string{preparedWriter}, 0}, {12, nil, 12}},
		"it already had been": {{5, []string{preparedWriter}, 0}, {9, []string{preparedWriter}, 0}},
	} {
		var f watermark
		for i, p := range probes {
			if safe, ok := f.observe(p.next, "one", p.writers); ok != (p.safe > 0) || ok && safe != p.safe {
				t.Errorf("%s: probe %d gave %d, %v; want %d", name, i, safe, ok, p.safe)
			}
		}
	}
}

func TestWatermarkDropsWhenOldValuesMayReturn(t *testing.T) {
	for name, f := range map[string]*watermark{"failover": {tableVersion: "old"}, "clock set back": {tableVersion: "new", byClock: true}} {
		f.value.Store(100)
		if _, ok := f.observe(50, "new", nil); ok || f.get() != 0 {
			t.Errorf("%s: the watermark is %d", name, f.get())
		}
	}
}

// pages runs a statement as the relay would, rolls it back, and returns how many
// pages it touched. Unlike time, that does not depend on the machine.
func (r *rig) pages(statement, types, args string) int {
	r.t.Helper()
	ctx := r.t.Context()
	conn, err := pgx.Connect(ctx, r.DatabaseURL)
	r.must(err)
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, fmt.Sprintf("BEGIN; %s; PREPARE s (%s) AS %s", postgres.PinPlans, types, r.Schema.SQL(statement)))
	r.must(err)
	var explained []struct {
		Plan struct {
			Hit  int `json:"Shared Hit Blocks"`
			Read int `json:"Shared Read Blocks"`
		}
	}
	r.must(conn.QueryRow(ctx, "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) EXECUTE s ("+args+")").Scan(&explained))
	_, err = conn.Exec(ctx, "ROLLBACK")
	r.must(err)
	return explained[0].Plan.Hit + explained[0].Plan.Read
}

const batchOfTen = 10

func (r *rig) claimPages(watermark int64) int {
	return r.pages(claimEvents, "bigint, bigint, integer, integer", fmt.Sprint(watermark, ", 0, ", batchOfTen, ", 1000"))
}

func (r *rig) freshPages(watermark int64) int {
	return r.pages(selectFresh, "bigint, bigint, integer, text", fmt.Sprint("1000000, ", watermark, ", ", batchOfTen, ", 'settle.cmd.'"))
}

// fill adds the rows from..through to the queues of events and of messages.
func (r *rig) fill(from, through int) {
	r.exec(`INSERT INTO settle.event_outbox (streams, versions) SELECT '{account/a}', ARRAY[i] FROM generate_series($1::bigint, $2) i`, from, through)
	r.exec(`INSERT INTO settle.outbox (message_id, topic, key, headers, body)
	        SELECT i, 't', i, '{}', '' FROM generate_series($1::bigint, $2) i`, from, through)
}

func TestOpenTransactionNeitherStallsNorSlowsTheRelay(t *testing.T) {
	r := newRig(t)
	const dead = 30_000
	unrelated := r.begin()
	_, err := unrelated.Exec(t.Context(), `SELECT pg_current_xact_id()`)
	r.must(err)
	r.fill(1, dead)
	r.exec(`DELETE FROM settle.event_outbox; DELETE FROM settle.outbox`)

	relay := r.start()
	r.enqueue(r.Pool, mail(r.createStream("MAIL"), "k", "flows"))
	r.wantEvents(r.append(1))
	r.wantBodies("MAIL", "flows")
	var term *term
	r.eventually("the watermarks to pass the dead rows", func() bool {
		term = relay.term.Load()
		return term != nil && term.eventWatermark.get() > dead && term.messageWatermark.get() > dead
	})
	relay.stop()
	placing := func(watermark int64) int {
		r.exec(`INSERT INTO settle.placing_permits VALUES (now() + interval '1 hour', $1)`, watermark)
		return r.pages(`SELECT settle.place_events($1, $2)`, "text[], bigint[]", `'{account/a}', '{1}'`)
	}
	if bounded, unbounded := placing(term.eventWatermark.get()), placing(0); unbounded < bounded+200 {
		t.Errorf("a commit that places its events touches %d pages from the watermark, and %d without it", bounded, unbounded)
	}
	for name, pages := range map[string][2]int{
		"events":   {r.claimPages(term.eventWatermark.get()), r.claimPages(0)},
		"messages": {r.freshPages(term.messageWatermark.get()), r.freshPages(0)},
	} {
		if pages[0] > 20 || pages[1] < 200 {
			t.Errorf("%s: a scan touches %d pages from the watermark, and %d without it", name, pages[0], pages[1])
		}
	}
}

func TestWorkPerBatchDoesNotGrowWithTheBacklog(t *testing.T) {
	r := newRig(t)
	measure := func(from, through int) [3]int {
		r.fill(from, through)
		r.exec(`INSERT INTO settle.event_log SELECT i, '{account/a}', ARRAY[i] FROM generate_series($1::bigint, $2) i`, from, through)
		r.exec(`INSERT INTO settle.events (stream, version, recorded_at, id, schema_version, type, data)
		        SELECT 'account/a', i, now(), gen_random_uuid(), 1, 'e', '{}' FROM generate_series($1::bigint, $2) i`, from, through)
		return [3]int{r.claimPages(0), r.freshPages(0), r.pages(eventlog.SelectEvents, "bigint, bigint", fmt.Sprint("0, ", batchOfTen))}
	}
	small, large := measure(1, 500), measure(501, 50_000)
	for i, name := range []string{"claiming events", "reading messages", "reading events"} {
		if large[i] > 2*small[i] {
			t.Errorf("%s touches %d pages with 500 rows waiting, and %d with 50,000", name, small[i], large[i])
		}
	}
}
