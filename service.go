package settle

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"sync/atomic"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/console"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/server/service"
)

// A Service is an [App] inside a program of your own. Its methods may be called from
// any goroutine, before, during and after [Service.Run].
type Service struct {
	config  server.Config
	process service.Consumer
	console console.Embedded

	started atomic.Bool                 // Run has been called
	host    atomic.Pointer[server.Host] // nil until the schema is in place, and after Run
	ended   atomic.Pointer[error]       // nil until Run has returned, and then its result
}

// New checks the app and the options. It connects to nothing.
func New(app *App, options Options) (*Service, error) {
	config, err := options.server()
	if err != nil {
		return nil, fmt.Errorf("settle: %w", err)
	}
	process, err := options.consumer()
	if err != nil {
		return nil, fmt.Errorf("settle: %w", err)
	}
	process.Registry, err = engine.NewRegistry(app)
	if err != nil {
		return nil, err
	}
	process.Registry.Build = func() string { return config.Build }
	config.Health, config.Admit = &server.Health{}, process.Admit
	return &Service{config: config, process: process}, nil
}

// Run consumes commands until ctx ends, finishes the work in hand, and returns
// nil. It waits for a server that is down, at start and later, and fails only
// for what waiting cannot cure. It reads no flags and handles no signals.
//
// A Service runs once.
func (s *Service) Run(ctx context.Context) error {
	if s.started.Swap(true) {
		return errors.New("settle: this Service has been run already; make another with New")
	}
	err := server.Serve(ctx, s.config, append(s.process.Services(), s.attach)...)
	s.ended.Store(&err)
	s.host.Store(nil)
	return err
}

// attach gives the program the use of the connections. Its service starts last and so
// stops first, while the consumer still decides what the API's requests wait for.
func (s *Service) attach(ctx context.Context, h *server.Host) (server.Service, error) {
	s.host.Store(h)
	return &s.console, s.console.Start(ctx, console.ConfigFor(ctx, h, s.process))
}

// running returns the connections, or an unavailable error that says why there are none.
func (s *Service) running() (*server.Host, error) {
	if h := s.host.Load(); h != nil {
		return h, nil
	}
	return nil, errors.Unavailable("settle is not running: %v", cmp.Or(s.Ready(), errors.New("starting")))
}

// Ready is for a readiness probe. It returns why the service cannot decide commands
// at this moment, or nil. It asks no server, so it may be called for every request.
func (s *Service) Ready() error {
	switch {
	case !s.started.Load():
		return errors.New("not started")
	case s.ended.Load() != nil:
		return errors.Join(errors.New("stopped"), *s.ended.Load())
	}
	return s.config.Health.Ready()
}

// Alive is for a liveness probe. It returns an error if only a restart can help:
// the service is stuck, or Run has failed. During an outage it returns nil.
func (s *Service) Alive() error {
	if err := s.ended.Load(); err != nil {
		return *err
	}
	return s.config.Health.Alive()
}

// Console returns the operators' pages and the JSON API, to be served under a path
// such as "/admin". Give it requests with their whole path:
//
//	mux.Handle("/admin/", service.Console("/admin", staffName))
//
// Actor is your sign-in. It returns who has made a request, for the record of what
// they change, or "" to refuse the request with 403. Whoever it names can read every
// body and send any command. Requests that another site makes a browser send are
// refused whatever it returns.
//
// The handler answers 503 until Run has reached both servers, and once it is stopping.
// Console panics if actor is nil or prefix is not a plain path.
func (s *Service) Console(prefix string, actor func(*http.Request) string) http.Handler {
	return s.console.Handler(prefix, actor)
}
