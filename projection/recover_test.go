package projection_test

import (
	"fmt"
	"testing"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/projection"
)

// A letter left behind would stop its aggregate in a later model of that name.
func TestDropLeavesNoOpenDeadLetter(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app(totals(projection.Async)))
	r.Send("counter", "count", "a", count{N: -1})
	r.await(selectLetters, "(totals-on-counter/a,storage)")
	stop()

	store := r.store()
	_, err := store.Drop(t.Context(), "totals")
	expectError(t, err, "totals-on-counter", "dead letters")
	r.exec(`UPDATE settle.dead_letters SET status = 'discarded', closed_at = now()`)
	found, err := store.Drop(t.Context(), "totals")
	if !found || err != nil {
		t.Errorf("with no open letter, got %v, %v", found, err)
	}
}

// This follows the manual's steps for a command stream that has been lost.
func TestLostDeliveriesAreRecovered(t *testing.T) {
	t.Parallel()
	var seen diary
	noting := reaction("r", func(_ *handlers.ReactionContext, e event.Of[counted]) error { seen.note(e.Version); return nil })
	r := newRig(t)
	stop := r.Serve(app(noting, totals(projection.Async)))
	r.Send("counter", "count", "a", count{N: 1})
	r.Wait()
	stop()
	stop = r.Serve(app())
	r.Send("counter", "count", "a", count{N: 10})
	r.await(`SELECT max(last_position) FROM settle.event_log`, "(2)")
	stop()
	r.exec(`UPDATE settle.subscriptions SET position = 2`) // passed on, and lost

	r.exec(`UPDATE settle.subscriptions SET position = origin WHERE kind = 'reaction'`)
	r.Serve(app(noting, totals(projection.Async)))
	r.must(r.rebuild(totals(projection.Async)))
	r.expectExact()
	if got := fmt.Sprint(seen.read()); got != "[1 2]" {
		t.Errorf("the reaction saw the versions %s, want [1 2]", got)
	}
}
