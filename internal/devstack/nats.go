package devstack

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/nats-io/nats-server/v2/logger"
	"github.com/nats-io/nats-server/v2/server"
)

// NATSOptions configures [StartNATS]. Only Dir is required.
type NATSOptions struct {
	// Dir holds the streams and nats.log, from one run to the next. It is created
	// if need be.
	Dir string
	// Port is used if it is free. Otherwise, or if it is 0, another is picked.
	Port int
	// Config is further text for the server's configuration file, such as
	// max_payload or a cluster block.
	Config string
	// Binary is a nats-server program to run in place of the embedded server.
	Binary string
}

// NATS is a private NATS server with JetStream. Its methods are safe for
// concurrent use.
type NATS struct {
	options NATSOptions
	port    int

	mu   sync.Mutex
	halt func(os.Signal) error // nil while the server is not running
}

// StartNATS starts a server and waits until it accepts connections. The context
// bounds only that wait.
func StartNATS(ctx context.Context, options NATSOptions) (*NATS, error) {
	var err error
	n := &NATS{options: options}
	n.options.Dir, err = makeDir(options.Dir)
	if err == nil {
		n.port, err = onFreePort(ctx, options.Port, func(port int) error { return n.launch(ctx, port) })
	}
	if err != nil {
		return nil, fmt.Errorf("start NATS: %w", err)
	}
	return n, nil
}

func (n *NATS) launch(ctx context.Context, port int) error {
	dir, err := lockDir(ctx, n.options.Dir)
	if err != nil {
		return err
	}
	log, err := openLog(filepath.Join(n.options.Dir, "nats.log"))
	if err != nil {
		return errors.Join(err, dir.Close())
	}
	defer log.Close()

	run := n.embed
	if n.options.Binary != "" {
		run = n.spawn
	}
	var halt func(os.Signal) error
	config := filepath.Join(n.options.Dir, "nats.conf")
	err = os.WriteFile(config, fmt.Appendf(nil, "listen: %q\n%s\n", address(port), n.options.Config), 0o600)
	if err == nil {
		halt, err = run(ctx, config, log)
	}
	if err != nil {
		return errors.Join(err, dir.Close())
	}
	n.halt = func(signal os.Signal) error { return errors.Join(halt(signal), dir.Close()) }
	return nil
}

func (n *NATS) spawn(ctx context.Context, config string, log serverLog) (halt func(os.Signal) error, err error) {
	cmd := exec.Command(n.options.Binary, "--config", config, "--jetstream", "--store_dir", n.options.Dir) //nolint:noctx // a Process is stopped by its owner
	cmd.Stdout, cmd.Stderr = log.File, log.File
	process, err := StartProcess(cmd, syscall.SIGKILL)
	if err != nil {
		return nil, err
	}
	return process.Stop, process.await(ctx, log, func() bool { return strings.Contains(log.text(), "Server is ready") })
}

func (n *NATS) embed(ctx context.Context, config string, log serverLog) (halt func(os.Signal) error, err error) {
	options, err := server.ProcessConfigFile(config)
	if err != nil {
		return nil, err
	}
	options.JetStream, options.StoreDir, options.NoSigs = true, n.options.Dir, true
	s, err := server.NewServer(options)
	if err != nil {
		return nil, err
	}
	output := &embeddedLog{Logger: logger.NewFileLogger(log.Name(), true, false, false, false), fatal: make(chan struct{}, 1)}
	s.SetLogger(output, false, false)
	halt = func(os.Signal) error {
		s.Shutdown()
		s.WaitForShutdown()
		s.SetLogger(nil, false, false) // closes the file
		return nil
	}
	s.Start()
	err = poll(ctx, func() (bool, error) {
		if len(output.fatal) > 0 {
			return false, log.failure()
		}
		return s.ReadyForConnections(pollInterval), nil
	})
	if err != nil {
		return nil, errors.Join(err, halt(os.Kill))
	}
	return halt, nil
}

// embeddedLog keeps a fatal error of the embedded server from ending our process.
type embeddedLog struct {
	*logger.Logger
	fatal chan struct{}
}

func (l *embeddedLog) Fatalf(format string, args ...any) {
	l.Errorf(format, args...)
	select {
	case l.fatal <- struct{}{}:
	default:
	}
}

// Addr returns the server's host and port.
func (n *NATS) Addr() string { return address(n.port) }

// URL returns the address for clients.
func (n *NATS) URL() string { return "nats://" + n.Addr() }

// Stop shuts the server down cleanly and waits for it. It does nothing to a
// server that is not running.
func (n *NATS) Stop() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.stop(os.Interrupt)
}

// Crash kills a server that runs from NATSOptions.Binary. The embedded one
// cannot be killed, and is stopped.
func (n *NATS) Crash() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.stop(os.Kill)
}

func (n *NATS) stop(signal os.Signal) error {
	halt := n.halt
	if halt == nil {
		return nil
	}
	n.halt = nil
	return halt(signal)
}

// Restart stops the server if it is running, then starts it at the same URL and
// waits until it accepts connections.
func (n *NATS) Restart(ctx context.Context) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.stop(os.Interrupt); err != nil {
		return err
	}
	if err := n.launch(ctx, n.port); err != nil {
		return fmt.Errorf("restart NATS on %s: %w", n.Addr(), err)
	}
	return nil
}
