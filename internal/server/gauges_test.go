package server

import (
	"context"
	"log/slog"
	"strings"
	"testing"

	"github.com/settle/settle/internal/test/testenv"
)

func TestBusinessRejectionsAreNotTheOpenLettersThatAlertsCount(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.Exec(`
		INSERT INTO settle.dead_letters (subject, headers, body, command_id, stream, journal_id, n, command, code, class, stage, message, attempts, failed_at)
		SELECT '', '', '', 'c' || i, 'account/a', 'c' || i, 1, 'withdraw', code, 'permanent', 'execution', '', 1, now()
		FROM unnest(ARRAY['rejected', 'rejected', 'panic']) WITH ORDINALITY AS letter (code, i)`)
	log, config := &record{}, configFor(env)
	config.OpsAddr, config.Logger = "127.0.0.1:0", slog.New(slog.NewTextHandler(log, nil))
	idle := serviceFunc(func(ctx context.Context) error { <-ctx.Done(); return nil })
	testenv.Serve(t, func(ctx context.Context) error { return Serve(ctx, config, idle.factory) })

	var metrics string
	testenv.Eventually(t, "the gauges", func() bool {
		if strings.Contains(log.String(), "ops_addr=") {
			metrics = ask(t, log, "/metrics")
		}
		return strings.Contains(metrics, "settle_dead_letters{")
	})
	for _, want := range []string{`settle_dead_letters{status="open"} 1`, `settle_dead_letters{status="rejected"} 2`} {
		if !strings.Contains(metrics, want+"\n") {
			t.Errorf("the metrics lack %s", want)
		}
	}
}
