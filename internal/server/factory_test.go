package server

import (
	"context"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
)

func TestAProcessWaitsIfPostgreSQLGoesWhileAServiceIsMade(t *testing.T) {
	t.Parallel()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	calls := 0
	factory := func(context.Context, *Host) (Service, error) {
		calls++
		if calls == 1 {
			return nil, postgres.Classify("read", io.ErrUnexpectedEOF)
		}
		return serviceFunc(func(ctx context.Context) error { stop(); <-ctx.Done(); return nil }), nil
	}
	require.NoError(t, Serve(ctx, configFor(testenv.New(t)), factory))
	require.Equal(t, 2, calls)
}
