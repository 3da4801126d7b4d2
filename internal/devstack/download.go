package devstack

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"

	embedded "github.com/fergusstrange/embedded-postgres"

	"github.com/settle/settle/internal/base/wait"
)

// downloadable holds the release to fetch for each major version. The key 0 is
// for a new data directory.
var downloadable = map[int]embedded.PostgresVersion{
	0: embedded.V18, 15: embedded.V15, 16: embedded.V16, 17: embedded.V17, 18: embedded.V18,
}

// A downloader fetches PostgreSQL's programs through embedded-postgres, once.
type downloader struct {
	cache  string
	config embedded.Config
	logger *slog.Logger
}

func newDownloader(a *account, logger *slog.Logger) downloader {
	cache, _ := os.UserCacheDir() // fetch reports that there is none
	if a != nil {
		cache = "/var/cache" // the server's account cannot read root's cache
	}
	return downloader{cache: cache, config: embedded.DefaultConfig(), logger: logger}
}

func (d downloader) fetch(ctx context.Context, major int) (bin string, err error) {
	version, ok := downloadable[major]
	if !ok {
		return "", fmt.Errorf("no download is known for PostgreSQL %d", major)
	}
	if d.cache == "" {
		return "", fmt.Errorf("there is no cache directory for PostgreSQL %s: set HOME", version)
	}
	home := filepath.Join(d.cache, "settle", "postgresql-"+string(version))
	bin = filepath.Join(home, "bin")
	if _, err := os.Stat(bin); err == nil {
		return bin, nil
	}
	d.logger.InfoContext(ctx, "downloading PostgreSQL, since none is installed", "version", version, "to", home)

	// The library takes no context, so a cancelled download runs on in the background.
	return wait.For(ctx, func() (string, error) { return bin, d.unpack(version, home) })
}

// unpack downloads into a staging directory and renames that to home, so home is never half written.
func (d downloader) unpack(version embedded.PostgresVersion, home string) error {
	if err := os.MkdirAll(filepath.Dir(home), 0o755); err != nil { //nolint:gosec // the server's account runs these programs
		return err
	}
	staging, err := os.MkdirTemp(filepath.Dir(home), "download-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(staging)

	// The library unpacks only as a step of starting a server, which it would do
	// as root and leave with no watchdog. A data path that no system accepts stops it
	// right after that step, so Start always fails, and the files show how far it got.
	unpacked := filepath.Join(staging, "unpacked")
	startErr := embedded.NewDatabase(d.config.Version(version).Port(0).Logger(io.Discard).
		CachePath(staging).RuntimePath(filepath.Join(staging, "runtime")).BinariesPath(unpacked).DataPath("\x00")).Start()
	if _, err := os.Stat(filepath.Join(unpacked, "bin", "postgres")); err != nil {
		return fmt.Errorf("fetch PostgreSQL %s: %w", version, startErr)
	}
	if err := os.Rename(unpacked, home); err != nil && !os.IsExist(err) { // another process may have been quicker
		return err
	}
	return nil
}
