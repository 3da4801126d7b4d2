package program

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/devstack/devlink"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
	"github.com/settle/settle/migrations"
)

// An Env is what a subcommand works through. It opens each connection when
// first asked, and closes them when the subcommand returns. It is for one goroutine.
type Env struct {
	Name   string // of the program, for messages that suggest a command
	Flags  *Flags
	API    broker.API // from the flags
	Logger *slog.Logger
	Stdin  io.Reader
	Stdout io.Writer // results
	Stderr io.Writer // logs, progress and advice

	program Program
	located bool
	noDev   error // why no dev supplied the URLs
	pool    *pgxpool.Pool
	conn    *nats.Conn
}

func (p Program) newEnv(name string) (*Env, error) {
	flags := p.Flags
	flags.DatabaseURL, flags.NATSURL = strings.TrimSpace(flags.DatabaseURL), strings.TrimSpace(flags.NATSURL) // secrets often end in a newline
	if _, err := wire.ParseNamespace(cmp.Or(flags.Namespace, p.Namespace)); err != nil {
		return nil, usageError{err}
	}
	if err := server.CheckBuildID(cmp.Or(flags.Build, p.Build)); err != nil {
		return nil, usageError{err}
	}
	api, err := broker.ParseAPI(strings.TrimSpace(flags.NATSDomain), strings.TrimSpace(flags.NATSAPIPrefix))
	if err != nil {
		return nil, usageError{err}
	}
	var level slog.Level
	if err := level.UnmarshalText([]byte(flags.LogLevel)); err != nil {
		return nil, usageError{err}
	}
	options := &slog.HandlerOptions{Level: level}
	var handler slog.Handler = slog.NewJSONHandler(os.Stderr, options)
	if flags.LogFormat == "text" || flags.LogFormat == "auto" && IsTerminal(os.Stderr) {
		handler = slog.NewTextHandler(os.Stderr, options)
	}
	return &Env{Name: name, Flags: flags, API: api, Logger: slog.New(handler), Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, program: p}, nil
}

// Build returns the id of this build.
func (e *Env) Build() string {
	if id := cmp.Or(e.Flags.Build, e.program.Build); id != "" {
		return id
	}
	return server.BuildID()
}

// Namespace returns the namespace to work in.
func (e *Env) Namespace() wire.Namespace {
	e.locate()
	return e.givenNamespace()
}

// givenNamespace is [Env.Namespace] without the search for a running dev.
func (e *Env) givenNamespace() wire.Namespace {
	return wire.Namespace(cmp.Or(e.Flags.Namespace, e.program.defaultNamespace()))
}

// Schema returns the namespace's PostgreSQL schema.
func (e *Env) Schema() postgres.Schema { return postgres.Schema(e.Namespace()) }

// UseServers sets the URLs, in place of any search for a running dev.
func (e *Env) UseServers(databaseURL, natsURL string) {
	e.Flags.DatabaseURL, e.Flags.NATSURL, e.located = databaseURL, natsURL, true
}

// locate takes missing URLs from a running dev. If a URL is set and is not the
// dev's, the dev is left alone: a real database must never be paired with a toy broker.
func (e *Env) locate() {
	f := e.Flags
	if e.located || f.DatabaseURL != "" && f.NATSURL != "" {
		return
	}
	e.located = true
	link, err := devlink.Find(f.Dir)
	switch {
	case err != nil:
		e.noDev = err
	case cmp.Or(f.DatabaseURL, link.DatabaseURL) != link.DatabaseURL || cmp.Or(f.NATSURL, link.NATSURL) != link.NATSURL:
		e.noDev = errors.New("the running dev uses other servers than the one that is set")
	default:
		f.DatabaseURL, f.NATSURL, f.Namespace = link.DatabaseURL, link.NATSURL, cmp.Or(f.Namespace, link.Namespace)
		if here, _ := os.Getwd(); f.Dir == "" && here != link.WorkDir {
			e.Notef("Using the dev that runs in %s.\n", link.Dir)
		}
	}
}

func (e *Env) databaseURL() (string, error) {
	e.locate()
	if e.Flags.DatabaseURL == "" {
		return "", Usagef("DATABASE_URL is not set, and %w", e.noDev)
	}
	return e.Flags.DatabaseURL, nil
}

func (e *Env) natsSettings() (server.NATS, error) {
	f := e.Flags
	e.locate()
	if f.NATSURL == "" {
		return server.NATS{}, Usagef("NATS_URL is not set, and %w", e.noDev)
	}
	return server.NATS{URL: f.NATSURL, Creds: f.NATSCreds, NKey: f.NATSNKey, Token: f.NATSToken, CA: f.NATSCA, Cert: f.NATSCert, Key: f.NATSKey}, nil
}

// Pool returns PostgreSQL, once it has checked that this build can work with the schema.
func (e *Env) Pool(ctx context.Context) (*pgxpool.Pool, error) {
	pool, err := e.UncheckedPool(ctx)
	if err != nil {
		return nil, err
	}
	return pool, migrations.Check(ctx, pool, string(e.Namespace()))
}

// UncheckedPool returns PostgreSQL, whatever state the schema is in. It does not
// wait for a server that is down.
func (e *Env) UncheckedPool(ctx context.Context) (*pgxpool.Pool, error) {
	if e.pool == nil {
		url, err := e.databaseURL()
		if err != nil {
			return nil, err
		}
		e.pool, err = server.OpenPool(ctx, url, e.Name)
		if err != nil {
			return nil, err
		}
	}
	err := server.Ping(ctx, e.pool)
	if postgres.IsReadOnly(err) { // many subcommands only read, and the others are refused at their first write
		e.pool = postgres.AllowStandby(ctx, e.pool)
		err = server.Ping(ctx, e.pool)
	}
	return e.pool, err
}

// NATS returns a connection with the service's inbox. It does not wait for a
// server that is down.
func (e *Env) NATS() (*nats.Conn, error) { return e.ProducerNATS(broker.ServiceInbox(e.Namespace())) }

// JetStream returns a handle on the connection of [Env.NATS].
func (e *Env) JetStream() (jetstream.JetStream, error) {
	conn, err := e.NATS()
	if err != nil {
		return nil, err
	}
	return e.API.Open(conn), nil
}

// ProducerNATS is [Env.NATS] with another inbox prefix. An Env has one connection,
// so a subcommand calls only one of the two.
func (e *Env) ProducerNATS(inbox string) (*nats.Conn, error) {
	if e.conn == nil {
		settings, err := e.natsSettings()
		if err != nil {
			return nil, err
		}
		e.conn, err = settings.Connect(e.Name, inbox)
		if err != nil {
			return nil, err
		}
	}
	return e.conn, nil
}

// HostConfig returns the configuration of a long-lived process, which makes
// connections of its own and waits for them.
func (e *Env) HostConfig(flags ServeFlags) (server.Config, error) {
	config := server.Config{
		Name: e.Name, Build: e.Build(), Logger: e.Logger, Migrate: flags.Migrate, Pprof: flags.Pprof,
		OpsAddr: cmp.Or(flags.OpsAddr, ":"+e.program.OpsPort),
		Servers: server.Servers{API: e.API},
		Streams: broker.Streams{
			Namespace: e.Namespace(), Replicas: flags.Streams.Replicas, EventMaxAge: time.Duration(flags.Streams.EventMaxAge), MaxBytes: flags.Streams.StreamMaxBytes,
		},
	}
	if flags.Streams.Partitions != nil {
		config.Streams.Partitions = *flags.Streams.Partitions
	}
	var err error
	config.Servers.DatabaseURL, err = e.databaseURL()
	if err != nil {
		return config, err
	}
	config.Servers.NATS, err = e.natsSettings()
	return config, err
}

func (e *Env) close() {
	if e.conn != nil {
		e.conn.Close()
	}
	if e.pool != nil {
		e.pool.Close()
	}
}
