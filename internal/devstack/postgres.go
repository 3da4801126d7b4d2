package devstack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
)

const postgresUser = "settle"

// PostgresOptions configures [StartPostgres]. Only Dir is required.
type PostgresOptions struct {
	// Dir holds the data, its password and postgres.log, from one run to the
	// next. It is created if need be, and must be the server's alone: root gives
	// it to the user that the server runs as.
	Dir string
	// Port is used if it is free. Otherwise, or if it is 0, another is picked.
	Port int
	// NoSync turns fsync off. Commits then survive a crash of the server, but not
	// one of the machine.
	NoSync bool
	// Settings are further server parameters, such as max_connections.
	Settings map[string]string
	// Logger is told of a download.
	Logger *slog.Logger
}

// Postgres is a private PostgreSQL server. Its methods are safe for concurrent use.
type Postgres struct {
	options  PostgresOptions
	account  *account
	bin      string
	password string
	port     int

	mu      sync.Mutex
	process *Process
}

// StartPostgres starts a server and waits until it accepts connections. The
// context bounds only that wait.
//
// It runs the programs in $SETTLE_POSTGRES_BIN if that is set, else installed
// ones, else ones that it downloads.
func StartPostgres(ctx context.Context, options PostgresOptions) (*Postgres, error) {
	p := &Postgres{options: options, account: serverAccount()}
	if err := p.start(ctx); err != nil {
		return nil, fmt.Errorf("start PostgreSQL: %w", err)
	}
	return p, nil
}

func (p *Postgres) start(ctx context.Context) (err error) {
	p.options.Dir, err = makeDir(p.options.Dir)
	if err != nil {
		return err
	}
	dir, err := p.lock(ctx)
	if err != nil {
		return err
	}
	defer dir.Close()

	major, err := dir.major()
	if err != nil {
		return err
	}
	p.bin, err = finder{
		account:  p.account,
		major:    major,
		override: os.Getenv(PostgresBinVariable),
		places:   installedPlaces(ctx),
		download: newDownloader(p.account, cmp.Or(p.options.Logger, slog.New(slog.DiscardHandler))).fetch,
	}.find(ctx)
	if err != nil {
		return err
	}
	if major == 0 {
		if err := dir.create(ctx, p.bin, p.options.NoSync); err != nil {
			return err
		}
	}
	p.password, err = dir.password()
	if err != nil {
		return err
	}
	p.port, err = onFreePort(ctx, p.options.Port, func(port int) error { return p.launch(ctx, dir, port) })
	return err
}

func makeDir(path string) (string, error) {
	if path == "" {
		return "", errors.New("no directory was given for the data")
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return "", err
	}
	return filepath.Abs(path)
}

func (p *Postgres) lock(ctx context.Context) (dataDir, error) {
	file, err := lockDir(ctx, p.options.Dir)
	return dataDir{File: file, account: p.account}, err
}

func (p *Postgres) launch(ctx context.Context, dir dataDir, port int) error {
	if err := dir.removeStalePID(ctx); err != nil {
		return err
	}
	log, err := openLog(dir.path(logName))
	if err != nil {
		return err
	}
	defer log.Close()

	settings := map[string]string{"listen_addresses": host, "port": strconv.Itoa(port), "unix_socket_directories": ""}
	if p.options.NoSync {
		settings["fsync"], settings["full_page_writes"] = "off", "off"
	}
	maps.Copy(settings, p.options.Settings)
	args := []string{"-D", dir.childPath(dataName)}
	for name, value := range settings {
		args = append(args, "-c", name+"="+value)
	}
	process, err := dir.start(log, filepath.Join(p.bin, "postgres"), args...)
	if err != nil {
		return err
	}
	p.process = process
	return process.await(ctx, log, func() bool { return dir.pidFile(statusLine) == "ready" })
}

// Addr returns the server's host and port.
func (p *Postgres) Addr() string { return address(p.port) }

// URL returns a superuser's connection string, password included.
func (p *Postgres) URL() string {
	u := url.URL{Scheme: "postgres", User: url.UserPassword(postgresUser, p.password), Host: p.Addr(), Path: "postgres", RawQuery: "sslmode=disable"}
	return u.String()
}

// Done is closed when the server that is running now has ended, for any reason.
func (p *Postgres) Done() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.process.Done()
}

// Stop ends all sessions, shuts the server down cleanly and waits for it. It
// does nothing to a server that is not running.
func (p *Postgres) Stop() error { return p.stop(syscall.SIGINT) }

// Crash ends every process of the server at once, with no checkpoint, so that
// the next start has to recover from the write-ahead log.
func (p *Postgres) Crash() error { return p.stop(syscall.SIGQUIT) }

func (p *Postgres) stop(signal os.Signal) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.process.Stop(signal)
}

// Restart stops the server if it is running, then starts it at the same URL and
// waits until it accepts connections.
func (p *Postgres) Restart(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.process.Stop(syscall.SIGINT); err != nil {
		return err
	}
	dir, err := p.lock(ctx)
	if err == nil {
		defer dir.Close()
		err = p.launch(ctx, dir, p.port)
	}
	if err != nil {
		return fmt.Errorf("restart PostgreSQL on %s: %w", p.Addr(), err)
	}
	return nil
}
