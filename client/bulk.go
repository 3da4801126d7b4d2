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
// abandons the commands in flight, which may be stored all the same.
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

// A request is one command in flight.
type request struct {
	Result
	stream    event.StreamID
	published chan struct{} // closed once the publish has succeeded or failed
	stored    bool
}

// A window holds the requests of one call. Only the caller's goroutine uses it.
type window struct {
	send     sender
	inFlight int
	latest   map[event.StreamID]*request
	finished chan *request
}

func (c *Client) pipeline(ctx context.Context, commands iter.Seq[Command], send sender) iter.Seq[Result] {
	return func(yield func(Result) bool) {
		ctx, cancel := context.WithCancel(ctx)
		w := &window{send: send, latest: map[event.StreamID]*request{}, finished: make(chan *request, c.options.Window)}
		defer func() {
			cancel()
			for w.inFlight > 0 {
				w.collect()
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
			w.start(ctx, index, m)
			index++
			for w.inFlight == c.options.Window || len(w.finished) > 0 {
				r := w.collect()
				failed = failed || !r.stored
				if !yield(r.Result) {
					return
				}
			}
			if failed || ctx.Err() != nil {
				break
			}
		}
		for w.inFlight > 0 {
			if !yield(w.collect().Result) {
				return
			}
		}
	}
}

func (w *window) start(ctx context.Context, index int, m *message) {
	r := &request{Result: Result{Index: index}, stream: m.stream, published: make(chan struct{})}
	before := w.latest[m.stream]
	w.latest[m.stream] = r
	w.inFlight++
	go func() {
		defer func() { w.finished <- r }()
		if before != nil {
			<-before.published
			if !before.stored {
				close(r.published)
				r.Verdict, r.Err = m.verdict(""), errors.Transport(errors.Retryable, "", ErrSkipped)
				return
			}
		}
		r.Verdict, r.Err = w.send(ctx, m, func(err error) {
			r.stored = err == nil
			close(r.published)
		})
	}()
}

// collect waits for any request to finish, and removes it from the window.
func (w *window) collect() *request {
	r := <-w.finished
	w.inFlight--
	if w.latest[r.stream] == r {
		delete(w.latest, r.stream)
	}
	return r
}
