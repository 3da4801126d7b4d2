package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server/service"
)

type replayCmd struct {
	Aggregate string `arg:"" optional:"" help:"Only this kind of aggregate, such as account."`
	ID        string `arg:"" optional:"" help:"Only the aggregate with this id, not escaped."`

	CommandID string           `group:"Selection" env:"-" placeholder:"ID" help:"Only the command with this id."`
	Command   string           `group:"Selection" env:"-" placeholder:"NAME" help:"Only commands with this name, or one of its aliases."`
	Since     timespec.Instant `group:"Selection" env:"-" placeholder:"TIME" help:"Only from this time on: an age (7d, 90m), a date in UTC, or RFC 3339."`
	Until     timespec.Instant `group:"Selection" env:"-" placeholder:"TIME" help:"Only before this time."`

	Tolerance  string   `group:"Comparison" env:"-" placeholder:"0" help:"By how much two numbers may differ."`
	Ignore     []string `group:"Comparison" env:"-" sep:"none" placeholder:"PATH" help:"A path whose differences do not count, such as events.*.reference. Repeat for more."`
	NoCompare  bool     `group:"Comparison" env:"-" help:"Only run the handlers and report their verdicts."`
	AllowFetch bool     `group:"Comparison" env:"-" help:"Make the lookups that were not recorded."`
	Refresh    []string `group:"Comparison" env:"-" placeholder:"NAME" help:"Make this recorded lookup again."`

	List       string `env:"-" enum:"auto,none,findings,all" default:"auto" help:"Which results to print before the summary: ${enum}. Auto is all for one command, and otherwise none."`
	AllowEmpty bool   `env:"-" help:"Succeed even if no decision could be replayed."`
	Export     string `env:"-" xor:"bundle" placeholder:"FILE" help:"Write the selection as a bundle, and replay nothing."`
	Bundle     string `env:"-" xor:"bundle" placeholder:"FILE" help:"Replay from a bundle, with no servers."`

	HandlerTimeout time.Duration `default:"30s" help:"Time that a handler has for one decision."`
	CacheBytes     int64         `placeholder:"33554432" help:"Memory for folded states."`
	MaxBody        int           `default:"524288" placeholder:"BYTES" help:"The consumer's limit on a body, which also limits an event."`
}

// Run fails on an empty selection, since a gate that looks at nothing always passes.
func (c *replayCmd) Run(ctx context.Context, env *Env) error {
	selection := replay.Selection{
		Aggregate: c.Aggregate, AggregateID: c.ID, CommandID: c.CommandID, Command: c.Command, Since: c.Since.At, Until: c.Until.At,
	}
	if err := selection.Validate(); err != nil {
		return program.Usagef("%w", err)
	}
	if c.MaxBody < 1 {
		return program.Usagef("--max-body must be at least 1")
	}
	replayer, err := replay.New(c.registry(ctx, env), env.Build(), replay.Options{
		Tolerance: json.Number(strings.TrimSpace(c.Tolerance)), Ignore: c.Ignore, NoCompare: c.NoCompare,
		AllowFetch: c.AllowFetch, Refresh: c.Refresh, HandlerTimeout: c.HandlerTimeout, CacheBytes: c.CacheBytes,
	})
	if err != nil {
		return program.Usagef("%w", err)
	}
	source, err := c.source(ctx, env)
	if err != nil {
		return err
	}
	if c.Export != "" {
		return c.export(ctx, env, source, selection.WithAliases(env.Registry))
	}

	var bar program.Progress
	listed := 0
	summary, err := replayer.Run(ctx, source, selection, replay.Observer{
		Start: func(total int) { bar = env.Progress("Replaying", total) },
		Result: func(r *replay.Result) error {
			defer bar.Add(1)
			if !c.lists(r) {
				return nil
			}
			bar.Clear()
			listed++
			return printReplayResult(env, r)
		},
	})
	bar.Clear()
	if err != nil {
		return fmt.Errorf("stopped after %d decisions: %w", summary.Total, err)
	}
	if err := printReplaySummary(env, summary, listed > 0); err != nil {
		return err
	}
	switch replayed := summary.Total - summary.NoComparison + summary.NotCompared[replay.ComparisonOff]; {
	case !summary.OK():
		return program.ErrFinding
	case c.AllowEmpty || replayed > 0:
		return nil
	case summary.Total == 0:
		return errors.New("no decision matches the selection; --allow-empty makes that a success")
	default:
		return errors.New("none of the selected decisions could be replayed; --allow-empty makes that a success")
	}
}

func (c *replayCmd) registry(ctx context.Context, env *Env) *engine.Registry {
	if c.Bundle != "" { // which needs no servers
		return service.LimitEvents(ctx, env.Registry, nil, "", c.MaxBody)
	}
	return env.registryFor(ctx, c.MaxBody)
}

func (c *replayCmd) lists(r *replay.Result) bool {
	return c.List == "all" || c.List == "auto" && c.CommandID != "" || c.List == "findings" && r.Status.Finding()
}

func (c *replayCmd) source(ctx context.Context, env *Env) (replay.Source, error) {
	if c.Bundle == "" {
		pool, err := env.Pool(ctx)
		return replay.NewDatabase(pool, env.Schema()), err
	}
	file, err := os.Open(c.Bundle)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	bundle, err := replay.ReadBundle(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.Bundle, err)
	}
	return bundle, nil
}

// export replaces the file only with a whole bundle. It holds users' data, so
// only its owner may read it.
func (c *replayCmd) export(ctx context.Context, env *Env, source replay.Source, selection replay.Selection) error {
	if info, err := os.Lstat(c.Export); err == nil && !info.Mode().IsRegular() {
		return program.Usagef("--export needs a plain file, and %s is not one", c.Export)
	}
	if err := os.MkdirAll(filepath.Dir(c.Export), 0o750); err != nil {
		return fmt.Errorf("write %s: %w", c.Export, errors.Unwrap(err))
	}
	file, err := os.CreateTemp(filepath.Dir(c.Export), ".replay-*")
	if err != nil {
		return fmt.Errorf("write %s: %w", c.Export, errors.Unwrap(err))
	}
	defer func() { _ = os.Remove(file.Name()) }()
	contents, err := replay.Export(ctx, file, source, selection)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	if contents.Decisions == 0 && !c.AllowEmpty {
		return errors.New("no decision matches the selection, so nothing was written")
	}
	if err := os.Rename(file.Name(), c.Export); err != nil {
		return err
	}
	if env.JSON {
		return env.PrintJSON(contents)
	}
	env.Printf("Wrote %s and %s to %s.\n", count(contents.Decisions, "decision"), count(contents.Events, "event"), c.Export)
	return nil
}
