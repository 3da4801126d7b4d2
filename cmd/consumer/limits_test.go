package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/testenv"
)

func TestADryRunHasTheEventLimitOfItsMaxBody(t *testing.T) {
	t.Parallel()
	env := testenv.New(t, testenv.Bare())
	d := newDesk(t, "DATABASE_URL="+env.DatabaseURL, "NATS_URL="+env.NATSURL, "SETTLE_NAMESPACE="+string(env.Namespace))
	consumer := d.start()
	consumer.await(`"msg":"ready"`)
	_, err := env.JS.Publish(t.Context(), env.Namespace.CommandSubject("account", "open", "a"), []byte(`{"owner":"`+strings.Repeat("x", 600_000)+`"}`))
	require.NoError(t, err)
	consumer.await("a command failed")

	d.expect(false, "too_large", "dlq", "redrive", "1", "--dry-run")
	d.expect(true, "opened", "dlq", "redrive", "1", "--dry-run", "--max-body", "700000")
}
