package settle

import (
	"os"

	"github.com/settle/settle/internal/cli"
	"github.com/settle/settle/internal/engine"
)

// Main runs the subcommand that the program's arguments name, and exits: with 0,
// with 1 for a failure or a finding, or with 2 for wrong usage. The first SIGINT
// or SIGTERM drains, and a second exits at once.
func Main(app *App, options ...MainOption) {
	config := cli.Config{Parts: []engine.Part{app}}
	for _, option := range options {
		cli.Apply(option, &config)
	}
	os.Exit(cli.Main(config))
}

// A MainOption adjusts [Main]. This package and package dev make them.
type MainOption interface{ sealedOption }

type sealedOption = cli.Option

// WithRetry replaces the choice between another attempt and a dead letter.
func WithRetry(retry RetryFunc) MainOption {
	return cli.OptionFunc(func(c *cli.Config) { c.Retry = retry.forService() })
}

// WithNamespace sets the default of --namespace.
func WithNamespace(namespace string) MainOption {
	return cli.OptionFunc(func(c *cli.Config) { c.Namespace = namespace })
}

// WithBuild sets the default of --build, the name that each decision is stored
// with. Without it, the name is the program's version, its revision or a hash.
func WithBuild(id string) MainOption {
	return cli.OptionFunc(func(c *cli.Config) { c.Build = id })
}
