// Package partitions keeps the consumers' layout in step with the command stream.
//
// The layout is widened to read a further partitioning before the stream files commands by it, or
// as soon as it is found to. The [Steward] narrows it again. No command is ever moved or sent again,
// and one NATS consumer reads all of an aggregate's, so order needs no other care.
package partitions

import (
	"context"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// requestTimeout bounds a request to JetStream, since one that meets an election is never answered.
	requestTimeout = 3 * time.Second

	maxReadsAtOnce = 32
)

// Servers are the two that must agree.
type Servers struct {
	Namespace wire.Namespace
	DB        postgres.Querier
	JS        jetstream.JetStream
}

// Layout returns the store of the layout.
func (s Servers) Layout() layout.Store {
	return layout.Store{DB: s.DB, Schema: postgres.Schema(s.Namespace)}
}

// Stream looks the command stream up, and checks its configuration.
func (s Servers) Stream(ctx context.Context) (jetstream.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := s.JS.Stream(ctx, s.Namespace.CommandStream())
	if err != nil {
		return nil, broker.Classify("look up the command stream", err)
	}
	return stream, broker.Streams{Namespace: s.Namespace}.CheckConfig(stream.CachedInfo().Config)
}

// Of returns a stream's partitioning, as it was when the stream was looked up.
func Of(stream jetstream.Stream) wire.Partitioning {
	return broker.PartitioningOf(stream.CachedInfo().Config)
}

// Admit prepares a replica's start. It checks the epochs, and sees to it that the layout reads the stream.
func (s Servers) Admit(ctx context.Context) error {
	stream, err := s.Stream(ctx)
	if err != nil {
		return err
	}
	if err := relay.CheckEpochs(ctx, s.DB, s.JS, s.Namespace); err != nil {
		return err
	}
	known, err := s.Layout().Read(ctx)
	switch current := Of(stream); {
	case err != nil, slices.Contains(known.Whole, current):
		return err
	case known.Partitions() == 0 && current == wire.FirstPartitioning(current.Count):
		return s.Widen(ctx, current)
	default:
		return s.WidenToStored(ctx, stream)
	}
}

// Widen has the layout read every command of the partitionings, unless it does.
func (s Servers) Widen(ctx context.Context, partitionings ...wire.Partitioning) error {
	for {
		known, err := s.Layout().Read(ctx)
		next := known.With(partitionings...)
		if err != nil || len(next.Whole) == len(known.Whole) {
			return err
		}
		if changed, err := s.Layout().Replace(ctx, known, next); changed || err != nil {
			return err
		}
	}
}

// WidenToStored is [Servers.Widen] for a database that may have missed changes of the
// count. It asks the stream for a command of each partitioning that there can be.
func (s Servers) WidenToStored(ctx context.Context, stream jetstream.Stream) error {
	current := Of(stream)
	candidates := []wire.Partitioning{wire.FirstPartitioning(1)}
	for count := 1; count <= broker.MaxPartitions; count++ {
		candidates = append(candidates, wire.LaterPartitioning(count))
	}
	reads, reading := errgroup.WithContext(ctx)
	reads.SetLimit(maxReadsAtOnce)
	for i, p := range candidates {
		reads.Go(func() error {
			_, found, err := s.next(reading, stream, 1, string(s.Namespace)+"."+p.Token+".>")
			if !found || p.Token == current.Token {
				candidates[i] = current
			}
			return err
		})
	}
	if err := reads.Wait(); err != nil {
		return err
	}
	return s.Widen(ctx, append(candidates, current)...)
}

// next reads the first command from a sequence on that matches a filter.
func (s Servers) next(ctx context.Context, stream jetstream.Stream, from uint64, filter string) (_ broker.Stored, found bool, _ error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	m, err := broker.GetNext(ctx, s.JS, stream.CachedInfo(), from, filter)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return m, false, nil
	}
	return m, err == nil, broker.Classify("read the command stream", err)
}
