package erasure_test

import (
	"context"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/erasure"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
	"github.com/settle/settle/projection"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// Each person's data has a word that nothing else has.
const ann, bob, cy = "Annabelle", "Bobbington", "Cyprianus"

type (
	customer struct {
		Name, Email string
		Notes       int
	}
	register struct {
		Name  string `json:"name" personal:"true"`
		Email string `json:"email" personal:"true"`
		Limit int    `json:"limit,omitempty"`
	}
	registered   register
	registeredV1 struct {
		Who string `json:"who" personal:"true"`
	}
	note struct {
		Times int  `json:"times" default:"1"`
		Hold  bool `json:"hold,omitempty"`
	}
	noted struct {
		For string `json:"for" personal:"true"`
	}
	remind struct {
		Email string `json:"email" personal:"true" min:"25"`
		Age   int    `json:"age" personal:"true" min:"1"`
	}
	reminded struct{}
	issue    struct {
		Customer string `json:"customer"`
		Cents    int64  `json:"cents"`
		Care     string `json:"care_of,omitempty" personal:"customer:Customer"`
		Hold     bool   `json:"hold,omitempty"`
	}
	party struct {
		ID      string `json:"id"`
		Address string `json:"address" personal:"customer:ID"`
	}
	issued struct {
		Parties []party `json:"parties"`
		Cents   int64   `json:"cents"`
	}
)

func (r remind) Validate() error {
	if !strings.Contains(r.Email, "@") {
		return errors.Invalid("%q is no address", r.Email)
	}
	return nil
}

// A rig is a namespace with a small billing service.
type rig struct {
	*testenv.Env
	t *testing.T

	held    chan struct{} // a handler or reaction that was told to hold has its data
	release chan struct{}
	told    chan event.Of[event.Erased]
	version int // of the inline model
	more    []handlers.Part
}

func newRig(t *testing.T, options ...testenv.Option) *rig {
	return &rig{
		Env: testenv.New(t, options...), t: t,
		held: make(chan struct{}, 100), release: make(chan struct{}), told: make(chan event.Of[event.Erased], 1000),
	}
}

func (r *rig) hold(ctx context.Context) {
	r.held <- struct{}{}
	select {
	case <-r.release:
	case <-ctx.Done():
	}
}

func (r *rig) app() *settle.App {
	customers, invoices := handlers.NewAggregate[customer]("customer"), handlers.NewAggregate[struct{}]("invoice")
	credit := handlers.NewLookup("credit", func(_ context.Context, email string) (string, error) {
		return "report on " + strings.ToUpper(email), nil
	})
	handlers.Upcast(handlers.On(customers, "registered", func(c *customer, e registered) { c.Name, c.Email = e.Name, e.Email }).Alias("joined"),
		1, func(old registeredV1) registered {
			return registered{Name: old.Who, Email: old.Who + "@old.example.com"}
		})
	handlers.On(customers, "noted", func(c *customer, _ noted) { c.Notes++ })
	handlers.On[customer, reminded](customers, "reminded", nil)
	handlers.Create(customers, "register", func(ctx *handlers.Context, _ customer, c register) (handlers.Events, error) {
		if err := ctx.Claim("email", c.Email); err != nil {
			return nil, err
		}
		if _, err := credit.Get(ctx, c.Email); err != nil {
			return nil, err
		}
		ctx.Send("customer", "remind", ctx.AggregateID(), remind{c.Email, 40}, handlers.After(time.Hour))
		ctx.Publish("letters", map[string]any{"text": "Dear " + c.Name + ", welcome", "cents": 5}, handlers.After(24*time.Hour))
		return handlers.Events{registered(c)}, nil
	})
	handlers.Handle(customers, "note", func(ctx *handlers.Context, c customer, n note) (handlers.Events, error) {
		if n.Hold {
			r.hold(ctx)
		}
		return slices.Repeat(handlers.Events{noted{c.Name}}, n.Times), nil
	})
	handlers.Handle(customers, "remind", func(ctx *handlers.Context, c customer, _ remind) (handlers.Events, error) {
		ctx.Send("customer", "remind", ctx.AggregateID(), remind{c.Email, 41}, handlers.After(time.Hour))
		return handlers.Events{reminded{}}, nil
	})
	handlers.On[struct{}, issued](invoices, "issued", nil)
	handlers.Create(invoices, "issue", func(ctx *handlers.Context, _ struct{}, c issue) (handlers.Events, error) {
		to, err := customers.Load(ctx, c.Customer)
		switch {
		case err != nil:
			return nil, err
		case c.Cents < 0:
			return nil, errors.Rejected("%s is owed nothing", strings.ToLower(to.State.Name))
		case c.Hold:
			r.hold(ctx)
		}
		return handlers.Events{issued{[]party{{c.Customer, to.State.Name + " Street"}, {"us", "Head Office"}}, c.Cents}}, nil
	})

	users := projection.Inline("users", fmt.Sprintf(`CREATE TABLE users (id text PRIMARY KEY, email text NOT NULL UNIQUE, v%d int)`, r.version))
	projection.On(users, func(w *projection.Writer, e event.Of[registered]) {
		w.Row("users", e.AggregateID).Set("email", e.Data.Email)
	})
	owed := projection.Async("owed", `CREATE TABLE owed (address text PRIMARY KEY, cents bigint NOT NULL)`)
	projection.On(owed, func(w *projection.Writer, e event.Of[issued]) {
		w.Row("owed", e.Data.Parties[0].Address).Add("cents", e.Data.Cents)
	})
	mailer := handlers.NewReaction("mailer")
	handlers.React(mailer, func(ctx *handlers.ReactionContext, e event.Of[issued]) error {
		if e.Data.Cents == 14 {
			r.hold(ctx)
		}
		if e.Data.Cents == 13 || e.Data.Cents == 14 {
			return errors.Invalid("nobody lives at %s", e.Data.Parties[0].Address)
		}
		return nil
	})
	handlers.React(mailer, func(_ *handlers.ReactionContext, e event.Of[event.Erased]) error {
		r.told <- e
		return nil
	})
	return settle.NewApp(append([]handlers.Part{customers, invoices, users, owed, mailer, handlers.CarryHeaders("Tenant")}, r.more...)...)
}

func (r *rig) serve(adjust ...func(*settle.Options)) (stop func()) {
	r.t.Helper()
	ready, app := make(chan struct{}), r.app()
	options := settle.Options{
		Namespace: string(r.Namespace), DatabaseURL: r.DatabaseURL, NATSURL: r.NATSURL, Relay: true, Build: "test", Logger: r.Logger,
		BackoffInitial: 10 * time.Millisecond, HandlerTimeout: testenv.Patience, OnReady: func() { close(ready) },
	}
	for _, change := range adjust {
		change(&options)
	}
	stop = testenv.Serve(r.t, func(ctx context.Context) error { return settle.Run(ctx, app, options) })
	testenv.Receive(r.t, "the service to start", ready)
	return stop
}

func (r *rig) eraser() *erasure.Eraser {
	return &erasure.Eraser{
		Namespace: r.Namespace, Pool: r.Pool, NATS: r.NATS, Registry: must.Get(engine.NewRegistry(r.app())), Build: "test", WaitTimeout: testenv.Patience,
	}
}

func person(id string) event.StreamID { return event.StreamID{Aggregate: "customer", ID: id} }

func (r *rig) forget(id string, letters ...int64) erasure.Report {
	r.t.Helper()
	reports, err := r.eraser().Forget(r.t.Context(), erasure.Request{Subjects: []event.StreamID{person(id)}, Actor: "test", Letters: letters})
	require.NoError(r.t, err)
	require.True(r.t, reports[0].Finished)
	return reports[0]
}

func registration(name string) string {
	return fmt.Sprintf(`{"name":%q,"email":"%s@customers.example.com","limit":7}`, name, name)
}

func (r *rig) apply(tail, body string, headers ...string) wire.Verdict {
	r.t.Helper()
	verdict := r.Ask(tail, body, headers...)
	require.Equal(r.t, "applied", verdict.Outcome, "%s: %+v", tail, verdict.Error)
	return verdict
}

// enrol gives a customer an invoice.
func (r *rig) enrol(id, name string) {
	r.t.Helper()
	r.apply("customer.register."+id, registration(name), wire.HeaderCommandID, "register-"+id)
	r.apply("invoice.issue.of-"+id, `{"customer":"`+id+`","cents":100,"care_of":"`+name+`"}`, "Tenant", "acme")
}

// quiet waits until everything has been decided, published and projected.
func (r *rig) quiet() {
	r.t.Helper()
	testenv.Eventually(r.t, "the service to be idle", func() bool {
		return r.Backlog() == 0 && r.Count(`(
			SELECT FROM settle.event_outbox UNION ALL SELECT FROM settle.outbox UNION ALL SELECT FROM settle.dead_letter_outbox
			UNION ALL SELECT FROM settle.obligations UNION ALL SELECT FROM settle.outbox_schedule WHERE due_at <= now()
			UNION ALL SELECT FROM settle.subscriptions WHERE position < (SELECT count(*) FROM settle.events)
			UNION ALL SELECT FROM settle.model_copies WHERE live AND kind = 'async' AND position < (SELECT count(*) FROM settle.events)) busy`) == 0 &&
			int(r.stream(r.Namespace.EventStream()).CachedInfo().State.LastSeq) >= r.Count("settle.events")
	})
}

func (r *rig) stream(name string) jetstream.Stream { return must.Get(r.JS.Stream(r.t.Context(), name)) }

// tables returns every row of every table in the namespace's schemas as text, by the table's name.
func (r *rig) tables() map[string]string {
	r.t.Helper()
	all := map[string]string{}
	rows, _ := r.Pool.Query(r.t.Context(), `
		SELECT schemaname, tablename FROM pg_tables WHERE schemaname ~ ('^' || $1::text || '($|[_ ])')`, string(r.Namespace))
	for _, table := range must.Get(pgx.CollectRows(rows, pgx.RowToStructByPos[struct{ Schema, Name string }])) {
		var text string
		r.Check(r.Pool.QueryRow(r.t.Context(), `SELECT coalesce(string_agg((t.*)::text, ' '), '') FROM `+pgx.Identifier{table.Schema, table.Name}.Sanitize()+` t`).Scan(&text))
		if strings.Contains(table.Schema, " copy ") {
			table.Name = "kept " + table.Name
		}
		all[table.Name] += text
	}
	return all
}

// spellings returns a word as text, in hexadecimal, and in base64 at each of its three offsets.
func spellings(word string) (all []string) {
	for _, word := range []string{word, strings.ToLower(word), strings.ToUpper(word)} {
		all = append(all, word, hex.EncodeToString([]byte(word)))
		for skip := range 3 {
			rest := word[skip:]
			all = append(all, base64.StdEncoding.EncodeToString([]byte(rest[:len(rest)/3*3])))
		}
	}
	return all
}

// places lists the tables and streams that have a word.
func (r *rig) places(word string) (found []string) {
	r.t.Helper()
	look := func(place, text string) {
		if !slices.Contains(found, place) && slices.ContainsFunc(spellings(word), func(s string) bool { return strings.Contains(text, s) }) {
			found = append(found, place)
		}
	}
	for table, text := range r.tables() {
		look(table, text)
	}
	for place, name := range map[string]string{"COMMANDS": r.Namespace.CommandStream(), "EVENTS": r.Namespace.EventStream(), "DEAD_LETTERS": r.Namespace.DeadLetterStream()} {
		info := r.stream(name).CachedInfo()
		for sequence := range info.State.LastSeq {
			m, err := broker.GetStored(r.t.Context(), r.JS, info, sequence+1)
			if !errors.Is(err, jetstream.ErrMsgNotFound) {
				r.Check(err)
				look(place, m.Subject+string(m.RawHeader)+string(m.Data))
			}
		}
	}
	slices.Sort(found)
	return found
}

// expectExactModels has each model built aside from the events, and compared.
func (r *rig) expectExactModels() {
	r.t.Helper()
	r.quiet()
	store := subscription.Store{Pool: r.Pool, Schema: r.Schema, Registry: r.eraser().Registry, Build: "test"}
	for _, m := range store.Models() {
		comparisons := must.Get(store.Verify(r.t.Context(), m.Name, 5, nil))
		require.Len(r.t, comparisons, 1)
		require.Zero(r.t, comparisons[0].Differing, "%s: %s", m.Name, comparisons[0].Differences)
	}
}

func (r *rig) texts(query string, args ...any) []string {
	return testenv.Query[string](r.Env, query, args...)
}

// letters returns the ids of the dead letters whose bodies have a text.
func (r *rig) letters(text string) []int64 {
	return testenv.Query[int64](r.Env, `SELECT id FROM settle.dead_letters WHERE position($1::bytea IN body) > 0 ORDER BY id`, []byte(text))
}

func (r *rig) redrive(letters []int64, body, note string) {
	r.t.Helper()
	service := deadletter.New(deadletter.Config{Namespace: r.Namespace, Pool: r.Pool, Registry: r.eraser().Registry, NATS: r.NATS})
	r.Check(service.Run(r.t.Context(), &deadletter.Operation{Request: deadletter.Request{
		Verb: deadletter.Redrive, Filter: deadletter.Filter{IDs: letters}, Actor: "test", Note: note,
		Edit: deadletter.Edit{Body: []byte(body)}, Overtake: true,
	}}))
}
