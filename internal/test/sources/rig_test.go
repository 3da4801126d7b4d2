package sources

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/source"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type (
	write struct {
		Text string `json:"text"`
	}
	written write

	translate = func(*handlers.SourceContext, handlers.SourceMessage) error
)

// A rig is a service with the source "hooks", and the stream that it reads.
type rig struct {
	*testenv.Env
	stream, prefix string
	write          *handlers.CommandType[write]
	lists          *handlers.Aggregate[struct{}]
}

func newRig(t testing.TB, options ...testenv.Option) *rig {
	r := &rig{Env: testenv.New(t, options...), lists: handlers.NewAggregate[struct{}]("list")}
	r.stream, r.prefix = "HOOKS_"+string(r.Namespace), "hooks_"+string(r.Namespace)
	handlers.On[struct{}, written](r.lists, "written", nil)
	r.write = handlers.CreateOrHandle(r.lists, "write", func(_ *handlers.Context, _ struct{}, c write) (handlers.Events, error) {
		return handlers.Events{written(c)}, nil
	})
	return r
}

// translate takes "LIST TEXT", and passes over "ping".
func (r *rig) translate(ctx *handlers.SourceContext, m handlers.SourceMessage) error {
	list, text, ok := strings.Cut(string(m.Body), " ")
	switch {
	case list == "ping":
	case !ok:
		return errors.Invalid("not a hook")
	default:
		r.write.Send(ctx, list, write{text})
	}
	return nil
}

func (r *rig) source(f translate) *handlers.Source {
	return handlers.NewSource("hooks", r.stream, r.prefix+".pay.>", f)
}

func (r *rig) registry(parts ...engine.Part) *engine.Registry {
	return must.Get(engine.NewRegistry(append(parts, r.lists)...))
}

// consumer returns once the consumer has declared its sources.
func (r *rig) consumer(parts ...engine.Part) (stop func()) {
	members := r.Count(`settle.members WHERE role = 'consumer' AND expires_at > now()`)
	stop = start.Consumer(r.Env, consumer.Config{Registry: r.registry(parts...), MaxAttempts: 3, BackoffInitial: 5 * time.Millisecond, BackoffMax: 50 * time.Millisecond})
	r.AwaitRows(members+1, `settle.members WHERE role = 'consumer' AND expires_at > now()`)
	return stop
}

func (r *rig) relay() (stop func()) { return r.relayOn(r.NATS) }

func (r *rig) relayOn(conn *nats.Conn) (stop func()) {
	return testenv.Serve(r.T, must.Get(relay.New(r.Pool, conn, relay.Config{Namespace: r.Namespace, Logger: r.Logger, CheckInterval: 200 * time.Millisecond})).Run)
}

func (r *rig) createStream(config jetstream.StreamConfig) jetstream.Stream {
	config.Name, config.Subjects = r.stream, []string{r.prefix + ".>"}
	return must.Get(r.JS.CreateStream(r.T.Context(), config))
}

func (r *rig) publish(bodies ...string) {
	for _, body := range bodies {
		r.publishTo("pay.card", body, nil)
	}
}

func (r *rig) publishTo(subject, body string, header nats.Header) {
	must.Get(r.JS.PublishMsg(r.T.Context(), &nats.Msg{Subject: r.prefix + "." + subject, Data: []byte(body), Header: header}))
}

// expect waits for a list's last text, and then compares the whole list.
func (r *rig) expect(list string, want ...string) {
	r.T.Helper()
	var got []string
	testenv.Eventually(r.T, "the last text of "+list, func() bool {
		got = testenv.Query[string](r.Env, `SELECT data->>'text' FROM settle.events WHERE stream = $1 ORDER BY version`, "list/"+list)
		return len(got) >= len(want) || slices.Contains(got, want[len(want)-1])
	})
	if !slices.Equal(got, want) {
		r.T.Fatalf("%s has %.80q, not %.80q", list, got, want)
	}
}

func (r *rig) awaitStatus(what string, holds func(source.Status) bool) (status source.Status) {
	r.T.Helper()
	testenv.Eventually(r.T, what, func() bool {
		for _, status = range must.Get(source.List(r.T.Context(), r.Pool, r.Schema)) {
			return holds(status)
		}
		return false
	})
	return status
}

func (r *rig) awaitCaughtUp() {
	r.T.Helper()
	r.awaitStatus("the source to catch up", func(s source.Status) bool { return s.Unread != nil && *s.Unread == 0 && s.Taken == 0 })
}
