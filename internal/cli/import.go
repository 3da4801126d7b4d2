package cli

import (
	"context"
	"fmt"
	"io"
	"iter"
	"os"
	"sync/atomic"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/history"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/cli/commandfile"
)

type importCmd struct {
	File    string `arg:"" help:"JSON Lines or a JSON array, with one event in each row. - is standard input."`
	DryRun  bool   `env:"-" help:"Only check the rows, and count those that are new."`
	MaxBody int    `default:"524288" placeholder:"BYTES" help:"The consumer's --max-body, which limits an event's data."`
}

// Run imports nothing unless every row has passed its checks.
func (c *importCmd) Run(ctx context.Context, env *Env) error {
	file, err := openTwiceReadable(ctx, env, c.File)
	if err != nil {
		return err
	}
	defer file.close()
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	importer := history.Importer{Pool: pool, Schema: env.Schema(), Registry: env.registryFor(ctx, c.MaxBody)}
	totals, err := c.check(ctx, env, importer, file)
	if err == nil && !c.DryRun && totals.New > 0 {
		totals, err = c.store(ctx, env, importer, file, totals)
	}
	switch {
	case err != nil:
		return err
	case env.JSON:
		return env.PrintJSON(totals)
	case c.DryRun:
		env.Printf("%s: %d to import, %d already there\n", count(int(totals.New+totals.Present), "event"), totals.New, totals.Present)
	default:
		env.Printf("%s: %d imported, %d already there\n", count(int(totals.New+totals.Present), "event"), totals.New, totals.Present)
	}
	return nil
}

func (c *importCmd) check(ctx context.Context, env *Env, importer history.Importer, file *eventFile) (history.Totals, error) {
	const kilobyte = 1000
	progress, shown := env.Progress("checking (kB)", int(file.size/kilobyte)), 0
	importer.Progress = func(history.Totals) {
		read := int(file.offset.Load() / kilobyte)
		progress.Add(read - shown)
		shown = read
	}
	said := 0
	totals, err := importer.Check(ctx, file.rows(), func(bad *history.RowError) {
		said++
		if said <= maxBadRowsSaid {
			progress.Clear()
			env.Notef("%s\n", bad)
		}
	})
	progress.Clear()
	switch good := totals.New + totals.Present; {
	case err != nil:
		return totals, err
	case totals.Bad > 0 && good == 0:
		return totals, fmt.Errorf("nothing was imported, because of %s\nThe file must be JSON Lines or a JSON array, with rows like %s",
			count(int(totals.Bad), "bad row"), commandfile.EventShape)
	case totals.Bad > 0:
		return totals, fmt.Errorf("nothing was imported, because of %s", count(int(totals.Bad), "bad row"))
	case good == 0:
		return totals, errors.New("the file holds no events")
	}
	return totals, nil
}

func (c *importCmd) store(ctx context.Context, env *Env, importer history.Importer, file *eventFile, checked history.Totals) (history.Totals, error) {
	progress, shown := env.Progress("importing", int(checked.New+checked.Present)), 0
	importer.Progress = func(t history.Totals) {
		progress.Add(int(t.New+t.Present) - shown)
		shown = int(t.New + t.Present)
	}
	totals, err := importer.Import(ctx, file.rows())
	progress.Clear()
	if err == nil && totals.New+totals.Present != checked.New+checked.Present {
		err = errors.New("the file changed while it was being read")
	}
	if err != nil {
		env.Notef("The import stopped after %s. Mend the cause, and run it again to finish: no row is imported twice.\n", count(int(totals.New), "new event"))
	}
	return totals, err
}

// An eventFile can be read more than once.
type eventFile struct {
	file   *os.File
	size   int64
	offset atomic.Int64 // how far the current reading has got
	spool  bool         // file is a copy, to be removed
}

// openTwiceReadable copies standard input, or a pipe, to a temporary file.
func openTwiceReadable(ctx context.Context, env *Env, path string) (*eventFile, error) {
	source := env.Stdin
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			return &eventFile{file: file, size: info.Size()}, nil
		}
		defer file.Close()
		source = file
	}
	file, err := os.CreateTemp("", "settle-import-")
	if err != nil {
		return nil, fmt.Errorf("keep a copy of the input, which is read twice: %w", err)
	}
	// Where an open file can be removed, not even a crash leaves the copy behind.
	f := &eventFile{file: file, spool: os.Remove(file.Name()) != nil}
	f.size, err = wait.For(ctx, func() (int64, error) { return io.Copy(file, source) })
	if err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

func (f *eventFile) close() {
	f.file.Close()
	if f.spool {
		os.Remove(f.file.Name())
	}
}

func (f *eventFile) rows() iter.Seq[history.Row] {
	f.offset.Store(0)
	return commandfile.Events(transform.NewReader(f, unicode.BOMOverride(transform.Nop)))
}

// Read implements [io.Reader].
func (f *eventFile) Read(p []byte) (int, error) {
	n, err := f.file.ReadAt(p, f.offset.Load())
	f.offset.Add(int64(n))
	return n, err
}
