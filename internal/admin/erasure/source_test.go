package erasure_test

import (
	"encoding/json"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/must"
)

func TestASourcesMessagesGoWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	hooks := "hooks_" + string(r.Namespace)
	must.Get(r.JS.CreateStream(t.Context(), jetstream.StreamConfig{Name: hooks, Subjects: []string{hooks}}))
	r.more = append(r.more, handlers.NewSource("hooks", hooks, "", func(ctx *handlers.SourceContext, m handlers.SourceMessage) error {
		var hook struct{ Type, Customer string }
		if err := json.Unmarshal(m.Body, &hook); err != nil {
			return errors.Invalid("%s is not a webhook", m.Body)
		}
		if hook.Type == "note" {
			ctx.Send("customer", "note", hook.Customer, note{Times: 1})
		}
		return nil
	}).FromBeginning())
	r.serve()
	for id, name := range map[string]string{"a1": ann, "b2": bob} {
		r.enrol(id, name)
		for _, body := range []string{
			`{"type":"note","customer":"` + id + `","card":"MS` + name + `"}`,
			`{"type":"of no interest","name":"` + name + `"}`,
			`invoice=of-` + id + `&name=` + name,
		} {
			must.Get(r.JS.Publish(t.Context(), hooks, []byte(body)))
		}
	}
	r.AwaitRows(6, `settle.journal WHERE stream LIKE 'hooks/%'`)
	r.quiet()

	r.forget("a1")
	require.Empty(t, r.places(ann))
	require.Equal(t, 3, r.Count(`settle.journal WHERE stream LIKE 'hooks/%' AND position($1::bytea IN body) > 0`, []byte(bob)))
	require.Equal(t, 1, r.Count(`settle.dead_letters WHERE position($1::bytea IN body) > 0`, []byte(bob)))
}
