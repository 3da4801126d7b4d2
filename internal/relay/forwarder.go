package relay

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/eventlog"
)

// saveInterval spaces out the updates of the forwarder's cursor. If a relay
// is killed, its successor repeats the events of about the last interval.
const saveInterval = time.Second

// A forwarder copies the log's events to the user's Publisher: at least once,
// in order for each aggregate.
type forwarder struct {
	*term
	reader  *eventlog.Reader // nil until the cursor is loaded
	taken   int64            // the position up to which events are sent or in unsent
	unsent  []*delivery
	saved   int64
	savedAt time.Time
}

func (f *forwarder) step(ctx context.Context) (progress, error) {
	if f.reader == nil {
		err := f.read(ctx, "read the relay's state", func(b *pgx.Batch) {
			b.Queue(f.schema.SQL(`SELECT forwarded FROM settle.relay_state`)).QueryRow(scanInto(&f.saved))
		})
		if err != nil {
			return idle, err
		}
		f.taken, f.reader = f.saved, &eventlog.Reader{DB: f.pool, Schema: f.schema}
	}
	if time.Since(f.savedAt) >= saveInterval {
		if err := f.save(ctx); err != nil {
			return idle, err
		}
	}
	if len(f.unsent) == 0 {
		if f.taken >= f.logEnd.Load() {
			return idle, nil
		}
		if err := f.take(ctx); err != nil {
			return idle, err
		}
	}
	return behind, f.send(ctx)
}

func (f *forwarder) take(ctx context.Context) error {
	events, err := readEvents(ctx, f.reader, f.taken, f.logEnd.Load(), nil)
	for _, e := range events {
		f.taken++
		topic := f.config.EventTopic(e)
		if topic == "" {
			continue
		}
		headers := map[string]string{}
		m := eventMessage(&e, f.config.Namespace.Source(), topic, into(headers))
		m.Key, m.Headers = e.Stream.String(), headers
		f.unsent = append(f.unsent, &delivery{Message: m, order: f.taken, publish: f.external})
	}
	return err
}

func (f *forwarder) send(ctx context.Context) (refusal error) {
	dispatch(ctx, f.unsent)
	before := len(f.unsent)
	f.unsent = slices.DeleteFunc(f.unsent, func(p *delivery) bool { return p.sent })
	f.metrics.forwarded.Add(float64(before - len(f.unsent)))
	for _, p := range f.unsent {
		if p.refusal != nil {
			refusal, p.refusal = p.refusal, nil
		}
	}
	return refusal
}

func (f *forwarder) save(ctx context.Context) error {
	done := f.taken
	if len(f.unsent) > 0 {
		done = f.unsent[0].order - 1
	}
	if done == f.saved {
		return nil
	}
	err := f.write(ctx, "record forwarded events", func(b *pgx.Batch) {
		b.Queue(f.schema.SQL(`UPDATE settle.relay_state SET forwarded = greatest(forwarded, $1::bigint)`), done)
	})
	if err == nil {
		f.saved, f.savedAt = done, time.Now()
	}
	return err
}

// close tries to save the cursor, so that the next relay repeats fewer events.
func (f *forwarder) close(ctx context.Context) {
	if f.reader != nil {
		_ = f.save(ctx)
	}
}
