package history_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/history"
	"github.com/settle/settle/internal/cli/commandfile"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/server/service"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/projection"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type rig struct {
	*testenv.Env
	history.Importer
}

func newRig(t testing.TB, parts ...engine.Part) *rig {
	env := testenv.New(t)
	registry := must.Get(engine.NewRegistry(append(parts, ledger.Aggregate(), ledger.Balances())...))
	start.Prepare(env, registry)
	return &rig{env, history.Importer{Pool: env.Pool, Schema: env.Schema, Registry: registry}}
}

func rows(lines ...string) iter.Seq[history.Row] {
	return commandfile.Events(strings.NewReader(strings.Join(lines, "\n")))
}

func (r *rig) problems(lines ...string) (found []string) {
	must.Get(r.Importer.Check(r.T.Context(), rows(lines...), func(bad *history.RowError) { found = append(found, bad.Error()) }))
	return found
}

func (r *rig) store(lines ...string) history.Totals {
	return must.Get(r.Import(r.T.Context(), rows(lines...)))
}

func (r *rig) balances() []string {
	return testenv.Query[string](r.Env, `SELECT account || '=' || balance FROM `+string(r.Namespace)+`_read.balances ORDER BY 1`)
}

func row(aggregate, id string, version int, name, data string) string {
	return fmt.Sprintf(`{"aggregate":%q,"id":%q,"version":%d,"event":%q,"time":"2019-03-01T10:30:00.123456789+01:00","data":%s}`, aggregate, id, version, name, data)
}

// account returns an account's event. Each after the first deposits 1.
func account(id string, version int) string {
	if version == 1 {
		return row("account", id, 1, "opened", `{"owner":"Zoë","currency":"EUR"}`)
	}
	return row("account", id, version, "deposited", fmt.Sprintf(`{"amount":1,"balance":%d}`, version-1))
}

// interleaved returns the first events of some accounts, oldest first.
func interleaved(accounts, each int) (lines []string) {
	for i := range accounts * each {
		lines = append(lines, account(fmt.Sprint("a", i%accounts), i/accounts+1))
	}
	return lines
}

func TestHistoryReachesModelsAndSubscribersButNoReaction(t *testing.T) {
	t.Parallel()
	var charged sync.Map
	cashier := handlers.NewReaction("cashier").FromBeginning()
	handlers.React(cashier, func(_ *handlers.ReactionContext, e event.Of[ledger.Deposited]) error {
		charged.Store(e.Version, true)
		return nil
	})
	log := projection.Async("log", `CREATE TABLE log (version bigint PRIMARY KEY, at timestamptz, imported boolean)`)
	projection.On(log, func(w *projection.Writer, e event.Of[ledger.Deposited]) {
		w.Row("log", e.Version).Set("at", e.Time).Set("imported", e.Imported)
	})
	r := newRig(t, cashier, log)
	r.store(interleaved(1, 3)...)
	if got := r.balances(); !slices.Equal(got, []string{"a0=2"}) {
		t.Fatalf("with no consumer running, the inline model has %v", got)
	}

	r.Exec(`WITH queued AS (DELETE FROM settle.event_outbox RETURNING streams, versions) INSERT INTO settle.event_log SELECT 3, * FROM queued`)
	if backlog := must.Get(relay.ReadBacklog(t.Context(), r.Env.Pool, r.JS, r.Namespace)); backlog.Events.Count != 3 || backlog.Events.OldestSeconds > 3600 {
		t.Errorf("events from 2019 must not seem to have waited since then: %+v", backlog.Events)
	}

	start.Services(r.Env, start.Host(r.Env), service.Consumer{Config: consumer.Config{Registry: r.Registry}, Relay: true}.Services()...)
	if verdict := r.Ask("account.deposit.a0", `{"amount":10}`); verdict.Version != 4 || !slices.Equal(r.balances(), []string{"a0=12"}) {
		t.Fatalf("a command after the import: %+v", verdict)
	}
	r.AwaitRows(2, string(r.Namespace)+`_read.log WHERE imported AND at = '2019-03-01T09:30:00.123456Z'`)
	testenv.Eventually(t, "the reaction to the command", func() bool { _, done := charged.Load(int64(4)); return done })
	charged.Range(func(version, _ any) bool {
		if version != int64(4) {
			t.Errorf("the reaction ran for the imported event %d", version)
		}
		return true
	})
	testenv.Eventually(t, "the events to be published", func() bool { return r.Stored(r.Namespace.EventStream()) == 4 })
	stream := must.Get(r.JS.Stream(t.Context(), r.Namespace.EventStream()))
	old, fresh := must.Get(stream.GetMsg(t.Context(), 3)).Header, must.Get(stream.GetMsg(t.Context(), 4)).Header
	if old.Get("Settle-Imported") != "true" || old.Get("ce-time") != "2019-03-01T09:30:00.123456Z" || fresh.Get("Settle-Imported") != "" {
		t.Errorf("the imported event has %v, and the other %v", old, fresh)
	}
	if n := r.Count(`settle.event_shapes WHERE type = 'opened' AND since IS NOT NULL`); n != 1 {
		t.Errorf("%d shapes were recorded for the event that only the import wrote", n)
	}
}

func TestAnInterruptedImportIsFinishedByAnother(t *testing.T) {
	t.Parallel()
	r, lines := newRig(t), interleaved(10, 450)
	ctx, interrupt := context.WithCancel(t.Context())
	first := r.Importer
	first.Progress = func(history.Totals) { interrupt() }
	done, err := first.Import(ctx, rows(lines...))
	if !errors.Is(err, context.Canceled) || done.New == 0 || done.New == 4500 {
		t.Fatalf("the interrupted import: %+v, %v", done, err)
	}

	// Two finish it at once, one of them with no room to remember anything.
	forgetful := r.Importer
	forgetful.CacheBytes = 2
	var (
		both   sync.WaitGroup
		totals [2]history.Totals
	)
	for i, importer := range []history.Importer{r.Importer, forgetful} {
		both.Go(func() { totals[i] = must.Get(importer.Import(t.Context(), rows(lines...))) })
	}
	both.Wait()
	if done.New+totals[0].New+totals[1].New != 4500 || r.Count(`settle.events`) != 4500 || r.Count(`settle.streams WHERE version = 450`) != 10 {
		t.Fatalf("%+v and then %+v", done, totals)
	}
	if again := r.store(lines...); again != (history.Totals{Present: 4500}) || r.balances()[9] != "a9=449" || r.Count(`settle.snapshots`) != 10 {
		t.Fatalf("once more: %+v, with %v", again, r.balances())
	}
}

func TestEachBadRowIsNamedOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	start.Consumer(r.Env, consumer.Config{Registry: r.Registry})
	r.Ask("account.open.live", `{"owner":"Ann"}`)
	r.store(account("old", 1), account("old", 2))
	edit := func(line, old, edited string) string { return strings.Replace(line, old, edited, 1) }
	for want, lines := range map[string][]string{
		`line 2: account "a" needs version 2 next`:                   {account("a", 1), account("a", 3), account("a", 4)},
		`line 3: account "a" is at version 2 by now`:                 {account("a", 1), account("a", 2), account("a", 2), account("a", 3)},
		`line 1: the version is 0`:                                   {account("a", 0)},
		`line 1: account "live" already has a version 1, which was`:  {account("live", 1)},
		`line 1: account "live" has an event that was not imported`:  {account("live", 2), account("live", 3)},
		`line 2: account "old" already has a version 2, which is`:    {account("old", 1), edit(account("old", 2), `"amount":1`, `"amount":2`), account("old", 3)},
		`line 1: account "old" already has a version 1, with the ti`: {edit(account("old", 1), "2019", "2018")},
		`line 1: there is no aggregate "acount"; known names`:        {edit(account("a", 1), "account", "acount")},
		`line 1: account has no event "open"; known names`:           {edit(account("a", 1), "opened", "open"), account("a", 2)},
		`line 2: the data does not fit the event deposited: `:        {account("a", 1), edit(account("a", 2), "amount", "amuont"), account("a", 3)},
		`line 1: the event opened has no schema version 2`:           {edit(account("a", 1), `"data"`, `"schema_version":2,"data"`)},
		`line 1: "time" must be a date and a time with its zone`:     {edit(account("a", 1), "+01:00", ""), account("a", 2)},
		`line 1: the time 2919-03-01T09:30:00Z is in the future`:     {edit(account("a", 1), "2019", "2919")},
		`line 1: a row must be an object`:                            {`"opened"`, account("a", 2)},
		`line 1: aggregate id is empty`:                              {account("", 1)},
		`line 2: the file ends before this row does`:                 {account("a", 1), account("a", 2)[:50]},
		`line 1: the event opened is 600029 bytes`:                   {edit(account("a", 1), "Zoë", strings.Repeat("z", 600_000))},
	} {
		if got := r.problems(lines...); len(got) != 1 || !strings.Contains(strings.Replace(got[0], "too_large: ", "", 1), want) {
			t.Errorf("want %s\n got %q", want, got)
		}
	}
	if n := r.Count(`settle.events`); n != 3 {
		t.Errorf("checking has left %d events", n)
	}
}

func TestARowThatAnInlineModelRefusesIsNamed(t *testing.T) {
	t.Parallel()
	r, lines := newRig(t), interleaved(10, 3)
	lines[26] = strings.Replace(lines[26], `"balance":2`, `"balance":-2`, 1)
	totals, err := r.Import(t.Context(), rows(lines...))
	if bad, ok := errors.AsType[*history.RowError](err); !ok || bad.Line != 27 || totals.New != 26 || r.Count(`settle.events`) != 26 {
		t.Fatalf("%+v, %v", totals, err)
	}
	if totals := r.store(interleaved(10, 3)...); totals != (history.Totals{New: 4, Present: 26}) {
		t.Fatalf("the mended file: %+v", totals)
	}
}

func TestWhatTheCheckForgetsIsFoundByTheImport(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.CacheBytes = 2
	lines := append(interleaved(1000, 2), account("a7", 3), account("a8", 4), account("new", 2))
	if got := r.problems(lines...); len(got) != 1 || !strings.HasPrefix(got[0], "line 2003: ") {
		t.Fatalf("the check found %q", got)
	}
	if totals, err := r.Import(t.Context(), rows(lines...)); err == nil || !strings.HasPrefix(err.Error(), "line 2002: ") || totals.New != 2001 {
		t.Fatalf("%+v, %v", totals, err)
	}
}

func TestOldVersionsAreUpcastAndAppliersRun(t *testing.T) {
	t.Parallel()
	type (
		inDollars struct{ Dollars int64 }
		paid      struct{ Cents int64 }
	)
	invoices := handlers.NewAggregate[int64]("invoice")
	handlers.Upcast(handlers.On(invoices, "paid", func(total *int64, e paid) {
		*total += e.Cents
		if *total > 1000 {
			panic("overpaid")
		}
	}).Alias("settled"), 1, func(old inDollars) paid { return paid{100 * old.Dollars} })
	r := newRig(t, invoices)
	lines := []string{row("invoice", "7", 1, "settled", `{"Dollars":6},"schema_version":1`), row("invoice", "7", 2, "paid", `{"Cents":1}`)}
	r.store(lines...)
	got := testenv.Query[string](r.Env, `SELECT concat_ws(' ', type, schema_version, data) FROM settle.events ORDER BY version`)
	if !slices.Equal(got, []string{`paid 2 {"Cents":600}`, `paid 2 {"Cents":1}`}) {
		t.Fatalf("stored %q", got)
	}
	lines = append(lines, row("invoice", "7", 3, "paid", `{"Cents":1}`), row("invoice", "7", 4, "paid", `{"Cents":399}`), row("invoice", "7", 5, "paid", `{"Cents":1}`))
	if got := r.problems(lines...); len(got) != 1 || !strings.HasPrefix(got[0], "line 4: it cannot be applied") || !strings.Contains(got[0], "overpaid") {
		t.Fatalf("the check found %q", got)
	}
}

func TestRowsTakeKeysAndCarryHeaders(t *testing.T) {
	t.Parallel()
	type joined struct{}
	users := handlers.NewAggregate[joined]("user")
	handlers.On[joined, joined](users, "joined", nil)
	handlers.Create(users, "join", func(ctx *handlers.Context, _, _ joined) (handlers.Events, error) {
		return handlers.Events{joined{}}, ctx.Claim("email", "ann@example.com")
	})
	r := newRig(t, users, handlers.CarryHeaders("Tenant"))
	user := func(id, email, header string) string {
		return row("user", id, 1, "joined", fmt.Sprintf(`{},"claims":[{"scope":"email","key":%q}],"headers":{%q:"acme"}`, email, header))
	}
	r.store(user("ann", "ann@example.com", "tenant"))
	got := r.problems(slices.Concat(
		[]string{user("ann", "ann@example.com", "Tenant"), user("twin", "ann@example.com", "Tenant"), user("bob", "bob@example.com", "Tenant"), user("cy", "cy@example.com", "Tennant")},
		interleaved(1, 2000), []string{user("rob", "bob@example.com", "Tenant")})...)
	if len(got) != 3 || got[0] != `line 2: its key of "email" is held by user "ann"` || !strings.HasPrefix(got[1], "line 4: events do not keep") || !strings.HasPrefix(got[2], "line 2005: its key") {
		t.Errorf("the check found %q", got)
	}
	start.Consumer(r.Env, consumer.Config{Registry: r.Registry})
	if verdict := r.Ask("user.join.late", `{}`); verdict.Error == nil || verdict.Error.Code != errors.CodeRejected || r.Count(`settle.events WHERE headers->>'Tenant' = 'acme'`) != 1 {
		t.Errorf("the imported key or header is missing: %+v", verdict)
	}
}

func TestABuildWithOtherInlineModelsMayNotImport(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Registry = must.Get(engine.NewRegistry(ledger.Aggregate()))
	if _, err := r.Import(t.Context(), rows(account("a", 1))); err == nil || !strings.Contains(err.Error(), "not those of this build") {
		t.Fatal(err)
	}
}

// BenchmarkImport times both passes over JSON Lines, with an inline read model. Run it with -benchtime=1000000x.
func BenchmarkImport(b *testing.B) {
	for name, accounts := range map[string]int{"10000-accounts": 10_000, "an-account-each": 1 << 40} {
		b.Run(name, func(b *testing.B) {
			r := newRig(b)
			file := func() iter.Seq[history.Row] {
				text, w := io.Pipe()
				go func() {
					buffered := bufio.NewWriterSize(w, 1<<16)
					for i := range b.N {
						fmt.Fprintln(buffered, account(fmt.Sprint("a", i%accounts), i/accounts+1))
					}
					buffered.Flush()
					w.Close()
				}()
				return commandfile.Events(text)
			}
			b.ResetTimer()
			began := time.Now()
			must.Get(r.Importer.Check(b.Context(), file(), func(bad *history.RowError) { b.Fatal(bad) }))
			b.ReportMetric(time.Since(began).Seconds(), "s/check")
			totals := must.Get(r.Import(b.Context(), file()))
			b.ReportMetric(float64(totals.New)/b.Elapsed().Seconds(), "events/s")
		})
	}
}
