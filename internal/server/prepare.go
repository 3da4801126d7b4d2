package server

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire/broker"
	"github.com/settle/settle/migrations"
)

const (
	firstProbe   = 100 * time.Millisecond
	slowestProbe = 2 * time.Second
	logEvery     = 30 * time.Second // between two lines about the same failure
	flushTimeout = time.Second
)

// Migrate does what [Serve] does before it starts any service. If ctx ends
// first, the error says what it was waiting for.
func Migrate(ctx context.Context, config Config) error {
	config.afresh = true
	h := &Host{Namespace: config.Streams.Namespace, Logger: withoutPayloads(config.Logger)}
	release, err := h.prepare(ctx, config, &Health{})
	release()
	return err
}

// prepare connects to both servers at once, so that a mistake in one's
// settings is reported even while the other is down. Call release whether or not it fails.
func (h *Host) prepare(ctx context.Context, config Config, state *Health) (release func(), err error) {
	h.Pool, h.NATS, h.API = config.Servers.Pool, config.Servers.Conn, config.Servers.API
	release = func() {
		if h.NATS != nil && config.Servers.Conn == nil {
			_ = h.NATS.FlushTimeout(flushTimeout) // an ack that is lost here costs a redelivery
			h.NATS.Close()
		}
		if h.Pool != nil && config.Servers.Pool == nil {
			h.Pool.Close()
		}
	}
	if h.Pool == nil {
		h.Pool, err = OpenPool(context.WithoutCancel(ctx), config.Servers.DatabaseURL, config.Name)
		if err != nil {
			return release, err
		}
	}
	schemaReady := make(chan struct{})
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		err := h.waitFor(ctx, "PostgreSQL", state, func() error { return h.prepareSchema(ctx, config) })
		if err == nil {
			close(schemaReady)
		}
		return err
	})
	group.Go(func() error {
		return h.waitFor(ctx, "NATS", state, func() error {
			err := h.connectNATS(config)
			if err == nil && !config.afresh {
				err = h.restoreStreams(ctx, schemaReady)
			}
			if err != nil {
				return err
			}
			return h.prepareStreams(ctx, config, schemaReady)
		})
	})
	return release, group.Wait()
}

func (h *Host) prepareSchema(ctx context.Context, config Config) error {
	if err := Ping(ctx, h.Pool); err != nil {
		return err
	}
	if err := postgres.CheckSession(ctx, h.Pool); err != nil {
		return err
	}
	if config.Admit != nil {
		if err := config.Admit(ctx, h); err != nil {
			return err
		}
	}
	if config.Migrate {
		return migrations.Apply(ctx, h.Pool, string(h.Namespace))
	}
	return migrations.Check(ctx, h.Pool, string(h.Namespace))
}

func (h *Host) connectNATS(config Config) (err error) {
	if h.NATS == nil {
		h.NATS, err = config.Servers.NATS.Connect(config.Name, broker.ServiceInbox(h.Namespace), logConnection(h.Logger)...)
	}
	return err
}

func (h *Host) prepareStreams(ctx context.Context, config Config, schemaReady <-chan struct{}) error {
	streams, err := h.repartitioned(ctx, config.Streams, schemaReady)
	prepare := streams.Check
	if config.Migrate {
		prepare = streams.Ensure
	}
	if err == nil {
		err = prepare(ctx, h.JetStream())
	}
	switch {
	case err == nil:
		return nil
	case h.NATS.IsClosed():
		return errors.Transport(errors.Permanent, "", err)
	case errors.Is(err, nats.ErrNoResponders), errors.Is(err, jetstream.ErrJetStreamNotEnabled), errors.Is(err, jetstream.ErrJetStreamNotEnabledForAccount):
		return fmt.Errorf("%w (is JetStream enabled, for the server and for this account? Behind a leaf node, does --nats-domain name its domain?)", err)
	}
	return err
}

// makeService calls a factory, and calls it again for as long as a server keeps it from succeeding.
// An error with no code counts as retryable elsewhere, but here it is a mistake in the settings.
func (h *Host) makeService(ctx context.Context, factory Factory, state *Health) (service Service, err error) {
	failure := func(codes ...errors.Code) error {
		if slices.Contains(codes, errors.CodeOf(err)) {
			return err
		}
		return nil
	}
	gaveUp := h.waitFor(ctx, "NATS", state, func() error {
		gaveUp := h.waitFor(ctx, "PostgreSQL", state, func() error {
			service, err = factory(ctx, h)
			return failure(errors.CodeStorage, errors.CodeLockBusy, errors.CodeUnavailable)
		})
		return cmp.Or(gaveUp, failure(errors.CodeTransport))
	})
	return service, cmp.Or(gaveUp, err)
}

// waitFor tries until it succeeds or meets an error that waiting cannot cure.
func (h *Host) waitFor(ctx context.Context, server string, state *Health, try func() error) error {
	var (
		reason    error
		sometimes = rate.Sometimes{Interval: logEvery}
		start     = time.Now()
	)
	err := backoff.Retry(func() error {
		err := try()
		if err != nil && (!errors.IsRetryable(err) || ctx.Err() != nil) {
			return backoff.Permanent(err)
		}
		state.waiting(server, err)
		if err != nil {
			reason = err
			sometimes.Do(func() { h.Logger.Warn("waiting for a server", "server", server, "error", oneLine(err)) })
		}
		return err
	}, backoff.WithContext(wait.Backoff(firstProbe, slowestProbe), ctx))
	switch {
	case err != nil && reason != nil && ctx.Err() != nil:
		return fmt.Errorf("gave up waiting for %s: %w", server, reason)
	case err == nil && reason != nil:
		h.Logger.Info("the server is up", "server", server, "waited", time.Since(start).Round(time.Millisecond).String())
	}
	return err
}

// logConnection logs disconnects, reconnects and asynchronous errors, which no caller sees.
func logConnection(logger *slog.Logger) []nats.Option {
	lost, back, failed := &rate.Sometimes{Interval: logEvery}, &rate.Sometimes{Interval: logEvery}, &rate.Sometimes{Interval: logEvery}
	return []nats.Option{
		nats.NoCallbacksAfterClientClose(),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			lost.Do(func() { logger.Warn("lost the NATS connection, and reconnecting", "error", err) })
		}),
		nats.ReconnectHandler(func(conn *nats.Conn) {
			back.Do(func() { logger.Info("reconnected to NATS", "server", conn.ConnectedAddr()) })
		}),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			failed.Do(func() { logger.Warn("NATS reports an error", "error", err) })
		}),
	}
}
