package cli

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/settle/settle/internal/admin/check"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/server/service"
	"github.com/settle/settle/internal/store/releases"
)

type checkCmd struct {
	Since  timespec.Instant `env:"-" placeholder:"TIME" help:"Replay every decision from this time on: an age (7d, 90m), a date in UTC, or RFC 3339. The default is up to 100,000 of the last 7 days."`
	Ignore []string         `env:"-" sep:"none" placeholder:"PATH" help:"A path whose differences do not count, such as events.*.reference. Repeat for more."`
	Follow bool             `env:"-" help:"Go on replaying decisions as they commit, until interrupted."`

	HandlerTimeout time.Duration `default:"30s" help:"Time that a handler has for one decision."`
	MaxBody        int           `default:"524288" placeholder:"BYTES" help:"The consumer's limit on a body, which also limits an event."`
}

func (c *checkCmd) Run(ctx context.Context, env *Env) error {
	if c.MaxBody < 1 {
		return program.Usagef("--max-body must be at least 1")
	}
	checker := check.Checker{Namespace: env.Namespace(), Registry: service.LimitEvents(ctx, env.Registry, nil, "", c.MaxBody), Since: c.Since.At}
	var err error
	checker.Replayer, err = replay.New(checker.Registry, env.Build(), replay.Options{Ignore: c.Ignore, HandlerTimeout: c.HandlerTimeout})
	if err != nil {
		return program.Usagef("%w", err)
	}
	checker.Pool, err = env.UncheckedPool(ctx)
	if err != nil {
		return err
	}
	report, err := checker.Run(ctx)
	if err != nil {
		return err
	}
	if err := printCheck(env, report); err != nil {
		return err
	}
	ok := report.OK
	if c.Follow {
		env.Notef("Following decisions as they commit.\n")
		err = checker.Follow(ctx, report, func(r *replay.Result) error {
			ok = false
			return printReplayResult(env, r)
		}, func(err error) { env.Notef("Waiting for PostgreSQL: %s\n", err) })
	}
	if err == nil && !ok {
		return program.ErrFinding
	}
	return err
}

func printCheck(env *Env, r *check.Report) error {
	if env.JSON {
		return env.PrintJSON(r)
	}
	const failed = "FAIL"
	line := func(mark, format string, args ...any) {
		env.Printf("%-5s "+format+"\n", append([]any{mark}, args...)...)
	}
	for _, p := range r.Events {
		line(failed, "event %s: %s", p.Event, p.Problem)
		line("", "To fix it: %s", p.Fix)
	}
	if len(r.Events) == 0 {
		line("ok", "the stored events can be read")
	}
	nouns := map[releases.Place]string{releases.Scheduled: "scheduled command", releases.Queued: "queued command", releases.DeadLetter: "dead letter"}
	for _, c := range r.Commands {
		line(failed, "%s.%s: %s would be refused: %s", c.Aggregate, c.Command, count(c.Count, nouns[c.Where]), c.Problem)
	}
	if len(r.Commands) == 0 {
		line("ok", "the stored commands can be read")
	}
	for _, m := range r.ReadModels {
		line("note", "the read model %s will be built from about %s", m.Name, count(int(m.Events), "event"))
	}

	d := r.Decisions
	if d.Changed == 0 {
		line("ok", "%s replayed, since %s", count(d.Replayed, "decision"), stamp(d.Since))
	} else {
		line(failed, "%d of %s since %s would change", d.Changed, count(d.Replayed, "decision"), stamp(d.Since))
	}
	for _, command := range slices.Sorted(maps.Keys(d.ByCommand)) {
		line("", "%s: %d", command, d.ByCommand[command])
	}
	for _, example := range d.Examples {
		line("", "example: %s", example.Title())
		lines := example.Lines()
		for _, text := range lines[:min(len(lines), exampleLines)] {
			line("", "  %s", text)
		}
	}
	if d.ChangedEarlier > 0 {
		line("warn", "%s of builds that have been replaced would change; --since shows them", count(d.ChangedEarlier, "decision"))
	}

	for _, reason := range r.Rollback.Reasons {
		line("warn", "one-way: %s", reason.Problem)
		line("", "To split it in two: %s", reason.Fix)
	}
	if r.Rollback.Safe && r.Rollback.To != "" {
		line("ok", "it can be rolled back to build %s", r.Rollback.To)
	}
	return nil
}
