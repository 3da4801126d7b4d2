package console

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/console/guard"
)

const (
	headerTimeout = 10 * time.Second
	readTimeout   = 30 * time.Second
	writeTimeout  = 2 * time.Minute // longer than a command may wait for its verdict
	idleTimeout   = 2 * time.Minute
	maxHeaders    = 64 << 10

	// A stop gives requests this long to finish, and as long again to give up.
	drainTimeout = time.Second
)

// CheckAccess refuses an address and a token that would let strangers in.
func CheckAccess(addr, token string) error {
	switch {
	case token != "" && len(token) < guard.MinToken:
		return fmt.Errorf("the admin token must be at least %d characters: try `openssl rand -hex 24`", guard.MinToken)
	case token == "" && !guard.IsLoopback(addr):
		return fmt.Errorf("the admin address %s is not on loopback, so it needs a token: set SETTLE_ADMIN_TOKEN", addr)
	}
	return nil
}

// Listen opens the admin address. Port 0 picks a free one.
func Listen(ctx context.Context, addr, token string) (net.Listener, error) {
	if err := CheckAccess(addr, token); err != nil {
		return nil, err
	}
	return new(net.ListenConfig).Listen(ctx, "tcp", addr)
}

// URL returns where a browser on this machine finds the console.
func (c *Console) URL() string {
	addr := c.config.Listener.Addr().String()
	if host, port, _ := net.SplitHostPort(addr); net.ParseIP(host).IsUnspecified() {
		addr = net.JoinHostPort("localhost", port)
	}
	return "http://" + addr + c.site.root
}

// Run serves until ctx ends. A command that still waits for its verdict is then
// answered with 202.
func (c *Console) Run(ctx context.Context) error {
	requests, abandon := context.WithCancel(context.WithoutCancel(ctx))
	server := &http.Server{
		Handler:           c,
		BaseContext:       func(net.Listener) context.Context { return requests },
		ReadHeaderTimeout: headerTimeout, ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout,
		MaxHeaderBytes: maxHeaders,
		ErrorLog:       slog.NewLogLogger(c.config.Logger.Handler(), slog.LevelWarn),
	}
	var work sync.WaitGroup
	served := make(chan error, 1)
	work.Go(func() { c.meter.Run(requests) })
	work.Go(func() { c.jobs.run(requests) })
	work.Go(func() { served <- server.Serve(c.config.Listener) })

	var err error
	select {
	case <-ctx.Done():
	case err = <-served:
		err = errors.Join(errors.New("the console has stopped"), err)
	}
	giveUp := time.AfterFunc(drainTimeout, abandon)
	defer giveUp.Stop()
	draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*drainTimeout)
	defer cancel()
	if server.Shutdown(draining) != nil {
		_ = server.Close() // nothing more can be done about a connection that will not close
	}
	abandon()
	work.Wait()
	c.commands.Close()
	return err
}

// Alive implements server.Service. The console has no loop that could be stuck.
func (*Console) Alive() error { return nil }

// Ready implements server.Service. The console is most needed during an outage.
func (*Console) Ready() error { return nil }
