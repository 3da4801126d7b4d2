// Package relaycli is the command line of outbox-relay. It is apart from the
// consumer's so that the relay links no handlers and no runner.
package relaycli

import (
	"context"

	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/server/host"
)

type root struct {
	Flags program.Flags `embed:""`

	Run     runCmd             `cmd:"" default:"withargs" help:"Publish the outbox. This is the default."`
	Migrate program.MigrateCmd `cmd:"" help:"Create or upgrade the schema and the streams."`
	Probe   program.ProbeCmd   `cmd:"" help:"Ask a running relay whether it is ready."`
}

// Main runs the process's command line, and returns the exit status.
func Main() int {
	grammar := &root{}
	return program.Program{
		Description: "Publishes events, dead letters and other messages from PostgreSQL to NATS.",
		Grammar:     grammar, Flags: &grammar.Flags, OpsPort: "9091",
	}.Main()
}

type runCmd struct {
	program.ServeFlags `embed:""`
}

func (c *runCmd) Run(ctx context.Context, env *program.Env) error {
	config, err := env.HostConfig(c.ServeFlags)
	if err != nil {
		return err
	}
	return host.Serve(ctx, config, host.Relay)
}
