// Package console serves the admin address: pages for operators, and the JSON
// API under /api/v1. Both are thin over the services that the command line uses.
//
//	routes.go     every route, and what a request passes on its way to one
//	server.go     listening and stopping
//	embedded.go   the same on a program's own server, under a path and behind its sign-in
//	overview.go   status, charts (traffic.go, chart.go), pause and resume
//	letters.go    finding dead letters; letter.go works on one, bulk.go on many
//	jobs.go       runs bulk changes in the background; job.go shows them
//	change.go     redrives, repairs and discards, for the API and the pages
//	aggregates.go timelines and states
//	replay.go     deciding again
//
// Pages are rendered on the server by html/template, and work without JavaScript.
package console

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/timeline"
	"github.com/settle/settle/internal/console/guard"
	"github.com/settle/settle/internal/console/ingress"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/server/service"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// Config describes a Console.
type Config struct {
	Listener  net.Listener // from [Listen]; nil for an [Embedded] console
	Token     string       // empty for none
	PublicURL url.URL      // from [ParsePublicURL]

	Namespace wire.Namespace
	Pool      *pgxpool.Pool
	NATS      *nats.Conn
	API       broker.API
	Registry  *engine.Registry
	Build     string
	Logger    *slog.Logger

	// The consumer's settings. Zero values give its defaults.
	MaxBody        int
	InboxPrefix    string
	HandlerTimeout time.Duration
}

// ConfigFor describes the console of a consumer process, with no listener or token.
func ConfigFor(ctx context.Context, h *server.Host, consumer service.Consumer) Config {
	return Config{
		Namespace: h.Namespace, Pool: h.Pool, NATS: h.NATS, API: h.API, Build: h.Build, Logger: h.Logger,
		Registry: service.LimitEvents(ctx, consumer.Registry, h.JetStream(), h.Namespace, consumer.MaxBody),
		MaxBody:  consumer.MaxBody, InboxPrefix: consumer.InboxPrefix, HandlerTimeout: consumer.HandlerTimeout,
	}
}

// A Console is the service on the admin address.
type Console struct {
	config   Config
	guard    guard.Guard
	site     *site          // of the admin address
	mux      *http.ServeMux // every route of the admin address
	private  *http.ServeMux // the routes that need an actor
	js       jetstream.JetStream
	commands *ingress.Handler
	letters  *deadletter.Service
	history  timeline.Reader
	meter    *meter
	jobs     *jobs
	summary  recent[summary]

	working   chan struct{} // holds a token for each request that may use the pool
	replaying chan struct{} // holds a token while a range is replayed
	waiting   chan struct{} // holds a token for each request that waits for a read model
}

// New returns a Console, which serves once it is run.
func New(config Config) (*Console, error) {
	checks := guard.Guard{Token: config.Token, Namespace: string(config.Namespace), Public: config.PublicURL, DB: config.Pool}
	if config.Listener != nil {
		addr := config.Listener.Addr().String()
		if err := CheckAccess(addr, config.Token); err != nil { // a name may have resolved to anything
			return nil, err
		}
		checks.Loopback = guard.IsLoopback(addr)
	}
	config.MaxBody = cmp.Or(config.MaxBody, wire.DefaultMaxBody)
	commands, err := ingress.New(ingress.Config{
		Namespace: config.Namespace, NATS: config.NATS, MaxBody: config.MaxBody, Headers: config.Registry.AllowedHeaders(),
		InboxPrefix: strings.TrimSuffix(cmp.Or(config.InboxPrefix, wire.DefaultInboxPrefix), "."),
	})
	if err != nil {
		return nil, err
	}
	js := config.API.Open(config.NATS)
	c := &Console{
		config: config, js: js, commands: commands, site: newSite(config.PublicURL.Path), guard: checks,
		letters: deadletter.New(deadletter.Config{
			Namespace: config.Namespace, Pool: config.Pool, Registry: config.Registry, NATS: config.NATS,
			HandlerTimeout: config.HandlerTimeout, MaxBody: config.MaxBody,
		}),
		history: timeline.Reader{DB: config.Pool, Schema: postgres.Schema(config.Namespace), Registry: config.Registry},
		meter:   &meter{DB: config.Pool, JS: js, Namespace: config.Namespace},
		working: make(chan struct{}, min(maxWorking, max(1, config.Pool.Stat().MaxConns()/2))), replaying: make(chan struct{}, 1),
		waiting: make(chan struct{}, maxWaiting),
	}
	c.jobs = newJobs(c.letters, c.runOperation, config.Logger)
	c.private = c.privateRoutes()
	c.mux = c.routes()
	return c, nil
}
