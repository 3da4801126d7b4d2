package cli

import (
	"cmp"
	"context"

	"github.com/settle/settle/internal/admin/status"
)

type pauseCmd struct {
	Name string    `arg:"" optional:"" help:"A reaction, a source or an async read model. Without one, the whole service."`
	Who  actorFlag `embed:""`
}

func (c *pauseCmd) Run(ctx context.Context, env *Env) error {
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	hold, err := status.Pause(ctx, pool, env.Namespace(), c.Name, c.Who.name())
	switch {
	case err != nil:
		return err
	case env.JSON:
		return env.PrintJSON(hold)
	case hold.Changed && c.Name != "":
		env.Printf("Paused. %[2]s stops within a second, and its work waits until \"%[1]s resume %[2]s\".\n", env.Name, c.Name)
	case hold.Changed:
		env.Printf("Paused. Consumers stop within a second, and commands wait in the stream until \"%s resume\".\n", env.Name)
	default:
		env.Printf("Already paused by %s at %s.\n", hold.PausedBy, stamp(hold.PausedAt))
	}
	return nil
}

type resumeCmd struct {
	Name string `arg:"" optional:"" help:"A reaction, a source or an async read model. Without one, the whole service."`
}

func (c *resumeCmd) Run(ctx context.Context, env *Env) error {
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	hold, err := status.Resume(ctx, pool, env.Namespace(), c.Name)
	switch {
	case err != nil:
		return err
	case env.JSON:
		return env.PrintJSON(hold)
	case hold.Changed:
		env.Printf("Resumed.\n")
	default:
		env.Printf("%s was not paused.\n", cmp.Or(c.Name, "The service"))
	}
	for _, other := range hold.StillPaused {
		env.Notef("%[1]s is still paused, by %[2]s at %[3]s, until \"%[4]s resume %[1]s\".\n", other.Name, other.PausedBy, stamp(other.PausedAt), env.Name)
	}
	return nil
}
