package server

import (
	"context"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/wire/broker"
)

// restoreStreams brings back the streams that NATS has lost while the process was not running.
// PostgreSQL says how they were set up, so if one is missing this waits for schemaReady to be closed.
func (h *Host) restoreStreams(ctx context.Context, schemaReady <-chan struct{}) error {
	js := h.JetStream()
	missing := func(name string) bool {
		_, err := broker.LookUp(ctx, js, name)
		return errors.Is(err, jetstream.ErrStreamNotFound)
	}
	if !slices.ContainsFunc([]string{h.Namespace.CommandStream(), h.Namespace.EventStream(), h.Namespace.DeadLetterStream()}, missing) {
		return nil
	}
	select {
	case <-schemaReady:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := relay.RestoreStreams(ctx, h.Pool, js, h.Namespace); err != nil {
		return fmt.Errorf("a stream is missing; let this user create it, or run `consumer migrate`: %w", err)
	}
	return nil
}
