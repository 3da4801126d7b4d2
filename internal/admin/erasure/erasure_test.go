package erasure_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/erasure"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// spread puts a customer's name in every place that can hold it.
func (r *rig) spread(id, name string) {
	r.t.Helper()
	r.enrol(id, name)
	r.apply("invoice.issue.unlucky-"+id, `{"customer":"`+id+`","cents":13}`)
	r.Ask("invoice.issue.credit-"+id, `{"customer":"`+id+`","cents":-1}`)
	r.Ask("customer.register."+id, `{"name":"`+name, wire.HeaderCommandID, "cut-"+id)
	r.Ask("customer.rename."+id, `{"to":"`+name+`"}`)
	r.Ask("invoice.issue.misspelt-"+id, `{"custmer":"`+id+`","cents":5,"care_of":"`+name+`"}`)
	r.Ask("invoice.issue.wrapped-"+id, `{"specversion":"1.0","id":"1","source":"s","type":"t","data":{"customer":"`+id+`","care_of":"`+name+`"}}`,
		"Content-Type", wire.CEStructuredType)

	cut := testenv.Query[int64](r.Env, `SELECT id FROM settle.dead_letters WHERE command_id = $1`, "cut-"+id)
	r.redrive(cut, registration(name), "as "+name+" asked")
	r.quiet()
	must.Get(r.JS.Publish(r.t.Context(), r.Namespace.EventSubject("customer", "seen", id), []byte(name)))
	r.apply("customer.note."+id, `{}`)
	r.quiet()
}

func TestNothingOfAPersonIsLeft(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.serve()
	r.spread("a1", ann)
	r.apply("customer.note.a1", `{"times":130}`)
	r.spread("b2", bob)
	stop()
	r.version = 2 // so that the first tables are kept for a rollback
	stop = r.serve()
	r.apply("customer.note.a1", `{}`)
	r.quiet()
	everywhere := []string{
		"DEAD_LETTERS", "EVENTS", "dead_letter_actions", "dead_letters", "events", "journal", "kept users", "outbox_schedule", "owed", "snapshots", "stray_events", "users",
	}
	require.Equal(t, everywhere, r.places(ann))
	const (
		books  = `SELECT concat_ws(' ', stream, version, id, data ->> 'cents', data ->> 'limit', data #>> '{parties,1}') FROM settle.events WHERE type <> 'settle-erased' ORDER BY stream, version`
		others = `SELECT j::text FROM settle.journal j WHERE stream LIKE '%b2' UNION ALL SELECT e::text FROM settle.events e WHERE stream LIKE '%b2'
			UNION ALL SELECT d::text FROM settle.dead_letters d WHERE stream LIKE '%b2' ORDER BY 1`
	)
	booksBefore, othersBefore := r.texts(books), r.texts(others)

	planned := must.Get(r.eraser().ForgetOne(t.Context(), person("a1"), "test", true))
	require.Equal(t, everywhere, r.places(ann), "after a dry run")
	require.Zero(t, r.Count("settle.erasures"))
	misspelt := r.letters(`"custmer":"a1"`)
	require.Equal(t, erasure.Suspected{DeadLetters: misspelt}, planned.Suspected)
	report := r.forget("a1", misspelt...)

	require.Empty(t, r.places(ann))
	planned.DryRun, planned.Finished = false, true
	require.Equal(t, planned.Events, report.Events)
	require.Equal(t, 135, report.Events)
	require.Equal(t, []int{planned.DeadLetters + 1, planned.Messages, planned.Published}, []int{report.DeadLetters, report.Messages, report.Published})
	require.Equal(t, []string{"owed", "users"}, report.Models)
	require.Equal(t, []int{1, 1}, []int{planned.Claims, report.Claims})
	require.Equal(t, []string{"customer/b2"}, r.texts(`SELECT holder FROM settle.claims`))
	require.Zero(t, r.Count(`settle.journal WHERE stream = 'customer/a1' AND detail ->> 'lookups' LIKE '%"key"%' AND command = 'register'`))
	require.Equal(t, booksBefore, r.texts(books))
	require.Equal(t, othersBefore, r.texts(others))
	require.Contains(t, r.places(bob), "EVENTS")
	require.Equal(t, []string{"erased"}, r.texts(`SELECT convert_from(body, 'UTF8') FROM settle.dead_letters WHERE command_id = 'cut-a1'`))
	require.Regexp(t, `^\{"cents":5,"text":"Dear erased-\w{16}, welcome"\}$`,
		r.texts(`SELECT convert_from(body, 'UTF8') FROM settle.outbox_schedule WHERE topic = 'letters' AND key = 'customer/a1'`)[0])
	records := must.Get(erasure.Records(t.Context(), r.Pool, r.Schema))
	require.Len(t, records, 1)
	require.NotNil(t, records[0].FinishedAt)

	told := map[string]int{}
	r.quiet()
	for len(r.told) > 0 {
		e := <-r.told
		require.Equal(t, person("a1"), e.Data.Subject)
		require.Equal(t, e.AggregateID == "of-a1", e.Header("Tenant") == "acme")
		told[e.AggregateID] += len(e.Data.Versions)
	}
	require.Equal(t, map[string]int{"a1": 133, "of-a1": 1, "unlucky-a1": 1}, told)

	// A second person's address must not clash with the first's, and a new relay must find the stream in order.
	r.forget("b2", r.letters(`"custmer":"b2"`)...)
	stop()
	r.serve()
	r.apply("customer.note.a1", `{}`)
	r.expectExactModels()
	require.Empty(t, append(r.places(ann), r.places(bob)...))
	require.Zero(t, r.Count("settle.stream_losses"))
	require.EqualValues(t, r.Count("settle.events")+2, r.stream(r.Namespace.EventStream()).CachedInfo().State.LastSeq, "each event once, and two strays")
}

func TestTheServiceGoesOnAfterAnErasure(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.enrol("a1", ann)
	r.enrol("b2", bob)
	r.forget("a1")

	// The timer no longer meets its min or its Validate, and nor does the one that it sets.
	r.Exec(`UPDATE settle.outbox_schedule SET due_at = now() WHERE topic LIKE '%.remind.a1'`)
	r.AwaitRows(1, `settle.journal WHERE command = 'remind'`)
	require.Equal(t, []string{"applied"}, r.texts(`SELECT outcome FROM settle.journal WHERE command = 'remind'`))

	again := r.apply("customer.register.a1", registration(ann), wire.HeaderCommandID, "register-a1")
	require.True(t, again.Duplicate)
	require.NotContains(t, string(again.Events[0].Data), ann)
	r.apply("invoice.issue.later", `{"customer":"a1","cents":1}`)
	r.quiet()
	require.Empty(t, r.places(ann))

	var results []string
	replayer := must.Get(replay.New(r.eraser().Registry, "test", replay.Options{}))
	summary := must.Get(replayer.Run(t.Context(), replay.NewDatabase(r.Pool, r.Schema), replay.Selection{}, replay.Observer{Result: func(result *replay.Result) error {
		if result.Aggregate == "customer" || result.Aggregate == "invoice" {
			results = append(results, fmt.Sprint(result.Command, " ", result.AggregateID, " ", result.Status, result.Causes))
		}
		return nil
	}}))
	require.True(t, summary.OK())
	require.ElementsMatch(t, []string{
		"register a1 no_comparison[erased]", "issue of-a1 no_comparison[erased]",
		"register b2 exact_match[]", "issue of-b2 exact_match[]", "remind a1 exact_match[]", "issue later exact_match[]",
	}, results)

	// What was not blanked still tells two commands apart, and a producer gets none of a timer's leniency.
	other := r.Ask("customer.register.a1", `{"name":"x","email":"y","limit":8}`, wire.HeaderCommandID, "register-a1")
	require.Equal(t, errors.CodeIDConflict, other.Error.Code)
	require.Equal(t, errors.CodeInvalid, r.Ask("customer.remind.b2", `{"email":"erased-0123456789abcdef","age":0}`).Error.Code)
}

func TestAnOldVersionUnderAnAliasIsBlankedAsItIsStored(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.Exec(`
		WITH head AS (INSERT INTO settle.streams VALUES ('customer/a1', 1)), queued AS (INSERT INTO settle.event_outbox (streams, versions) VALUES ('{customer/a1}', '{1}'))
		INSERT INTO settle.events (stream, version, id, type, schema_version, recorded_at, data) VALUES ('customer/a1', 1, gen_random_uuid(), 'joined', 1, now(), $1)`,
		`{"who":"`+ann+`","shoe":44}`)
	r.serve()
	r.quiet()
	require.Equal(t, []string{"EVENTS", "events", "users"}, r.places(ann))
	require.Equal(t, []string{"customer.joined.shoe"}, r.forget("a1").Undeclared)
	require.Empty(t, r.places(ann))
	require.Regexp(t, `^1 \{"who":"erased-\w{16}","shoe":44\}$`, r.texts(`SELECT schema_version || ' ' || data FROM settle.events WHERE version = 1`)[0])
}

func TestWorkThatReadThePersonBeforeTheErasureLeavesNothing(t *testing.T) {
	t.Parallel()
	for name, command := range map[string][2]string{
		"a handler that is about to snapshot": {"customer.note.a1", `{"times":128,"hold":true}`},
		"another aggregate's handler":         {"invoice.issue.slow", `{"customer":"a1","cents":1,"hold":true}`},
		"a command that has the name":         {"invoice.issue.slow", `{"customer":"a1","cents":1,"hold":true,"care_of":"` + ann + `"}`},
		"a redrive":                           {"invoice.issue.slow", `{"customer":"a1","cents":1,"hold":true,"care_of":"` + ann + `"}`},
		"a reaction":                          {"invoice.issue.slow", `{"customer":"a1","cents":14}`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.serve()
			r.enrol("a1", ann)
			if name == "a redrive" {
				r.Ask(command[0], `{"customer":"a1","cents":-1}`)
				r.redrive(r.letters(`"cents":-1`), command[1], "")
			} else {
				r.Send(command[0], command[1])
			}
			testenv.Receive(t, "the call to start", r.held)

			// The call goes on once the erasure waits for it, or else has finished without it.
			release, eraser := sync.OnceFunc(func() { close(r.release) }), r.eraser()
			eraser.Step = func(step string) {
				if strings.Contains(step, "the verdict") || strings.Contains(step, "reactions") && name == "a reaction" {
					release()
				}
			}
			must.Get(eraser.ForgetOne(t.Context(), person("a1"), "test", false))
			release()
			r.quiet()
			require.Empty(t, r.places(ann))
			require.Equal(t, 3, r.Count(`settle.journal WHERE outcome = 'applied' AND stream NOT LIKE 'mailer%'`))
		})
	}
}

func TestCommandsFlowWhileTwoPeopleAreForgotten(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.serve()
	people := map[string]string{"a1": ann, "b2": bob, "c3": cy}
	var (
		senders, erasers sync.WaitGroup
		stopped          atomic.Bool
		invoices         atomic.Int64
	)
	for id, name := range people {
		r.enrol(id, name)
		senders.Go(func() {
			for i := 0; i < 20 && !stopped.Load(); i++ {
				r.Ask("customer.note."+id, `{}`)
				r.Ask(fmt.Sprint("invoice.issue.", id, "-", i), `{"customer":"`+id+`","cents":100}`)
				invoices.Add(1)
			}
		})
	}
	testenv.Eventually(t, "commands to flow", func() bool { return invoices.Load() > 10 })
	failures := make([]error, 2)
	for i, id := range []string{"a1", "b2"} {
		erasers.Go(func() { _, failures[i] = r.eraser().ForgetOne(t.Context(), person(id), "test", false) })
	}
	erasers.Wait()
	stopped.Store(true)
	senders.Wait()
	require.NoError(t, errors.Join(failures...))
	r.expectExactModels()
	require.Empty(t, append(r.places(ann), r.places(bob)...))
	require.Contains(t, r.places(cy), "owed")
	require.Zero(t, r.Count("settle.dead_letters"))
	require.Equal(t, []string{fmt.Sprint(100 * (invoices.Load() + 3))}, r.texts(`SELECT sum(cents)::text FROM "`+string(r.Namespace)+`_read".owed`))
}

func TestWhatIsMadeFromBlanksDoesNotKeepAnErasureGoing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.enrol("a1", ann)
	eraser, sweeps := r.eraser(), 0
	eraser.Step = func(step string) {
		if strings.HasPrefix(step, "Blanking") { // the sweep has done its searching, and misses this invoice
			sweeps++
			r.apply(fmt.Sprint("invoice.issue.", sweeps), `{"customer":"a1","cents":1}`)
		}
	}
	must.Get(eraser.ForgetOne(t.Context(), person("a1"), "test", false))
	require.Equal(t, 3, sweeps)
	require.Empty(t, r.places(ann))
}

// A fuse ends an erasure at its nth statement, as a crash would.
type fuse struct {
	left atomic.Int64
	blow context.CancelFunc
}

func (f *fuse) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	if f.left.Add(-1) == 0 {
		f.blow()
	}
	return ctx
}

func (*fuse) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func TestAnErasureThatKeepsCrashingIsFinished(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.enrol("a1", ann)
	r.Ask("customer.register.a1", `{"name":"`+ann)
	r.apply("invoice.issue.unlucky", `{"customer":"a1","cents":13}`)
	r.quiet()

	crashes := 0
	for statements := int64(1); ; statements += 2 + statements/8 {
		ctx, cancel := context.WithCancel(t.Context())
		config, f := must.Get(pgxpool.ParseConfig(r.DatabaseURL)), &fuse{blow: cancel}
		config.ConnConfig.Tracer = f
		f.left.Store(statements)
		eraser := r.eraser()
		eraser.Pool = must.Get(pgxpool.NewWithConfig(ctx, config))
		_, err := eraser.ForgetOne(ctx, person("a1"), "test", false)
		crashed := ctx.Err() != nil
		cancel()
		eraser.Pool.Close()
		if err == nil {
			break
		}
		require.True(t, crashed, "%v", err)
		crashes += r.Count("settle.erasures WHERE finished_at IS NULL")
	}
	require.Greater(t, crashes, 5)
	require.Empty(t, r.places(ann))
	require.Zero(t, r.Count("settle.erasures WHERE salt IS NOT NULL"))
	require.Len(t, r.texts(`SELECT DISTINCT data #>> '{parties,0,address}' FROM settle.events WHERE type = 'issued'`), 1, "equal values stay equal")
	r.expectExactModels()
}

func TestAnErasureWaitsForTheRelayAndForSubscribers(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.serve()
	events := r.stream(r.Namespace.EventStream())
	slow := must.Get(events.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "slow", FilterSubject: "*.evt.invoice.>"}))
	must.Get(events.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "elsewhere", FilterSubject: "*.evt.*.*.b2"}))
	r.enrol("b2", bob)
	r.enrol("a1", ann)
	r.quiet()
	stop()

	hasty := r.eraser()
	hasty.WaitTimeout = 50 * time.Millisecond
	report, err := hasty.ForgetOne(t.Context(), person("a1"), "test", false)
	require.ErrorContains(t, err, "for the relay")
	require.False(t, report.Finished)
	require.Equal(t, []string{"EVENTS", "erasures"}, r.places(ann))

	r.serve()
	r.quiet()
	_, err = hasty.ForgetOne(t.Context(), person("a1"), "test", false)
	require.ErrorContains(t, err, `the consumer "slow" of the event stream to acknowledge`)
	for _, kind := range []string{"issued", "issued", event.ErasedType} {
		m := must.Get(slow.Next(jetstream.FetchMaxWait(testenv.Patience)))
		require.Equal(t, "invoice."+kind, m.Headers().Get(wire.HeaderCEType))
		r.Check(m.DoubleAck(t.Context()))
	}
	r.forget("a1")
	require.Empty(t, r.places(ann))
	require.Equal(t, 1, r.Count("settle.erasures"))
}

func TestWhoCannotBeForgotten(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.enrol("a1", ann)
	for subject, want := range map[string]string{
		"customer/a":  `no trace of customer "a"`,
		"customer/":   "id is empty",
		"custommer/a": "no aggregate custommer",
		"invoice/x":   "no field of this build is personal to the aggregate invoice",
	} {
		_, err := r.eraser().ForgetOne(t.Context(), event.ParseStreamID(subject), "test", false)
		require.ErrorContains(t, err, want)
	}
	require.Zero(t, r.Count("settle.erasures"))

	// Someone who never came to exist may still have left a dead letter.
	r.Ask("customer.register.b2", `{"naem":"`+bob+`"}`)
	r.forget("b2")
	require.Empty(t, r.places(bob))
	require.Zero(t, r.Count("settle.events WHERE stream = 'customer/b2'"))

	// After a restore, the saved list has people whom the database has not met.
	reports := must.Get(r.eraser().Forget(t.Context(), erasure.Request{Subjects: []event.StreamID{person("c3"), person("a1")}, Actor: "test", Again: true}))
	require.True(t, reports[0].Finished && reports[1].Finished)
	require.Empty(t, r.places(ann))
}

func TestAServiceWithTheLeastPrivilegeForgets(t *testing.T) {
	t.Parallel()
	r := newRig(t, testenv.Bare())
	name := string(r.Namespace)
	deployed := func(file string) string {
		return strings.NewReplacer(".SETTLE_", "."+strings.ToUpper(name)+"_", "settle", name).Replace(string(must.Get(os.ReadFile("../../../deploy/" + file))))
	}
	server := must.Get(devstack.StartNATS(t.Context(), devstack.NATSOptions{
		Dir: t.TempDir(), Binary: os.Getenv(testenv.NATSServerVariable), Config: deployed("nats-permissions.conf") + `
			authorization {timeout: 60, users: [{user: admin, password: p}, {user: service, password: p, permissions: $SETTLE_SERVICE}
				{user: migrate, password: p, permissions: $SETTLE_MIGRATE}, {user: producer, password: p, permissions: $SETTLE_PRODUCER}]}`,
	}))
	t.Cleanup(func() { require.NoError(t, server.Crash()) })
	r.NATSURL = "nats://admin:p@" + server.Addr()
	r.NATS = must.Get(broker.Connect(r.NATSURL, "test"))
	t.Cleanup(r.NATS.Close)
	r.JS = must.Get(jetstream.New(r.NATS))

	config := r.Pool.Config().ConnConfig
	login := func(role string) string {
		return fmt.Sprintf("postgres://%s_%s:p@%s:%d/%s", name, role, config.Host, config.Port, config.Database)
	}
	administer := func(sql string) { must.Get(r.Pool.Exec(t.Context(), sql)) }
	administer(fmt.Sprintf(`CREATE ROLE %[1]s_owner LOGIN PASSWORD 'p'; CREATE ROLE %[1]s_service LOGIN PASSWORD 'p'; GRANT CREATE ON DATABASE %[2]s TO %[1]s_owner`, name, config.Database))
	r.serve(func(o *settle.Options) { o.DatabaseURL = login("owner") })()
	administer("SET LOCAL ROLE " + name + "_owner;" + deployed("grants.sql"))
	r.serve(func(o *settle.Options) {
		o.DatabaseURL, o.NATSURL, o.SkipMigrate = login("service"), "nats://service:p@"+server.Addr(), true
	})
	r.enrol("a1", ann)
	r.enrol("b2", bob)

	as := func(role string) *erasure.Eraser {
		eraser := r.eraser()
		eraser.Pool = must.Get(pgxpool.New(t.Context(), login(role)))
		t.Cleanup(eraser.Pool.Close)
		eraser.NATS = must.Get(broker.Connect("nats://service:p@"+server.Addr(), "test"))
		t.Cleanup(eraser.NATS.Close)
		return eraser
	}
	service := as("service")
	_, err := service.ForgetOne(t.Context(), person("a1"), "test", false)
	require.ErrorContains(t, err, "grants-erasure.sql")
	require.Zero(t, r.Count("settle.erasures"))
	must.Get(as("owner").ForgetOne(t.Context(), person("a1"), "test", false))

	administer(deployed("grants-erasure.sql"))
	must.Get(service.ForgetOne(t.Context(), person("b2"), "test", false))
	require.Empty(t, append(r.places(ann), r.places(bob)...))
	r.enrol("c3", cy)
	r.expectExactModels()
	for _, statement := range []string{"DELETE FROM settle.events", "UPDATE settle.events SET version = 0", "DELETE FROM settle.journal"} {
		_, err := service.Pool.Exec(t.Context(), r.Schema.SQL(statement))
		require.ErrorContains(t, err, "permission denied")
	}
}
