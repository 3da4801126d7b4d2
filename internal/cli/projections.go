package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/subscription"
)

type projectionsCmd struct {
	List    projectionsListCmd    `cmd:"" default:"1" help:"List the read models and reactions. This is the default."`
	Rebuild projectionsRebuildCmd `cmd:"" help:"Build a read model again from the events in PostgreSQL, while the service runs."`
	Verify  projectionsVerifyCmd  `cmd:"" help:"Build a read model aside, and show the live rows that differ."`
	Held    projectionsHeldCmd    `cmd:"" help:"List the events that a read model has failed at, or skips."`
	Skip    projectionsSkipCmd    `cmd:"" help:"Make a read model leave held events out, on record."`
	Drop    projectionsDropCmd    `cmd:"" help:"Forget a read model or reaction that is no longer deployed, and drop its tables."`
}

func (e *Env) subscriptions(ctx context.Context) (subscription.Store, error) {
	pool, err := e.Pool(ctx)
	return subscription.Store{Pool: pool, Schema: e.Schema(), Registry: e.Registry, Build: e.Build(), JetStream: e.JetStream}, err
}

// modelStore is subscriptions for a subcommand that needs this build to declare a read model.
func (e *Env) modelStore(ctx context.Context, name string) (subscription.Store, error) {
	if e.Registry.Subscriber(name) != nil {
		return e.subscriptions(ctx)
	}
	var names []string
	for _, m := range (subscription.Store{Registry: e.Registry}).Models() {
		names = append(names, m.Name)
	}
	return subscription.Store{}, program.Usagef("there is no read model %.80q; this build has %v", name, names)
}

type projectionsListCmd struct{}

func (*projectionsListCmd) Run(ctx context.Context, env *Env) error {
	store, err := env.subscriptions(ctx)
	if err != nil {
		return err
	}
	statuses, err := store.List(ctx)
	if err != nil {
		return err
	}
	if env.JSON {
		return printJSONLines(env, statuses)
	}
	table := env.Table("NAME", "KIND", "STATE", "BEHIND", "HELD", "TABLES")
	for _, s := range statuses {
		table.Row(s.Name, s.Kind, s.State, s.Behind, s.Held, strings.Join(s.Tables, ", "))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	for _, s := range statuses {
		if s.Held > 0 {
			env.Printf("%s has held events back for %s. The latest reason: %s\n", s.Name, time.Since(s.HeldSince).Round(time.Second), s.Reason)
		}
		switch {
		case s.Problem != "":
			env.Printf("%s has a problem: %s\n", s.Name, s.Problem)
		case s.RebuildLeft != nil:
			env.Printf("The new tables of %s have %s left to read.\n", s.Name, count(int(*s.RebuildLeft), "event"))
		}
	}
	return nil
}

type projectionsRebuildCmd struct {
	Name    string `arg:"" help:"The read model."`
	Restart bool   `env:"-" help:"Start from the first event, and not where an interrupted rebuild stopped."`
}

func (c *projectionsRebuildCmd) Run(ctx context.Context, env *Env) error {
	store, err := env.modelStore(ctx, c.Name)
	if err != nil {
		return err
	}
	bar := &modelBar{env: env, verb: "Rebuilding"}
	err = store.Rebuild(ctx, c.Name, subscription.RebuildOptions{Restart: c.Restart, Progress: bar.report})
	bar.Clear()
	switch {
	case err != nil && ctx.Err() != nil:
		return errors.New("interrupted: the live tables are whole, and the same command goes on from here")
	case err != nil:
		return err
	case env.JSON:
		return env.PrintJSON(map[string]any{"name": c.Name, "events": bar.done})
	}
	env.Printf("Rebuilt %s.\n", c.Name)
	return nil
}

// A modelBar shows how far the tables of one read model after another have got.
type modelBar struct {
	program.Progress
	env  *Env
	verb string

	name        string
	done, total int64
	waitedAt    time.Time
}

func (b *modelBar) report(p subscription.Progress) {
	if p.Waiting != nil {
		if time.Since(b.waitedAt) > 5*time.Second {
			b.waitedAt = time.Now()
			b.Clear()
			b.env.Notef("Waiting: %v\n", p.Waiting)
		}
		return
	}
	if p.Name != b.name || b.total == 0 { // events that arrive from here on do not lengthen the bar
		b.Clear()
		b.name, b.done, b.total, b.Progress = p.Name, 0, p.Total, b.env.Progress(b.verb+" "+p.Name, int(p.Total))
	}
	b.Add(int(min(p.Done, b.total) - min(b.done, b.total)))
	b.done = p.Done
}

type projectionsDropCmd struct {
	Name string `arg:"" help:"The read model or reaction."`
	Yes  bool   `env:"-" short:"y" help:"Confirm that its tables and its position are to go."`
}

func (c *projectionsDropCmd) Run(ctx context.Context, env *Env) error {
	if !c.Yes {
		return program.Usagef("this drops the tables and the position of %.80q for good: add --yes", c.Name)
	}
	store, err := env.subscriptions(ctx)
	if err != nil {
		return err
	}
	switch found, err := store.Drop(ctx, c.Name); {
	case err != nil:
		return err
	case !found:
		return fmt.Errorf("there is no read model or reaction %.80q: see `%s projections`", c.Name, env.Name)
	}
	env.Notef("Dropped %s.\n", c.Name)
	return nil
}
