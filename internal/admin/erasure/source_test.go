package erasure_test

import (
	"context"
	"encoding/json"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// addHooks gives the service a source of webhooks, and returns a way to publish them.
func (r *rig) addHooks() (publish func(bodies ...string)) {
	hooks := "hooks_" + string(r.Namespace)
	must.Get(r.JS.CreateStream(r.t.Context(), jetstream.StreamConfig{Name: hooks, Subjects: []string{hooks}}))
	r.more = append(r.more, handlers.NewSource("hooks", hooks, "", func(ctx *handlers.SourceContext, m handlers.SourceMessage) error {
		var hook struct{ Type, Customer string }
		if err := json.Unmarshal(m.Body, &hook); err != nil {
			return errors.Invalid("%s is not a webhook", m.Body)
		}
		switch hook.Type {
		case "note":
			ctx.Send("customer", "note", hook.Customer, note{Times: 1})
		case "hold":
			r.hold(ctx)
		case "bad":
			return errors.Invalid("a bad webhook")
		}
		return nil
	}).FromBeginning())
	return func(bodies ...string) {
		for _, body := range bodies {
			must.Get(r.JS.Publish(r.t.Context(), hooks, []byte(body)))
		}
	}
}

func TestASourcesMessagesGoWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	publish := r.addHooks()
	r.serve()
	for id, name := range map[string]string{"a1": ann, "b2": bob} {
		r.enrol(id, name)
		publish(
			`{"type":"note","customer":"`+id+`","card":"MS`+name+`"}`,
			`{"type":"of no interest","invoice":"of-`+id+`","name":"`+name+`"}`,
			`invoice=of-`+id+`&name=`+name,
		)
	}
	r.AwaitRows(6, `settle.journal WHERE stream LIKE 'hooks/%'`)
	r.quiet()

	suspected := r.forget("a1").Suspected.DeadLetters
	require.Len(t, suspected, 1)
	require.Equal(t, r.letters(ann), suspected)
	r.forget("a1", suspected...)
	require.Empty(t, r.places(ann))
	require.Equal(t, 3, r.Count(`settle.journal WHERE stream LIKE 'hooks/%' AND position($1::bytea IN body) > 0`, []byte(bob)))
	require.Len(t, r.letters(bob), 1)
}

func TestAResumedErasureFindsWhatASourceHadWaiting(t *testing.T) {
	t.Parallel()
	for name, body := range map[string]string{
		"the id and the name": `{"customer":"a1","name":"` + ann + `"}`,
		"the id and new data": `{"type":"note","customer":"a1","card":"MS` + ann + `"}`,
		"a large message":     `{"customer":"a1","name":"` + ann + `","scan":"` + strings.Repeat("x", 600<<10) + `"}`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			publish := r.addHooks()
			r.serve()
			r.enrol("a1", ann)
			publish(`{"type":"hold"}`, body)
			testenv.Receive(t, "the source to be held", r.held)
			r.AwaitRows(2, `settle.obligations WHERE lane LIKE 'hooks.%'`)

			ctx, crash := context.WithCancel(t.Context())
			defer crash()
			eraser := r.eraser()
			eraser.Step = func(step string) {
				if strings.Contains(step, "a source's messages") {
					crash()
				}
			}
			_, err := eraser.ForgetOne(ctx, person("a1"), "test", false)
			require.Error(t, err, "it must wait for the message")
			close(r.release)
			r.quiet()
			if suspected := r.forget("a1").Suspected.DeadLetters; name == "a large message" { // too large for the source
				require.Len(t, suspected, 1)
				r.forget("a1", suspected...)
			}
			require.Empty(t, r.places(ann))
		})
	}
}

func TestASourceOfTheServicesOwnEventsKeepsNoCopy(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.more = append(r.more, handlers.NewSource("echo", r.Namespace.EventStream(), string(r.Namespace)+".evt.customer.>",
		func(*handlers.SourceContext, handlers.SourceMessage) error { return nil }).FromBeginning())
	r.serve()
	r.enrol("a1", ann)
	r.AwaitRows(1, `settle.journal WHERE stream LIKE 'echo/%'`)
	first := must.Get(r.stream(r.Namespace.EventStream()).GetMsg(t.Context(), 1))

	// A source that is behind gets the event after the sweeps.
	eraser, late := r.eraser(), sync.OnceFunc(func() {
		must.Get(r.JS.Publish(t.Context(), first.Subject, first.Data))
		r.AwaitRows(2, `settle.journal WHERE stream LIKE 'echo/%' AND detail::text LIKE '%.registered.%'`)
	})
	eraser.Step = func(step string) {
		if strings.HasPrefix(step, "Deleting") {
			late()
		}
	}
	must.Get(eraser.ForgetOne(t.Context(), person("a1"), "test", false))
	require.NotContains(t, r.places(ann), "journal")
}
