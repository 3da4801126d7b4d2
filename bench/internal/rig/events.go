package rig

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/bench/internal/workload"
	"github.com/settle/settle/internal/wire"
)

type storedEvent struct {
	commandID string
	at        time.Time
}

// storedEvents returns when each event was stored.
func (r *run) storedEvents(ctx context.Context) (events []storedEvent, _ error) {
	err := r.readEvents(ctx, func(m jetstream.Msg) error {
		meta, err := m.Metadata()
		if err == nil {
			events = append(events, storedEvent{m.Headers().Get(wire.HeaderCommandID), meta.Timestamp})
		}
		return err
	})
	return events, err
}

// verifyEvents checks what a subscriber gets. The unordered peer promises no order.
func (r *run) verifyEvents(ctx context.Context) error {
	audit := r.plan.NewAudit(r.system != workload.Peer)
	return r.readEvents(ctx, func(m jetstream.Msg) error {
		headers := m.Headers()
		version, err := strconv.ParseInt(headers.Get(wire.HeaderAggregateVersion), 10, 64)
		if err != nil {
			return err
		}
		_, name, _ := strings.Cut(headers.Get(wire.HeaderCEType), ".")
		return audit.Next(workload.Event{
			Account: headers.Get(wire.HeaderCESubject), Type: name, CommandID: headers.Get(wire.HeaderCommandID), Version: version, Data: m.Data(),
		})
	})
}

// readEvents reads the event stream. It is called after a run, so that no reader disturbs the run.
func (r *run) readEvents(ctx context.Context, each func(jetstream.Msg) error) error {
	const page = 10_000
	consumer, err := r.js.CreateConsumer(ctx, r.namespace.EventStream(), jetstream.ConsumerConfig{AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true})
	if err != nil {
		return err
	}
	for read := 0; read < r.plan.Events; {
		want := min(read+page, r.plan.Events)
		batch, err := consumer.Fetch(want-read, jetstream.FetchMaxWait(stallLimit))
		if err != nil {
			return err
		}
		for m := range batch.Messages() {
			read++
			if err := each(m); err != nil {
				return err
			}
		}
		if read != want {
			return errors.Join(fmt.Errorf("read %d events out of %d", read, r.plan.Events), batch.Error())
		}
	}
	return nil
}
