package partitions

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// switchWithin is how long the layout stays wide for a count that an operator has asked for and the stream lacks.
	switchWithin = time.Minute

	// restEvery is the time between two looks while the count is not changing.
	restEvery = 5 * time.Second

	// A search for the lanes to carry goes on for searchSlice at each look. After one
	// that found too many, the next starts searchEvery later.
	searchSlice = time.Second
	searchEvery = 10 * time.Second

	// More than fewLanes are carried only if nine tenths of their commands are still there
	// after drainTime. A backlog that drains is cheaper to wait for than to name.
	fewLanes  = 64
	drainTime = 3 * time.Second

	// NATS compares each filter of a new consumer with all others, and takes them in one request.
	maxFilters          = 5000
	maxPartitionFilters = 1000
)

// ErrStreamChanged means that the steward's consumer is older than the stream's partitioning.
var ErrStreamChanged = errors.New("the command stream's partition count has changed")

// A Steward ends a change of the count: it narrows the layout to the stream's partitioning, once
// the commands from before the change are gone or are few enough to be carried by name.
// The owner of the strays' partition has one for each session, and it keeps nothing that matters.
type Steward struct {
	servers  Servers
	log      *slog.Logger
	known    layout.Record
	current  wire.Partitioning  // the stream's, before consumer was made
	consumer jetstream.Consumer // the session's
	began    time.Time

	nextLook time.Time
	first    uint64 // the stream's first sequence, at the last look
	checked  uint64 // the last first sequence that was found to be read

	// Every NATS server files the commands above through by the current partitioning.
	through *uint64
	lanes   map[string]bool // with a command from 1 to cursor
	cursor  uint64
	found   int // commands, by this search
	earlier int // commands, by the last search that was completed
}

// NewSteward returns the steward of a layout. The consumer must have been made after the stream was seen to have current.
func (s Servers) NewSteward(known layout.Record, current wire.Partitioning, consumer jetstream.Consumer, log *slog.Logger) *Steward {
	return &Steward{servers: s, log: log, known: known, current: current, consumer: consumer, began: time.Now(), lanes: map[string]bool{}}
}

// Look takes the next step, if one is due. It is meant to be called about once a second.
// After [ErrStreamChanged] the session must be replaced. After any other error, look again.
func (s *Steward) Look(ctx context.Context) error {
	if time.Now().Before(s.nextLook) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, searchSlice+2*requestTimeout)
	defer cancel()
	stream, err := s.servers.Stream(ctx)
	if err != nil {
		return err
	}
	if Of(stream) != s.current {
		return ErrStreamChanged
	}
	if err := s.checkFirst(ctx, stream); err != nil {
		return err
	}
	if len(s.known.Whole) > 1 {
		return s.narrow(ctx, stream)
	}
	s.nextLook = time.Now().Add(restEvery)
	if state := stream.CachedInfo().State; len(s.known.Carried) > 0 && (state.Msgs == 0 || state.FirstSeq > s.known.Through) {
		return s.replace(ctx, wire.Layout{Whole: s.known.Whole})
	}
	return nil
}

// checkFirst widens the layout if the stream's first command stays, and nobody reads it.
// NATS brings back commands of an earlier partitioning if it loses their acks.
func (s *Steward) checkFirst(ctx context.Context, stream jetstream.Stream) error {
	state := stream.CachedInfo().State
	stays := state.Msgs > 0 && state.FirstSeq == s.first
	s.first = state.FirstSeq
	if !stays || s.first == s.checked || s.known.Epoch == 0 {
		return nil
	}
	m, found, err := s.servers.next(ctx, stream, s.first, ">")
	if !found {
		return err
	}
	if s.known.Reads(s.servers.Namespace, m.Subject) {
		s.checked = s.first
		return nil
	}
	filed, _ := s.servers.Namespace.PartitioningOf(m.Subject)
	return s.replace(ctx, s.known.With(filed))
}

func (s *Steward) narrow(ctx context.Context, stream jetstream.Stream) error {
	if wanted := s.known.Wanted; wanted.Count > 0 && wanted != s.current && s.known.WantedFor+time.Since(s.began) < switchWithin {
		return nil
	}
	if s.through == nil {
		return s.findThrough(ctx) // healthy commands have until the next look to leave
	}
	complete, err := s.search(ctx, stream)
	if err != nil || !complete && len(s.lanes) <= maxFilters {
		return err
	}
	next, named := s.known.Only(s.current, slices.Sorted(maps.Keys(s.lanes)), *s.through)
	lanes, delay := len(s.lanes), searchEvery
	if complete && named && s.fits(next) {
		if lanes <= fewLanes || s.earlier > 0 && 10*s.found >= 9*s.earlier {
			return s.replace(ctx, next)
		}
		s.earlier, delay = s.found, drainTime
	}
	s.lanes, s.cursor, s.found, s.nextLook = map[string]bool{}, 0, 0, time.Now().Add(delay)
	if delay == drainTime {
		return nil
	}
	return s.explain(ctx, fmt.Sprintf("the commands from before the change, which at least %d aggregates have", lanes))
}

// findThrough waits until every server of the stream has the new transform. Each applies it by itself, so around the
// change one command can have different subjects on different servers. Servers learn of streams and consumers from
// one log, so one that keeps a copy of the steward's consumer has the transform.
func (s *Steward) findThrough(ctx context.Context) error {
	info, err := s.consumer.Info(ctx)
	if err != nil {
		return broker.Classify("inspect the consumer", err)
	}
	if info.Cluster != nil {
		for _, peer := range info.Cluster.Replicas {
			if peer.Offline || !peer.Current || peer.Active == 0 {
				return s.explain(ctx, fmt.Sprintf("the NATS server %s, which is offline or behind", wire.Printable(peer.Name, wire.MaxIDBytes)))
			}
		}
	}
	stream, err := s.servers.Stream(ctx)
	if err != nil {
		return err
	}
	s.through = new(stream.CachedInfo().State.LastSeq)
	return s.explain(ctx, "the commands from before the change")
}

// search notes the lanes of further commands, and reports whether it has come to through.
func (s *Steward) search(ctx context.Context, stream jetstream.Stream) (complete bool, _ error) {
	namespace := s.servers.Namespace
	for until := time.Now().Add(searchSlice); len(s.lanes) <= maxFilters && time.Now().Before(until); {
		m, found, err := s.servers.next(ctx, stream, s.cursor+1, ">")
		if !found || m.Sequence > *s.through {
			return err == nil, err
		}
		if _, filed := namespace.PartitioningOf(m.Subject); filed {
			s.lanes[namespace.ParseAddress(m.Subject).Lane()] = true
		}
		s.cursor = m.Sequence
		s.found++
	}
	return false, nil
}

// fits reports whether NATS can take a layout's filters without strain.
func (s *Steward) fits(l wire.Layout) bool {
	if len(l.Carried)*len(l.Earlier) > maxFilters {
		return false
	}
	const escapedBytes = 6 // of JSON, for one byte of a subject at worst
	for partition := range l.Partitions() {
		filters, bytes := l.Filters(s.servers.Namespace, partition), 0
		for _, filter := range filters {
			bytes += escapedBytes * len(filter)
		}
		if len(filters) > maxPartitionFilters || len(filters) > 1 && int64(bytes) > s.servers.JS.Conn().MaxPayload() {
			return false
		}
	}
	return true
}

func (s *Steward) replace(ctx context.Context, next wire.Layout) error {
	changed, err := s.servers.Layout().Replace(ctx, s.known, next)
	if changed {
		s.log.Info("changed the partitions' layout", "partitions", next.Partitions(), "carried_aggregates", len(next.Carried))
	}
	return err
}

func (s *Steward) explain(ctx context.Context, waitsFor string) error {
	if waitsFor == s.known.WaitsFor {
		return nil
	}
	err := s.servers.Layout().Explain(ctx, s.known, waitsFor)
	if err == nil {
		s.known.WaitsFor = waitsFor
	}
	return err
}
