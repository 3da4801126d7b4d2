// Package cli is the consumer's command line.
//
// A subcommand is a struct in a file of its own, and one line in root. Its
// method Run(context.Context, *Env) error gets connections, the registry and
// safe output from the [Env], and returns [program.Usagef] for status 2 or
// [program.ErrFinding] for a quiet status 1.
package cli

import (
	"context"
	"fmt"

	"github.com/alecthomas/kong"

	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server/service"
)

type root struct {
	Flags program.Flags `embed:""`
	JSON  bool          `name:"json" env:"-" help:"Print results as JSON: one object, or one a line for a list."`

	Run         RunCmd           `cmd:"" default:"withargs" help:"Consume commands. This is the default."`
	Migrate     migrateCmd       `cmd:"" help:"Create or upgrade the schema and the streams."`
	Check       checkCmd         `cmd:"" help:"Say what deploying this build would break or change, and whether it can be rolled back."`
	Send        sendCmd          `cmd:"" help:"Send a command, or a file of them, and print the verdict."`
	Import      importCmd        `cmd:"" help:"Store past events from a file, with their original times."`
	Events      eventsCmd        `cmd:"" help:"Print an aggregate's history and current state."`
	Timeline    timelineCmd      `cmd:"" help:"Print an aggregate's decisions, with who sent each and what came of it."`
	Trace       traceCmd         `cmd:"" help:"Print what led to a command or an event, and everything that came of it."`
	Schema      schemaCmd        `cmd:"" help:"Print the JSON Schemas of commands and events."`
	Projections projectionsCmd   `cmd:"" help:"List, rebuild or drop read models and reactions."`
	Replay      replayCmd        `cmd:"" help:"Decide past commands again with this build, and explain every difference."`
	Prune       pruneCmd         `cmd:"" help:"Delete old commands and closed dead letters, or erase old bodies."`
	Forget      forgetCmd        `cmd:"" help:"Blank a person's data wherever Settle keeps it."`
	Doctor      doctorCmd        `cmd:"" help:"Check the servers, their settings and the running service, and say what to fix."`
	Probe       program.ProbeCmd `cmd:"" help:"Ask a running consumer whether it is ready."`
	Status      statusCmd        `cmd:"" help:"Print lag, partition owners, the outbox backlog and open dead letters."`
	DLQ         dlqCmd           `cmd:"" name:"dlq" help:"List, show, repair, redrive and discard dead letters."`
	Waiting     waitingCmd       `cmd:"" help:"List what has failed and will be tried again, or try it now."`
	Timers      timersCmd        `cmd:"" help:"List, fire and cancel timers."`
	Outbox      outboxCmd        `cmd:"" help:"List, retry and drop the messages that were refused."`
	Actions     actionsCmd       `cmd:"" help:"List what operators have done to waiting commands, timers and held messages."`
	Pause       pauseCmd         `cmd:"" help:"Stop every consumer from taking commands, or stop one reaction or read model."`
	Resume      resumeCmd        `cmd:"" help:"Undo pause."`
	Repartition repartitionCmd   `cmd:"" help:"Change the number of partitions, while producers and consumers go on."`
	Reconcile   reconcileCmd     `cmd:"" help:"Show and save what a restored database has lost, and let the service go on without it."`
	Sleep       sleepCmd         `cmd:"" hidden:"" help:"Do nothing for a while."`
}

// Config is what an application's main decides.
type Config struct {
	Parts     []engine.Part
	Retry     service.Retry
	Namespace string        // the default of --namespace
	Build     string        // the default of --build
	Commands  []kong.Option // subcommands that are linked only on request
}

// An Env is [program.Env] with the application.
type Env struct {
	*program.Env
	Registry *engine.Registry
	JSON     bool

	config Config
}

// Main runs the process's command line, and returns the exit status.
func Main(config Config) int {
	grammar := &root{}
	return program.Program{
		Description: "Turns commands from NATS into events in PostgreSQL.",
		Grammar:     grammar, Flags: &grammar.Flags, OpsPort: "9090",
		Namespace: config.Namespace, Build: config.Build, Options: config.Commands,
		Bind: func(env *program.Env) (any, error) {
			registry, err := engine.NewRegistry(config.Parts...)
			if err != nil {
				return nil, fmt.Errorf("the application is wired wrongly:\n%w", err)
			}
			registry.Build = env.Build
			return &Env{Env: env, Registry: registry, JSON: grammar.JSON, config: config}, nil
		},
	}.Main()
}

// registryFor returns the registry with the limit on events that a consumer has
// under this --max-body. If NATS cannot be reached, its limits are left out.
func (e *Env) registryFor(ctx context.Context, maxBody int) *engine.Registry {
	js, _ := e.JetStream() // dry runs and replays need only PostgreSQL
	return service.LimitEvents(ctx, e.Registry, js, e.Namespace(), maxBody)
}
