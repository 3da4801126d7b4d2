package relay

import (
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/source"
)

// A sourceKeeper runs one reader for each source that a running consumer declares.
// A reader's trouble is its source's alone, and does not make the relay unready.
type sourceKeeper struct {
	*term
	waits   *backoff.ExponentialBackOff // short at first, when the consumers may be starting too
	readers map[string]*runningReader
}

type runningReader struct {
	source.Declared
	stop context.CancelFunc
	done chan struct{}
}

func newSourceKeeper(t *term) *sourceKeeper {
	return &sourceKeeper{term: t, waits: wait.Backoff(min(2*firstRetry, t.config.CheckInterval), t.config.CheckInterval), readers: map[string]*runningReader{}}
}

func (k *sourceKeeper) step(ctx context.Context) (progress, error) {
	wait.Sleep(ctx, k.waits.NextBackOff(), nil)
	var declared []source.Declared
	if err := k.read(ctx, "list the sources", func(b *pgx.Batch) { source.QueueDeclared(b, k.schema, &declared) }); err != nil {
		return idle, err
	}
	for name, r := range k.readers {
		if !slices.ContainsFunc(declared, func(d source.Declared) bool { return reflect.DeepEqual(d, r.Declared) }) {
			r.stop()
			<-r.done
			delete(k.readers, name)
		}
	}
	for _, d := range declared {
		if k.readers[d.Name] == nil {
			k.readers[d.Name] = k.start(ctx, d)
		}
	}
	return idle, nil
}

func (k *sourceKeeper) start(ctx context.Context, d source.Declared) *runningReader {
	ctx, stop := context.WithCancel(ctx)
	r := &runningReader{Declared: d, stop: stop, done: make(chan struct{})}
	go func() {
		defer close(r.done)
		k.keepReading(ctx, d)
	}()
	return r
}

// keepReading answers every doubt with a new reader, which starts from what PostgreSQL says.
func (k *sourceKeeper) keepReading(ctx context.Context, d source.Declared) {
	retries, said := wait.Backoff(firstRetry, k.config.CheckInterval), time.Time{}
	for {
		r := &sourceReader{term: k.term, Declared: d}
		err := r.run(ctx)
		if ctx.Err() != nil {
			return
		}
		if r.worked {
			retries.Reset()
			said = time.Time{}
		} else {
			if time.Since(said) > reminderInterval {
				k.log.Warn("cannot read a source's stream, and will try again", "source", d.Name, "stream", d.Stream, "error", err)
				said = time.Now()
			}
			// If PostgreSQL is the trouble, the other workers report it.
			_ = k.write(ctx, "record a source's problem", func(b *pgx.Batch) { source.QueueProblem(b, k.schema, d.Name, err.Error()) })
		}
		wait.Sleep(ctx, retries.NextBackOff(), nil)
	}
}

// close waits for the readers, which end with the term.
func (k *sourceKeeper) close(context.Context) {
	for _, r := range k.readers {
		<-r.done
	}
}
