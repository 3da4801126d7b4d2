package broker

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

// Defaults and limits of the streams.
const (
	DefaultPartitions  = 16
	MaxPartitions      = 256
	ClusterReplicas    = 3
	DefaultEventMaxAge = 7 * 24 * time.Hour
)

// Streams describes the three streams of a namespace. Replicas, EventMaxAge and
// MaxBytes apply when a stream is created. An existing one is changed only by [ForLeaf].
type Streams struct {
	Namespace   wire.Namespace
	Partitions  int // 0 accepts the count of an existing stream, and creates the default
	Replicas    int // 0: ClusterReplicas on a cluster, and otherwise 1
	EventMaxAge time.Duration
	MaxBytes    int64 // of each stream; 0 for no limit

	// Repartitioned, if set, is what `repartition` has asked for. It takes the place of Partitions.
	Repartitioned wire.Partitioning
}

// Commands returns the configuration of the command stream.
func (s Streams) Commands() jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:             s.Namespace.CommandStream(),
		Description:      "Commands that await a verdict",
		Subjects:         []string{string(s.Namespace) + ".cmd.>"},
		SubjectTransform: Transform(s.Namespace, cmp.Or(s.Repartitioned, wire.FirstPartitioning(cmp.Or(s.Partitions, DefaultPartitions)))),
		Retention:        jetstream.WorkQueuePolicy,
		Discard:          jetstream.DiscardNew,
		Replicas:         s.Replicas,
		MaxBytes:         s.MaxBytes,
	}
}

// Events returns the configuration of the event stream.
func (s Streams) Events() jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:        s.Namespace.EventStream(),
		Description: "Committed events; only the relay may publish here",
		Subjects:    []string{string(s.Namespace) + ".evt.>"},
		MaxAge:      cmp.Or(s.EventMaxAge, DefaultEventMaxAge),
		Replicas:    s.Replicas,
		MaxBytes:    s.MaxBytes,
	}
}

// DeadLetters returns the configuration of the dead-letter stream.
func (s Streams) DeadLetters() jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:              s.Namespace.DeadLetterStream(),
		Description:       "Unresolved dead letters",
		Subjects:          []string{string(s.Namespace) + ".dlq.>"},
		MaxMsgsPerSubject: 1, // publishing one again replaces it
		Replicas:          s.Replicas,
		MaxBytes:          s.MaxBytes,
	}
}

// Ensure creates the streams that are missing, does what Check does, and makes
// those that are remote fit for a leaf link.
func (s Streams) Ensure(ctx context.Context, js jetstream.JetStream) error {
	for _, config := range []jetstream.StreamConfig{s.Commands(), s.Events(), s.DeadLetters()} {
		if err := s.create(ctx, js, config); err != nil {
			return err
		}
	}
	// While another process creates a stream, a cluster can briefly report it missing.
	streams, err := s.check(ctx, js, func(name string) error { return Classify("look up new stream "+name, jetstream.ErrStreamNotFound) })
	for _, info := range streams {
		if err == nil {
			err = fitForLeaf(ctx, js, info)
		}
	}
	return err
}

// create gives a missing stream on a cluster ClusterReplicas, unless s has a count.
func (s Streams) create(ctx context.Context, js jetstream.JetStream, config jetstream.StreamConfig) error {
	if _, err := LookUp(ctx, js, config.Name); !errors.Is(err, jetstream.ErrStreamNotFound) {
		return Classify("look up stream "+config.Name, err)
	}
	if err := s.checkConsumerRoom(ctx, js, config); err != nil {
		return err // before the count of partitions is fixed
	}
	if s.Replicas != 0 || isLoneServer(js) {
		return createStream(ctx, js, config)
	}
	replicated := config
	replicated.Replicas = ClusterReplicas
	err := createStream(ctx, js, replicated)
	switch codeOf(err) {
	case codeNotClustered:
		return createStream(ctx, js, config)
	case codeNoPeers:
		return fmt.Errorf("%w (on a cluster, a stream gets %d replicas unless --replicas says otherwise)", err, ClusterReplicas)
	default:
		return err
	}
}

// isLoneServer reports whether JetStream is certain to be one server, which a leaf node cannot tell of its hub.
func isLoneServer(js jetstream.JetStream) bool {
	local, _ := js.Conn().ConnectedServerJetStream()
	return local && js.Conn().ConnectedClusterName() == "" && APIOf(js).On(js.Conn()).Subject("") == jetstream.DefaultAPIPrefix
}

// CreateIfMissing creates a stream, unless one of its name exists.
func CreateIfMissing(ctx context.Context, js jetstream.JetStream, config jetstream.StreamConfig) error {
	if _, err := LookUp(ctx, js, config.Name); !errors.Is(err, jetstream.ErrStreamNotFound) {
		return Classify("look up stream "+config.Name, err)
	}
	return createStream(ctx, js, config)
}

func createStream(ctx context.Context, js jetstream.JetStream, config jetstream.StreamConfig) error {
	ctx, cancel := oneRequest(ctx, js)
	defer cancel()
	_, err := js.CreateStream(ctx, config)
	if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
		return nil
	}
	return classifyCreation(config, err)
}

// Check returns a permanent error that says what to do if a stream is missing,
// or is set up in a way that would break a guarantee.
func (s Streams) Check(ctx context.Context, js jetstream.JetStream) error {
	_, err := s.check(ctx, js, func(name string) error {
		return unfit(name, "does not exist: run `consumer migrate`, or check --namespace, --nats-domain and NATS_URL")
	})
	return err
}

func (s Streams) check(ctx context.Context, js jetstream.JetStream, missing func(name string) error) (found []*jetstream.StreamInfo, _ error) {
	for _, name := range []string{s.Namespace.CommandStream(), s.Namespace.EventStream(), s.Namespace.DeadLetterStream()} {
		stream, err := LookUp(ctx, js, name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			return nil, missing(name)
		}
		if err != nil {
			return nil, Classify("look up stream "+name, err)
		}
		info := stream.CachedInfo()
		if err := cmp.Or(s.CheckConfig(info.Config), s.checkConsumerRoom(ctx, js, info.Config)); err != nil {
			return nil, err
		}
		found = append(found, info)
	}
	return found, nil
}

// checkConsumerRoom passes if the account does not say what it allows. A partition
// that then gets no consumer keeps its replica from being ready.
func (s Streams) checkConsumerRoom(ctx context.Context, js jetstream.JetStream, config jetstream.StreamConfig) error {
	if config.Name != s.Namespace.CommandStream() {
		return nil
	}
	if err := CheckConsumerRoom(ctx, js, config, PartitioningOf(config).Count); !errors.IsRetryable(err) {
		return err
	}
	return nil
}

// CheckConfig is Check for the configuration of one existing stream.
func (s Streams) CheckConfig(config jetstream.StreamConfig) error {
	if config.Name != s.Namespace.CommandStream() {
		return nil
	}
	filed := PartitioningOf(config)
	switch {
	case config.Retention != jetstream.WorkQueuePolicy:
		return unfit(config.Name, "must have work-queue retention, not %s", config.Retention)
	case config.MaxAge != 0:
		return unfit(config.Name, "must have no age limit, or waiting commands would vanish after %s", config.MaxAge)
	case config.Discard != jetstream.DiscardNew || config.MaxMsgsPerSubject > 0 && !config.DiscardNewPerSubject:
		return unfit(config.Name, "must refuse new messages when full, or stored commands would vanish")
	case filed.Count == 0 || *config.SubjectTransform != *Transform(s.Namespace, filed):
		want := s.Commands().SubjectTransform
		return unfit(config.Name, "must transform %s to %s", want.Source, want.Destination)
	case s.Partitions != 0 && s.Partitions != filed.Count && s.Repartitioned.Count == 0 && filed == wire.FirstPartitioning(filed.Count):
		return unfit(config.Name, "has %d partitions, not %d: use --partitions=%[1]d, or first run `consumer repartition %[2]d`", filed.Count, s.Partitions)
	}
	return nil
}

func unfit(stream, format string, args ...any) error {
	return errors.Transport(errors.Permanent, "", fmt.Errorf("stream %s %s", stream, fmt.Sprintf(format, args...)))
}
