package consumer

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/wire"
)

func TestOnlySettingsLeftZeroGetTheirDefaults(t *testing.T) {
	t.Parallel()
	got, err := Config{}.Complete()
	require.NoError(t, err)
	require.Equal(t, Config{
		MaxAttempts: 10, BackoffInitial: 200 * time.Millisecond, BackoffMax: 30 * time.Second, HandlerTimeout: 30 * time.Second,
		MaxBody: wire.DefaultMaxBody, InboxPrefix: wire.DefaultInboxPrefix, CacheBytes: 32 << 20, DrainTimeout: time.Second,
	}, got)

	want := got
	want.MaxAttempts, want.BackoffInitial, want.BackoffMax, want.InboxPrefix, want.RecordRejections = 3, time.Hour, time.Hour, "replies.", true
	got, err = Config{MaxAttempts: 3, BackoffInitial: time.Hour, InboxPrefix: "replies", RecordRejections: true}.Complete()
	require.NoError(t, err)
	require.Equal(t, want, got)
}
