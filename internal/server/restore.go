package server

import (
	"context"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/store/postgres"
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

// repartitioned returns streams with the count that `repartition` has asked for, if any. PostgreSQL
// has that, so this waits for schemaReady to be closed, unless the command stream is as the settings say.
func (h *Host) repartitioned(ctx context.Context, streams broker.Streams, schemaReady <-chan struct{}) (broker.Streams, error) {
	switch stream, err := broker.LookUp(ctx, h.JetStream(), h.Namespace.CommandStream()); {
	case err == nil:
		count := broker.PartitioningOf(stream.CachedInfo().Config).Count
		if streams.Partitions == 0 || streams.Partitions == count {
			return streams, nil
		}
	case !errors.Is(err, jetstream.ErrStreamNotFound):
		return streams, broker.Classify("look up stream "+h.Namespace.CommandStream(), err)
	}
	select {
	case <-schemaReady:
	case <-ctx.Done():
		return streams, ctx.Err()
	}
	known, err := layout.Store{DB: h.Pool, Schema: postgres.Schema(h.Namespace)}.Read(ctx)
	streams.Repartitioned = known.Wanted
	if wanted := known.Wanted.Count; wanted > 0 && streams.Partitions != 0 && streams.Partitions != wanted {
		h.Logger.Info("--partitions has no effect, since `repartition` has changed the count", "setting", streams.Partitions, "partitions", wanted)
	}
	return streams, err
}
