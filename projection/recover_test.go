package projection_test

import (
	"testing"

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
