package console

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/admin/timeline"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

func TestATimelineIsTheSameInPagesOfAnySize(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.kill("deposit", "a", `{"amount":1}`)
	r.open("a")
	r.open("b")
	r.apply("deposit", "a", `{"amount":5}`, "Settle-Command-Id", "same")
	r.apply("deposit", "b", `{"amount":50}`)
	r.kill("withdraw", "a", `{"amount":6}`)
	r.kill("deposit", "a", `{`)
	r.apply("transfer", "b", `{"to":"a","amount":20}`, "Settle-Command-Id", "same")
	r.apply("withdraw", "a", `{"amount":6}`)

	for limit := 1; limit <= 8; limit++ {
		var got []string
		for page := (timeline.Page{}); got == nil || page.Next != ""; {
			page = as[timeline.Page](r.get(fmt.Sprintf("/api/v1/aggregates/account/a/timeline?limit=%d&cursor=%s", limit, page.Next)).is(200))
			for _, item := range page.Items {
				line := fmt.Sprint(item.Decision.Stream.ID, " ", item.Decision.Command, " ", item.Decision.Outcome, " #", item.Decision.DeadLetter)
				for _, e := range item.Events {
					line += fmt.Sprint(" v", e.Version)
				}
				got = append(got, line)
			}
		}
		require.Equal(t, []string{
			"a withdraw applied #0 v4", "b transfer applied #0 v3", "a deposit dead_lettered #3", "a withdraw rejected #2",
			"a deposit applied #0 v2", "a open applied #0 v1", "a deposit dead_lettered #1",
		}, got, "limit %d", limit)
	}
	for version, balance := range []int{0, 0, 5, 25, 19} {
		r.get(fmt.Sprint("/api/v1/aggregates/account/a?version=", version)).is(200, fmt.Sprintf(`"version":%d,`, version), fmt.Sprintf(`"balance":%d`, balance))
	}
	r.get("/api/v1/aggregates/account/a?version=5").is(404, "it is at 4")
	r.get("/api/v1/aggregates/account/nobody").is(404)
	r.get("/api/v1/aggregates/account/a/timeline?cursor=x").is(400)
	r.get("/timeline?aggregate=account&id=a&version=3").is(200, "balance&#34;: 25", "sent to", "Dead letter #2")

	require.Equal(t, aggregateList{[]timeline.Head{{Aggregate: "account", AggregateID: "a", Version: 4}}, "a"},
		as[aggregateList](r.get("/api/v1/aggregates/account?limit=1")))
	require.Len(t, as[aggregateList](r.get("/api/v1/aggregates/account?cursor=a")).Aggregates, 1)
	require.Empty(t, as[aggregateList](r.get("/api/v1/aggregates/account?prefix=aa")).Aggregates)
}

func TestAPageOfATimelineIsBoundedInBytes(t *testing.T) {
	t.Parallel()
	type (
		write struct {
			Pad   string `json:"pad,omitempty"`
			Bytes int    `json:"bytes,omitempty"`
			Idle  bool   `json:"idle,omitempty"`
		}
		written struct{ Text string }
	)
	notes := handlers.NewAggregate[struct{}]("note")
	handlers.On[struct{}, written](notes, "written", nil)
	handlers.CreateOrHandle(notes, "write", func(_ *handlers.Context, _ struct{}, c write) (handlers.Events, error) {
		if c.Idle {
			return nil, nil
		}
		return handlers.Events{written{strings.Repeat("e", c.Bytes)}}, nil
	})
	r := newService(t, func(c *Config) { c.Registry = registryOf(t, notes) })

	// Each run is over the budget in another way, and has small items of both lists around it.
	const size, run = 200_000, 14
	pad := strings.Repeat("c", size)
	var want []string
	for _, large := range []write{{Bytes: size}, {Pad: pad}, {Pad: pad, Idle: true}} {
		for _, c := range slices.Concat([]write{{}, {Idle: true}}, slices.Repeat([]write{large}, run), []write{{Idle: true}, {}}) {
			id := fmt.Sprint(len(want))
			r.env.Send("note.write.a", string(must.Get(json.Marshal(c))), wire.HeaderCommandID, id)
			want = slices.Insert(want, 0, id)
		}
	}
	r.env.AwaitRows(len(want), `settle.journal`)

	var got []string
	for page := (timeline.Page{}); got == nil || page.Next != ""; {
		page = as[timeline.Page](r.get("/api/v1/aggregates/note/a/timeline?limit=500&cursor=" + page.Next).is(200))
		var bytes int
		for _, item := range page.Items {
			got, bytes = append(got, item.Decision.CommandID), bytes+len(item.Decision.Body)
			for _, e := range item.Events {
				bytes += len(e.Data)
			}
		}
		require.Less(t, bytes, 2<<20+size+100)
	}
	require.Equal(t, want, got)
}

type (
	till struct{ Total int }
	sale struct {
		Price int `json:"price"`
	}
	sold struct {
		Charged int `json:"charged"`
	}
)

func tillWithFee(t *testing.T, fee int) func(*Config) {
	a := handlers.NewAggregate[till]("till")
	handlers.On(a, "sold", func(s *till, e sold) { s.Total += e.Charged })
	handlers.Create(a, "sell", func(_ *handlers.Context, _ till, c sale) (handlers.Events, error) {
		return handlers.Events{sold{c.Price + fee}}, nil
	})
	return func(c *Config) { c.Registry, c.Build = registryOf(t, a), fmt.Sprint("fee-", fee) }
}

func TestReplayExplainsWhatAnotherBuildWouldDecide(t *testing.T) {
	t.Parallel()
	old := newService(t, tillWithFee(t, 0))
	old.post("/api/v1/commands/till/sell/x?wait=60s", `{"price":100}`, "Settle-Command-Id", "sale 1").is(200)
	require.Equal(t, replay.Totals{Total: 1, ExactMatch: 1}, as[replay.Totals](old.post("/api/v1/replay", "").is(200)))

	r := newConsole(t, old.env, tillWithFee(t, 2))
	r.post("/api/v1/replay", `{"aggregate":"till","aggregate_id":"x","command_id":"sale 1"}`).
		is(200, `"mismatch":1`, `"path":"events.sold.charged"`, `"original":100,"replayed":102`, "other_build")
	r.post("/api/v1/replay", `{"tolerance":2}`).is(200, `"match_within_tolerance":1`)
	r.post("/api/v1/replay", `{"tolerance":-1}`).is(400)
	r.post("/api/v1/replay", `{"aggregate_id":"x"}`).is(400)
	r.post("/api/v1/replay", `{"command_id":"none"}`).is(404)

	button := r.get("/timeline?aggregate=till&id=x").is(200)
	r.submit("/replay", "aggregate", button.field("aggregate"), "id", button.field("id"), "command_id", button.field("command_id")).
		is(200, "mismatch", "<del><mark>100</mark></del><ins><mark>102</mark></ins>", "Other build")

	// A build that cannot fold the events still lists them.
	newConsole(t, old.env).get("/timeline?aggregate=till&id=x").is(200, "The state cannot be shown", "charged")
}

func TestTheOverviewCoversTheWholeService(t *testing.T) {
	t.Parallel()
	worker := newService(t)
	r := newConsole(t, worker.env) // of a replica that decides nothing
	seen := func(figure string) bool {
		points := as[map[string][]map[string]any](r.get("/api/v1/traffic"))["points"]
		for _, p := range points {
			if value, _ := p[figure].(float64); value > 0 {
				return true
			}
		}
		return false
	}
	testenv.Eventually(t, "throughput and dead letters", func() bool {
		worker.kill("deposit", "a", `{`)
		return seen("settled_per_second") && seen("dead_letters_per_second")
	})
	r.await("/", "1 consumer").is(200, "relayed by", `class="stroke"`)

	r.post("/api/v1/pause", "").is(200, `"changed":true`)
	r.post("/api/v1/pause", "").is(200, `"changed":false`)
	testenv.Eventually(t, "lag", func() bool {
		r.post("/api/v1/commands/account/deposit/a?wait=20ms", `{`)
		return seen("lag")
	})
	r.submit("/resume").is(200, "Pause the service")
	r.await("/api/v1/status", `"lag":{"waiting":0`)
}

func TestTheConsoleSaysWhenPostgreSQLIsDown(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	proxy, url := env.ProxyDatabase(t)
	pool, err := postgres.Open(t.Context(), url, "console")
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	r := newConsole(t, env, func(c *Config) { c.Pool = pool })
	proxy.Refuse()
	proxy.Cut()
	r.get("/").is(200, "PostgreSQL cannot be used", "Throughput")
	r.get("/dead-letters").is(503, "Not available right now")
	r.get("/api/v1/aggregates/account/a").is(503, `"unavailable"`)
	r.post("/api/v1/commands/account/open/a?wait=0", `{"owner":"o"}`).is(202)
	proxy.Resume()
	r.await("/dead-letters", "No dead letters")
}

func TestAnUnreadableSnapshotDoesNotHideAnAggregate(t *testing.T) {
	t.Parallel()
	r := newService(t)
	r.open("a")
	r.apply("deposit", "a", `{"amount":5}`)
	r.env.Exec(`INSERT INTO settle.snapshots VALUES ('account/a', 1, $1, '[broken')`, registryOf(t, ledger.Aggregate()).Shape("account"))
	require.Equal(t, int64(5), r.balance("a"))
}
