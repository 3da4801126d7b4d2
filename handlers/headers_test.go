package handlers_test

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/projection"
	"github.com/settle/settle/settletest"
)

func TestACarriedHeaderReachesAllThatFollowsFromItsCommand(t *testing.T) {
	t.Parallel()
	const tenant = `Zoë <&> "Co"`
	var repaired atomic.Bool
	a := notes(func(ctx *handlers.Context) error {
		switch id := ctx.AggregateID(); {
		case id == "first":
			ctx.Send("note", "write", "follow-up", write{})
			ctx.Send("note", "write", "other", write{}, handlers.WithHeader("TENANT", "other"))
			ctx.Send("note", "write", "none", write{}, handlers.WithHeader("Tenant", ""))
		case id == "follow-up":
			ctx.Send("note", "write", "timer", write{}, handlers.After(time.Hour))
		case id == "redriven" && !repaired.Load():
			return errors.Invalid("not yet")
		}
		return nil
	})
	reaction := handlers.NewReaction("echo")
	handlers.React(reaction, func(ctx *handlers.ReactionContext, e event.Of[written]) error {
		if e.AggregateID == "timer" && e.Header("tenant") == tenant {
			ctx.Send("note", "write", "redriven", write{})
		}
		return nil
	})
	model := func(declare func(name, tables string) *projection.Model, name string) *projection.Model {
		m := declare(name, `CREATE TABLE `+name+` (id text PRIMARY KEY, tenant text)`)
		projection.On(m, func(w *projection.Writer, e event.Of[written]) {
			w.Exec(`INSERT INTO `+name+` VALUES ($1, $2)`, e.AggregateID, e.Header("Tenant")+e.Header("Role"))
		})
		return m
	}
	app := settle.NewApp(a, reaction, handlers.CarryHeaders("Tenant"), handlers.AllowHeaders("Role"), model(projection.Inline, "at_once"))
	s := settletest.NewStack(t)
	stop := s.Serve(app)
	must.Get(s.Client.Send(t.Context(), client.Command{
		Aggregate: "note", Name: "write", AggregateID: "first", Body: write{}, Header: nats.Header{"tenant": {tenant}, "Role": {"clerk"}},
	}))
	s.Wait()
	s.FireTimers()
	s.Wait()
	repaired.Store(true)
	registry, namespace := must.Get(engine.NewRegistry(app)), wire.Namespace(s.Namespace)
	letters := deadletter.New(deadletter.Config{Namespace: namespace, Pool: s.Pool, NATS: s.NATS, Registry: registry})
	redrive := deadletter.Request{Verb: deadletter.Redrive, Filter: deadletter.Filter{All: true}, Actor: "ada", Wait: testenv.Patience}
	if err := letters.Run(t.Context(), &deadletter.Operation{Request: redrive}); err != nil {
		t.Fatal(err)
	}
	s.Wait()
	stop()
	s.Serve(settle.NewApp(app, model(projection.Async, "built_later")))
	s.Wait()

	want := map[string]string{"first": tenant, "follow-up": tenant, "other": "other", "none": "", "timer": tenant, "redriven": tenant}
	check := func(where string, got map[string]string) {
		t.Helper()
		if fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("%s: got %v, want %v", where, got, want)
		}
	}
	for _, table := range []string{"at_once", "built_later"} {
		check(table, settletest.Query[map[string]string](s, `SELECT json_object_agg(id, tenant) FROM `+table)[0])
	}
	js := must.Get(jetstream.New(s.NATS, jetstream.WithDefaultTimeout(testenv.Patience)))
	stream, published := must.Get(js.Stream(t.Context(), namespace.EventStream())), map[string]string{}
	testenv.Eventually(t, "the events", func() bool { return must.Get(stream.Info(t.Context())).State.Msgs == uint64(len(want)) })
	for i := range len(want) {
		h := must.Get(stream.GetMsg(t.Context(), uint64(i+1))).Header
		published[h.Get(wire.HeaderCESubject)] = h.Get("Tenant") + h.Get("Role")
	}
	check("published", published)

	repaired.Store(false) // so that the decision which failed does so again
	source := replay.NewDatabase(s.Pool, postgres.Schema(s.Namespace))
	report := must.Get(must.Get(replay.New(registry, "test", replay.Options{})).Collect(t.Context(), source, replay.Selection{}, 1<<20))
	matched := 0
	for _, r := range report.Results {
		if r.Status == replay.ExactMatch && r.Original.Messages != nil {
			matched++
		}
	}
	if matched != 2 {
		t.Errorf("%d decisions with messages match in replay, want 2", matched)
	}
}

func TestAHeaderThatCouldNotBeCarriedIsRefused(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"Settle-Reply-To", "nats-rollup", "CE-Type", "content-type", "traceparent", "Status", "a b", ""} {
		if err := settle.NewApp(handlers.CarryHeaders(name)).Check(); err == nil || !strings.Contains(err.Error(), "carried headers") {
			t.Errorf("%q: got %v", name, err)
		}
	}
	longest := strings.Repeat("x", 1024-len("Tenant"))
	s := settletest.For(t, handlers.CarryHeaders("Tenant"), notes(func(ctx *handlers.Context) error {
		if ctx.AggregateID() == "sender" {
			ctx.Publish("news", nil, handlers.WithHeader("Tenant", longest+"x"))
		} else {
			ctx.Publish("news", nil)
		}
		return nil
	}))
	s.Header("tenant", longest).When("note", "write", "n", write{}).
		ThenSends(settletest.Message{Topic: "news", Headers: map[string]string{"Tenant": longest}})
	s.When("note", "write", "sender", write{}).ThenFails(errors.CodeInvalidState, "the limit is 1024")
	s.Header("Tenant", longest+"x").When("note", "write", "n", write{}).ThenFails(errors.CodeInvalid, "the limit is 1024")
	s.Header("Tenant", "a\tb").When("note", "write", "n", write{}).ThenFails(errors.CodeInvalid, "control characters")
}
