package server

import (
	"context"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
)

func TestAProcessWaitsIfAServerGoesWhileAServiceIsMade(t *testing.T) {
	t.Parallel()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	calls, failures := 0, []error{
		postgres.Classify("read", io.ErrUnexpectedEOF), errors.Transport(errors.Retryable, "read", io.EOF), newerr.Lock(errors.CodeLockBusy, "register", io.EOF),
	}
	factory := func(context.Context, *Host) (Service, error) {
		calls++
		if calls <= len(failures) {
			return nil, failures[calls-1]
		}
		return serviceFunc(func(ctx context.Context) error { stop(); <-ctx.Done(); return nil }), nil
	}
	require.NoError(t, Serve(ctx, configFor(testenv.New(t)), factory))
	require.Equal(t, len(failures)+1, calls)
}
