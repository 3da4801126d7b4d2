// Package settle turns commands from NATS JetStream into events in PostgreSQL,
// and gives each command exactly one verdict.
//
// Describe your aggregates with package handlers, gather them in an [App], and
// hand it to [Main]. Your program then has the whole command line: run, migrate,
// send, events and the rest. A program that has a main of its own calls [Run].
//
// Package client sends commands, package errors says which failures are
// retried, and package dev adds a subcommand that brings its own servers.
package settle

import (
	"os"
	"slices"
	"time"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/cli"
	"github.com/settle/settle/internal/engine"
)

// An App is a service's aggregates and whatever works on them.
type App struct {
	parts []handlers.Part
}

// NewApp gathers the parts of a service. [Main] and [Run] check them at start.
func NewApp(parts ...handlers.Part) *App { return &App{parts: slices.Clone(parts)} }

// Check reports every wiring mistake in the app, and needs no server.
func (a *App) Check() error {
	_, err := engine.NewRegistry(a.parts...)
	return err
}

// A RetryFunc decides what follows a retryable failure of a command: another
// attempt after a delay, or a dead letter. Attempt counts from 1, and proposed
// is the delay that Settle would choose. The limit on attempts holds whatever it
// answers. It must be safe for concurrent use.
type RetryFunc func(err error, attempt int, proposed time.Duration) (delay time.Duration, retry bool)

// An Option adjusts [Main].
type Option func(*cli.Config)

// WithRetry replaces the choice between another attempt and a dead letter.
func WithRetry(retry RetryFunc) Option { return func(c *cli.Config) { c.Retry = retry } }

// WithNamespace sets the default of --namespace.
func WithNamespace(namespace string) Option { return func(c *cli.Config) { c.Namespace = namespace } }

// WithBuild sets the default of --build, the name that each decision is stored
// with. Without it, the name is the program's version, its revision or a hash.
func WithBuild(id string) Option { return func(c *cli.Config) { c.Build = id } }

// Main runs the subcommand that the program's arguments name, and exits: with 0,
// with 1 for a failure or a finding, or with 2 for wrong usage. The first SIGINT
// or SIGTERM drains, and a second exits at once.
func Main(app *App, options ...Option) {
	config := cli.Config{Parts: app.parts}
	for _, option := range options {
		option(&config)
	}
	os.Exit(cli.Main(config))
}
