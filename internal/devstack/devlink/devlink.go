// Package devlink lets other commands find the servers of a running `dev`.
//
// A dev holds a lock in its directory for as long as it lives, and leaves its
// URLs beside the lock. It also lists the directory in the user's cache, so
// that it is found from elsewhere. Only the lock shows that it is running: the
// files may outlive a dev that was killed.
package devlink

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"
)

// DefaultDir is where dev keeps its data unless told otherwise.
const DefaultDir = ".settle"

const (
	lockFile = "dev.lock"
	linkFile = "dev.json"

	// A command that looks for a dev holds the lock for an instant.
	lockTimeout = time.Second
	lockPoll    = 20 * time.Millisecond
)

// A Link is what a running dev says about itself.
type Link struct {
	Dir         string `json:"dir"`
	WorkDir     string `json:"work_dir"` // where it was started
	PID         int    `json:"pid"`
	Namespace   string `json:"namespace"`
	DatabaseURL string `json:"database_url"`
	NATSURL     string `json:"nats_url"`
}

// A Claim is one dev's hold on its directory.
type Claim struct {
	Dir  string // absolute
	lock *flock.Flock
}

// Take creates dir if need be, and claims it unless another dev has.
func Take(ctx context.Context, dir string) (*Claim, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(dir); err != nil {
		// Under root, PostgreSQL runs as another user, who must get through.
		if err := os.MkdirAll(dir, 0o755); err != nil { //nolint:gosec // The secrets inside have their own modes.
			return nil, fmt.Errorf("%w: choose another --dir", err)
		}
		if err := os.WriteFile(filepath.Join(dir, ".gitignore"), []byte("*\n"), 0o600); err != nil {
			return nil, err
		}
	}
	c := &Claim{Dir: dir, lock: flock.New(filepath.Join(dir, lockFile))}
	waiting, cancel := context.WithTimeout(ctx, lockTimeout)
	defer cancel()
	if _, err := c.lock.TryLockContext(waiting, lockPoll); errors.Is(err, context.DeadlineExceeded) {
		holder := ""
		if link, ok := running(dir); ok {
			holder = fmt.Sprintf(" (process %d)", link.PID)
		}
		return nil, fmt.Errorf("another dev%s is running in %s: stop it, or choose another --dir", holder, dir)
	} else if err != nil {
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}
	c.withdraw()
	return c, nil
}

// Announce makes the dev's servers findable.
func (c *Claim) Announce(link Link) error {
	link.Dir, link.PID = c.Dir, os.Getpid()
	link.WorkDir, _ = os.Getwd() // without it, the dev is only harder to tell from others
	text, err := json.Marshal(link)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(c.Dir, linkFile), text, 0o600); err != nil {
		return err
	}
	// A user with no cache can still name the directory with --dir.
	if entry := c.entry(); entry != "" && os.MkdirAll(filepath.Dir(entry), 0o700) == nil {
		_ = os.WriteFile(entry, []byte(c.Dir), 0o600)
	}
	return nil
}

// Release gives the directory up.
func (c *Claim) Release() {
	c.withdraw()
	_ = c.lock.Close() // the end of the process releases it too
}

// withdraw may fail unnoticed, since a link without the lock is ignored.
func (c *Claim) withdraw() {
	_ = os.Remove(filepath.Join(c.Dir, linkFile))
	_ = os.Remove(c.entry())
}

func (c *Claim) entry() string {
	list := listDir()
	if list == "" {
		return ""
	}
	sum := sha256.Sum256([]byte(c.Dir))
	return filepath.Join(list, hex.EncodeToString(sum[:8]))
}

func listDir() string {
	cache, err := os.UserCacheDir()
	if err != nil {
		return ""
	}
	return filepath.Join(cache, "settle", "dev")
}

// ErrNone means that no dev is running.
var ErrNone = errors.New("no dev is running")

// Find returns the dev that runs in dir. With no dir it returns the one in
// ./.settle, else the one started nearest above the working directory, else the
// user's only one.
func Find(dir string) (Link, error) {
	if dir != "" {
		if link, ok := running(dir); ok {
			return link, nil
		}
		return Link{}, fmt.Errorf("%w in %s", ErrNone, dir)
	}
	if link, ok := running(DefaultDir); ok {
		return link, nil
	}
	links := nearest(listed())
	switch len(links) {
	case 0:
		return Link{}, ErrNone
	case 1:
		return links[0], nil
	}
	dirs := make([]string, len(links))
	for i, link := range links {
		dirs[i] = link.Dir
	}
	return Link{}, fmt.Errorf("several devs are running, so choose one with --dir: %s", strings.Join(dirs, ", "))
}

func listed() []Link {
	list := listDir()
	entries, _ := os.ReadDir(list) // a missing list means that no dev has run
	var links []Link
	for _, entry := range entries {
		if dir, err := os.ReadFile(filepath.Join(list, entry.Name())); err == nil {
			if link, ok := running(string(dir)); ok {
				links = append(links, link)
			}
		}
	}
	return links
}

// nearest keeps the devs started closest above the working directory, or all if there is none.
func nearest(links []Link) []Link {
	here, _ := os.Getwd() // matches nothing if it fails
	for {
		var found []Link
		for _, link := range links {
			if link.WorkDir == here {
				found = append(found, link)
			}
		}
		if len(found) > 0 {
			return found
		}
		if here == filepath.Dir(here) {
			return links
		}
		here = filepath.Dir(here)
	}
}

func running(dir string) (link Link, ok bool) {
	text, err := os.ReadFile(filepath.Join(dir, linkFile)) //nolint:gosec // The user names the directory.
	if err != nil || json.Unmarshal(text, &link) != nil {
		return link, false
	}
	lock := flock.New(filepath.Join(dir, lockFile))
	defer lock.Close()
	free, err := lock.TryRLock()
	return link, err == nil && !free
}
