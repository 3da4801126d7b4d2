package reconcile

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"

	"github.com/settle/settle/errors"
)

// Save is [Reconciler.Inspect] into a file that only its owner can read. The file appears whole or not at all,
// and is on the disk when Save returns. One that exists is never replaced: it must hold the same bytes.
func (r Reconciler) Save(ctx context.Context, path string) (Report, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return Report{}, fmt.Errorf("nothing was changed, since %s is not a regular file", path)
	}
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.partial")
	if err != nil {
		return Report{}, fmt.Errorf("nothing was changed, since %s cannot be written: %w", path, err)
	}
	defer os.Remove(file.Name()) // it has been renamed, unless something failed
	defer file.Close()

	digest := sha256.New()
	buffered := bufio.NewWriter(io.MultiWriter(file, digest))
	report, err := r.Inspect(ctx, buffered)
	if err != nil || report.Interrupted {
		return report, err
	}
	err = errors.Join(buffered.Flush(), file.Sync(), file.Close())
	if err == nil {
		err = putInPlace(file.Name(), path, digest.Sum(nil))
	}
	if err != nil {
		return report, fmt.Errorf("nothing was changed, since %s cannot be written: %w", path, err)
	}
	return report, removePartial(path)
}

// removePartial deletes what killed runs have left beside a file, since it holds people's data too.
func removePartial(path string) error {
	partial := regexp.MustCompile(`^\.\d+\.partial$`)
	entries, err := os.ReadDir(filepath.Dir(path))
	for _, entry := range entries {
		if suffix, ok := strings.CutPrefix(entry.Name(), filepath.Base(path)); ok && partial.MatchString(suffix) {
			err = errors.Join(err, os.Remove(path+suffix))
		}
	}
	return err
}

func putInPlace(temporary, path string, digest []byte) error {
	existing, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err := os.Rename(temporary, path); err != nil {
			return err
		}
		return syncDirectory(filepath.Dir(path))
	}
	if err != nil {
		return err
	}
	defer existing.Close()
	theirs := sha256.New()
	if _, err := io.Copy(theirs, existing); err != nil {
		return err
	}
	if bytes.Equal(theirs.Sum(nil), digest) {
		return syncDirectory(filepath.Dir(path))
	}
	return errors.New("it exists and holds something else; choose another name")
}

func syncDirectory(path string) error {
	if runtime.GOOS == "windows" {
		return nil // it cannot sync a directory, and journals a rename
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
