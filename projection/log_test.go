package projection_test

import (
	"log/slog"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/projection"
)

// A logBook keeps all that a service logs, at every level.
type logBook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBook) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBook) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func (b *logBook) attach(o *settle.Options) {
	o.Logger = slog.New(slog.NewTextHandler(b, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func (b *logBook) await(t *testing.T, text string) {
	t.Helper()
	testenv.Eventually(t, "the log to say "+text, func() bool { return strings.Contains(b.String(), text) })
}

func TestTheLogQuotesNoPayload(t *testing.T) {
	t.Parallel()
	const address = "ann@example.com"
	for want, write := range map[string]func(w *projection.Writer, note string){
		"notes_note_check": func(w *projection.Writer, note string) { w.Row("notes", 1).Set("note", note) },
		"22P02":            func(w *projection.Writer, note string) { w.Exec(`SELECT $1::text::bigint`, note) },
		"42703":            func(w *projection.Writer, note string) { w.Exec(`SELECT "` + note + `"`) },
		"storage":          func(w *projection.Writer, note string) { w.Exec(`SELECT $1::bigint`, struct{ Note string }{note}) },
		"model":            func(_ *projection.Writer, note string) { panic(note) },
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			r, log := newRig(t), &logBook{}
			stop := r.Serve(app())
			r.Send("counter", "count", "a", count{Note: address})
			r.Wait()
			stop()

			model := projection.Inline("notes", `CREATE TABLE notes (id bigint PRIMARY KEY, note text CHECK (note = ''))`)
			projection.On(model, func(w *projection.Writer, e event.Of[counted]) { write(w, e.Data.Note) })
			_, stop = r.start(app(model), log.attach)
			log.await(t, "cannot write the read model")
			stop()
			require.NotContains(t, log.String(), address)
			require.Regexp(t, `cannot write the read model.*counter/a@1`, log.String())
			r.expect(`SELECT problem LIKE '%`+address+`%' FROM settle.model_copies`, "(t)")

			// The same model fails a live command.
			r, log = newRig(t), &logBook{}
			r.Serve(app(model), log.attach)
			_, err := r.Client.Send(t.Context(), client.Command{Aggregate: "counter", Name: "count", AggregateID: "a", Body: count{Note: address}})
			require.Error(t, err)
			log.await(t, "a command failed")
			require.NotContains(t, log.String(), address)

			// So it does an async one's event.
			model = projection.Async("notes", `CREATE TABLE notes (id bigint PRIMARY KEY, note text CHECK (note = ''))`)
			projection.On(model, func(w *projection.Writer, e event.Of[counted]) { write(w, e.Data.Note) })
			r, log = newRig(t), &logBook{}
			r.Serve(app(model), log.attach)
			r.Send("counter", "count", "a", count{Note: address})
			log.await(t, "an event failed in a read model")
			require.Regexp(t, `an event failed.*counter/a@1.*`+want, log.String())
			require.NotContains(t, log.String(), address)
		})
	}
}

func TestAFailureToListTheModelsIsLogged(t *testing.T) {
	t.Parallel()
	r, log := newRig(t), &logBook{}
	r.Serve(app(totals(projection.Inline)), log.attach)
	r.exec(`ALTER TABLE settle.model_copies RENAME problem TO gone`)
	log.await(t, "cannot read the state of the read models")
}
