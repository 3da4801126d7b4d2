//go:build unix

package devstack

import (
	"archive/zip"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	embedded "github.com/fergusstrange/embedded-postgres"

	"github.com/stretchr/testify/require"
)

// install makes a directory of programs that only know their version. Its tests
// are not parallel: a program cannot be run while a child forked by another test
// still has it open for writing.
func install(t *testing.T, version string) (bin string) {
	t.Helper()
	bin = filepath.Join(t.TempDir(), "bin")
	require.NoError(t, os.Mkdir(bin, 0o755))
	for _, name := range []string{"initdb", "postgres"} {
		require.NoError(t, os.WriteFile(filepath.Join(bin, name), []byte("#!/bin/sh\necho 'postgres (PostgreSQL) "+version+"'\n"), 0o755))
	}
	return bin
}

func TestFindPicksAServerThatFits(t *testing.T) {
	v14, v15, v17, v18 := install(t, "14.9"), install(t, "15.2 (Debian 15.2-1)"), install(t, "17beta1"), install(t, "18.0")
	empty := t.TempDir()
	online := func(context.Context, int) (string, error) { return v18, nil }
	offline := func(context.Context, int) (string, error) { return "", errors.New("no network") }

	for name, c := range map[string]struct {
		finder finder
		want   string
		says   []string
	}{
		"first new enough":    {finder: finder{places: []string{empty, v14, v17, v15}}, want: v17},
		"that made the data":  {finder: finder{major: 15, places: []string{v17, v15}}, want: v15},
		"override":            {finder: finder{override: v15, places: []string{v17}}, want: v15},
		"download":            {finder: finder{places: []string{v14}, download: online}, want: v18},
		"override is empty":   {finder: finder{override: empty, places: []string{v17}}, says: []string{PostgresBinVariable, "initdb"}},
		"override is too new": {finder: finder{major: 15, override: v17}, says: []string{"PostgreSQL 17", "made by 15"}},
		"nothing": {
			finder: finder{places: []string{v14}, download: offline},
			says:   []string{"PostgreSQL 14", "no network", "apt-get install postgresql\n", "brew install", PostgresBinVariable},
		},
		"nothing for the data": {
			finder: finder{major: 16, places: []string{v17}, download: offline},
			says:   []string{"apt-get install postgresql-16", "postgresql@16"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := c.finder.find(t.Context())
			if got != c.want {
				t.Errorf("found %q (%v), want %q", got, err, c.want)
			}
			wantError(t, err, c.says...)
		})
	}
}

func TestDownloadHappensOnce(t *testing.T) {
	archive, err := exec.Command("tar", "-cJf", "-", "-C", filepath.Dir(install(t, "18.3")), "bin").Output()
	require.NoError(t, err)
	repository := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasSuffix(r.URL.Path, string(embedded.V18)+".jar") {
			http.NotFound(w, r)
			return
		}
		jar := zip.NewWriter(w)
		file, err := jar.Create("postgres.txz")
		if err == nil {
			_, err = file.Write(archive)
		}
		if err := errors.Join(err, jar.Close()); err != nil {
			t.Error(err)
		}
	}))
	defer repository.Close()
	d := downloader{cache: t.TempDir(), config: embedded.DefaultConfig().BinaryRepositoryURL(repository.URL), logger: slog.New(slog.DiscardHandler)}

	_, err = d.fetch(t.Context(), 16)
	wantError(t, err, "fetch PostgreSQL 16")
	first, err := finder{download: d.fetch}.find(t.Context())
	require.NoError(t, err)
	repository.Close()
	if second, err := d.fetch(t.Context(), 18); second != first || err != nil {
		t.Errorf("offline, got %q (%v), want the cached %q", second, err, first)
	}
	if left, _ := filepath.Glob(filepath.Join(d.cache, "settle", "*")); len(left) != 1 {
		t.Errorf("the cache holds %q, want one release", left)
	}
}
