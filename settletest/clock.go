package settletest

import (
	"time"

	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/wire"
)

// Now returns the time that a handler would see. It is the real time until [Stack.Advance]
// moves it ahead, and then stands still between calls.
func (s *Stack) Now() time.Time { return s.clock.At(time.Now().UTC().Truncate(time.Microsecond)) }

// Advance lets d pass, for every replica of the Stack. It stops at each scheduled
// message that falls due, and waits for all that follows from it. So a handler sees the
// time that its timer was set for, a timer that it sets fires too if that is within d,
// and one that it cancels does not. Advance returns as [Stack.Wait] does.
//
// The delays between attempts, and time-outs, still take real time.
func (s *Stack) Advance(d time.Duration) {
	s.t.Helper()
	if d < 0 {
		s.t.Fatalf("settletest: the clock cannot go back, by %s", -d)
	}
	s.Wait()
	end := s.Now().Add(d)
	for {
		var next *time.Time
		s.must(s.Pool.QueryRow(s.t.Context(), s.schema.SQL(`SELECT min(due_at) FROM settle.outbox_schedule WHERE due_at <= $1`), end).Scan(&next))
		if next == nil {
			break
		}
		s.clock.Set(*next)
		s.Wait()
	}
	s.clock.Set(end)
	s.Wait() // a short timer may have left the schedule by the real clock
}

// FireTimers makes every scheduled message due now, however far off it is, and does not
// move the clock. They keep their order, but one cannot cancel another. To fire only
// what would be due, use [Stack.Advance].
func (s *Stack) FireTimers() {
	s.t.Helper()
	s.must(s.release(nil))
}

// release brings forward the messages that are due by a time, or with nil all of them,
// since the relay goes by PostgreSQL's clock.
func (s *Stack) release(by *time.Time) error {
	moved, err := s.Pool.Exec(s.t.Context(), s.schema.SQL(`
		UPDATE settle.outbox_schedule s SET due_at = now() + later.place * interval '1 microsecond'
		FROM (SELECT id, row_number() OVER (ORDER BY due_at, id) AS place FROM settle.outbox_schedule
		      WHERE due_at > now() AND due_at <= coalesce($1::timestamptz, 'infinity')) later
		WHERE s.id = later.id`), by)
	if moved.RowsAffected() > 0 {
		_ = s.NATS.Publish(outgoing.WakeSubject(wire.Namespace(s.Namespace)), nil) // without it, the relay's next poll finds them
	}
	return err
}
