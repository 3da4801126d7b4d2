package program

import (
	"context"

	"github.com/settle/settle/internal/server"
)

type relayRoot struct {
	Flags Flags `embed:""`

	Run     relayRunCmd `cmd:"" default:"withargs" help:"Publish the outbox. This is the default."`
	Migrate MigrateCmd  `cmd:"" help:"Create or upgrade the schema and the streams."`
	Probe   ProbeCmd    `cmd:"" help:"Ask a running relay whether it is ready."`
}

// Relay runs the command line of outbox-relay, and returns the exit status.
func Relay() int {
	grammar := &relayRoot{}
	return Program{
		Description: "Publishes events, dead letters and other messages from PostgreSQL to NATS.",
		Grammar:     grammar, Flags: &grammar.Flags, OpsPort: "9091",
	}.Main()
}

type relayRunCmd struct {
	ServeFlags `embed:""`
}

func (c *relayRunCmd) Run(ctx context.Context, env *Env) error {
	config, err := env.HostConfig(c.ServeFlags)
	if err != nil {
		return err
	}
	return server.Serve(ctx, config, server.Relay)
}
