// Package dev adds the subcommand dev to a program. It runs PostgreSQL, NATS,
// the consumer and the relay from one command, on loopback, and keeps their data
// in ./.settle from one run to the next.
//
// It is a package of its own so that a production binary need not link a NATS server.
package dev

import (
	"cmp"
	"context"
	"net"
	"os"
	"path/filepath"

	"github.com/alecthomas/kong"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/cli"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/devstack/devlink"
	"github.com/settle/settle/internal/server"
)

const usualOpsAddr = "127.0.0.1:9090"

// Command returns the option that adds the subcommand to [settle.Main].
func Command() settle.MainOption {
	return cli.OptionFunc(func(config *cli.Config) {
		config.Commands = append(config.Commands,
			kong.DynamicCommand("dev", "Run PostgreSQL, NATS, the consumer and the relay, for development.", "", &command{}))
	})
}

type command struct {
	cli.RunCmd `embed:""`

	PostgresPort uint16 `env:"SETTLE_DEV_POSTGRES_PORT" default:"5432" help:"Port for PostgreSQL, if it is free."`
	NATSPort     uint16 `name:"nats-port" env:"SETTLE_DEV_NATS_PORT" default:"4222" help:"Port for NATS, if it is free."`
}

func (c *command) Run(ctx context.Context, env *cli.Env) (err error) {
	claim, err := devlink.Take(ctx, cmp.Or(env.Flags.Dir, devlink.DefaultDir))
	if err != nil {
		return err
	}
	defer claim.Release()

	// Secrets of servers that are not dev's own are the user's, and are not printed.
	databaseURL, natsURL := env.Flags.DatabaseURL, env.Flags.NATSURL
	shownDatabase, shownNATS := server.MaskURL(databaseURL), server.MaskURL(natsURL)
	var postgresEnded <-chan struct{}
	if databaseURL == "" {
		database, failure := devstack.StartPostgres(ctx, devstack.PostgresOptions{Dir: filepath.Join(claim.Dir, "postgres"), Port: int(c.PostgresPort), Logger: env.Logger})
		if failure != nil {
			return cmp.Or(ctx.Err(), failure)
		}
		defer func() { err = errors.Join(err, database.Stop()) }()
		databaseURL, shownDatabase, postgresEnded = database.URL(), database.URL(), database.Done()
	}
	if natsURL == "" {
		broker, failure := devstack.StartNATS(ctx, devstack.NATSOptions{Dir: filepath.Join(claim.Dir, "nats"), Port: int(c.NATSPort)})
		if failure != nil {
			return cmp.Or(ctx.Err(), failure)
		}
		defer func() { err = errors.Join(err, broker.Stop()) }()
		natsURL, shownNATS = broker.URL(), broker.URL()
	}
	env.UseServers(databaseURL, natsURL)
	if err := claim.Announce(devlink.Link{Namespace: string(env.Namespace()), DatabaseURL: databaseURL, NATSURL: natsURL}); err != nil {
		return err
	}
	if c.OpsAddr == "" {
		c.OpsAddr = ifFree(ctx, usualOpsAddr)
	}
	return c.serveUntil(ctx, env, postgresEnded, func() {
		suggest(env, os.Args[0])
		env.Printf("NATS_URL=%s\nDATABASE_URL=%s\n", shownNATS, shownDatabase)
	})
}

// serveUntil gives up if dev's own PostgreSQL ends, since nobody else would restart it.
func (c *command) serveUntil(ctx context.Context, env *cli.Env, postgresEnded <-chan struct{}, onReady func()) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	served := make(chan error, 1)
	go func() { served <- c.Serve(ctx, env, &cli.Dev{OnReady: onReady}) }()
	select {
	case err := <-served:
		return err
	case <-postgresEnded:
		stop()
		return errors.Join(errors.New("PostgreSQL has stopped: see postgres/postgres.log in dev's directory"), <-served)
	}
}

// ifFree returns addr, or any free port on loopback if addr is taken.
func ifFree(ctx context.Context, addr string) string {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil || listener.Close() != nil {
		return "127.0.0.1:0"
	}
	return addr
}
