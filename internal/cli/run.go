package cli

import (
	"cmp"
	"context"
	"fmt"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/devstack/devlink"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/server/service"
	"github.com/settle/settle/internal/store/releases"
)

// RunCmd consumes commands. The dev subcommand embeds it, so a flag or a service
// that is added here is in both.
type RunCmd struct {
	program.ServeFlags `embed:""`

	AdminFlags `embed:""`

	Consumer   service.Consumer `embed:""`
	OnRejected string           `group:"Commands" enum:"dead-letter,record" default:"dead-letter" help:"What becomes of a business rejection: ${enum}."`
}

// Validate implements kong's check of a parsed struct.
func (c *RunCmd) Validate() error {
	return cmp.Or(c.Consumer.Check(), c.Consumer.Retention.Validate(), c.checkAdmin(), c.ServeFlags.Validate())
}

// Run serves until the first signal.
func (c *RunCmd) Run(ctx context.Context, env *Env) error { return c.Serve(ctx, env, nil) }

// Dev is how the dev subcommand differs from run, beside having the relay too.
type Dev struct {
	OnReady func()
}

// Serve is the body of run, for which dev is nil, and of dev.
func (c *RunCmd) Serve(ctx context.Context, env *Env, dev *Dev) error {
	config, err := env.HostConfig(c.ServeFlags)
	if err != nil {
		return err
	}
	if dev != nil {
		config.OnReady = dev.OnReady
	}
	consumer := c.Consumer
	consumer.Registry, consumer.Retry = env.Registry, env.config.Retry
	consumer.Relay, consumer.RecordRejections = dev != nil, c.OnRejected == "record"
	config.Admit = consumer.Admit
	err = server.Serve(ctx, config, append(consumer.Services(), c.console(env, dev)...)...)
	if _, refused := errors.AsType[*releases.Refusal](err); refused && dev != nil {
		return fmt.Errorf("%w\nTo start afresh with no data, delete %s, or add --namespace with a new name", err, cmp.Or(env.Flags.Dir, devlink.DefaultDir))
	}
	return err
}
