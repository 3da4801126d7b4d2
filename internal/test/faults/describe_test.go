//go:build unix

package faults

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"testing"

	"github.com/jackc/pgx/v5"
)

var complaint = regexp.MustCompile(`(?m)^.*"level":"(WARN|ERROR)".*$`)

// describe prints what a run that is stuck may be waiting for.
func (r *rig) describe(t *testing.T) {
	t.Helper()
	out := t.Output()
	for _, query := range []string{
		`SELECT role, name, build, expires_at > now() AS alive, ARRAY(SELECT slot FROM settle.leases WHERE owner = m.id) AS slots FROM settle.members m`,
		`SELECT name, kind, live, position, problem, (SELECT count(*) FROM settle.held_events WHERE copy = c.id) AS held FROM settle.model_copies c`,
		`SELECT id, sequence, lane, reason, count(*) OVER () AS total FROM settle.obligations ORDER BY id LIMIT 10`,
		`SELECT * FROM settle.stream_losses ORDER BY id DESC LIMIT 5`,
		`SELECT * FROM settle.event_offsets ORDER BY sequence DESC LIMIT 5`,
		`SELECT pid, pg_blocking_pids(pid), state, xact_start, left(query, 200) FROM pg_stat_activity WHERE xact_start < now() - interval '5 s'`,
	} {
		ctx, cancel := context.WithTimeout(t.Context(), requestTimeout)
		rows, _ := r.pool.Query(ctx, `SELECT to_json(q)::text FROM (`+query+`) q`)
		lines, err := pgx.CollectRows(rows, pgx.RowTo[string])
		cancel()
		if err != nil {
			lines = []string{err.Error()}
		}
		fmt.Fprintf(out, "\n%s\n", query)
		for _, line := range lines {
			fmt.Fprintf(out, "    %s\n", line)
		}
	}
	for _, name := range streams {
		fmt.Fprintf(out, "\n%s: %s\n", name, r.describeStream(t.Context(), name))
	}
	for _, p := range r.allPrograms() {
		text, _ := os.ReadFile(p.log.Name()) // checkLog reports a failure
		lines := complaint.FindAll(text, -1)
		fmt.Fprintf(out, "\nthe last complaints of %s\n", p.name)
		for _, line := range lines[max(len(lines)-5, 0):] {
			fmt.Fprintf(out, "    %s\n", line)
		}
	}
}

func (r *rig) describeStream(ctx context.Context, name string) string {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	info, err := r.streamInfo(ctx, name)
	if err != nil {
		return err.Error()
	}
	text := fmt.Sprintf("%d messages, sequences %d to %d, %d consumers, led by %s",
		info.State.Msgs, info.State.FirstSeq, info.State.LastSeq, info.State.Consumers, info.Cluster.Leader)
	for _, replica := range info.Cluster.Replicas {
		text += fmt.Sprintf("\n    %+v", *replica)
	}
	return text
}
