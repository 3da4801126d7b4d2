package client

import (
	"context"
	"iter"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
)

// A Result is what became of one command out of many.
type Result struct {
	Index   int // of the command in the input, from 0
	Verdict Verdict
	Err     error
}

// SendAll is [Client.Send] for many commands, up to [Options.Window] at a time.
// It yields one result for each command that it takes, as each is known.
//
// Each aggregate's commands are stored in the order given, whatever fails: the
// next is published only when NATS has confirmed the last. Once a command cannot
// be stored, or ctx ends, SendAll takes no more. A rejection does not stop it.
//
// Nothing is sent until the results are ranged over. Leaving that loop early
// abandons the commands under way, which may be stored all the same.
func (c *Client) SendAll(ctx context.Context, commands iter.Seq[Command]) iter.Seq[Result] {
	return c.pipeline(ctx, commands, c.send)
}

// PublishAll is [Client.SendAll] without the wait for verdicts. A stored command
// has the outcome [Pending] and no error.
func (c *Client) PublishAll(ctx context.Context, commands iter.Seq[Command]) iter.Seq[Result] {
	return c.pipeline(ctx, commands, func(ctx context.Context, m *message, stored func(error)) (Verdict, error) {
		err := c.store(ctx, m)
		stored(err)
		if err != nil {
			return m.verdict(""), err
		}
		return m.verdict(Pending), nil
	})
}

// A sender does the work for one command, and calls stored exactly once.
type sender func(ctx context.Context, m *message, stored func(error)) (Verdict, error)

// A flight is one command under way.
type flight struct {
	Result
	stream  event.StreamID
	settled chan struct{} // closed once stored is set
	stored  bool
}

// A window holds the flights of one call. Only the caller's goroutine uses it.
type window struct {
	send     sender
	underWay int
	latest   map[event.StreamID]*flight
	landed   chan *flight
}

func (c *Client) pipeline(ctx context.Context, commands iter.Seq[Command], send sender) iter.Seq[Result] {
	return func(yield func(Result) bool) {
		ctx, cancel := context.WithCancel(ctx)
		w := &window{send: send, latest: map[event.StreamID]*flight{}, landed: make(chan *flight, c.options.Window)}
		defer func() {
			cancel()
			for w.underWay > 0 {
				w.land()
			}
		}()

		index, failed := 0, false
		for command := range commands {
			m, err := c.encode(command)
			if err != nil {
				refused := Verdict{CommandID: command.ID, Aggregate: command.Aggregate, AggregateID: command.AggregateID}
				if !yield(Result{Index: index, Verdict: refused, Err: err}) {
					return
				}
				break
			}
			w.launch(ctx, index, m)
			index++
			for w.underWay == c.options.Window || len(w.landed) > 0 {
				f := w.land()
				failed = failed || !f.stored
				if !yield(f.Result) {
					return
				}
			}
			if failed || ctx.Err() != nil {
				break
			}
		}
		for w.underWay > 0 {
			if !yield(w.land().Result) {
				return
			}
		}
	}
}

func (w *window) launch(ctx context.Context, index int, m *message) {
	f := &flight{Result: Result{Index: index}, stream: m.stream, settled: make(chan struct{})}
	before := w.latest[m.stream]
	w.latest[m.stream] = f
	w.underWay++
	go func() {
		defer func() { w.landed <- f }()
		if before != nil {
			<-before.settled
			if !before.stored {
				close(f.settled)
				f.Verdict, f.Err = m.verdict(""), errors.Transport(errors.Retryable, "", ErrSkipped)
				return
			}
		}
		f.Verdict, f.Err = w.send(ctx, m, func(err error) {
			f.stored = err == nil
			close(f.settled)
		})
	}()
}

func (w *window) land() *flight {
	f := <-w.landed
	w.underWay--
	if w.latest[f.stream] == f {
		delete(w.latest, f.stream)
	}
	return f
}
