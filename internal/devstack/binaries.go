package devstack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// PostgresBinVariable names the environment variable that picks a directory of
// PostgreSQL programs, in place of the search for one.
const PostgresBinVariable = "SETTLE_POSTGRES_BIN"

const oldestPostgres = 15

// usualPlaces are where package managers put a server without adding it to PATH.
var usualPlaces = []string{
	"/usr/lib/postgresql/*/bin", // Debian, Ubuntu
	"/usr/pgsql-*/bin",          // Red Hat
	"/usr/libexec/postgresql*",  // Alpine
	"/opt/homebrew/opt/postgresql*/bin",
	"/usr/local/opt/postgresql*/bin",
	"/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
	"/Applications/Postgres.app/Contents/Versions/*/bin",
	"/usr/local/pgsql/bin",
}

// A finder locates PostgreSQL's programs.
type finder struct {
	account  *account
	major    int // the version that the data directory needs, or 0 if there is none yet
	override string
	places   []string
	download func(ctx context.Context, major int) (bin string, err error)
}

// find returns a directory with an initdb and a postgres that the account can run.
func (f finder) find(ctx context.Context) (string, error) {
	if f.override != "" {
		bin, err := filepath.Abs(f.override)
		if err == nil {
			err = f.check(ctx, bin)
		}
		if err != nil {
			return "", fmt.Errorf("%s: %w", PostgresBinVariable, err)
		}
		return bin, nil
	}
	var unusable []error
	for _, bin := range f.places {
		err := f.check(ctx, bin)
		if err == nil {
			return bin, nil
		}
		if !errors.Is(err, os.ErrNotExist) {
			unusable = append(unusable, err)
		}
	}
	bin, err := f.download(ctx, f.major)
	if err == nil {
		err = f.check(ctx, bin)
	}
	if err != nil {
		return "", fmt.Errorf("%w\n%s", errors.Join(append(unusable, fmt.Errorf("no usable server is installed, and a download failed: %w", err))...), f.advice())
	}
	return bin, nil
}

func (f finder) advice() string {
	version, debian, brew := fmt.Sprintf("%d or later", oldestPostgres), "postgresql", "postgresql@17"
	if f.major != 0 {
		version = fmt.Sprintf("%d, which made the data directory", f.major)
		debian, brew = fmt.Sprintf("postgresql-%d", f.major), fmt.Sprintf("postgresql@%d", f.major)
	}
	return fmt.Sprintf(`Install PostgreSQL %s:
  Debian, Ubuntu   sudo apt-get install %s
  Fedora           sudo dnf install postgresql-server
  macOS            brew install %s
or set %s to the directory that holds its initdb and postgres`, version, debian, brew, PostgresBinVariable)
}

var versionOutput = regexp.MustCompile(`\(PostgreSQL\) (\d+)`)

func (f finder) check(ctx context.Context, bin string) error {
	if _, err := os.Stat(filepath.Join(bin, "initdb")); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, filepath.Join(bin, "postgres"), "--version")
	cmd.Dir = "/"
	f.account.run(cmd)
	output, err := cmd.Output()
	if errors.Is(err, os.ErrPermission) && f.account != nil {
		return fmt.Errorf("PostgreSQL does not run as root, and other users cannot run the one in %s: %w", bin, err)
	}
	if err != nil {
		return fmt.Errorf("run %s: %w", cmd.Path, err)
	}
	match := versionOutput.FindSubmatch(output)
	if match == nil {
		return fmt.Errorf("%s gives its version as %q", cmd.Path, output)
	}
	switch major, _ := strconv.Atoi(string(match[1])); {
	case major < oldestPostgres:
		return fmt.Errorf("%s has PostgreSQL %d, and Settle needs %d or later", bin, major, oldestPostgres)
	case f.major != 0 && major != f.major:
		return fmt.Errorf("%s has PostgreSQL %d, and the data directory was made by %d (delete it to start afresh)", bin, major, f.major)
	}
	return nil
}

// installedPlaces lists the directories that may hold a server, best first.
func installedPlaces(ctx context.Context) []string {
	var places []string
	if initdb, err := exec.LookPath("initdb"); err == nil {
		if target, err := filepath.EvalSymlinks(initdb); err == nil {
			places = append(places, filepath.Dir(target))
		}
	}
	if bin, err := exec.CommandContext(ctx, "pg_config", "--bindir").Output(); err == nil {
		places = append(places, strings.TrimSpace(string(bin)))
	}
	for _, pattern := range usualPlaces {
		matches, _ := filepath.Glob(pattern)                                         // the patterns are well formed
		slices.SortFunc(matches, func(a, b string) int { return cmp.Compare(b, a) }) // newest first
		for _, bin := range matches {
			if !slices.Contains(places, bin) {
				places = append(places, bin)
			}
		}
	}
	return places
}
