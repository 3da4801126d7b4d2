// Package replay decides past commands again with today's code, and explains
// every difference.
//
// A run has three stages, each on a goroutine of its own. A [Source] streams
// the journal's decisions, oldest first. A history folds events as they pass,
// and gives each decision the states that it read. The last stage runs the
// handlers and compares. Nothing is written, and snapshots are never used:
// other code may have made them.
package replay

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/wire"
)

// Defaults of [Options].
const (
	DefaultHandlerTimeout = 30 * time.Second
	DefaultCacheBytes     = 32 << 20
)

// chunksAhead is how many chunks may wait for their handlers, which keeps the
// handlers busy while the next events are read.
const chunksAhead = 16

// Options say how to run and compare. The zero value asks for exact answers
// from recorded inputs alone.
type Options struct {
	// Tolerance is by how much two numbers may differ, as a decimal.
	Tolerance json.Number `json:"tolerance,omitempty"`

	// Ignore lists paths whose differences do not count, such as
	// events.deposited.reference or messages.*.headers.
	Ignore []string `json:"ignore,omitempty"`

	// NoCompare runs the handlers and only reports their verdicts.
	NoCompare bool `json:"no_compare,omitempty"`

	// AllowFetch lets a handler make a lookup that was not recorded. Refresh
	// names recorded lookups to make again. Both reach the outside world.
	AllowFetch bool     `json:"allow_fetch,omitempty"`
	Refresh    []string `json:"refresh,omitempty"`

	HandlerTimeout time.Duration `json:"-"`
	CacheBytes     int64         `json:"-"` // for folded states
}

// A Replayer replays with one build and one set of options. Goroutines may share it.
type Replayer struct {
	registry  *engine.Registry
	unlimited *engine.Registry // a copy of registry with no limit on the size of one event
	build     string
	options   Options
	rules     rules
}

// New returns a Replayer for the application in registry, whose build id is
// build. Any error is a mistake in the options.
func New(registry *engine.Registry, build string, options Options) (*Replayer, error) {
	if options.HandlerTimeout < 0 || options.CacheBytes < 0 {
		return nil, errors.New("the handler timeout and the cache size must not be negative")
	}
	options.HandlerTimeout = cmp.Or(options.HandlerTimeout, DefaultHandlerTimeout)
	options.CacheBytes = cmp.Or(options.CacheBytes, DefaultCacheBytes)
	for _, name := range options.Refresh {
		if err := wire.CheckName("lookup name", name); err != nil {
			return nil, err
		}
	}
	rules, err := newRules(options)
	if err != nil {
		return nil, err
	}
	build = wire.Printable(build, wire.MaxNameBytes) // as the journal stores it
	unlimited := *registry
	unlimited.MaxEventBytes = engine.MaxOutputBytes
	return &Replayer{registry: registry, unlimited: &unlimited, build: build, options: options, rules: rules}, nil
}

// An Observer follows a run, on the caller's goroutine. Either function may be nil.
type Observer struct {
	// Start is told how many decisions are selected.
	Start func(total int)
	// Result gets each result, in order within an aggregate, and may keep it.
	// An error ends the run.
	Result func(*Result) error
}

// Run replays the selected decisions that exist when it starts. An error means
// that the run did not finish, and the summary then covers the part that did.
func (r *Replayer) Run(ctx context.Context, source Source, selection Selection, observer Observer) (*Summary, error) {
	began := time.Now()
	summary := newSummary(r.build, r.options.Refresh)
	if err := selection.Validate(); err != nil {
		return summary, err
	}
	selection = selection.WithAliases(r.registry)
	within, err := source.measure(ctx, selection)
	if err != nil {
		return summary, err
	}
	if observer.Start != nil {
		observer.Start(within.count)
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	readers, ctx := errgroup.WithContext(ctx)
	pages, chunks := make(chan []journal.Entry), make(chan []rerun, chunksAhead)
	readers.Go(func() error {
		defer close(pages)
		return source.decisions(ctx, selection, within, func(page []journal.Entry) error { return send(ctx, pages, page) })
	})
	folded := false
	readers.Go(func() error {
		defer close(chunks)
		h := newHistory(r.registry, source, r.options.CacheBytes)
		for page := range pages {
			if err := h.prepare(ctx, page, func(chunk []rerun) error { return send(ctx, chunks, chunk) }); err != nil {
				return err
			}
		}
		folded = true
		return nil
	})

	err = r.judgeAll(ctx, chunks, func(result *Result) error {
		summary.add(result)
		if observer.Result == nil {
			return nil
		}
		return observer.Result(result)
	})
	stop()
	// A reader that failed has cancelled the other stages, and its error is the cause.
	readErr := readers.Wait()
	switch {
	case readErr != nil && (err == nil || errors.Is(err, context.Canceled)):
		err = readErr
	case err == nil && !folded:
		err = errors.New("an event's apply function called runtime.Goexit")
	}
	summary.finish(time.Since(began))
	return summary, err
}

func send[T any](ctx context.Context, to chan<- T, value T) error {
	select {
	case to <- value:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A Report is a summary with some of its results.
type Report struct {
	*Summary
	Results   []*Result `json:"results"`
	Truncated bool      `json:"truncated"` // there were more results than these
}

// Collect is [Replayer.Run] for a caller that wants one value. It keeps up to
// limit results, in order. If there are more, mismatches and failures are the
// ones kept. The totals always cover everything.
func (r *Replayer) Collect(ctx context.Context, source Source, selection Selection, limit int) (*Report, error) {
	var findings, others []*Result
	summary, err := r.Run(ctx, source, selection, Observer{Result: func(result *Result) error {
		kept := &others
		if result.Status.Finding() {
			kept = &findings
		}
		if len(*kept) < limit {
			*kept = append(*kept, result)
		}
		return nil
	}})
	if err != nil {
		return nil, err
	}
	results := append(append([]*Result{}, findings...), others...)
	results = results[:min(len(results), max(limit, 0))]
	slices.SortFunc(results, func(a, b *Result) int { return cmp.Compare(a.Seq, b.Seq) })
	return &Report{Summary: summary, Results: results, Truncated: len(results) < summary.Total}, nil
}
