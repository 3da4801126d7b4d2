package consumer_test

import (
	"fmt"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

func TestAReadOnlyServerThatComesFirstInTheURLIsPassedOver(t *testing.T) {
	w := newWorld(t)
	former := testenv.New(t, testenv.OwnServers(), testenv.Bare())
	primary := must.Get(url.Parse(w.DatabaseURL))
	password, _ := primary.User.Password()
	former.Exec(fmt.Sprintf(`ALTER ROLE CURRENT_USER PASSWORD '%s'; ALTER DATABASE postgres SET default_transaction_read_only = on`, password))
	s := fragile(lists(nil))
	s.database = strings.Replace(w.DatabaseURL, primary.Host, former.Servers.Postgres.Addr()+","+primary.Host, 1)
	w.start(s)
	w.add("a", "0")
	w.awaitItems("a", "0")
}

func TestNoDateStyleOrQueryModeDeadLettersACommand(t *testing.T) {
	w := newWorld(t)
	var items []string
	for _, mode := range []string{"cache_describe", "exec", "simple_protocol", "describe_exec"} {
		s := fragile(lists(nil))
		s.database = w.DatabaseURL + "&datestyle=SQL,DMY&default_query_exec_mode=" + mode
		r := w.start(s) // it has to read the history, and the journal for the resend
		for range 2 {
			verdict := w.Ask("list.add.a", itemBody(mode), wire.HeaderCommandID, mode)
			equal(t, mode, []string{verdict.Outcome}, "applied")
		}
		items = append(items, mode)
		w.Check(r.Stop())
	}
	w.awaitItems("a", items...)
	w.wantNoAttemptSpent()
}

func TestASlowHandlerThatHoldsItsHeadsOutlastsTheServersIdleLimit(t *testing.T) {
	w := newWorld(t)
	const idleFor = `pg_stat_activity WHERE application_name = $1 AND state = 'idle in transaction' AND state_change < now() - $2::interval`
	var cut atomic.Int32
	name := string(w.Namespace)
	s := fragile(lists(func(ctx *handlers.Context, _ list, item string) error {
		if item != "slow" {
			return nil
		}
		_, _ = handlers.Load[list](ctx, "list", "hot")
		if w.Count(idleFor, name, "0") == 0 { // lose the race, slowly
			w.addElsewhere("hot")
			w.Exec(`SELECT pg_sleep(0.1)`)
			return nil
		}
		testenv.Eventually(t, "twice the limit to pass", func() bool { return w.Count(idleFor, name, "600 ms") > 0 || w.Count(idleFor, name, "0") == 0 })
		if w.Count(idleFor, name, "0") == 0 {
			cut.Add(1)
		}
		return nil
	}))
	s.database = w.DatabaseURL + "&idle_in_transaction_session_timeout=300&application_name=" + name
	w.start(s)
	w.Ask("list.add.hot", itemBody("x"))
	w.add("a", "slow")
	testenv.Eventually(t, "a verdict", func() bool { return cut.Load() > 0 || len(w.items("a")) > 0 })
	equal(t, "transactions that the server ended", []int32{cut.Load()}, 0)
	w.wantNoAttemptSpent()
}
