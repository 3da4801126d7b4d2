// Package settle turns commands from NATS JetStream into events in PostgreSQL,
// and gives each command exactly one verdict.
//
// Describe your aggregates with package handlers, gather them in an [App], and
// hand it to [Main]. Your program then has the whole command line: run, migrate,
// send, events and the rest. A program that has a main of its own calls [Run],
// or [New] if it wants probes, the console or reads of state on its own HTTP server.
//
// Most services need only the first five of the other packages:
//
//   - handlers declares aggregates, their commands and events, and reactions.
//   - errors says which failures are retried.
//   - projection declares read models.
//   - settletest tests all of those, with or without servers.
//   - dev adds a subcommand that brings its own servers.
//   - client sends commands from another program.
//   - event has the types of stored events.
//   - outbox and eventstore work inside a transaction of your own, on the tables
//     that migrations creates.
//
// Later versions may add fields to structs, and values to sets of constants such
// as the error codes. Name the fields in a literal, and give a switch a default.
package settle

import (
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
)

// part lets a type be a handlers.Part by embedding, with no exported field.
type part = engine.Part

// An App is a service's aggregates and whatever works on them. It is itself a
// [handlers.Part], so it can be given to settletest.For, or to a larger App.
type App struct{ part }

// NewApp gathers the parts of a service. [Main] and [Run] check them at start.
func NewApp(parts ...handlers.Part) *App {
	group := make(engine.Group, len(parts))
	for i, p := range parts {
		group[i] = p
	}
	return &App{group}
}

// Check reports every wiring mistake in the app, and needs no server.
func (a *App) Check() error {
	_, err := engine.NewRegistry(a)
	return err
}
