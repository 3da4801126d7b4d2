package server

import (
	"context"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

// outraced is a cluster on which a rival has begun to create each stream.
type outraced struct{ jetstream.JetStream }

func (outraced) CreateStream(context.Context, jetstream.StreamConfig) (jetstream.Stream, error) {
	return nil, jetstream.ErrStreamNameAlreadyInUse
}

func TestAStreamThatARivalIsCreatingIsWorthWaitingFor(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	streams := broker.Streams{Namespace: env.Namespace}
	if err := streams.Ensure(t.Context(), outraced{env.JS}); err == nil || !errors.IsRetryable(err) {
		t.Errorf("Ensure gives %v", err)
	}
	if err := streams.Check(t.Context(), env.JS); err == nil || errors.IsRetryable(err) {
		t.Errorf("Check gives %v", err)
	}
}
