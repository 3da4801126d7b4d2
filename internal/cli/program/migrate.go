package program

import (
	"context"
	"io"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/migrations"
)

// MigrateCmd creates or upgrades the schema and the streams.
type MigrateCmd struct {
	Print   bool          `env:"-" help:"Print the SQL of Settle's own tables, without those of read models, and change nothing. It needs no server."`
	From    int           `env:"-" placeholder:"VERSION" help:"With --print: the schema's present version, 0 for an empty database."`
	Timeout time.Duration `env:"SETTLE_MIGRATE_TIMEOUT" default:"5m" help:"How long to take at most, waiting for a server that is down included."`

	Streams StreamFlags `embed:""`

	Admit func(context.Context, *server.Host) error `kong:"-"` // see [server.Config]
}

// Validate implements kong's check of a parsed struct.
func (c *MigrateCmd) Validate() error {
	switch {
	case c.From != 0 && !c.Print:
		return errors.New("--from goes with --print")
	case c.Timeout <= 0:
		return errors.New("--timeout must be above zero")
	}
	return c.Streams.Validate()
}

// Run is harmless to repeat.
func (c *MigrateCmd) Run(ctx context.Context, env *Env) error {
	if c.Print {
		sql, err := migrations.SQL(string(env.givenNamespace()), c.From)
		if err != nil {
			return usageError{err}
		}
		_, err = io.WriteString(env.Stdout, "BEGIN;\n"+sql+"COMMIT;\n")
		return err
	}
	config, err := env.HostConfig(ServeFlags{Migrate: true, Streams: c.Streams})
	if err != nil {
		return err
	}
	config.Admit = c.Admit
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	if err := server.Migrate(ctx, config); err != nil {
		return err
	}
	env.Notef("The schema and the streams of namespace %s are up to date.\n", env.Namespace())
	return nil
}
