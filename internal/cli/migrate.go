package cli

import (
	"context"
	"strings"

	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/server/service"
)

// migrateCmd also registers the application's read models and reactions, and builds
// the tables of new and changed models beside the live ones.
type migrateCmd struct {
	program.MigrateCmd `embed:""`
}

func (c *migrateCmd) Run(ctx context.Context, env *Env) error {
	c.Admit = service.Consumer{Config: consumer.Config{Registry: env.Registry}}.Admit
	if err := c.MigrateCmd.Run(ctx, env.Env); err != nil {
		return err
	}
	if c.Print {
		sayWhatIsNotPrinted(env)
		return nil
	}
	store, err := env.subscriptions(ctx)
	if err != nil {
		return err
	}
	if err := store.Prepare(ctx); err != nil {
		return err
	}
	bar := &modelBar{env: env, verb: "Building"}
	defer func() { bar.Clear() }()
	return store.BuildAhead(ctx, bar.report)
}

// sayWhatIsNotPrinted tells both the operator and whoever is handed the SQL. A
// model's tables cannot be made by a script: registering it records which tables
// are its own, and its place among the events.
func sayWhatIsNotPrinted(env *Env) {
	var names []string
	for _, s := range env.Registry.Subscribers() {
		names = append(names, s.Name)
	}
	if len(names) == 0 {
		return
	}
	const note = "This leaves out the read models and reactions (%s). Apply it, then run \"%s migrate\" to create them.\n"
	env.Printf("-- "+note, strings.Join(names, ", "), env.Name)
	if !program.IsTerminal(env.Stdout) {
		env.Notef(note, strings.Join(names, ", "), env.Name)
	}
}
